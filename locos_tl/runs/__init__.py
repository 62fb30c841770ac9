"""How work is run: batches, ranks, the journal, the `--out` folder and its report."""
