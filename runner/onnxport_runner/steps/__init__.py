"""The kinds of step that the runner has by itself. docs/steps.md defines each."""

from __future__ import annotations

from ..step import Step
from . import (
    answers,
    arrays,
    audio,
    decoding,
    detection,
    generation,
    grids,
    images,
    inference,
    intensity,
    masks,
    text,
    tokens,
    videos,
    volumes,
)

KINDS: dict[str, type[Step]] = {
    value.kind: value
    for module in (
        *(decoding, images, videos, volumes, grids, intensity),
        *(arrays, inference, masks, text, answers),
        *(tokens, audio, generation, detection),
    )
    for value in vars(module).values()
    if isinstance(value, type) and issubclass(value, Step) and hasattr(value, "kind")
}
