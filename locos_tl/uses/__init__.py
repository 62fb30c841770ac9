"""Putting the heads to use: steering, and a smaller KV cache."""
