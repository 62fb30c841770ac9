"""Patching, whole circuits and probes, for any TransformerLens model."""

from locos_tl.circuits.activations import (
    ablate_neurons,
    fit_probe,
    patch_directions,
    record,
    selectivity,
)

__all__ = ["ablate_neurons", "fit_probe", "patch_directions", "record", "selectivity"]
