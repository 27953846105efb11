"""What a plugin implements to add a runtime to `--target`, and how one is found by its name."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping, Sequence
from importlib.metadata import entry_points
from pathlib import Path
from typing import ClassVar, Literal

from onnxport.errors import InputError, brief, did_you_mean
from onnxport.spec import Array

Int8Scheme = Literal["any", "static", "symmetric"]
_ENTRY_POINTS = "onnxport.targets"


class TargetRuntime:
    """A runtime that files are checked on. Name a subclass in the entry points `onnxport.targets`.

    It is made and used in a child process, so its library may crash, and should be imported in
    `start`. Whatever `activate` or `infer` raises is reported as a finding about the file.
    """

    TAKES_VERSION: ClassVar[bool] = False
    """Whether it can be asked for as NAME==VERSION."""
    INT8: ClassVar[Int8Scheme] = "any"
    """"static" if it lacks dynamic int8 or is slow at it, "symmetric" if zero points must be 0."""

    version: str = ""
    """What follows `==`."""
    threads: int = 0
    """0 leaves the number to the runtime."""
    default_precision: str = ""
    """Set this in `start`, such as to "bf16", if the runtime computes in that unless it is told."""
    at_default_precision: bool = False
    """Unless this is true, `activate` must make the runtime compute in float32."""
    why_not_run: str = ""
    """Set this in `start` if `activate` can only look at a file here. Then nothing is run."""

    def start(self) -> str:
        """Return the runtime's name, version and device.

        If it is missing, raise an `InputError` whose `fix` is the line that installs it.
        """
        raise NotImplementedError

    def activate(self, path: Path) -> None:
        """Load an ONNX file."""
        raise NotImplementedError

    def infer(self, inputs: Mapping[str, Array], outputs: Sequence[str]) -> Sequence[Array]:
        """Run the loaded file, and return the values of these outputs."""
        raise NotImplementedError

    def deactivate(self) -> None:
        """Free what `activate` took."""

    def time_call(self, inputs: Mapping[str, Array], outputs: Sequence[str]) -> float:
        """Return the seconds that one `infer` takes.

        Override it to leave out work that is not the runtime's.
        """
        started = time.perf_counter()
        self.infer(inputs, outputs)
        return time.perf_counter() - started


def installed_targets() -> list[str]:
    return sorted(entry_points(group=_ENTRY_POINTS).names)


def parse_target(text: str) -> tuple[str, str]:
    """Return the name and the version in NAME or NAME==VERSION. This imports no target."""
    name, equals, version = (part.strip() for part in text.partition("=="))
    if equals and not re.fullmatch(r"[0-9]+(\.[0-9]+){1,2}", version):
        raise InputError(f"--target {text} has no valid version.", f"Write it like {name}==1.17")
    if (name := name.lower()) not in installed_targets():
        known = ", ".join(installed_targets()) or "none"
        stem = re.split(r"[=<>~@ ]", name)[0]
        fix = f"Write a version as {stem}==1.17" if stem in installed_targets() else ""
        raise InputError(
            f"There is no target named {name}. Installed: {known}.",
            fix or did_you_mean(name, installed_targets()).strip(),
        )
    return name, version


def load_target(text: str) -> TargetRuntime:
    name, version = parse_target(text)
    entries = list(entry_points(group=_ENTRY_POINTS, name=name))
    if len({entry.value for entry in entries}) > 1:
        owners = " and ".join(entry.dist.name for entry in entries if entry.dist)
        raise InputError(
            f"{owners} both provide the target {name}.", "Remove one with pip uninstall."
        )
    try:
        target = entries[0].load()()
    except Exception as error:
        raise broken_target(name, brief(error)) from error
    if not isinstance(target, TargetRuntime):
        raise broken_target(name, "it does not extend onnxport.TargetRuntime.")
    if version and not target.TAKES_VERSION:
        raise InputError(
            f"The target {name} runs the version that is installed.",
            f"Install the one that you ship, and pass --target {name}",
        )
    target.version = version
    return target


def broken_target(name: str, why: str) -> InputError:
    return InputError(
        f"The target {name} does not start: {why}", "Install it again, or tell its author."
    )
