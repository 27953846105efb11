"""Reads the old script's `--prep-dir`: a folder for each input, with a file for each document."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import onnxport
from onnxport import InputError

_MAX_DOCUMENTS = 64
_LAYOUT = "It needs a folder for each input, with a .npy file of the same name for each document."


def reader(folder: Path, inputs: list[str]) -> Callable[[Path], list[dict[str, Any]] | None]:
    """Returns the `read_sample` function, which the core calls for each entry of the folder.

    A document is spread over all the subfolders. So the first input's subfolder yields every
    document, and the others yield none.
    """
    files = {name: {f.name for f in (folder / name).glob("[!.]*.npy")} for name in inputs}
    documents = sorted(set().union(*files.values()))
    if not documents:
        raise InputError(f"--prep-dir {folder} holds no documents.", _LAYOUT)
    for name, present in files.items():
        if absent := [document for document in documents if document not in present]:
            raise InputError(f"--prep-dir lacks {folder / name / absent[0]}.", _LAYOUT)
    if len(documents) > _MAX_DOCUMENTS:
        onnxport.notice(
            f"Verified on {_MAX_DOCUMENTS} of {len(documents)} documents, evenly spread."
        )
        documents = [documents[n * len(documents) // _MAX_DOCUMENTS] for n in range(_MAX_DOCUMENTS)]

    def read(entry: Path) -> list[dict[str, Any]] | None:
        if entry.name not in inputs:
            return None
        if entry.name != inputs[0]:
            return []
        return [_document(folder, inputs, name) for name in documents]

    return read


def _document(folder: Path, inputs: list[str], name: str) -> dict[str, Any]:
    arrays = {key: np.load(folder / key / name) for key in inputs}
    relations, texts, mask = (arrays[key] for key in ("relations", "texts", "mask"))
    if (
        texts.ndim != 2
        or relations.shape[:2] != (len(texts),) * 2
        or mask.shape[:-1] != texts.shape
    ):
        shapes = ", ".join(f"{key} {list(array.shape)}" for key, array in arrays.items())
        raise InputError(
            f"The files of the document {name} do not match: {shapes}.",
            "They must be [N, N, 5], [N, L] and [N, L, 256].",
        )
    is_last = np.arange(texts.shape[1]) == (texts > 0).sum(1, keepdims=True) - 1
    if (mask != is_last[..., None]).any():
        raise InputError(
            f"The mask of the document {name} does not match its texts.",
            "It must be 1 at each text's last character and 0 elsewhere.",
        )
    return arrays
