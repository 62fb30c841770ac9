"""Experiments that intervene on heads: ablation and patching."""
