"""The optimizing stage: runs each pass in a child process, and leaves out one that misbehaves."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

import onnx

from onnxport._support import context
from onnxport.graph import interface, store
from onnxport.optimizing import tied_weights
from onnxport.optimizing.process import WORKER, run_pass, shared_process

PASSES = {name: f"{WORKER}:{name}" for name in ("onnxsim", "onnxoptimizer")}
SHARING = "sharing of tied weights"
"""No optimization, so it is not in `PASSES`. It follows each pass, which may have made copies."""
_MAX_GROWTH = 1.25
_MAX_DEPTH = 8
"""Each If inside another multiplies the time that the optimizers take."""


def optimize(source: Path, skip: Collection[str], forbidden: Collection[str]) -> dict[str, Path]:
    """Run the passes, and return the model after each one that worked. `source` stays as it is."""
    done: dict[str, Path] = {}
    may_share = SHARING not in skip and not {"Transpose", "Reshape"} & set(forbidden)
    is_too_deep = _depth(store.load(source, weights=False).graph) > _MAX_DEPTH
    for name, function in PASSES.items():
        if name in skip:
            continue
        if is_too_deep:
            report_left_out(name, "would take too long on so many nested branches")
            continue
        context.progress(f"Optimizing with {name}")
        destination = source.with_stem(f"{source.stem}-{name}")
        with shared_process() as process:
            problem = run_pass(process, function, source, destination)
        if may_share and not problem:
            tied_weights.share(destination, destination)
        if problem := problem or _damage(source, destination, forbidden):
            report_left_out(name, problem)
        else:
            source = done[name] = destination
    shared = source.with_stem(f"{source.stem}-shared")
    if may_share and not done and tied_weights.share(source, shared):
        done[SHARING] = shared
    return done


def _depth(graph: onnx.GraphProto) -> int:
    bodies = (a.g for node in graph.node for a in node.attribute if a.HasField("g"))
    return max((1 + _depth(body) for body in bodies), default=0)


def report_left_out(name: str, problem: str) -> None:
    context.notice(f"Left out the optimizer {name}: it {problem}.")


def _damage(source: Path, result: Path, forbidden: Collection[str]) -> str | None:
    """Say what a pass made worse, as far as that shows without running the file."""
    before, after = store.load(source, weights=False), store.load(result, weights=False)
    if store.total_bytes(after) > _MAX_GROWTH * store.total_bytes(before) + 2**20:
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
            return f"added the operator {node.op_type}"
    return None
