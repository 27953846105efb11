"""Whisper's log-mel spectrogram of a sound of any length, made block by block."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .data import Array

_QUIETEST = 1e-10
_DECADES = 8
"""Of power below the loudest, under which all counts as silence."""


class Spectrogram:
    """Gives the windows of a sound's spectrogram.

    Silence is measured from the loudest moment, so a long sound is read twice and never held.
    """

    def __init__(
        self,
        blocks: Callable[[], Iterable[Array]],
        *,
        rate: int,
        length: int,
        window: int,
        hop: int,
        filters: Array,
    ) -> None:
        """`blocks` gives at least `length` samples, which are what the model hears at once."""
        self._blocks, self._rate, self._filters = blocks, rate, filters
        self._window, self._hop = window, hop
        self._width = (length - window % 2) // hop
        self.frames, self._floor, start = 0, -np.inf, list[Array]()
        for levels in self._levels():
            start += [levels] if self.frames < self._width else []
            self.frames += levels.shape[1]
            self._floor = max(self._floor, levels.max() - _DECADES)
        self._start = np.hstack(start)

    @property
    def is_long(self) -> bool:
        return self.frames > self._width

    def seconds(self, frame: int) -> float:
        return frame * self._hop / self._rate

    def first_window(self) -> Array:
        return self._scaled(self._start)

    def reader(self) -> Callable[[int], Array]:
        """Return a function that gives the window from a frame on. It cannot go back."""
        following = self._levels() if self.is_long else iter([self._start])
        held, first = self._start[:, :0], 0

        def window_at(frame: int) -> Array:
            nonlocal held, first
            while first + held.shape[1] < min(frame + self._width, self.frames):
                held = np.hstack([held, next(following)])
            held, first = held[:, frame - first :], frame
            return self._scaled(held)

        return window_at

    def _scaled(self, levels: Array) -> Array:
        """Return one window as [1, bands, frames], with zeros past the sound's end."""
        scaled = (np.maximum(levels[:, : self._width], self._floor) + 4) / 4
        return np.pad(scaled, [(0, 0), (0, self._width - scaled.shape[1])])[None].astype(np.float32)

    def _levels(self) -> Iterator[Array]:
        """Yield the logarithm of each band's power, as [bands, frames], for all but the last."""
        held, taper = np.zeros(0, np.float32), np.hanning(self._window + 1)[:-1]
        for block in _mirrored(self._blocks(), self._window // 2):
            held = np.concatenate([held, block])
            if (count := (len(held) - self._window) // self._hop) > 0:
                frames = sliding_window_view(held, self._window)[:: self._hop][:count]
                power = np.abs(np.fft.rfft(frames * taper).T) ** 2
                yield np.log10(np.maximum(self._filters @ power, _QUIETEST))
                held = held[count * self._hop :]


def _mirrored(blocks: Iterable[Array], count: int) -> Iterator[Array]:
    """Yield the blocks, with `count` samples mirrored at each end of the whole."""
    blocks, tail = iter(blocks), np.zeros(0, np.float32)
    start = next(blocks)
    while len(start) <= count and (block := next(blocks, None)) is not None:
        start = np.concatenate([start, block])
    for block in itertools.chain([np.pad(start, (count, 0), "reflect")], blocks):
        yield block
        tail = np.concatenate([tail, block[-count - 1 :]])[-count - 1 :]
    yield tail[-2::-1]
