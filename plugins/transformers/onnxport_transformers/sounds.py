"""A feature extractor for sound as an input and steps."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import transformers
from scipy.signal import resample_poly

from onnxport import Axis, Input
from onnxport_transformers import whisper
from onnxport_transformers.part import BATCH, Preparation, Step
from onnxport_transformers.source import Source
from onnxport_transformers.trials import choose_steps

_TOLERANCE = 1e-3
"""Standardized samples and log-mel levels are both about 1."""


def prepare(source: Source, model: Any) -> Preparation:
    extractor = source.processor("feature extractor", transformers.AutoFeatureExtractor)
    name, rate = extractor.model_input_names[0], extractor.sampling_rate
    process = partial(extractor, sampling_rate=rate, return_tensors="pt")
    noise = np.random.default_rng(0).normal(0, 0.1, rate).astype(np.float32)
    short, long = (process(sound)[name] for sound in (noise[: rate // 2], noise))
    shape = [
        size if size == other else Axis("time", size, min=_shortest(model.config))
        for size, other in zip(short.shape[1:], long.shape[1:], strict=True)
    ]
    trials = [(sound, process(sound)[name].numpy()) for sound in _trial_sounds(extractor)]
    decode = {"kind": "decode_audio", "rate": rate}
    steps = choose_steps(extractor, decode, _candidates(extractor), trials, _TOLERANCE)
    if steps[-1]["kind"] == "log_mel" and whisper.has_timestamps(model):
        steps = [decode | {"window": extractor.n_samples}, *steps[1:]]
    inputs = {name: Input((BATCH, *shape))}
    return Preparation(extractor, inputs, {name: short}, steps, partial(_read, rate), process)


def _trial_sounds(extractor: Any) -> list[Any]:
    """Make noise that is loud, nearly silent, short and off centre, and long."""
    rng, rate = np.random.default_rng(0), extractor.sampling_rate
    longest = getattr(extractor, "n_samples", 35 * rate)
    kinds = [(0, 0.3, rate), (0, 1e-4, rate), (0.2, 0.1, rate // 3 + 1), (0, 0.1, longest)]
    return [rng.normal(mean, std, count).astype(np.float32) for mean, std, count in kinds]


def _candidates(extractor: Any) -> Iterator[list[Step]]:
    source = type(extractor).__name__
    yield []
    yield [{"kind": "standardize_sound", "source": source}]
    if isinstance(extractor, transformers.WhisperFeatureExtractor):
        frames = {"window": extractor.n_fft, "hop": extractor.hop_length}
        bands = {"length": extractor.n_samples, "filters": extractor.mel_filters.T}
        yield [{"kind": "log_mel", "source": source, **frames, **bands}]


def _shortest(config: Any) -> int:
    """The samples that the convolutions need to give one frame."""
    count = 1
    layers = zip(
        getattr(config, "conv_kernel", ()), getattr(config, "conv_stride", ()), strict=True
    )
    for kernel, stride in reversed(list(layers)):
        count = (count - 1) * stride + kernel
    return count


def _read(rate: int, path: Path) -> Any:
    """A feature extractor takes one channel at its own rate, and leaves that to its caller."""
    samples, own_rate = soundfile.read(path, dtype="float32", always_2d=True)
    return resample_poly(samples.mean(1), rate, own_rate).astype(np.float32)
