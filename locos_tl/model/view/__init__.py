"""One view of any model: its sizes, its weights and its hook points."""
