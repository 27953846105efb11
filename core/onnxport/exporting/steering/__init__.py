"""Sends a model down one chosen path through its Python branches, so that it can be exported.

`decisions` watches and forces the branches, and `program` adds their conditions to the outputs.
`carried_numbers`, `conversions` and `whole_shapes` let it see decisions on Python's own types.
`comparisons` knows what a condition is made of, and `empty_selections` reaches the paths that
forcing alone cannot.
"""
