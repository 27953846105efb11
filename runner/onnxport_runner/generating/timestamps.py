"""Transcribes a sound of any length as Whisper does, with tokens that stand for times.

The model hears one window, and writes each segment between two timestamps. The next window starts
where the last whole segment ended.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from ..data import Array, Data, Segment
from ..decoder import Decoder
from ..network import Network
from .loop import drive, started
from .rules import Rules
from .scores import log_total
from .searches import search_for

if TYPE_CHECKING:
    from ..steps.generation import Generate

_FRAMES_PER_TIMESTAMP = 2


class _TimestampRules(Rules):
    """Adds the rules that timestamps rise, and come in pairs around words."""

    def apply(self, scores: Array, tokens: Array) -> None:
        super().apply(scores, tokens)
        zero, made = self.step.first_timestamp, tokens[self.given :]
        words, times = scores[:zero], scores[zero:]
        words[-1] = -np.inf  # The token that asks for no timestamps.
        if not len(made):
            words[:] = -np.inf
            if self.step.latest_start is not None:
                times[self.step.latest_start + 1 :] = -np.inf
        elif made[-1] < zero:
            times[: made.max() - zero + 1] = -np.inf
        elif len(made) == 1 or made[-2] >= zero:
            times[:] = -np.inf
        else:
            # A segment has ended. The next may start at the same time, or the text may stop.
            words[: self.step.stop[0]] = times[: made[-1] - zero] = -np.inf
        lead = float(log_total(times)) - float(words.max())
        self.note_gap(lead)
        if lead > 0:
            words[:] = -np.inf


def transcribe(step: Generate, data: Data, network: Network) -> Iterator[Array]:
    """Fill in the segments and the tokens, and yield the words' tokens after each window."""
    spectrogram, zero, width = data.spectrogram, step.first_timestamp, data.values.shape[-1]
    window_at, frames = spectrogram.reader(), spectrogram.frames
    # The last start token is the one that asks for no timestamps.
    start, position, tokens, cuts = step.start[:-1], 0, list[int](), list[float]()
    segments = list[Segment]()
    while position < frames:
        decoder = Decoder(network, 1)
        decoder.encode([[window_at(position)]])
        (given,) = started(decoder, start)
        start = [[token] for token in given.tolist()]  # The language stays that of the first.
        rules = _TimestampRules(step, data, len(given), step.room_after(len(given)))
        search = search_for(rules, given)
        for _ in drive([search], decoder, network):
            pass
        made = search.made.tolist()
        made = made[:-1] if made[-1] in step.stop else made
        left = min(width, frames - position)
        spans, heard = _split(made, zero, left)
        for first, last, own in spans:
            begin, end = (spectrogram.seconds(position + frame) for frame in (first, last))
            segments.append(Segment(begin, end, [token for token in own if token < zero]))
            tokens += own
        if rules.is_cut(search.tokens) and heard == left:
            cuts.append(spectrogram.seconds(position))
        position += heard
        yield np.array([token for token in tokens if token < zero], np.int64)
    data.values, data.segments, data.spectrogram = np.array([tokens], np.int64), segments, None
    data.marks = data.marks | {"finish_reason": "length" if cuts else "stop"}
    if cuts:
        more = f", and of {len(cuts) - 1} more," if cuts[1:] else ""
        note = f"The text of the window from {cuts[0]:g} s on{more} is unfinished"
        data.notes = [*data.notes, f"{note} at the limit of {rules.count} new tokens."]


def _split(made: list[int], zero: int, frames: int) -> tuple[list[tuple[int, int, list[int]]], int]:
    """Return a window's segments as first frame, last frame and tokens, and the frames heard."""

    def frame(token: int) -> int:
        return (token - zero) * _FRAMES_PER_TIMESTAMP

    is_time = [token >= zero for token in made]
    starts = [place for place in range(1, len(made)) if is_time[place - 1] and is_time[place]]
    if not starts:
        last = frame(max(made, default=zero))
        return [(0, last if last > 0 else frames - frames % _FRAMES_PER_TIMESTAMP, made)], frames
    # A lone timestamp at the end says that nothing more is spoken in this window.
    is_whole = is_time[-2:] == [False, True]
    ends = [*starts, len(made)] if is_whole else starts
    pieces = [made[begin:end] for begin, end in zip([0, *ends], ends, strict=False)]
    spans = [(frame(piece[0]), frame(piece[-1]), piece) for piece in pieces]
    if is_whole:
        return spans, frames
    pieces[-1].append(made[starts[-1]])
    return spans, max(spans[-1][1], 1)
