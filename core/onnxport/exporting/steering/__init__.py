"""Sends a model down one chosen path through its Python branches, so that it can be exported.

`decisions` watches and forces the branches, and `program` adds their conditions to the outputs.
`symbolic_numbers` and `comparisons` let it see decisions on Python's own types.
"""
