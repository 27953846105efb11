"""Makes sure that a comparison with this model means something, and could fail."""

from __future__ import annotations

import time
from collections import defaultdict
from typing import Any

import numpy as np
import torch

from onnxport._support import context
from onnxport._torch.dispatch import OperatorMode
from onnxport.building.model import randomness
from onnxport.building.model.location import Location, locate, model_frames, module_names
from onnxport.building.model.snapshot import Snapshot
from onnxport.comparing.compare import Comparison
from onnxport.comparing.scale import Scale, distance, measure
from onnxport.errors import InputError, VerificationError, listing
from onnxport.probing.probes import Probe, Reference
from onnxport.spec import Array

_MORE_DRAWS = 8
_SAMPLES_HELP = "Give real inputs with --samples, or the range of their values."


def fresh_probes(reference: Reference) -> tuple[Probe, Probe]:
    sizes = reference.subject.sizes
    for _ in range(_MORE_DRAWS):
        reference.add("fresh values", sizes, reference.draw(sizes))
        if len(reference.probes) == 2:
            return reference.probes[0], reference.probes[1]
    raise InputError(
        f"The model rejects most values of its inputs: {reference.rejected[-1][1]}",
        "Give the range of the values that it takes.",
    )


def require_repeatable(reference: Reference, first: Probe, second: Probe) -> None:
    """The model, fresh from `second`, must now answer `first` as it does on a first call."""
    subject = reference.subject
    names = list(subject.program.signature.outputs.values())
    scales = [measure(pair) for pair in zip(first.expected, second.expected, strict=True)]
    comparison = Comparison(names, scales)

    def repeats(probe: Probe) -> bool:
        try:
            return comparison.judge(probe.expected, subject.run(probe.feed)).passed
        except Exception:
            return False

    with randomness.seeded(subject.options.seed + 1):
        # What a first call sets up, and the next leaves alone, is not state.
        before, after_one_call = randomness.fingerprint(), Snapshot(subject.program.model)
        is_repeatable = repeats(first)
        draws, state = randomness.fingerprint() != before, subject.snapshot.changed()
        keeps_changing = draws or bool(after_one_call.changed())
        # A model that draws numbers or counts may differ only now and then.
        deadline = time.monotonic() + 2
        for turn in range(256 if keeps_changing else 0):
            if not is_repeatable or (turn > 3 and time.monotonic() > deadline):
                break
            is_repeatable = repeats(first if turn % 2 else second)
    if is_repeatable:
        return
    if draws:
        with _Draws(module_names(subject.program.model)) as found:
            reference.run(first.feed)
        raise VerificationError(
            "The model is random: the same input gives other outputs on each call."
            + (f"\n{found.location}" if found.location else ""),
            "Switch the randomness off for inference (functional dropout needs "
            "training=self.training), or pass the noise in as an input.",
        )
    raise VerificationError(
        "The model keeps state between calls: the same input gives other outputs the next time."
        + (f" A call changes: {listing(state)}." if state else ""),
        "A file has no memory. Take the state as an input and return it as an output.",
    )


class _Draws(OperatorMode):
    def __init__(self, names: dict[int, str]) -> None:
        super().__init__()
        self.names = names
        self.location: Location | None = None

    def operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        before = torch.get_rng_state()
        result = func(*args, **kwargs)
        if self.location is None and not torch.equal(before, torch.get_rng_state()):
            self.location = locate(model_frames(), self.names)
        return result


def unused_inputs(reference: Reference, first: Probe) -> list[str]:
    """Change one input at a time. Each such change is a probe too."""
    subject, unused = reference.subject, []
    for index, name in enumerate(subject.plan.names if len(first.feed) > 1 else ()):
        for _ in range(4):
            feed = list(first.feed)
            feed[index] = reference.draw(subject.sizes)[index]
            probe = reference.add(f"other {name}", subject.sizes, tuple(feed))
            if probe and not all(map(_identical, probe.expected, first.expected)):
                if subject.plan.described.sampler:  # the mix may break what the inputs promise
                    reference.probes.remove(probe)
                break
            if probe:
                reference.probes.remove(probe)
        else:
            unused.append(name)
    if unused:
        context.notice(f"No probe showed any effect of the input {listing(unused)}.")
    return unused


def _identical(left: Array, right: Array) -> bool:
    return left.shape == right.shape and not distance(left, right).any()


def output_scales(reference: Reference) -> list[Scale]:
    """How the outputs move. One that is always empty, or all of them constant, prove nothing."""
    subject = reference.subject
    scales = _scales(reference)
    for _ in range(_MORE_DRAWS):
        if not any(scale.constant for scale in scales):
            break
        reference.add("fresh values", subject.sizes, reference.draw(subject.sizes))
        scales = _scales(reference)
    names = list(subject.program.signature.outputs.values())
    results = list(zip(*(p.expected for p in reference.probes if not p.extreme), strict=True))
    if empty := [
        n for n, arrays in zip(names, results, strict=True) if not any(map(np.size, arrays))
    ]:
        raise VerificationError(
            f"The model's output {listing(empty)} is empty on every probe, which proves nothing.",
            "Give inputs on which it finds something with --samples, or choose with --outputs.",
        )
    if all(scale.constant for scale in scales):
        if all(np.isnan(arrays[0].astype(np.float64)).all() for arrays in results):
            raise VerificationError(
                "The model returns only NaN.", f"Check its weights. {_SAMPLES_HELP}"
            )
        raise VerificationError(
            "The model ignores its input: every probe gave the same outputs, so no comparison "
            "could fail.",
            f"Check the model and its weights. {_SAMPLES_HELP}",
        )
    if constant := [name for name, scale in zip(names, scales, strict=True) if scale.constant]:
        context.notice(f"The output {listing(constant)} was the same on every probe.")
    return scales


def _scales(reference: Reference) -> list[Scale]:
    """From the probes at the traced size, or at another if only those move an output."""
    groups: dict[tuple[int, ...], list[Probe]] = defaultdict(list)
    for probe in reference.probes:
        if not probe.extreme:
            groups[tuple(probe.sizes[name] for name in reference.subject.sizes)].append(probe)
    scales = []
    for index in range(len(reference.probes[0].expected)):
        found = [measure([probe.expected[index] for probe in group]) for group in groups.values()]
        scales.append(next((scale for scale in found if not scale.constant), found[0]))
    return scales
