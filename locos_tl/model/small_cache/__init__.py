"""A KV cache in which each group of heads keeps only the tokens that it writes most from.

From the inside out: `group` holds one KV group's entries and their worth, and `row` is one
sequence, which attends and drops. `cache` installs rows in a model, `targets` proves that they fit
it, and `batch` serves our decoder.
"""
