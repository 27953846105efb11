"""Where in the user's code something happened."""

from __future__ import annotations

import linecache
import sys
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from types import CodeType, FrameType

from torch import nn

from onnxport.building.model import program
from onnxport.building.model.source_files import (
    is_own_code,
    is_torch_code,
    is_torch_layer,
    is_user_code,
)

_PROGRAM = program.Program.forward.__code__.co_filename


@dataclass(frozen=True)
class Location:
    """A line of source code, with the module that was running it."""

    file: str
    line: int
    column: int = 0
    module: str = ""
    """The module's name in the model, and its class."""
    caller: Location | None = field(default=None, compare=False)
    """For a line of an installed library: the user's own line that leads there."""

    @property
    def short(self) -> str:
        # Lifted state is read before any line of the model runs.
        return f"{Path(self.file).name}:{self.line}" if self.line else "state"

    def is_named_by(self, text: str) -> bool:
        """Return whether FILE:LINE means this place. FILE may be any tail of the path."""
        if not self.line:
            return text == self.short
        file, _, line = text.rpartition(":")
        tail = Path(file).parts
        own = Path(self.file)
        same_file = own.parts[-len(tail) :] == tail or Path(file).resolve() == own.resolve()
        return line == str(self.line) and same_file

    def __str__(self) -> str:
        inside = f", in {self.module}" if self.module else ""
        if not (self.line or self.module):
            return "  where the model's state is read"
        if is_torch_layer(self.file) or not self.line:
            # No code of the user's is running, and torch's own line would tell them nothing.
            return f"  in {self.module}" if self.module else ""
        if self.caller:
            return f"{self.caller}\n  which leads to {str(replace(self, caller=None)).lstrip()}"
        source = linecache.getline(self.file, self.line).strip()
        return f"  {self.file}:{self.line}{inside}\n    {source}".rstrip()


def model_frames() -> list[FrameType]:
    """Return the running model's frames, innermost first: the user's, or else torch's layers."""
    stack: list[FrameType] = []
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename != _PROGRAM:
        stack.append(frame)
        frame = frame.f_back
    return [frame for frame in stack if is_user_code(frame.f_code.co_filename)] or [
        frame
        for frame in stack
        if is_torch_layer(frame.f_code.co_filename) and frame.f_code.co_name == "forward"
    ]


def is_inside_torch_layer() -> bool:
    """Return whether a layer of `torch.nn` stands between the running code and the user's."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not is_user_code(file := frame.f_code.co_filename) and file != _PROGRAM:
        if is_torch_layer(file) and is_torch_code(file):
            return True
        frame = frame.f_back
    return False


def locate(frames: list[FrameType], names: dict[int, str]) -> Location:
    """Return where in the user's code the model is running.

    `frames` are those of the running model. `names` maps the id of each module to its name.
    """
    if not frames:
        return Location("<model>", 0)
    location = _place(frames[0], [*_torch_layers_called_by(frames[0]), *frames], names)
    own = [frame for frame in frames if is_own_code(frame.f_code.co_filename)]
    if own and own[0] is not frames[0]:
        return replace(location, caller=_place(own[0], own, names))
    return location


def _place(frame: FrameType, stack: list[FrameType], names: dict[int, str]) -> Location:
    """Return the line of `frame`, in the innermost module that is running in `stack`."""
    owners = (other.f_locals.get("self") for other in stack)
    owner = next((module for module in owners if id(module) in names), None)
    module = "" if owner is None else label(names[id(owner)], owner)
    return Location(frame.f_code.co_filename, frame.f_lineno, position(frame)[2] or 0, module)


def _torch_layers_called_by(caller: FrameType) -> list[FrameType]:
    """Return the running `forward` of each layer of torch below `caller`, innermost first."""
    layers = []
    frame: FrameType | None = sys._getframe(1)
    while frame and frame is not caller:
        if frame.f_code.co_name == "forward" and is_torch_layer(frame.f_code.co_filename):
            layers.append(frame)
        frame = frame.f_back
    return layers


def call_site() -> Hashable:
    """Return a key for the running call, made of the whole stack of the model's code above it."""
    return tuple((frame.f_code.co_filename, position(frame)) for frame in model_frames())


def position(frame: FrameType) -> tuple[int | None, ...]:
    """Return the source span that a frame is running.

    Its bytecode offset would not do, since that shifts as Python specializes a function.
    """
    return _positions(frame.f_code)[frame.f_lasti // 2]


@lru_cache(maxsize=512)
def _positions(code: CodeType) -> list[tuple[int | None, ...]]:
    return list(code.co_positions())


def label(name: str, module: nn.Module) -> str:
    return f"{name} ({type(module).__name__})" if name else type(module).__name__


def module_names(model: nn.Module) -> dict[int, str]:
    return {id(module): name for name, module in model.named_modules()}
