"""Lifts the state that `assumptions/state.py` finds into inputs and outputs.

`watching` runs the user's model on sequences of calls. `forms` works out from those what its state
consists of, and `lifting` makes the stateless model, which is then probed like any other.
"""
