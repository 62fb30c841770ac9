"""Retrieval heads: trials, scoring, ablation and the report."""
