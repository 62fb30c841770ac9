"""The `locos-tl` command: argument parsing and printing, nothing else."""
