"""Scores from one observed pass."""
