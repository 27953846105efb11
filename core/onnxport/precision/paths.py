"""Brings the paths of a model that branches into the gate."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnxport._support import context
from onnxport.precision.half import LARGEST
from onnxport.precision.size_probes import SizeProbes
from onnxport.probing.probes import Probe
from onnxport.verifying.check import CheckedPath

_PROBES_PER_PATH = 2


def with_each_path(sized: SizeProbes, paths: Sequence[CheckedPath], is_fp16: bool) -> SizeProbes:
    """Such probes are unlike real data. So for int8 only a failure, a shape or a NaN counts."""
    if len(paths) < 2:
        return sized
    context.caveat(
        "The gate's figures hold for the paths that its inputs take. Give --samples for each "
        "path that matters."
    )
    rare = [path.probes for path in paths if not any(p in sized.noise for p in path.probes)]
    groups = [list(filter(_fits_fp16, probes))[:_PROBES_PER_PATH] for probes in rare]
    if is_fp16:
        return replace(sized, by_size=[*sized.by_size, *filter(None, groups)])
    return replace(sized, noise=[*sized.noise, *(probe for group in groups for probe in group)])


def _fits_fp16(probe: Probe) -> bool:
    arrays = (*probe.feed, *probe.expected)
    return all((np.abs(array) <= LARGEST).all() for array in arrays if array.dtype.kind == "f")
