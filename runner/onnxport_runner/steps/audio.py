"""Sound, which is [rows, samples], and the words that a CTC model hears in it."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..data import Array, Data, Limit, require_room
from ..errors import BadFile
from ..extras import library
from ..settings import Between
from ..sound import read_sound, require_short
from ..step import Decoder, Index, Side, Step
from .answers import Answering

_LOUDEST = 4
"""Lossy codecs and mixing overshoot 1, but not by so much."""
_QUIETEST = 1e-10
_DECADES = 8
"""Of power below the loudest, under which all counts as silence."""


@dataclass(frozen=True, kw_only=True)
class DecodeAudio(Decoder):
    """Reads a sound from -1 to 1, takes the mean of its channels, and resamples it."""

    kind: ClassVar[str] = "decode_audio"
    suffixes: ClassVar[tuple[str, ...]] = (".wav", ".flac", ".ogg", ".mp3")

    rate: Annotated[int, Between(1000, 384_000)]

    def apply(self, data: Data) -> None:
        longest = Fraction(data.limit.values, self.rate) if data.limit else None
        if isinstance(data.source, np.ndarray):
            samples, rate = _as_samples(data.source), self.rate
            require_short(len(samples), rate, longest)
        else:
            samples, rate = read_sound(Path(data.source), longest)
        if not samples.size:
            raise BadFile("it holds no sound")
        if not np.isfinite(samples).all():
            raise BadFile("some of its samples are not numbers")
        if (peak := max(samples.max(), -samples.min())) > _LOUDEST:
            data.notes.append(
                f"Its samples reach {peak:.5g}, and the model got them unscaled, as from its "
                "framework. Scale them to lie between -1 and 1."
            )
        if rate != self.rate:
            require_room([len(samples) * self.rate / rate])
            samples = library("scipy.signal").resample_poly(samples, self.rate, rate)
        data.values, data.frame_rate = samples[None].astype(np.float32), self.rate


def _as_samples(array: Array) -> Array:
    is_sound = array.ndim == 1 or (array.ndim == 2 and len(array) > array.shape[1])
    if array.dtype.kind != "f" or not is_sound:
        raise BadFile(
            "a sound is floats from -1 to 1 as [samples] or [samples, channels], "
            f"not {array.dtype} {list(array.shape)}"
        )
    samples = array.astype(np.float32)
    return samples.mean(1) if samples.ndim == 2 else samples


@dataclass(frozen=True, kw_only=True)
class StandardizeSound(Step):
    """Gives each sound a mean of 0 and a variance of 1."""

    kind: ClassVar[str] = "standardize_sound"
    keeps_size: ClassVar[bool] = True

    epsilon: float = 1e-7

    def apply(self, data: Data) -> None:
        centred = data.values - data.values.mean(1, keepdims=True)
        data.values = centred / np.sqrt(centred.var(1, keepdims=True) + self.epsilon)


@dataclass(frozen=True, kw_only=True)
class LogMel(Step):
    """Pads the sound to a length, and takes its log-mel spectrogram as Whisper does."""

    kind: ClassVar[str] = "log_mel"

    length: Index
    window: Side
    hop: Side
    filters: list[list[float]]
    """For each band, a weight for each frequency."""

    def input_limit(self, output_limit: Limit | None) -> Limit:
        return Limit(self.length)

    def apply(self, data: Data) -> None:
        count, rate = data.values.shape[1], int(data.frame_rate)
        require_short(count, rate, Fraction(self.length, rate))
        require_room([self.length / self.hop, self.window])
        whole = np.pad(data.values[0], (0, self.length - count))
        frames = sliding_window_view(np.pad(whole, self.window // 2, "reflect"), self.window)
        waves = np.fft.rfft(frames[:: self.hop][:-1] * np.hanning(self.window + 1)[:-1])
        levels = np.log10(np.maximum(np.array(self.filters) @ np.abs(waves.T) ** 2, _QUIETEST))
        levels = np.maximum(levels, levels.max() - _DECADES)
        data.values = ((levels + 4) / 4)[None].astype(np.float32)


@dataclass(frozen=True, kw_only=True)
class DecodeSpeech(Answering):
    """Answers with the likeliest piece of text at each moment, without repeats."""

    kind: ClassVar[str] = "decode_speech"

    dictionary: list[str]
    """The blank is an empty text."""

    def apply(self, data: Data) -> None:
        best = (token for token, _ in itertools.groupby(data.values[0].argmax(1).tolist()))
        data.answer = {"text": "".join(self.dictionary[token] for token in best).strip()}
