"""`--device`: where the model runs for the probes. Analysis and export stay on the CPU."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from onnxport.errors import InputError


def require_device(name: str) -> None:
    if name != "cpu" and (torch.device(name).index or 0) >= torch.cuda.device_count():
        why = "sees no such GPU" if torch.version.cuda else "was built without CUDA"
        raise InputError(
            f"--device {name} is not available: torch {torch.__version__} {why}.",
            "Check the driver and the build of torch, or drop --device.",
        )


@contextmanager
def moved_to(name: str, model: nn.Module) -> Iterator[None]:
    """TF32 is off inside: its ten bits of precision would hide the errors that we look for."""
    with ExitStack() as stack:
        if name != "cpu":
            model.to(name)
            backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn]
            for backend in backends:
                stack.callback(setattr, backend, "allow_tf32", backend.allow_tf32)
                backend.allow_tf32 = False
        yield
