"""Reads a saved call of `forward`, without running code from the file."""

from __future__ import annotations

import dataclasses
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, Self

from onnxport._support import context
from onnxport._support.files.archives import open_archive
from onnxport._support.files.lookalikes import AGAIN, require_real_file
from onnxport.building.inputs import array_files
from onnxport.building.weights import unpickle
from onnxport.errors import InputError, brief

_SAVE = "Save the arguments of one call, as in torch.save((x, state), 'example.pt')."


def read_example(path: str | Path, code: Sequence[ModuleType] = ()) -> Any:
    """The arguments of a call, in a form that `make_dummy_inputs` can return.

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
    except Exception as error:
        raise InputError(f"{path} is cut short or damaged: {brief(error, 160)}", AGAIN) from error


def _contents(path: Path, head: bytes, code: Sequence[ModuleType]) -> Any:
    """The kind of file is told by its contents, since its name may be any."""
    members = _members(path) if head.startswith(b"PK") else []
    if head.startswith(b"\x93NUMPY") or (members and all(n.endswith(".npy") for n in members)):
        return _arrays(path)
    if head[8:9] == b"{" and not head.startswith((b"PK", b"{")) and b'"dtype"' in head:
        import safetensors.torch

        return dict(sorted(safetensors.torch.load(path.read_bytes()).items()))
    inner = {name.partition("/")[2] for name in members}
    if "data.pkl" not in inner or "constants.pkl" in inner:
        raise InputError(f"{path} is not an example call that torch.save or NumPy wrote.", _SAVE)
    with path.open("rb") as stream:
        saved = unpickle.load_restricted(stream, path, lambda name: _class(path, name, code), _SAVE)
    return _with_records_built(saved)


def _members(path: Path) -> list[str]:
    with open_archive(path) as archive:
        return archive.namelist()


def _arrays(path: Path) -> Any:
    try:
        arrays = array_files.read(path)
    except ValueError as error:
        if "allow_pickle" not in str(error) and "Python objects" not in str(error):
            raise
        raise InputError(f"{path} holds Python objects, which could run code.", _SAVE) from error
    by_position = [f"arr_{index}" for index in range(len(arrays))]
    if arrays.keys() == set(by_position):
        return tuple(arrays[name] for name in by_position)
    return arrays


class _SavedRecord:
    """Stands in for a dataclass or a named tuple, so that the file calls none of their methods."""

    kind: Any
    values: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *values: Any) -> Self:
        record = super().__new__(cls)
        record.values = values
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def built(self) -> Any:
        if issubclass(self.kind, tuple):
            return tuple.__new__(self.kind, _with_records_built(self.values))
        # A class with slots saves a pair of dicts, or a list of its fields if it is frozen too.
        state = self.state or {}
        if isinstance(state, tuple):
            state = {**(state[0] or {}), **state[1]}
        elif isinstance(state, list):
            names = [field.name for field in dataclasses.fields(self.kind)]
            state = dict(zip(names, state, strict=True))
        record = SimpleNamespace() if self.kind is SimpleNamespace else object.__new__(self.kind)
        for name, value in state.items():
            object.__setattr__(record, name, _with_records_built(value))
        return record


def _with_records_built(value: Any) -> Any:
    if isinstance(value, _SavedRecord):
        return value.built()
    if type(value) in (dict, OrderedDict):
        return type(value)({key: _with_records_built(item) for key, item in value.items()})
    if type(value) in (list, tuple):
        return type(value)(map(_with_records_built, value))
    return value


def _class(path: Path, qualified_name: str, code: Sequence[ModuleType]) -> Any:
    """What the file gets for a name that torch does not allow. No module is imported for it."""
    if function := unpickle.numpy_function(qualified_name):
        return function
    is_namespace = qualified_name == "types.SimpleNamespace"
    kind = (
        SimpleNamespace if is_namespace else unpickle.find_in_code(qualified_name, code, _is_record)
    )
    if kind is None:
        raise InputError(
            f"{path} needs {qualified_name} to load, and that could run code.",
            "Save only tensors and plain values, in dicts, lists, tuples, or dataclasses and named "
            "tuples of the model's own files.",
        )
    return type("_SavedRecord", (_SavedRecord,), {"kind": kind})


def _is_record(value: Any) -> bool:
    if not isinstance(value, type) or issubclass(value, dict):
        return False
    is_named_tuple = issubclass(value, tuple) and hasattr(value, "_fields")
    return is_named_tuple or dataclasses.is_dataclass(value)
