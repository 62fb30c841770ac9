"""The commands about retrieval heads, each a list of stages."""
