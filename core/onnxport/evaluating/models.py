"""The models that are evaluated: ONNX files with their own steps, or with those of another."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxport._runner import network, parts, pipeline, session
from onnxport._runner.steps.generation import Generate
from onnxport._runner.steps.inference import Run
from onnxport._support import context
from onnxport._support.files.labels import for_classes
from onnxport.errors import InputError, listing
from onnxport.evaluating import classes
from onnxport.graph import metadata, opening, store
from onnxport.spec import Array

_TOKEN_INPUTS = {"input_ids": "values", **{n: n for n in ("attention_mask", "token_type_ids")}}


@dataclass(frozen=True)
class Model:
    name: str
    size_bytes: int
    calls: network.Network
    steps: pipeline.Pipeline | None
    metadata: Mapping[str, Any]
    reset: Callable[[], None] | None = None
    """Called after each call, for a model that keeps state."""
    lender: str = ""
    """The name of the model whose steps it takes, if it has none."""


def from_file(path: Path, provider: str, threads: int) -> Model:
    """Open a file, or a folder of parts."""
    context.progress(f"Loading {path}")
    files = list(parts.files_in(path).values()) if parts.folder_of(path) else [path]
    size, calls = 0, None
    for file in files:
        context.file_read(file)
        model = opening.open_file(file)
        size, steps = size + store.size_of(file, model), metadata.recorded_steps(model)
        del model
        opened = session.open_file(file, [provider], threads, batch=1)
        calls = replace(opened.network, upstream=calls)
    assert calls is not None
    if not calls.inputs:
        raise InputError(f"{path} has no inputs.")
    generates = steps.inference if steps and isinstance(steps.inference, Generate) else None
    if generates and generates.start and len(files) == 1:
        raise InputError(f"{path} needs its encoder.", "Name the folder that holds both.")
    if len(files) > 1 and not generates:
        raise InputError(f"No steps join the parts of {path}.", f"Name one, such as {files[-1]}.")
    for sentence in filter(None, (s.warning for s in (steps.steps if steps else ()))):
        if not sentence.startswith("Without --candidate-labels"):
            context.notice(f"{path}: {sentence}")
    return Model(str(path), size, calls, steps, opened.metadata)


def with_steps(models: Sequence[Model]) -> list[Model]:
    """Give each that has no steps those of the first other one whose network is like its own."""
    lenders = [one for one in models if one.steps]
    if not lenders:
        # Arrays need no steps, but their labels and their inputs' order are still the first's.
        lenders = [one for one in models if classes.names_in(one.metadata)][:1]
    return [one if one in lenders or not lenders else _borrowing(one, lenders) for one in models]


def _borrowing(own: Model, lenders: Sequence[Model]) -> Model:
    misfits = []
    for lender in lenders:
        try:
            steps, calls = _fitted(own.calls, lender)
        except _Misfit as misfit:
            misfits.append(f"It does not fit those of {lender.name}: {misfit}.")
            continue
        context.notice(f"{own.name} takes the {'steps' if steps else 'labels'} of {lender.name}.")
        return replace(own, calls=calls, steps=steps, metadata=lender.metadata, lender=lender.name)
    raise InputError(
        "\n".join([f"{own.name} has no steps.", *misfits]),
        "Also name a file that onnxport made of the same model, with the same inputs and outputs.",
    )


class _Misfit(Exception):
    pass


def _fitted(
    own: network.Network, lender: Model
) -> tuple[pipeline.Pipeline | None, network.Network]:
    """Return the lender's steps, and the network with its tensors in the order that they expect."""
    steps, theirs = lender.steps, lender.calls
    if steps and isinstance(steps.inference, Generate):
        if theirs.upstream or own.inputs[0].name != theirs.inputs[0].name:
            raise _Misfit(f"it is no decoder that takes {listing(t.name for t in theirs.inputs)}")
        return steps, own  # The step finds the inputs and the cache by their names.
    lengths = [calls.inputs[0].shape[1:2] for calls in (own, theirs)]
    is_fixed = [any(isinstance(size, int) for size in length) for length in lengths]
    if steps and steps.takes_text and is_fixed == [True, False]:
        # Which token a model expects as padding is not in the steps.
        raise _Misfit(f"it takes only texts of {lengths[0][0]} tokens, and they do not pad")
    names = [tensor.name for tensor in own.inputs]
    run = steps.inference if steps and steps.takes_text else None
    if steps and isinstance(run, Run) and type(run) is Run and {*names} <= {*_TOKEN_INPUTS}:
        inputs: Any = [_TOKEN_INPUTS[name] for name in names]
        steps, fed = steps.calling(replace(run, inputs=inputs)), list(range(len(names)))
    else:
        fed = _places(own.inputs, theirs.inputs, "takes")
        if len(fed) != len(own.inputs):
            raise _Misfit(f"it takes {_in_words(own.inputs)}, and they give {len(fed)} inputs")
    read, feed_order = _places(own.outputs, theirs.outputs, "returns"), np.argsort(fed).tolist()

    def infer(feed: Sequence[Array]) -> list[Array]:
        results = own.infer([feed[n] for n in feed_order])
        return [results[n] for n in read]

    tensors = [own.inputs[n] for n in fed], [own.outputs[n] for n in read]
    return steps, replace(own, inputs=tensors[0], outputs=tensors[1], infer=infer, session=None)


def _places(
    own: Sequence[network.Tensor], wanted: Sequence[network.Tensor], verb: str
) -> list[int]:
    """Return where each wanted tensor is among these: by name, or else in order."""
    names = [tensor.name for tensor in own]
    is_named = all(tensor.name in names for tensor in wanted)
    places = [names.index(t.name) for t in wanted] if is_named else list(range(len(wanted)))
    is_moved = any(
        t.name in names and names.index(t.name) != n for n, t in zip(places, wanted, strict=True)
    )
    if (
        is_moved
        or len(own) < len(wanted)
        or not all(_is_like(own[n], tensor) for n, tensor in zip(places, wanted, strict=True))
    ):
        raise _Misfit(f"it {verb} {_in_words(own)}, in place of {_in_words(wanted)}")
    return places


def _is_like(one: network.Tensor, other: network.Tensor) -> bool:
    """Compare what both declare, but for the batch and the width of the numbers."""
    kinds = {tensor.dtype.rstrip("0123456789") for tensor in (one, other) if tensor.dtype}
    if not (one.shape and other.shape):
        return len(kinds) < 2
    return (
        len(kinds) < 2
        and len(one.shape) == len(other.shape)
        and all(
            a == b or not (isinstance(a, int) and isinstance(b, int))
            for a, b in zip(one.shape[1:], other.shape[1:], strict=True)
        )
    )


def _in_words(tensors: Sequence[network.Tensor]) -> str:
    return listing(f"{t.name} {t.dtype} [{', '.join(map(str, t.shape))}]" for t in tensors)


def with_labels(own: Model, given: Sequence[str] | Mapping[int, str]) -> Model:
    """Return it with these names for its classes, in place of any that it has."""
    steps = list(own.steps.steps) if own.steps else []
    last: Any = steps[-1] if steps else None
    count = len(getattr(last, "labels", ()) or classes.names_in(own.metadata))
    names = for_classes(
        given, count or (max(given) + 1 if isinstance(given, Mapping) else len(given))
    )
    if hasattr(last, "labels"):
        own = replace(own, steps=pipeline.Pipeline([*steps[:-1], replace(last, labels=names)]))
    return replace(own, metadata={**own.metadata, "labels": names})
