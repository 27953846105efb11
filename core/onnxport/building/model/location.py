"""Where in the user's code something happened."""

from __future__ import annotations

import linecache
import sys
import sysconfig
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from types import CodeType, FrameType

import torch
from torch import nn

_CORE = str(Path(__file__).parents[2]) + "/"
_TORCH = str(Path(torch.__file__).parent) + "/"
_LAYERS = str(Path(torch.__file__).parent / "nn" / "modules") + "/"
_STDLIB = sysconfig.get_path("stdlib")


@dataclass(frozen=True)
class Location:
    file: str
    line: int
    column: int = 0
    module: str = ""
    """The module's name in the model, and its class."""

    @property
    def short(self) -> str:
        return f"{Path(self.file).name}:{self.line}"

    def is_named_by(self, text: str) -> bool:
        """Whether FILE:LINE means this place. FILE may be any tail of the path."""
        file, _, line = text.rpartition(":")
        tail = Path(file).parts
        same_file = Path(self.file).parts[-len(tail) :] == tail or Path(file).resolve() == Path(
            self.file
        )
        return line == str(self.line) and same_file

    def __str__(self) -> str:
        inside = f", in {self.module}" if self.module else ""
        source = linecache.getline(self.file, self.line).strip()
        return f"  {self.file}:{self.line}{inside}\n    {source}".rstrip()


@cache
def is_users(file: str) -> bool:
    is_stdlib = file.startswith(_STDLIB) and "-packages" not in file
    return not (is_stdlib or file.startswith((_CORE, _TORCH, "<frozen")) or "/numpy/" in file)


def model_frames() -> list[FrameType]:
    """The frames of the running model, innermost first: the user's, or else torch's layers."""
    stack: list[FrameType] = []
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename != _CORE + "building/model/program.py":
        stack.append(frame)
        frame = frame.f_back
    return [frame for frame in stack if is_users(frame.f_code.co_filename)] or [
        frame
        for frame in stack
        if frame.f_code.co_filename.startswith(_LAYERS) and frame.f_code.co_name == "forward"
    ]


def is_inside_torch_layer() -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame and not is_users(frame.f_code.co_filename):
        if frame.f_code.co_filename.startswith(_LAYERS):
            return True
        frame = frame.f_back
    return False


def locate(frames: list[FrameType], names: dict[int, str]) -> Location:
    """`names` maps the id of each module to its name."""
    if not frames:
        return Location("<model>", 0)
    owners = (frame.f_locals.get("self") for frame in frames)
    owner = next((module for module in owners if id(module) in names), None)
    module = "" if owner is None else label(names[id(owner)], owner)
    return Location(
        frames[0].f_code.co_filename, frames[0].f_lineno, position(frames[0])[2] or 0, module
    )


def position(frame: FrameType) -> tuple[int | None, ...]:
    """The source span being run. Its bytecode offset shifts as Python specializes a function."""
    return _positions(frame.f_code)[frame.f_lasti // 2]


@lru_cache(maxsize=512)
def _positions(code: CodeType) -> list[tuple[int | None, ...]]:
    return list(code.co_positions())


def label(name: str, module: nn.Module) -> str:
    return f"{name} ({type(module).__name__})" if name else type(module).__name__


def module_names(model: nn.Module) -> dict[int, str]:
    return {id(module): name for name, module in model.named_modules()}
