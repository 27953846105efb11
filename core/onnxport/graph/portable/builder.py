"""The mark in the name of a node that a rule wrote."""

from onnxport.graph.store import REPLACES  # ADAPTOR

__all__ = ["REPLACES"]
