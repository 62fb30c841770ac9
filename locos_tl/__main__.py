"""`python -m locos_tl`, which is what `torchrun` and `accelerate launch` start."""

from locos_tl.cli import main

raise SystemExit(main())
