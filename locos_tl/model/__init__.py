"""The code that knows TransformerLens's versions and the architectures."""
