"""What is known about one raw file on its way through the steps."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from .errors import BadFile

Array: TypeAlias = "np.ndarray[Any, Any]"
Answer: TypeAlias = dict[str, Any]
Message: TypeAlias = dict[str, Any]
"""A turn of a conversation, with its `role` and its `content`."""

MAX_ELEMENTS = 2**32


@dataclass(frozen=True)
class Limit:
    """The most values in a row that the later steps and the network take."""

    values: int
    words: str = ""
    """For an error, such as "the model takes [batch, 3, 224, 224]"."""


@dataclass(frozen=True)
class Segment:
    """Words of a transcript, with their times in seconds."""

    start: float
    end: float
    tokens: list[int]


@dataclass
class Data:
    """A step replaces `values` and never writes into them, since they may be the caller's."""

    source: Any
    """A path, an array, or a list of paths that are the channels of one volume."""
    values: Array = field(default_factory=lambda: np.empty(0))
    """The first axis counts the rows that go to the network, such as the crops of one image."""
    limit: Limit | None = None
    """Lets a decoder refuse a file by its header, before it decodes all of it."""
    frame_rate: float = 0.0
    frame_count: int = 0
    scale: tuple[float, float] = (1.0, 1.0)
    """By how much the width and the height of an image have been resized."""
    offset: tuple[float, float] = (0.0, 0.0)
    """Where its top left corner lies after that, and after padding and cropping, as x and y."""
    input_size: tuple[int, int] = (0, 0)
    """The width and the height of an image as the network gets it."""
    padded_columns: int = 0
    """How much of that width is padding."""
    affine: Array | None = None
    """From the indices of a volume's grid to millimetres."""
    volume: Any = None
    """The nibabel image that was read, whose header a mask inherits."""
    is_width_first: bool = False
    undo: list[Callable[[Data, str | None], Array]] = field(default_factory=list)
    """For each change of the grid, what takes `values` back, given a filter in place of its own."""
    tie_shift: float | tuple[float, ...] = 0.0
    """Added to a position before it is rounded, or to a mask's threshold, to find exact ties."""
    original_size: tuple[int, int] = (0, 0)
    """The width and the height of an image as it was decoded."""
    text: tuple[str, ...] = ()
    """A text, or a pair."""
    messages: list[Message] = field(default_factory=list)
    """A conversation. Once a template has written it, `text` holds the result."""
    hypotheses: list[tuple[str, str]] = field(default_factory=list)
    """For zero-shot classification: each candidate label, and the sentence that is made of it."""
    tokenizer: Any = None
    encoding: Any = None
    """What the tokenizer made of the text."""
    beside: dict[str, Array] = field(default_factory=dict)
    """Further inputs of the network, such as the attention mask."""
    prompt: list[int] = field(default_factory=list)
    """The tokens that generated ones continue."""
    close_calls: list[tuple[int, float]] = field(default_factory=list)
    """For each generated token, the second best and how far its score was behind."""
    closest_call: float = math.inf
    """The smallest gap between two scores that decided anything while generating."""
    detokenizer: Any = None
    """Reads tokens while they are generated."""
    stop_strings: list[str] = field(default_factory=list)
    memory: Any = None
    """In a conversation, the cache of the earlier turns."""
    sound: Callable[[], Iterable[Array]] | None = None
    """Reads a sound block by block, if `values` holds only its start."""
    spectrogram: Any = None
    """The spectrogram of the whole sound, of which `values` holds the first window."""
    segments: list[Segment] | None = None
    outputs: dict[str, Array] = field(default_factory=dict)
    answer: Answer | None = None
    marks: Answer = field(default_factory=dict)
    """Keys that earlier steps add to the answer, such as `truncated`."""
    notes: list[str] = field(default_factory=list)
    """A sentence for each way in which the answer is not about the whole input as it looks."""


def require_room(shape: Iterable[float]) -> None:
    """Call it before making an array whose size follows from a file."""
    sizes = [float(size) for size in shape]
    if not math.prod(sizes) <= MAX_ELEMENTS:
        text = " x ".join(f"{size:.0f}" for size in sizes)
        raise BadFile(f"it would make {text} values, and the limit is {MAX_ELEMENTS:,}")
