"""A KV cache in which each group of heads keeps only the tokens that it writes most from.

From the inside out: `group` holds one KV group's entries, `rules` says what each is worth, and
`row` is one sequence, which attends and drops. `layer` makes rows look like a `transformers` cache,
`cache` installs that in a model, `targets` proves that it fits, and `batch` serves our decoder.
"""
