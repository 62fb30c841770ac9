"""Trials: making them, reading them, and judging a reply."""
