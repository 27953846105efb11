"""Reads the weights of a TorchScript archive without its code, and without `torch.jit`.

`torch.jit.load` runs each module's `__setstate__`, which can write files. The archive's `data.pkl`
holds the tree of modules with their tensors, so it is read here into plain records.
"""

from __future__ import annotations

import ast
import io
import pickletools
import re
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import MappingProxyType
from typing import Any

import torch

from onnxport._torch.archives import TorchScriptUnpickler
from onnxport.building.weights.file import CheckpointFile
from onnxport.building.weights.unpickle import Skipped, could_run_code

_STORAGE_DTYPES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "ComplexFloatStorage": torch.complex64,
    "ComplexDoubleStorage": torch.complex128,
}
_USUAL_GLOBALS = re.compile(
    r"__torch__\S* \S+"  # the archive's own classes
    r"|torch (\w+Storage|device|Size|Tensor|per_\w+|strided|sparse_\w+)"
    r"|torch\._(utils|tensor) _rebuild_\w+"
    r"|torch\.jit\._pickle \w+"
    r"|collections OrderedDict|builtins complex"
)


class SavedModule:
    """One module of a TorchScript archive, as plain data."""

    parameter_names: tuple[str, ...] = ()
    buffer_names: tuple[str, ...] = ()
    has_custom_state = False
    """Whether it has a `__setstate__`, without which its `state` has no known meaning."""
    has_submodules = False
    constants: Mapping[str, Any] = MappingProxyType({})
    """The attributes that stand in its source as literals, such as a layer's sizes."""
    state: Any = None
    """Its attributes by name."""

    def __setstate__(self, state: Any) -> None:
        self.state = state


def refuse_foreign_globals(file: CheckpointFile) -> None:
    """Raise if a pickle in the archive names anything that TorchScript itself does not write."""
    with zipfile.ZipFile(file.rewound()) as archive:
        for name in archive.namelist():
            if name.partition("/")[2] not in ("data.pkl", "constants.pkl"):
                continue
            for opcode, argument, _ in pickletools.genops(archive.read(name)):
                is_global = opcode.name in ("GLOBAL", "INST", "STACK_GLOBAL")
                if is_global and not _USUAL_GLOBALS.fullmatch(argument or ""):
                    raise could_run_code(file.path, (argument or "a class").replace(" ", "."))


def read_modules(file: CheckpointFile) -> Any:
    """Read a TorchScript archive without its code, and return the root `SavedModule`.

    `torch.jit.load` runs each module's `__setstate__`, which can write files. The archive's
    `data.pkl` holds the tree of modules with their tensors, so that is read into plain records.
    """
    with zipfile.ZipFile(file.rewound()) as archive:
        return _Reader(archive).load()


class _Reader(TorchScriptUnpickler):
    """Unpickles `data.pkl` without imports. Each name gets an object that can only hold data."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._folder = archive.namelist()[0].partition("/")[0]
        self._storages: dict[str, torch.Tensor] = {}
        super().__init__(io.BytesIO(self._member("data.pkl")))

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "__torch__" and (found := self._module_class(module, name)):
            return found
        if module == "torch" and name in _STORAGE_DTYPES:
            return _STORAGE_DTYPES[name]
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return _tensor_builder()
        if module == "torch.jit._pickle":  # These only give a list or a dict its element type.
            return lambda value, *type_tag: value
        # A pickle can set attributes on what it is given, so it gets a class of its own.
        return type(name, (Skipped,), {})

    def persistent_load(self, saved: Any) -> Any:
        _, dtype, key, *_ = saved
        if not isinstance(dtype, torch.dtype):  # quantized, which no state dict can take
            return None
        if key not in self._storages:
            data = bytearray(self._member(f"data/{key}"))
            flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
            self._storages[key] = flat
        return self._storages[key]

    def _member(self, name: str) -> bytes:
        return self._archive.read(f"{self._folder}/{name}")

    def _module_class(self, module: str, name: str) -> type[SavedModule] | None:
        """Make a record class for a module of the archive, from its source.

        The pickle does not say which tensors are parameters or buffers. The source does.
        """
        try:
            source = self._member(f"code/{module.replace('.', '/')}.py").decode()
        except KeyError:
            return None
        found = re.search(rf"^class {re.escape(name)}\(Module\):\n((?: .*\n)*)", source, re.M)
        if not found:
            return None
        declared = dict(re.findall(r"^  __(parameters|buffers)__ = (\[.*\])$", found[1], re.M))
        attributes = {
            "parameter_names": tuple(ast.literal_eval(declared.get("parameters", "[]"))),
            "buffer_names": tuple(ast.literal_eval(declared.get("buffers", "[]"))),
            "constants": _constants(found[1]),
            "has_custom_state": "  def __setstate__(" in found[1],
            "has_submodules": bool(re.search(r"^  \S+ [:=] __torch__", found[1], re.M)),
        }
        return type(name, (SavedModule,), attributes)


def _constants(class_source: str) -> dict[str, Any]:
    constants = {}
    for name, text in re.findall(r"^  (\w+) : Final\[.*\] = (.*)$", class_source, re.M):
        with suppress(ValueError, SyntaxError):
            constants[name] = ast.literal_eval(text)
    return constants


def _tensor_builder() -> Callable[..., Any]:
    def build(flat: Any, offset: int, size: Any, stride: Any, needs_grad: bool, *_: Any) -> Any:
        if flat is None:
            return None
        return flat.as_strided(size, stride, offset).requires_grad_(needs_grad)

    return build
