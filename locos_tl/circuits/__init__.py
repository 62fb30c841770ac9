"""Patching, whole circuits and probes, for any TransformerLens model."""

from locos_tl.circuits.hooks import ablate_neurons, patch_directions, record
from locos_tl.circuits.probes import fit_probe, selectivity

__all__ = ["ablate_neurons", "fit_probe", "patch_directions", "record", "selectivity"]
