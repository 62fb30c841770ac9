"""From a name to a TransformerLens model."""
