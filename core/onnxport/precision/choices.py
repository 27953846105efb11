"""The ways in which a graph can be converted, and the layers that may be spared."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from onnx import TensorProto

from onnxport._support import context
from onnxport.errors import ExportError, InputError, listing
from onnxport.graph import store
from onnxport.options import Options
from onnxport.precision import half, ranges
from onnxport.precision.int8.blocks import blocks_of
from onnxport.precision.int8.dynamic import dynamic_nodes, dynamic_settings, reading_raw, weight_of
from onnxport.precision.int8.static import StaticInt8
from onnxport.precision.islands import Block, each_alone
from onnxport.precision.positions import position_nodes
from onnxport.precision.source import WEIGHTED_OPS, Layer, Setting, Source
from onnxport.probing.probes import Probe
from onnxport.runtimes.onnx_runtime import OnnxRuntime
from onnxport.runtimes.targets.process import TargetProcess


@dataclass(frozen=True)
class Choices:
    settings: list[Setting]
    """The ways to convert, fastest first."""
    blocks: list[Block]
    """What may stay in float32."""
    out_of_range: frozenset[str] = frozenset()
    """The nodes that must, since fp16 cannot hold their values."""
    positions: frozenset[str] = frozenset()
    """The nodes that must, since fp16 would round their positions or indices."""

    @property
    def layers(self) -> list[Layer]:
        return [layer for block in self.blocks for layer in block.layers]


def method_for(
    source: Source, options: Options, targets: Sequence[TargetProcess], has_samples: bool
) -> str:
    """One of "fp16", "static" and "dynamic"."""
    if not any(t.data_type == TensorProto.FLOAT and t.dims for t in store.tensors(source.model)):
        raise InputError(
            "--precision converts float32 weights, and this graph has none.",
            "Drop it, or give the model float32 weights and inputs.",
        )
    if options.precision == "fp16":
        return "fp16"
    method = options.quantization
    if method == "auto":
        is_preferred = has_samples and any(target.info.int8 == "static" for target in targets)
        is_static = options.symmetric or is_preferred or _is_convolutional(source)
        method = "static" if is_static else "dynamic"
    if method == "static" and not has_samples:
        raise InputError(
            "Static int8 needs real inputs. It fixes the range of every tensor from them, and the "
            "ranges of noise are not those of your data.",
            "Pass --samples with a few hundred, or --precision fp16, which needs none.",
        )
    return method


def choices_for(
    source: Source,
    method: str,
    calibration: Sequence[Probe],
    further: Sequence[Probe],
    unseen_columns: Sequence[bool],
    options: Options,
) -> Choices:
    """`unseen_columns` tells for each input whether it is a table whose real values are unknown."""
    if method == "fp16":
        choices = _for_fp16(source, [*calibration, *further], options)
    elif method == "dynamic":
        choices = _for_dynamic_int8(source, unseen_columns, options)
    else:
        choices = _for_static_int8(source, calibration, options)
    if not choices.blocks:
        raise ExportError(
            f"The graph has no layer that {method} int8 applies to.",
            "Try the other --quantization, or --precision fp16.",
        )
    return choices


def _for_fp16(source: Source, probes: Sequence[Probe], options: Options) -> Choices:
    runtime = OnnxRuntime.from_options(options, optimizes=False)
    seen = ranges.observe(source, [probe.feed for probe in probes], runtime)
    out_of_range = half.out_of_range(source, seen)
    positions = position_nodes(source.model.graph, seen)
    blocks = each_alone(source.layers(list(source.model.graph.node)))
    return Choices(half.settings(source, out_of_range | positions), blocks, out_of_range, positions)


def _for_dynamic_int8(source: Source, unseen_columns: Sequence[bool], options: Options) -> Choices:
    nodes = dynamic_nodes(source, is_portable=bool(options.target))
    inputs = zip(source.model.graph.input, unseen_columns, strict=False)
    raw = reading_raw(source.model.graph, {value.name for value, unseen in inputs if unseen})
    if spared := [node for node in nodes if node.name in raw]:
        why = "Only --samples show whether one scale suits all the columns of the input."
        nodes = [node for node in nodes if node.name not in raw]
        if not nodes:
            raise InputError(f"Every layer reads the input itself. {why}", "Pass a few hundred.")
        names = listing([layer.name for layer in source.layers(spared)], 3)
        context.notice(f"The first layers stay in float32, and are not counted: {names}. {why}")
    sizes = {tensor.name: math.prod(tensor.dims) for tensor in source.model.graph.initializer}
    weights = {node.name: sizes[weight_of(node)] for node in nodes}
    blocks = [
        replace(block, cost=max(sum(weights[name] for name in block.layers[0].nodes), 1))
        for block in each_alone(source.layers(nodes))
    ]
    return Choices(dynamic_settings(source, nodes, raw), blocks)


def _for_static_int8(source: Source, calibration: Sequence[Probe], options: Options) -> Choices:
    feeds = [probe.feed for probe in calibration]
    runtime = OnnxRuntime.from_options(options)
    static = StaticInt8(source, feeds, runtime, options.symmetric, options.forbid_op)
    if not static.nodes:
        return Choices([], [])
    unfit = [
        node.name
        for node in store.nodes(source.model)
        if node.op_type in WEIGHTED_OPS and node.name not in static.layers
        if not static.facts.varies(node.input[1])
    ]
    if unfit:
        context.notice(
            f"Static int8 leaves these layers in float32, and does not count them: "
            f"{listing(unfit, 3)}. They are recurrent, inside a branch or of an unusual form."
        )
    layers = source.layers(static.nodes, at_most=len(static.nodes))
    blocks = blocks_of(source.model.graph, layers, static.layers, static.seen.elements)
    return Choices(static.settings(), blocks)


def _is_convolutional(source: Source) -> bool:
    """Whether at least half of the operators with weights are convolutions.

    Static quantization suits those. In attention, the ranges vary more between inputs.
    """
    graph = source.model.graph
    weights = {tensor.name for tensor in graph.initializer}
    operators = [
        n.op_type for n in graph.node if n.op_type in WEIGHTED_OPS and n.input[1] in weights
    ]
    convolutions = sum(operator.startswith("Conv") for operator in operators)
    return convolutions > 0 and 2 * convolutions >= len(operators)
