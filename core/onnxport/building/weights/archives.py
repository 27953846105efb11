"""Reads the weights of TorchScript and `.pt2` archives, and runs their code only when it is needed.

`read_checkpoint` cannot know whether its caller wants the weights or the whole model. So it
returns an object of the expected type that holds only the weights. The first use as a model loads
the archive with torch, which runs its code, and turns the object into the real thing in place.
"""

from __future__ import annotations

import ast
import io
import json
import pickletools
import re
import zipfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import MappingProxyType, ModuleType
from typing import IO, Any

import torch
from torch import nn

from onnxport._support import context
from onnxport._torch import archives
from onnxport._torch.archives import TorchScriptUnpickler
from onnxport.building.weights import unpickle
from onnxport.building.weights.checkpoint_file import CheckpointFile, reading
from onnxport.building.weights.restoring import NotNeeded
from onnxport.building.weights.unpickle import TRUST, could_run_code
from onnxport.errors import InputError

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
_Unpickle = Callable[[IO[bytes]], Any]

_PT2_DTYPES = {
    **dict(enumerate(["uint8", "int8", "int16", "int32", "int64", "float16", "float32"], 1)),
    **dict(enumerate(["float64", "complex32", "complex64", "complex128", "bool", "bfloat16"], 8)),
    **dict(enumerate(["uint16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"], 28)),
    **dict(enumerate(["float8_e5m2fnuz", "float8_e8m0fnu", "uint32", "uint64"], 32)),
}
"""The names of the dtypes, by their numbers in a `.pt2` archive."""
_MEMBERS_THAT_RUN_CODE = {
    "opaque_obj_": "a pickled Python object",
    "custom_obj_": "a pickled C++ object",
    "data/aotinductor/": "a compiled library",
}


def open_torchscript(file: CheckpointFile, trusted: bool, code: Sequence[ModuleType]) -> nn.Module:
    def load() -> nn.Module:
        with reading(file):
            module = archives.load_torchscript(file.rewound(), str(file.path))
        _notice_ran_as_code(file, "TorchScript")
        return module

    if trusted and archives.can_load_torchscript():
        return load()
    _refuse_foreign_globals(file)
    return DeferredScriptModule(_read_torchscript_modules(file), str(file.path), load)


def open_pt2(file: CheckpointFile, trusted: bool, code: Sequence[ModuleType]) -> Any:
    read_pickle = partial(unpickle.load, path=file.path, trusted=trusted, code=code)

    def load() -> Any:
        with reading(file):
            if not trusted:
                _refuse_unguarded_members(file)
            program = archives.load_exported_program(file.rewound(), read_pickle)
        _notice_ran_as_code(file, ".pt2")
        return program

    return DeferredProgram(_read_pt2_weights(file, read_pickle), load)


def load_archives_in(model: nn.Module) -> None:
    """Load the code of each TorchScript archive that is part of the model."""
    for module in list(model.modules()):
        if isinstance(module, DeferredScriptModule):
            module.load_archive()


def _notice_ran_as_code(file: CheckpointFile, kind: str) -> None:
    context.notice(f"{file.path.name} is a {kind} archive, so it ran as code.")


class DeferredScriptModule(nn.Module):
    """A tree of modules with the archive's parameters and buffers."""

    def __init__(
        self,
        saved: SavedModule,
        file_name: str,
        load: Callable[[], nn.Module],
        root: DeferredScriptModule | None = None,
    ) -> None:
        # Set through `vars`, since `__setattr__` would load the archive.
        vars(self).update(vars(nn.Module()), _file_name=file_name, _load=load, _root=root or self)
        state = {} if saved.has_custom_state else saved.state
        may_have_weights = saved.parameter_names or saved.buffer_names or saved.has_submodules
        is_complete = not (saved.has_custom_state and may_have_weights)
        vars(self).update(_is_complete=is_complete, training=state.get("training") is True)
        for name, value in state.items():
            if isinstance(value, SavedModule):
                self.add_module(name, DeferredScriptModule(value, file_name, load, root or self))
            elif isinstance(value, torch.Tensor) and name in saved.parameter_names:
                self.register_parameter(name, nn.Parameter(value, value.requires_grad))
            elif isinstance(value, torch.Tensor) and name in saved.buffer_names:
                self.register_buffer(name, value.detach())
        vars(self).update(_saved_state={**saved.constants, **state})

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        if not self._is_complete:
            raise InputError(
                f"{self._file_name} is a TorchScript archive whose weights only its own "
                "__setstate__ can unpack, and that would run code.",
                f"Save the model's state_dict() with torch.save. {unpickle.TRUST}",
            )
        return super().state_dict(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self.load_archive()
        return self.forward(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "training":
            vars(self)[name] = value
        else:  # an edit would be lost if it were made to the stand-in
            self.load_archive()
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        # The archive chooses its own attribute names, so a `hasattr` must not start its code.
        try:
            return super().__getattr__(name)
        except AttributeError:
            if _is_data(value := vars(self).get("_saved_state", {}).get(name, ...)):
                return value
            raise AttributeError(
                f"This TorchScript archive was read without its code, so it has no {name}. "
                f"{unpickle.TRUST}"
            ) from None

    def load_archive(self) -> None:
        """Turn every module of this tree into the real one."""
        root = vars(self)["_root"]
        real_modules = dict(vars(root)["_load"]().named_modules(remove_duplicate=False))
        pairs = [(part, real_modules[path]) for path, part in root.named_modules()]
        for part, real in pairs:
            # The plugin may have converted or overwritten the weights since they were read.
            tensors = [*part.named_parameters(recurse=False), *part.named_buffers(recurse=False)]
            for name, tensor in tensors:
                getattr(real, name).data = tensor.data
            real.training = part.training
        for part, real in pairs:
            _become(part, real)


class DeferredProgram(torch.export.ExportedProgram):
    """An `ExportedProgram` with the archive's weights."""

    def __init__(self, weights: dict[str, torch.Tensor], load: Callable[[], Any]) -> None:
        self._weights, self._load = weights, load

    def __getattribute__(self, name: str) -> Any:
        is_public = not name.startswith("_") and hasattr(torch.export.ExportedProgram, name)
        if is_public and name not in vars(DeferredProgram):
            real = self._load()
            real.state_dict.update(self._weights)  # the plugin may have changed them
            _become(self, real)
        return object.__getattribute__(self, name)

    @property
    def state_dict(self) -> dict[str, Any]:
        return self._weights

    @state_dict.setter
    def state_dict(self, value: dict[str, Any]) -> None:
        raise RuntimeError("The state_dict of an ExportedProgram cannot be replaced.")

    def named_parameters(self) -> Any:
        return (item for item in self._weights.items() if isinstance(item[1], nn.Parameter))

    def named_buffers(self) -> Any:
        return (item for item in self._weights.items() if not isinstance(item[1], nn.Parameter))

    def parameters(self) -> Any:
        return (tensor for _, tensor in self.named_parameters())

    def buffers(self) -> Any:
        return (tensor for _, tensor in self.named_buffers())


def _is_data(value: object) -> bool:
    """Return whether an attribute of a TorchScript module means the same without its code."""
    if isinstance(value, list | tuple):
        return all(map(_is_data, value))
    return value is None or isinstance(value, int | float | str | torch.Tensor)


def _become(stand_in: object, real: object) -> None:
    """Change an object in place, so that every reference that the plugin holds stays valid."""
    object.__setattr__(stand_in, "__dict__", vars(real))
    object.__setattr__(stand_in, "__class__", type(real))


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


def _refuse_foreign_globals(file: CheckpointFile) -> None:
    """Raise if a pickle in the archive names anything that TorchScript itself does not write."""
    with zipfile.ZipFile(file.rewound()) as archive:
        for name in archive.namelist():
            if name.partition("/")[2] not in ("data.pkl", "constants.pkl"):
                continue
            for opcode, argument, _ in pickletools.genops(archive.read(name)):
                is_global = opcode.name in ("GLOBAL", "INST", "STACK_GLOBAL")
                if is_global and not _USUAL_GLOBALS.fullmatch(argument or ""):
                    raise could_run_code(file.path, (argument or "a class").replace(" ", "."))


def _read_torchscript_modules(file: CheckpointFile) -> Any:
    """Read a TorchScript archive without its code, and return the root `SavedModule`.

    `torch.jit.load` runs each module's `__setstate__`, which can write files. The archive's
    `data.pkl` holds the tree of modules with their tensors, so that is read into plain records.
    """
    with zipfile.ZipFile(file.rewound()) as archive:
        return _TorchScriptReader(archive).load()


class _TorchScriptReader(TorchScriptUnpickler):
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
        return type(name, (NotNeeded,), {})

    def persistent_load(self, saved: Any) -> Any:
        _, dtype, key, *_ = saved
        if not isinstance(dtype, torch.dtype):  # quantized, which no state dict can take
            return None
        if key not in self._storages:
            data = bytearray(self._member(f"data/{key}"))
            self._storages[key] = _flat_tensor(data, dtype)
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


def _read_pt2_weights(file: CheckpointFile, unpickle: _Unpickle) -> dict[str, torch.Tensor]:
    """Read the weights of a `.pt2` archive without its program.

    `torch.export.load` also evaluates the program's size expressions, which are Python source, so
    it must not be used where only the weights are wanted.
    """
    with zipfile.ZipFile(file.rewound()) as archive:
        names = archive.namelist()
        folder = f"{names[0].partition('/')[0]}/data/weights/"
        # Up to torch 2.8 the weights are one pickle. Later, a JSON file lists raw tensors.
        for name in ("serialized_state_dict.pt", f"{folder}model.pt"):
            if name in names:
                pickled = archive.read(name)
                return unpickle(io.BytesIO(pickled)) if pickled else {}
        if (index := f"{folder}model_weights_config.json") not in names:
            raise InputError(
                f"{file.path} is a .pt2 archive without the weights of an exported program.",
                "Give a file written by torch.export.save, or the model's state_dict().",
            )
        entries = json.loads(archive.read(index))["config"]
        members = {entry["path_name"] for entry in entries.values()}
        data = {member: bytearray(archive.read(folder + member)) for member in members}
    return {
        name: _pt2_tensor(entry, data[entry["path_name"]], unpickle)
        for name, entry in entries.items()
    }


def _pt2_tensor(entry: dict[str, Any], data: bytearray, unpickle: _Unpickle) -> torch.Tensor:
    if entry["use_pickle"]:
        return unpickle(io.BytesIO(data))
    layout = entry["tensor_meta"]
    dtype = getattr(torch, _PT2_DTYPES[layout["dtype"]])
    tensor = _flat_tensor(data, dtype).as_strided(
        [size["as_int"] for size in layout["sizes"]],
        [stride["as_int"] for stride in layout["strides"]],
        layout["storage_offset"]["as_int"],
    )
    return torch.nn.Parameter(tensor, layout["requires_grad"]) if entry["is_param"] else tensor


def _refuse_unguarded_members(file: CheckpointFile) -> None:
    """Raise if a `.pt2` archive holds pickled objects or a compiled library.

    torch loads these members without `torch.load`, so the guard on pickles cannot see them.
    """
    with zipfile.ZipFile(file.rewound()) as archive:
        names = [name.lower().replace("\\", "/") for name in archive.namelist()]
    for marker, what in _MEMBERS_THAT_RUN_CODE.items():
        if any(marker in name.partition("/")[2] for name in names):
            raise InputError(f"{file.path} holds {what}, and loading that could run code.", TRUST)


def _flat_tensor(data: bytearray, dtype: torch.dtype) -> torch.Tensor:
    return torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
