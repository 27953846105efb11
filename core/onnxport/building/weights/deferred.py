"""Stands in for a TorchScript or `.pt2` archive until a plugin uses it as a model.

`read_checkpoint` cannot know whether its caller wants the weights or the whole model. So it
returns an object of the expected type that holds only the weights. The first use as a model loads
the archive with torch, which runs its code, and turns the object into the real thing in place.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import nn

from onnxport._support import context
from onnxport._torch import archives
from onnxport.building.weights import pt2, torchscript, unpickle
from onnxport.building.weights.file import CheckpointFile, reading
from onnxport.building.weights.torchscript import SavedModule
from onnxport.errors import InputError


def open_torchscript(file: CheckpointFile, trusted: bool, code: Sequence[ModuleType]) -> nn.Module:
    def load() -> nn.Module:
        with reading(file):
            module = archives.load_torchscript(file.rewound(), str(file.path))
        _notice_ran_as_code(file, "TorchScript")
        return module

    if trusted and archives.can_load_torchscript():
        return load()
    torchscript.refuse_foreign_globals(file)
    return DeferredScriptModule(torchscript.read_modules(file), str(file.path), load)


def open_pt2(file: CheckpointFile, trusted: bool, code: Sequence[ModuleType]) -> Any:
    read_pickle = partial(unpickle.load, path=file.path, trusted=trusted, code=code)

    def load() -> Any:
        with reading(file):
            if not trusted:
                pt2.refuse_unguarded_members(file)
            program = archives.load_exported_program(file.rewound(), read_pickle)
        _notice_ran_as_code(file, ".pt2")
        return program

    return DeferredProgram(pt2.read_state_dict(file, read_pickle), load)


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
