"""The ways in which a graph can be converted, and the layers that may be spared."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import onnx_ir as ir

from onnxport._support import context
from onnxport.errors import ExportError, InputError, listing
from onnxport.graph.queries import input_of, name_of
from onnxport.precision import fp16
from onnxport.precision.decoding import decoding_nodes
from onnxport.precision.float_layers import Block, Layer, each_alone, split_into_layers
from onnxport.precision.int8.dynamic import dynamic_nodes, dynamic_settings, reading_raw, weights_of
from onnxport.precision.int8.smoothing import measure_products
from onnxport.precision.int8.static import StaticInt8
from onnxport.precision.positions import position_nodes
from onnxport.precision.source import WEIGHTED_OPS, Setting, Source, stored_tensors
from onnxport.runtimes.onnx_runtime import OnnxRuntime
from onnxport.spec import Feed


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
    slower_settings: Callable[[], list[Setting]] = list
    """Prepares ways that may be far more exact. That takes time, so ask only after a miss."""

    @property
    def layers(self) -> list[Layer]:
        return [layer for block in self.blocks for layer in block.layers]


def choose_method(
    source: Source, precision: str, quantization: str, prefers_static: bool, has_samples: bool
) -> str:
    """Return "fp16", "static" or "dynamic"."""
    if not any(t.dtype == ir.DataType.FLOAT and len(t.shape) for t in stored_tensors(source.model)):
        raise InputError(
            "--precision converts float32 weights, and this graph has none.",
            "Drop it, or give the model float32 weights and inputs.",
        )
    if precision == "fp16":
        return "fp16"
    method = quantization
    if method == "auto":
        method = "static" if prefers_static or _is_convolutional(source.model.graph) else "dynamic"
    if method == "static" and not has_samples:
        raise InputError(
            "Static int8 needs real inputs. It fixes the range of every tensor from them, and the "
            "ranges of noise are not those of your data.",
            "Pass --samples with a few hundred, or --precision fp16, which needs none.",
        )
    return method


def _is_convolutional(graph: ir.Graph) -> bool:
    """Tell whether at least half of the operators with weights are convolutions.

    Static quantization suits those. In attention, the ranges vary more between inputs.
    """
    weights = set(graph.initializers.values())
    operators = [
        n.op_type for n in graph if n.op_type in WEIGHTED_OPS and input_of(n, 1) in weights
    ]
    convolutions = sum(operator.startswith("Conv") for operator in operators)
    return convolutions > 0 and 2 * convolutions >= len(operators)


def fp16_choices(
    source: Source, feeds: Sequence[Feed], runtime: OnnxRuntime, gives_boxes: bool = False
) -> Choices:
    source = fp16.with_bounded_biases(source)
    graph = source.model.graph
    ranges = fp16.measure_ranges(source, feeds, replace(runtime, optimizes=False))
    out_of_range, positions = fp16.out_of_range(graph, ranges), position_nodes(graph, ranges)
    if gives_boxes:
        # From 512 on, fp16 has only every half pixel.
        positions |= {name_of(node) for node in decoding_nodes(graph)}
    setting = fp16.fp16_setting(source, out_of_range | positions)
    return Choices([setting], each_alone(split_into_layers(list(graph))), out_of_range, positions)


def dynamic_choices(
    source: Source,
    feeds: Sequence[Feed],
    runtime: OnnxRuntime,
    unseen_columns: Sequence[bool],
    forbidden: Collection[str],
    is_portable: bool,
) -> Choices:
    """Return the choices for dynamic int8. `feeds` are real samples, if there are any.

    `unseen_columns` tells for each input whether it is a table whose real values are unknown.
    """
    graph = source.model.graph
    if not (nodes := dynamic_nodes(graph, is_portable)):
        raise _no_layer("dynamic")
    inputs = zip(graph.inputs, unseen_columns, strict=False)
    raw = set(reading_raw(graph, [value for value, is_unseen in inputs if is_unseen]))
    if spared := [node for node in nodes if node in raw]:
        why = "Only --samples show whether one scale suits all the columns of the input."
        nodes = [node for node in nodes if node not in raw]
        if not nodes:
            raise InputError(f"Every layer reads the input itself. {why}", "Pass a few hundred.")
        names = listing([layer.name for layer in split_into_layers(spared)], 3)
        context.notice(f"The first layers stay in float32, and are not counted: {names}. {why}")
    sizes = {name_of(n): t.size for n in nodes if (t := weights_of(n)[0].const_value) is not None}
    blocks = [
        Block((layer,), cost=max(sum(sizes[name] for name in layer.nodes), 1))
        for layer in split_into_layers(nodes)
    ]
    measured = measure_products(source, nodes, feeds, runtime, forbidden)
    return Choices(dynamic_settings(source, nodes, measured), blocks)


def static_choices(
    source: Source,
    feeds: Sequence[Feed],
    runtime: OnnxRuntime,
    symmetric: bool,
    forbidden: Collection[str],
    is_portable: bool,
) -> Choices:
    # Other runtimes fuse a SiLU into its convolution, unless conversions stand in the way.
    for_cpu = runtime.is_on_cpu and not (symmetric or is_portable)
    quantizer = partial(StaticInt8, source, feeds, runtime, symmetric, forbidden, for_cpu)
    static = quantizer(with_silu=for_cpu)
    if not static.blocks:
        raise _no_layer("static")

    @cache
    def with_float_silu() -> list[Setting]:
        settings = quantizer(with_silu=False).settings() if static.has_silu else []
        return [replace(each, label=f"{each.label}, SiLU in float32") for each in settings]

    return Choices(static.settings(), static.blocks, slower_settings=with_float_silu)


def _no_layer(method: str) -> ExportError:
    return ExportError(
        f"The graph has no layer that {method} int8 applies to.",
        "Try the other --quantization, or --precision fp16.",
    )
