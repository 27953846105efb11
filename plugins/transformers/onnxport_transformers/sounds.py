"""A feature extractor for sound as an input and steps."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import transformers
from scipy.signal import resample_poly

from onnxport import Axis, Input
from onnxport_transformers.part import BATCH, Preparation, Step
from onnxport_transformers.source import Source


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
    steps = [{"kind": "decode_audio", "rate": rate}, *_steps(extractor)]
    inputs = {name: Input((BATCH, *shape))}
    return Preparation(extractor, inputs, {name: short}, steps, partial(_read, rate), process)


def _steps(extractor: Any) -> list[Step]:
    name = type(extractor).__name__
    if name == "Wav2Vec2FeatureExtractor":
        return [{"kind": "standardize_sound", "source": name}] if extractor.do_normalize else []
    if name == "WhisperFeatureExtractor" and not extractor.dither:
        frames = {"window": extractor.n_fft, "hop": extractor.hop_length}
        bands = {"length": extractor.n_samples, "filters": extractor.mel_filters.T}
        return [{"kind": "log_mel", "source": name, **frames, **bands}]
    return [{"kind": "missing", "name": name}]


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
