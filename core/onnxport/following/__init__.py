"""Follows a number after it has left a tensor, through the model's own Python code.

`numbers` has what stands for such a number. `hooks` carries it through the calls and lookups that
would take its plain value, and `instrumenting` puts those hooks into the model's functions.
"""
