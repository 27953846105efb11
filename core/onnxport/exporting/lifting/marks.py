"""The two operators with which a trace shows a region, and leaves what Python did beside it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from onnxport._torch import tracer
from onnxport._torch.dispatch import unobserved
from onnxport._torch.tracer import untraced
from onnxport.exporting.lifting.run import current
from onnxport.graph.marks import Mark

_library = torch.library.Library("onnxport", "FRAGMENT")
# The serial number keeps an exporter from merging two marks that look alike.
_library.define("marked(Tensor value, Tensor[] sources, str mark, int serial) -> Tensor")
_library.define("become(Tensor(a!) target, Tensor source) -> Tensor(a!)")
_library.impl("marked", lambda value, *_: value.clone(), "CPU")
_library.impl("become", lambda target, source: target.copy_(source), "CPU")

become = torch.ops.onnxport.become.default
"""Writes a tensor in place. In the graph it is the source from then on, and no copy is made."""


def marked(value: Tensor | int, sources: Sequence[Tensor], mark: Mark) -> Tensor:
    """Return a tensor with this value, which the graph computes from `sources` as `mark` says."""
    with aside():
        constant = torch.as_tensor(value).detach().clone()
        typed = replace(mark, dtype=str(constant.dtype).removeprefix("torch."), rank=constant.dim())
    tracer.current().take_for_input(constant)
    return torch.ops.onnxport.marked.default(
        constant, list(sources), typed.text, next(current().serials)
    )


@contextmanager
def aside() -> Iterator[None]:
    """Inside, sizes and values are real, and neither a trace nor the analysis sees a call."""
    with untraced(), unobserved():
        yield
