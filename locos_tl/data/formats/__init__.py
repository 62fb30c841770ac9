"""What a row means in each format: a trial, or needles that still need a haystack."""
