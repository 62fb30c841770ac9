"""Find the attention heads that retrieve meaning from a context, and test them by ablation."""

import lazy_loader

# The public names are listed in `__init__.pyi`. Each is imported when it is first used, as
# importing torch takes seconds, which `locos-tl --help` should not wait for.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
