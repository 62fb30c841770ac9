"""Experiments that intervene: ablation, patching and a limited cache."""
