"""Rounds each layer for the inputs that it really gets, and measures what that costs.

The graph is run in stages, one attention or one feed-forward block at a time, on all texts. So
only one stage's weights and statistics are in memory at once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

from onnxport._support import context
from onnxport.graph import editing
from onnxport.graph.queries import (
    ancestors,
    downstream,
    inputs_of,
    name_of,
    reads_values,
    values_read,
)
from onnxport.precision.language import blocks
from onnxport.precision.language.matrices import Matrix, Quantized, matrix_of, quantize
from onnxport.precision.source import Source
from onnxport.runtimes.onnx_runtime import OnnxRuntime
from onnxport.runtimes.protocol import active
from onnxport.spec import Array

Values = dict[str, Array]


@dataclass(frozen=True)
class Rounded:
    quantized: Quantized
    damage: float
    """The mean square of the change that it alone makes to its stage's result, over that of the
    result."""


@dataclass(frozen=True)
class _Stage:
    nodes: list[ir.Node]
    results: list[str]
    """The tensors through which the later stages see its layers."""
    needed_later: set[str]


def round_layers(
    source: Source,
    layers: Mapping[Matrix, ir.Node],
    bits: int,
    feeds: Sequence[Values],
    runtime: OnnxRuntime,
) -> dict[Matrix, Rounded]:
    """Round each matrix, which that one node of the main graph reads."""
    graph, done = source.model.graph, {}
    states, stages = [dict(feed) for feed in feeds], _stages(graph, set(layers.values()))
    for number, stage in enumerate(stages, 1):
        context.progress(f"Rounding to {bits} bits ({number} of {len(stages)})")
        own = {matrix: node for matrix, node in layers.items() if node in stage.nodes}
        sources = {matrix: name_of(inputs_of(node)[0]) for matrix, node in own.items()}
        made = {name_of(value) for node in stage.nodes for value in node.outputs}
        wanted = sorted(made & {*stage.needed_later, *stage.results, *sources.values()})
        first, sums = dict(states[0]), {sources[m]: blocks.Products(m.columns) for m in own}
        with _running(source, _part(source, stage, first, wanted), runtime) as run:
            for state in states:
                state |= run(state)
                for name, total in sums.items():
                    total.add(state[name])
                if state is states[0]:
                    exact = {name: state[name] for name in stage.results}
                for name in state.keys() - stage.needed_later:
                    del state[name]
        for matrix in own:
            rounded = blocks.least_harmful(matrix.read(graph), bits, sums[sources[matrix]])
            quantized = Quantized.kept_by(source, bits, rounded)
            quantize(changed := _part(source, stage, first, stage.results), {matrix: quantized})
            with _running(source, changed, runtime) as run:
                done[matrix] = Rounded(quantized, _relative_change(exact, run(first)))
    return done


def _stages(graph: ir.Graph, layers: set[ir.Node]) -> list[_Stage]:
    """Cut the graph where fewest tensors carry the layers' work on: at the residual stream."""
    weighted = [node.outputs[0] for node in graph if matrix_of(node)]
    carriers = downstream(graph, weighted, reads_values)
    nodes = ancestors(graph, graph.outputs[:1])
    last_read = {value: place for place, node in enumerate(nodes) for value in values_read(node)}
    live, after = {value for value in graph.inputs if value in last_read}, []
    for place, node in enumerate(nodes):
        live = {value for value in (*live, *node.outputs) if last_read.get(value, 0) > place}
        after.append(live)
    places = [place for place, node in enumerate(nodes) if node in layers]
    widths = [len(values & carriers) for values in after]
    narrowest, stages, start = min(widths[places[0] : -1], default=0), [], 0
    for place in range(len(nodes)):
        is_end = place == len(nodes) - 1
        if (widths[place] <= narrowest or is_end) and any(start <= p <= place for p in places):
            results = graph.outputs[:1] if is_end else after[place] & carriers
            made = {value for node in nodes[start : place + 1] for value in node.outputs}
            names = sorted(name_of(value) for value in results if value in made)
            stages.append(_Stage(nodes[start : place + 1], names, set(map(name_of, after[place]))))
            start = place + 1
    return stages


def _part(source: Source, stage: _Stage, known: Values, outputs: Sequence[str]) -> ir.Model:
    read = {name_of(value) for node in stage.nodes for value in values_read(node)}
    inputs = [
        onnx.helper.make_tensor_value_info(
            name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), None
        )
        for name, array in known.items()
        if name in read
    ]
    results = [onnx.ValueInfoProto(name=name) for name in outputs]
    proto = editing.part_as_proto(source.model, stage.nodes, inputs, results)
    return editing.from_proto(proto, source.folder)


@contextmanager
def _running(
    source: Source, model: ir.Model, runtime: OnnxRuntime
) -> Iterator[Callable[[Values], Values]]:
    inputs, outputs = (
        [name_of(v) for v in side] for side in (model.graph.inputs, model.graph.outputs)
    )
    with active(runtime, editing.save(model, source.folder / "stage.onnx")):
        yield lambda known: dict(
            zip(outputs, runtime.infer([known[n] for n in inputs]), strict=True)
        )


def _relative_change(exact: Values, changed: Values) -> float:
    """Each token counts alike, as it does behind a norm, though a few are far larger."""
    shares = [
        np.square(changed[name] - wanted).sum(-1) / (np.square(wanted).sum(-1) + 1e-30)
        for name, wanted in exact.items()
        if wanted.dtype.kind == "f" and wanted.size and changed[name].shape == wanted.shape
    ]
    return float(np.nan_to_num(sum(share.mean() for share in shares), nan=1.0, posinf=1.0))
