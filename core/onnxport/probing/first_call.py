"""The answers of a model that keeps what it worked out on its first call.

Each probe is the model's first call. But torchvision's R-CNNs infer their strides from the first
image, and get them wrong if that is a thin strip. A file cannot do that, and has the example's. So
far from the example's size, it may agree with the model as it runs once it has seen the example.
Near that size it may not, since then what the model keeps depends on ordinary sizes.
"""

from __future__ import annotations

from dataclasses import replace

from onnxport.building.model.snapshot import Snapshot
from onnxport.probing.probes import Probe, ProbeSet

_NEAR = 2
"""Sizes within this factor of the example's are ordinary."""


def after_the_example(probes: ProbeSet, probe: Probe) -> ProbeSet | None:
    """A set of one probe: the same inputs, as the model's second call. None if that is moot."""
    model = probes.model
    if all(size // _NEAR <= probe.sizes[n] <= size * _NEAR for n, size in model.sizes.items()):
        return None
    try:
        probes.run(probes.first.feed)
        if not model.snapshot.changed():
            return None
        used = ProbeSet(replace(model, snapshot=Snapshot(model.program.model)), probes.store)
        return used if used.add(probe.kind, probe.label, probe.sizes, probe.feed) else None
    finally:
        model.snapshot.restore()
