"""Editing activations, and measuring what that does."""
