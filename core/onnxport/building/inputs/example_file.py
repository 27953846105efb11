"""Reads saved inputs, such as a call of `forward` or a .npz file, without running any code."""

from __future__ import annotations

import dataclasses
import math
import zipfile
import zlib
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import IO, Any, Self

from numpy.lib import format as npy

from onnxport._support import context
from onnxport._support.files.reading import GET_IT_AGAIN, open_archive, require_real_file
from onnxport.building.weights import unpickle
from onnxport.errors import InputError, brief
from onnxport.spec import Array

_SAVE = "Save the arguments of one call with default settings: torch.save((x, state), 'call.pt')."
_NAMESPACES = {"types.SimpleNamespace": SimpleNamespace, "argparse.Namespace": Namespace}
ARRAY_SUFFIXES = (".npy", ".npz")
DAMAGED_FILE_ERRORS = (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)
"""What reading a damaged file may raise."""
_LARGEST_IN_MEMORY_BYTES = 2**26


def read_example(path: str | Path, code: Sequence[ModuleType] = ()) -> Any:
    """Read the arguments of a saved call, in a form that `make_dummy_inputs` can return.

    The file is from `torch.save`, `numpy.save`, `numpy.savez` or safetensors, and none of it runs
    as code. It may use the dataclasses and named tuples of the modules in `code`.
    """
    path = Path(path)
    head = require_real_file(path, "an example call")
    context.file_read(path.absolute())
    try:
        return _contents(path, head, code)
    except InputError:
        raise
    except _NeedsCode as error:
        raise InputError(
            f"{path} needs {error} to load, and that could run code.",
            "Save only tensors and plain values, in dicts, lists, tuples, or dataclasses and named "
            "tuples of the model's own files.",
        ) from error
    except Exception as error:
        raise InputError(
            f"{path} is cut short or damaged: {brief(error, 160)}", GET_IT_AGAIN
        ) from error


def _contents(path: Path, head: bytes, code: Sequence[ModuleType]) -> Any:
    """Load the file by its contents, since its name may be any."""
    members = _members(path) if head.startswith(b"PK") else []
    if head.startswith(b"\x93NUMPY") or (members and all(n.endswith(".npy") for n in members)):
        return _call_of_arrays(path)
    if head[8:9] == b"{" and not head.startswith((b"PK", b"{")) and b'"dtype"' in head:
        import safetensors.torch

        return dict(sorted(safetensors.torch.load(path.read_bytes()).items()))
    if head.startswith(b"\x80"):
        raise InputError(
            f"{path} is a plain pickle or has torch's old format, and that could run code.", _SAVE
        )
    inner = {name.partition("/")[2] for name in members}
    if "data.pkl" not in inner or "constants.pkl" in inner:
        raise InputError(f"{path} is not an example call that torch.save or NumPy wrote.", _SAVE)
    with path.open("rb") as stream:
        saved = unpickle.load_restricted(stream, path, lambda name: _class(name, code), _SAVE)
    return _with_records_built(saved)


def _members(path: Path) -> list[str]:
    with open_archive(path) as archive:
        return archive.namelist()


def _call_of_arrays(path: Path) -> Any:
    try:
        arrays = read_arrays(path)
    except ValueError as error:
        if "allow_pickle" not in str(error) and "Python objects" not in str(error):
            raise
        raise InputError(f"{path} holds Python objects, which could run code.", _SAVE) from error
    by_position = [f"arr_{index}" for index in range(len(arrays))]
    if arrays.keys() == set(by_position):
        return tuple(arrays[name] for name in by_position)
    return arrays


class _NeedsCode(Exception):
    """The example cannot be loaded without the class or function that the text names."""


class _SavedRecord:
    """Stands in for each class and function of the file, so that it calls none of them."""

    name: str
    kind: Any
    """The dataclass or named tuple, or None for anything else."""
    values: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *values: Any) -> Self:
        record = super().__new__(cls)
        record.values = values
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def built(self) -> Any:
        if self.kind is None:
            # A `UserDict`, such as the output of a tokenizer, keeps its items under this name.
            items = self.state.get("data") if isinstance(self.state, dict) else None
            if not isinstance(items, dict):
                raise _NeedsCode(self.name)
            return _with_records_built(items)
        if issubclass(self.kind, tuple):
            return tuple.__new__(self.kind, _with_records_built(self.values))
        # A class with slots saves a pair of dicts, or a list of its fields if it is frozen too.
        state = self.state or {}
        if isinstance(state, tuple):
            state = {**(state[0] or {}), **state[1]}
        elif isinstance(state, list):
            names = [field.name for field in dataclasses.fields(self.kind)]
            state = dict(zip(names, state, strict=True))
        is_namespace = self.kind in _NAMESPACES.values()
        record = self.kind() if is_namespace else object.__new__(self.kind)
        for name, value in state.items():
            object.__setattr__(record, name, _with_records_built(value))
        return record


def _with_records_built(value: Any) -> Any:
    if isinstance(value, _SavedRecord):
        return value.built()
    if isinstance(value, type) and issubclass(value, _SavedRecord):
        raise _NeedsCode(value.name)
    if type(value) in (dict, OrderedDict):
        return type(value)({key: _with_records_built(item) for key, item in value.items()})
    if type(value) in (list, tuple):
        return type(value)(map(_with_records_built, value))
    return value


def _class(qualified_name: str, code: Sequence[ModuleType]) -> Any:
    """Return the stand-in for a name that torch does not allow. No module is imported for it."""
    if function := unpickle.numpy_function(qualified_name):
        return function
    kind = _NAMESPACES.get(qualified_name) or unpickle.find_in_code(
        qualified_name, code, _is_record
    )
    return type("_SavedRecord", (_SavedRecord,), {"name": qualified_name, "kind": kind})


def _is_record(value: Any) -> bool:
    if not isinstance(value, type) or issubclass(value, dict):
        return False
    is_named_tuple = issubclass(value, tuple) and hasattr(value, "_fields")
    return is_named_tuple or dataclasses.is_dataclass(value)


def read_arrays(file: Path) -> dict[str, Array]:
    """Read the arrays of a .npy or .npz file, by name."""
    if not require_real_file(file, "an array").startswith(b"PK"):
        size = file.stat().st_size
        with file.open("rb") as stream:
            if size <= _LARGEST_IN_MEMORY_BYTES:
                return {"arr_0": _read_npy(stream, size)}
        # A large stack is mapped, and then read one batch at a time.
        return {"arr_0": npy.open_memmap(file, "r")}
    with open_archive(file) as archive:
        return {
            member.filename.removesuffix(".npy"): _read_npy(archive.open(member), member.file_size)
            for member in archive.infolist()
        }


def _read_npy(stream: IO[bytes], size: int) -> Array:
    """Read one array from a stream of `size` bytes.

    Checks the header first, because NumPy allocates whatever it claims before reading.
    """
    is_first_version = npy.read_magic(stream) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    if math.prod(shape) * dtype.itemsize > size and not dtype.hasobject:
        raise ValueError(f"it is cut short, with too few bytes for the shape {list(shape)}")
    stream.seek(0)
    return npy.read_array(stream, allow_pickle=False)
