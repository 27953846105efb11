"""Finds what a trace would assume: the sizes, values and state that steer the model's Python code.

`recorder` runs the model, while `observer` sees its torch calls and `following` its numbers. From
such recordings, `leaks` decides which values matter, `sizes` at which sizes the model acts
otherwise, and `state` whether a call depends on an earlier one. `analysis` puts these together.
"""
