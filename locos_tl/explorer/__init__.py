"""`explore`: a live widget for Jupyter."""
