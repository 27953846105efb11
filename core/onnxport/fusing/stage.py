"""Which fusions each provider gets, and the pass that applies them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path

import onnx
import onnx_ir as ir

from onnxport._runner import providers
from onnxport.errors import brief
from onnxport.fusing import attention, cached_attention, norms
from onnxport.fusing.patterns import Shape
from onnxport.graph import editing, store
from onnxport.graph.queries import name_of, nodes_in
from onnxport.graph.rules import Rule, apply_rules, each_node
from onnxport.optimizing.passes import report_left_out
from onnxport.options import Options
from onnxport.result import TensorInfo
from onnxport.size_analysis.walker import Evaluator, Walker
from onnxport.spec import Sizes

NAME = "that fuses attention"
"""Among the optimizer passes."""
_OLDEST_OPSET = 13


def is_wanted(options: Options) -> bool:
    """Tell whether the file may have operators that only ONNX Runtime knows."""
    return options.fuse and options.optimize and not options.target


def fuse(
    source: Path,
    inputs: Sequence[TensorInfo],
    sizes: Sizes,
    provider: str,
    forbidden: Collection[str],
) -> tuple[Path, list[str]]:
    """Return the fused model beside `source` with what was done, or else `source` itself.

    `sizes` are those of an example, for each named axis of the `inputs`.
    """
    proto = store.load(source, weights=False)
    if not _may_gain(proto, provider):
        return source, []
    model = editing.from_proto(proto, source.parent)
    try:
        applied = _apply(model, inputs, sizes, provider)
    except Exception as error:  # The plain graph is right, and only slower.
        report_left_out(NAME, f"failed: {brief(error)}")
        return source, []
    if not applied or any(node.op_type in forbidden for node in nodes_in(model.graph)):
        return source, []
    path = editing.save(model, source.with_stem(f"{source.stem}-fused"))
    return path, [rule.description for rule in applied]


def _apply(
    model: ir.Model, inputs: Sequence[TensorInfo], sizes: Sizes, provider: str
) -> list[Rule]:
    shapes = _shapes_of_floats(model, inputs, sizes)

    def shape_of(value: ir.Value) -> Shape:
        return shapes.get(name_of(value), ())

    if provider == providers.CUDA:
        # There GroupQueryAttention takes neither float32 nor a mask.
        rule = Rule("fused attention", {"Softmax"}, partial(attention.fuse_attention, shape_of))
    else:
        rewrite = partial(cached_attention.fuse_cached_attention, shape_of)
        rule = Rule("fused attention, with the cache in place", {"Softmax"}, rewrite)
    quotients = each_node(partial(norms.as_quotient, shape_of))
    of_norms = Rule("fused norms", {"Mul"}, quotients, lambda _, n: bool(shape_of(n.outputs[0])))
    return apply_rules(model, [rule, of_norms])


def _may_gain(proto: onnx.ModelProto, provider: str) -> bool:
    """On a CPU only a decoder with a cache gets faster. On a GPU an encoder does too."""
    graph = proto.graph
    if store.opset_of(proto) < _OLDEST_OPSET or all(n.op_type != "Softmax" for n in graph.node):
        return False
    given, returned = ({value.name for value in values} for values in (graph.input, graph.output))
    has_cache = any(
        node.op_type == "Concat" and node.input[0] in given and node.output[0] in returned
        for node in graph.node
    )
    return provider == providers.CUDA or (provider == providers.CPU and has_cache)


def _shapes_of_floats(
    model: ir.Model, inputs: Sequence[TensorInfo], sizes: Sizes
) -> dict[str, Shape]:
    """Return the shape of each float32 tensor of the main graph, as far as it is known."""

    def size_of(dim: int | str) -> int:
        terms = [dim] if dim in sizes else str(dim).split(" + ")
        return sum(sizes[str(term)] if term in sizes else int(term) for term in terms)

    given = {info.name: list(map(size_of, info.shape)) for info in inputs}
    names = [name_of(value) for node in model.graph for value in node.outputs]
    tensors = Walker(model, names, Evaluator(model)).at(given)
    return {
        name: tuple(size or 0 for size in tensor.shape or ())
        for name, tensor in tensors.items()
        if tensor.dtype == onnx.TensorProto.FLOAT and tensor.count is not None
    }
