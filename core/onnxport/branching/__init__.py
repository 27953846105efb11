"""Turns a model's Python branches into If nodes.

A trace holds one path through the branches. So each path is exported on its own, with its
conditions as further outputs, and the graphs are joined under those conditions.

`paths` finds the paths that values lead to, and `size_paths` those that other sizes lead to.
`export` makes and joins their graphs, and `checking` verifies the paths that no probe takes.
"""
