"""Divides labelled data into the examples that choose among the trials, and those that report."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxport._runner import texts
from onnxport._support.arrays import keys_for
from onnxport.building.inputs.example_file import ARRAY_SUFFIXES, DAMAGED_FILE_ERRORS, read_arrays
from onnxport.building.inputs.samples import Sample, as_samples
from onnxport.building.prepared import PreparedModel
from onnxport.errors import InputError
from onnxport.evaluating.task import Example, Task
from onnxport.evaluating.tasks.image_files import Turned

_MOST_CHOOSING = 2000
"""Every trial runs on these."""


@dataclass(frozen=True)
class Division:
    """The positions of the examples in each part."""

    choosing: list[int]
    held_out: list[int]
    copies: int
    """How many examples repeat another. They would narrow the interval, and leak across."""

    @classmethod
    def of(
        cls, task: Task[Any], seed: int, is_seen: Callable[[Example], bool] = lambda _: False
    ) -> Division:
        """Divide the examples in half. Those that the search has seen never report."""
        references, used, fresh = list[int](), list[int](), list[int]()
        known = set[bytes]()
        for n in np.random.default_rng(seed).permutation(len(task.examples)).tolist():
            if (example := task.examples[n]).is_reference:
                references.append(n)
            elif (identity := _identity(example)) not in known:
                known.add(identity)
                (used if is_seen(example) else fresh).append(n)
        copies = len(task.examples) - len(references) - len(known)
        count = max(min((len(used) + len(fresh)) // 2, _MOST_CHOOSING) - len(used), 0)
        choosing, held_out = used + fresh[:count], fresh[count:]
        if not (choosing and held_out):
            raise InputError(
                "--data has too few examples to choose on some and to report from others.",
                "Give a few hundred, which are not all among --samples.",
            )
        return cls(choosing + references, held_out + references, copies)


def files_of(example: Example) -> list[Path]:
    """Return the file of an example's input, or one for each of its channels. A text has none."""
    source = example.source.path if isinstance(example.source, Turned) else example.source
    parts = source if isinstance(source, list | tuple) else [source]
    return [part for part in parts if isinstance(part, Path) and part.is_file()]


class SeenInputs:
    """Recognises samples among the examples by their contents, since they are often copies."""

    def __init__(self, samples: Sequence[Sample], model: PreparedModel) -> None:
        self._plan, steps = model.plan, model.steps.pipeline if model.steps else None
        self._rows = {row for sample in samples for row in sample.row_hashes()}
        files = {sample.file for sample in samples if sample.file and sample.file.is_file()}
        self._sizes = {file.stat().st_size for file in files}
        self._digests = set(map(_digest, files))
        with_texts = filter(steps.takes, files) if steps and steps.takes_text else ()
        self._texts = {_words(t) for file in with_texts for t in texts.texts_in(file).values()}

    def has(self, example: Example) -> bool:
        if files := files_of(example):
            return any(map(self._has_file, files))
        text = texts.as_text(example.source)
        return text is not None and _words(text) in self._texts

    def _has_file(self, file: Path) -> bool:
        # The evaluation reports a file that cannot be read, or that does not fit.
        with suppress(InputError, *DAMAGED_FILE_ERRORS):
            if file.stat().st_size in self._sizes and _digest(file) in self._digests:
                return True
            arrays = read_arrays(file) if file.suffix.lower() in ARRAY_SUFFIXES else {}
            if keys := keys_for(arrays, self._plan.names):
                found = as_samples(file.name, [arrays[key] for key in keys], self._plan)
                return any(sample.row_hashes() & self._rows for sample in found)
        return False


def _identity(example: Example) -> bytes:
    """Return a digest of the input and its label."""
    contents = list(map(_digest, files_of(example)))
    given = contents or texts.as_text(example.source) or example.name
    return hashlib.sha256(repr((given, example.truth)).encode()).digest()


def _digest(file: Path) -> bytes:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest()


def _words(text: texts.Text) -> tuple[str, ...]:
    return tuple(word for part in text for word in str(part).split())
