"""What a plugin implements to add a runtime to `--target`."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar, Literal

from onnxport.spec import Array

Int8Scheme = Literal["any", "static", "symmetric"]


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
