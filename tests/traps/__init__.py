"""Small models on which an ONNX export goes wrong, often without a word, filed by kind.

Each takes one float32 input of `shape`, with a dynamic batch axis. Its decorator says what a
trustworthy exporter does with it.
"""

from traps import comparison, frozen_sizes, frozen_values, harmless_values, operators, unverifiable
from traps.base import MUST_EXPORT, MUST_REFUSE, RIGHT_OR_REFUSED

__all__ = [
    "MUST_EXPORT",
    "MUST_REFUSE",
    "RIGHT_OR_REFUSED",
    "comparison",
    "frozen_sizes",
    "frozen_values",
    "harmless_values",
    "operators",
    "unverifiable",
]
