"""The answers of a model that keeps what it worked out on its first call.

Each probe is the model's first call. But torchvision's R-CNNs infer their strides from the first
image, and get them wrong if that is a thin strip. A file cannot do that, and has the example's. So
far from the example's size, it may agree with the model as it runs once it has seen the example.
Near that size it may not, since then what the model keeps depends on ordinary sizes.
"""

from __future__ import annotations

from dataclasses import replace

from onnxport.building.model.snapshot import Snapshot
from onnxport.comparing.compare import Comparison
from onnxport.errors import Suggestion, VerificationError, listing
from onnxport.probing.prober import Probe, Prober

_NEAR = 2
"""Sizes within this factor of the example's are ordinary."""


def after_the_example(prober: Prober, probe: Probe) -> Prober | None:
    """Make a prober whose one probe has these inputs as a second call, if that counts."""
    if _is_ordinary(prober, probe):
        return None
    # What only some sizes change is a switch of mode, as BigBird's to full attention on a short
    # text. The model has worked nothing out, and its first answer is the right one.
    if not _changed_by(prober, prober.first) <= _changed_by(prober, probe):
        return None
    used = _after_one_call(prober)
    return used if used and _repeat(probe, used, prober) else None


def require_no_size_kept(prober: Prober, comparison: Comparison, kept: list[str]) -> None:
    """Refuse a model whose answer at an ordinary size depends on the size of its first input.

    `kept` are the attributes that a call changes.
    """
    model = prober.model
    if not (kept and model.sizes and (used := _after_one_call(prober))):
        return
    ordinary = [probe for probe in prober.usual if _is_ordinary(prober, probe)]
    for name in model.sizes:
        along = [p for p in ordinary if p.sizes | {name: model.sizes[name]} == model.sizes]
        along.sort(key=lambda probe: probe.sizes[name])
        # A cache that only grows is made anew for a larger size, and kept for a smaller one.
        for probe in (along[-1], along[0]):
            again = _repeat(probe, used, prober)
            if again and not comparison.judge(probe.expected, again.expected).passed:
                others = [other for other in model.sizes if other != name]
                raise VerificationError(
                    f"The model keeps state between calls: at {name}={probe.sizes[name]} its "
                    "outputs depend on the size of its first input. "
                    f"A call changes: {listing(kept)}.",
                    "A file has no memory. Work that out anew on each call.",
                    suggestions=[Suggestion("Or pass", {"static": True, "dynamic": others})],
                )


def _is_ordinary(prober: Prober, probe: Probe) -> bool:
    example = prober.model.sizes
    return all(size // _NEAR <= probe.sizes[n] <= size * _NEAR for n, size in example.items())


def _changed_by(prober: Prober, probe: Probe) -> set[str]:
    try:
        prober.run(probe.feed)
        return set(prober.model.snapshot.changed())
    finally:
        prober.model.snapshot.restore()


def _after_one_call(prober: Prober) -> Prober | None:
    """Return a prober of the model as a call on the example leaves it, if that changes it."""
    model = prober.model
    try:
        prober.run(prober.first.feed)
        if not model.snapshot.changed():
            return None
        return Prober(replace(model, snapshot=Snapshot(model.program.model)), prober.store)
    finally:
        model.snapshot.restore()


def _repeat(probe: Probe, used: Prober, fresh: Prober) -> Probe | None:
    """Run the `used` model on a probe's inputs, and then make it the `fresh` one again."""
    try:
        return used.add(probe.kind, probe.label, probe.sizes, probe.feed)
    finally:
        fresh.model.snapshot.restore()
