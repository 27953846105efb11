"""ONNX Runtime behind the runtime protocol."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx
import onnxruntime

from onnxport._runner import providers
from onnxport.errors import InputError
from onnxport.options import Options
from onnxport.runtimes.child import ChildSession
from onnxport.runtimes.installation import rival_runtimes
from onnxport.runtimes.protocol import CannotLoad, active
from onnxport.runtimes.session import Session, Settings
from onnxport.spec import Array

_ONE_NODE = '<ir_version: 7, opset_import: ["": 13]> g (float[2] x) => (float[2] y) {y = Relu(x)}'


@dataclass
class OnnxRuntime(Settings):
    is_isolated: bool = True
    """Whether it runs in a child process. Only graphs that onnxport built itself do without."""
    _session: Session | ChildSession | None = field(default=None, init=False, repr=False)

    @classmethod
    def from_options(cls, options: Options, optimizes: bool = True) -> OnnxRuntime:
        """Make the runtime that the options ask for.

        It gets as many threads as torch has, so that one setting limits both.
        """
        torch = sys.modules.get("torch")
        threads = torch.get_num_threads() if torch else 0
        return cls(provider_named(options.provider), options.custom_ops, threads, optimizes)

    @property
    def description(self) -> str:
        where = "the CPU" if self.is_on_cpu else self.provider
        return f"ONNX Runtime {onnxruntime.__version__} on {where}"

    def require_start(self) -> None:
        """Raise `InputError` before the export if the provider or a library is unusable."""
        if self.is_on_cpu and not self.custom_ops:
            return
        try:
            with active(self, onnx.parser.parse_model(_ONE_NODE).SerializeToString()):
                pass
        except CannotLoad as error:
            raise InputError(error.message, "Check --provider and --custom-ops.") from error

    def activate(self, model: Path | bytes) -> None:
        # The child has another working directory.
        libraries = [library.absolute() for library in self.custom_ops]
        settings = Settings(
            self.provider, libraries, self.threads, self.optimizes, self.keeps_memory, self.spins
        )
        kind = ChildSession if self.is_isolated else Session
        try:
            self._session = kind(settings, model if isinstance(model, bytes) else model.absolute())
        except InputError as error:
            error.fix = rival_runtimes() or error.fix
            raise

    def infer(self, inputs: Sequence[Array]) -> list[Array]:
        return self._active.infer(inputs)

    def time_calls(self, inputs: Sequence[Array], seconds: float, fewest: int) -> list[float]:
        return self._active.time_calls(inputs, seconds, fewest)

    def output_shapes(self) -> list[list[int | str | None]]:
        return self._active.output_shapes()

    @property
    def session(self) -> Any:
        """ONNX Runtime's own session, or None if that is in a child process."""
        return self._active.native if isinstance(self._active, Session) else None

    def deactivate(self) -> None:
        session, self._session = self._session, None
        if session:
            session.close()

    @property
    def _active(self) -> Session | ChildSession:
        assert self._session is not None
        return self._session


def provider_named(name: str) -> str:
    """Return the full name of an execution provider, or raise if it is not available."""
    try:
        return providers.full_name(name)
    except providers.ProviderError as error:
        raise InputError(error.cause, rival_runtimes() or error.cure) from error
