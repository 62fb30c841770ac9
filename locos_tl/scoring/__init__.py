"""Scoring heads: from one observed pass over each trial to a ranking."""
