"""A score for every head: the result type, comparisons, and files of ours and of others."""
