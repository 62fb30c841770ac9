"""A KV cache in which most groups of heads keep only a few positions."""
