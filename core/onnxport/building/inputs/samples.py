"""Reads `--samples`: the user's real inputs."""

from __future__ import annotations

import math
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from onnxport._support import context
from onnxport._support.dtypes import numpy_dtype
from onnxport._support.files.archives import open_archive
from onnxport._support.files.lookalikes import require_real_file
from onnxport.building.inputs import images
from onnxport.building.inputs.plan import Plan, name_of, size_of, snap
from onnxport.errors import InputError, OnnxportError, brief, listing
from onnxport.spec import Array, Axis, Feed, Input, Sizes

Contents = Iterable[Mapping[str, Array]]


@dataclass(frozen=True)
class Sample:
    label: str
    feed: Feed
    sizes: Sizes
    count: int = 1
    """Its rows along a leading batch axis, without those that only fill it."""


def read_samples(path: Path | None, plan: Plan, singly: bool = False) -> list[Sample]:
    """`singly` cuts a stack into the smallest batches that fit."""
    if path is None:
        return []
    if not path.exists():
        raise InputError(f"The samples at {path} do not exist.", "Check the path.")
    samples, skipped = [], []
    for file, contents in _walk(path, plan, set()):
        label = file.relative_to(path).as_posix() if file != path else file.name
        if contents is None:
            skipped.append(label)
            continue
        context.file_read(file)
        for arrays in contents:
            samples += fit(label, _in_order(file, arrays, plan), plan, singly)
    if not samples:
        raise InputError(
            f"{path} holds no samples.",
            "Give images, .npy files, or .npz files with one array for each input.",
        )
    if skipped:
        context.notice(f"Not samples, so left out: {listing(skipped)}.")
    return samples


def _walk(path: Path, plan: Plan, seen: set[Path]) -> Iterator[tuple[Path, Contents | None]]:
    """A folder inside the given one is entered unless the plugin reads it as a whole."""
    contents = None if path.is_dir() and not seen else _read(path, plan)
    if contents is not None or not path.is_dir():
        yield path, contents
    elif path.resolve() not in seen:
        seen.add(path.resolve())
        for entry in sorted(path.iterdir()):
            if not entry.name.startswith((".", "__MACOSX", "Thumbs.db")):
                yield from _walk(entry, plan, seen)


def _read(file: Path, plan: Plan) -> Contents | None:
    try:
        if file.suffix.lower() not in (".npy", ".npz"):
            reader = plan.described.read_sample
            contents = reader(file) if reader else None
            if contents is None and file.suffix.lower() in images.SUFFIXES:
                return [{"arr_0": images.read(file, plan)}]
            return None if contents is None else list(contents)
        return [_arrays(file)]
    except OnnxportError:
        raise
    except (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"The sample {file} cannot be read: {brief(error)}", "Save it again, or remove it."
        ) from error


def _arrays(file: Path) -> dict[str, Array]:
    if not require_real_file(file, "an array").startswith(b"PK"):
        with file.open("rb") as stream:
            return {"arr_0": _array(stream, file.stat().st_size)}
    with open_archive(file) as archive:
        return {
            member.filename.removesuffix(".npy"): _array(archive.open(member), member.file_size)
            for member in archive.infolist()
        }


def _array(stream: IO[bytes], size: int) -> Array:
    """NumPy allocates whatever the header claims, before it reads."""
    is_first_version = npy.read_magic(stream) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    if math.prod(shape) * dtype.itemsize > size and not dtype.hasobject:
        raise ValueError(f"it is cut short, with too few bytes for the shape {list(shape)}")
    stream.seek(0)
    return npy.read_array(stream, allow_pickle=False)


def _in_order(file: Path, arrays: Mapping[str, Array], plan: Plan) -> list[Array]:
    by_position = [f"arr_{index}" for index in range(len(plan.names))]
    for names in (plan.names, plan.described.inputs, by_position):
        if all(name in arrays for name in names):
            return [np.asarray(arrays[name]) for name in names]
    if len(arrays) == len(plan.names) == 1:
        return list(arrays.values())
    raise InputError(
        f"The sample {file} does not hold the inputs {', '.join(plan.names)}.",
        "Save it with numpy.savez, and name each array after its input.",
    )


def fit(label: str, arrays: list[Array], plan: Plan, singly: bool = False) -> list[Sample]:
    """Cast the arrays, add a missing batch axis, and cut a stack into batches that fit."""
    arrays = [
        _cast(label, array[None] if array.ndim == len(spec.shape) - 1 else array, spec)
        for array, spec in zip(arrays, plan.specs, strict=True)
    ]
    batches = [(arrays, 1)]
    first = plan.specs[0].shape[0] if plan.specs[0].shape else 1
    rows = {array.shape[:1] for array in arrays}
    if len(rows) == 1 and () not in rows and (count := len(arrays[0])):
        is_batch = (name_of(first) or "").startswith("batch")
        if isinstance(first, Axis) and first.dynamic:
            step = snap(first, 1 if singly else count) if is_batch else count
        else:
            step = size_of(first)
        # A fixed batch is filled by starting over.
        picks = [np.arange(start, start + step) % count for start in range(0, count, step)]
        batches = [
            ([array[pick] for array in arrays], min(step, count - pick[0]) if is_batch else 1)
            for pick in picks
        ]
    return [Sample(label, tuple(b), _sizes(label, b, plan), int(real)) for b, real in batches]


def _cast(label: str, array: Array, spec: Input) -> Array:
    dtype = numpy_dtype(spec.dtype)
    if array.dtype.kind in "OSU":
        raise InputError(f"The sample {label} holds text or objects, not numbers.")
    with np.errstate(all="ignore"):
        cast = np.array(array, dtype, order="C")
    if dtype.kind in "iub" and not np.array_equal(cast, array):
        raise InputError(f"The sample {label} holds values that {spec.dtype} cannot.")
    return cast


def _sizes(label: str, arrays: list[Array], plan: Plan) -> Sizes:
    sizes: Sizes = {}
    for name, array, declared in zip(plan.names, arrays, plan.declared_shapes(), strict=True):
        fits = array.ndim == len(declared) and all(
            size == sizes.setdefault(dim, size) == snap(plan.axes[dim], size)
            if isinstance(dim, str)
            else size == dim
            for dim, size in zip(declared, array.shape, strict=True)
        )
        if not fits:
            raise InputError(
                f"The sample {label} has the shape {list(array.shape)}, and {name} takes "
                f"[{', '.join(map(str, declared))}].",
                "Resize the sample, or allow its size with --dynamic.",
            )
    return sizes
