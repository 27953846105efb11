"""Checks a graph at sizes that are too many or too large to run, and makes its rounding exact."""
