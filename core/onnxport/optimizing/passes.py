"""Runs each optimizer pass in a child process, and drops one that misbehaves."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

from onnxport._support import context
from onnxport.graph import interface, store
from onnxport.optimizing import child

PASSES = {name: f"{child.WORKER}:{name}" for name in ("onnxsim", "onnxoptimizer")}


def optimize(source: Path, skip: Collection[str], forbidden: Collection[str]) -> dict[str, Path]:
    """The light model after each pass that worked, in order. `source` stays as it is."""
    done: dict[str, Path] = {}
    for name, function in PASSES.items():
        if name in skip:
            continue
        context.progress(f"Optimizing with {name}")
        destination = source.with_stem(f"{source.stem}-{name}")
        with child.ready() as worker:
            problem = worker.run(function, source, destination)
        if problem := problem or _harm(source, destination, forbidden):
            dropped(name, problem)
        else:
            source = done[name] = destination
    return done


def dropped(name: str, problem: str) -> None:
    context.notice(f"Left out the optimizer {name}: it {problem}.")


def _harm(source: Path, result: Path, forbidden: Collection[str]) -> str | None:
    before, after = store.load(source, weights=False), store.load(result, weights=False)
    if store.weight(after) > 1.25 * store.weight(before) + 2**20:
        return "made the file much larger"
    try:
        interface.require_free_axes(interface.inputs_of(after), interface.inputs_of(before))
    except interface.FrozenAxis as frozen:
        return f"froze the axis {frozen.axis}"
    if store.opset_of(after) != store.opset_of(before):
        return "changed the opset"
    if [value.name for value in after.graph.output] != [v.name for v in before.graph.output]:
        return "changed the outputs"
    known = {(node.domain, node.op_type) for node in store.nodes(before)}
    for node in store.nodes(after):
        if (node.domain or node.op_type in forbidden) and (node.domain, node.op_type) not in known:
            return f"brought in the operator {node.op_type}"
    return None
