"""The self-check, which a model must pass before any number of it is trusted."""
