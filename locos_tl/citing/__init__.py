"""Where each statement of a reply came from, and whether anything supports it."""
