"""Exact forms, in common operators, of the operators that some runtimes lack or get wrong."""
