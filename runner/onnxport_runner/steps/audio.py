"""Sound, which is [rows, samples], and the words that a CTC model hears in it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np

from ..data import Array, Data, Limit, require_room
from ..errors import BadFile
from ..settings import Between
from ..sound import opened_sound, require_short, resampled
from ..spectrogram import Spectrogram
from ..step import Decoder, Index, Side, Step
from .answers import Answering

_LOUDEST = 4
"""Lossy codecs and mixing overshoot 1, but not by so much."""
_BLOCK = 2**16


@dataclass(frozen=True, kw_only=True)
class DecodeAudio(Decoder):
    """Reads a sound from -1 to 1, takes the mean of its channels, and resamples it."""

    kind: ClassVar[str] = "decode_audio"
    suffixes: ClassVar[tuple[str, ...]] = (".wav", ".flac", ".ogg", ".mp3")

    rate: Annotated[int, Between(1000, 384_000)]
    window: Index = 0
    """If not 0, the values are at most so many samples, and `log_mel` reads the rest itself."""

    def apply(self, data: Data) -> None:
        longest = Fraction(data.limit.values, self.rate) if data.limit and not self.window else None
        kept, count, peaks = list[Array](), 0, [0.0]
        # All of it is read, so that a damaged end is found before the model runs.
        for block in self._blocks(data.source, longest, peaks):
            kept += [block] if not self.window or count < self.window else []
            count += len(block)
            require_room([count])
        if not count:
            raise BadFile("it holds no sound")
        if max(peaks) > _LOUDEST:
            data.notes.append(
                f"Its samples reach {max(peaks):.5g}, and the model got them unscaled, as from its "
                "framework. Scale them to lie between -1 and 1."
            )
        samples = np.concatenate(kept, dtype=np.float32)[: self.window or None]
        data.values, data.frame_rate = samples[None], self.rate
        if count > len(samples):
            source = data.source
            data.sound = lambda: self._blocks(source, None, [])

    def _blocks(self, source: Any, longest: Fraction | None, peaks: list[float]) -> Iterator[Array]:
        """Yield the sound at the model's rate, and add the peak of each block to `peaks`."""
        if isinstance(source, np.ndarray):
            _require_sound(source)
            require_short(len(source), self.rate, longest)
            starts = range(0, len(source), _BLOCK)
            yield from _checked((_as_mono(source[n : n + _BLOCK]) for n in starts), peaks)
        else:
            with opened_sound(Path(source), longest) as (blocks, rate):
                yield from resampled(_checked(blocks, peaks), rate, self.rate)


def _checked(blocks: Iterable[Array], peaks: list[float]) -> Iterator[Array]:
    for block in blocks:
        if not np.isfinite(block).all():
            raise BadFile("some of its samples are not numbers")
        peaks.append(float(np.abs(block).max()))
        yield block


def _require_sound(array: Array) -> None:
    is_sound = array.ndim == 1 or (array.ndim == 2 and len(array) > array.shape[1])
    if array.dtype.kind != "f" or not is_sound:
        raise BadFile(
            "a sound is floats from -1 to 1 as [samples] or [samples, channels], "
            f"not {array.dtype} {list(array.shape)}"
        )


def _as_mono(array: Array) -> Array:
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
        data.spectrogram = Spectrogram(
            data.sound or (lambda: [whole]),
            rate=rate,
            length=self.length,
            window=self.window,
            hop=self.hop,
            filters=np.array(self.filters),
        )
        data.values = data.spectrogram.first_window()


@dataclass(frozen=True, kw_only=True)
class DecodeSpeech(Answering):
    """Answers with the likeliest piece of text at each moment, without repeats."""

    kind: ClassVar[str] = "decode_speech"

    dictionary: list[str]
    """The blank is an empty text."""

    def apply(self, data: Data) -> None:
        best = (token for token, _ in itertools.groupby(data.values[0].argmax(1).tolist()))
        data.answer = {"text": "".join(self.dictionary[token] for token in best).strip()}
