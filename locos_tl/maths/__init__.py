"""Pure tensor functions. Nothing here knows about models, text or files."""

from locos_tl.maths.contribution import phi, spatial_contrast

__all__ = ["phi", "spatial_contrast"]
