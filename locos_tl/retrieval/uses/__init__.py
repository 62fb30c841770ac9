"""Putting the heads to use: citing sources and steering."""
