"""Defaults that the functions and the command share. This imports nothing, so `--help` is quick."""

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_NEW_TOKENS = 50
THINKING_BUDGET = 1024
SINK = 4  # first tokens that a small cache always keeps
RECENT = 16  # and last tokens
STEERING_HEADS = 40
EDGES = 400  # that a circuit keeps
STEPS = 5  # of the integrated gradient that scores them
