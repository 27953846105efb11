"""Measures what a run of the graph costs, in tensor elements, which is the same on any machine.

torch's own count leaves out the matrix of a fused attention, which the graph holds in full.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from onnx import TensorProto, helper

from onnxport.graph import store
from onnxport.options import Options
from onnxport.precision.source import Source
from onnxport.runtimes.onnx_runtime import OnnxRuntime
from onnxport.runtimes.protocol import InferenceFailed, active
from onnxport.spec import Feed


@contextmanager
def counting_elements(source: Source, options: Options) -> Iterator[Callable[[Feed], float]]:
    """Gives a function that runs the float32 graph and counts the elements of its float tensors."""
    model = source.copy(weights=False)
    graph = model.graph
    weights = {tensor.name for tensor in graph.initializer}
    output_count = len(graph.output)
    for value in (*graph.value_info, *graph.output):
        if value.type.tensor_type.elem_type == TensorProto.FLOAT and value.name not in weights:
            name = f"{value.name}/elements_{len(graph.output)}"
            graph.node.append(helper.make_node("Size", [value.name], [name]))
            graph.output.append(helper.make_tensor_value_info(name, TensorProto.INT64, []))
    runtime = OnnxRuntime.from_options(options, optimizes=False)

    def count(feed: Feed) -> float:
        try:
            return float(sum(map(int, runtime.infer(feed)[output_count:])))
        except InferenceFailed:
            # The gate will report this failure, and no larger size is needed for that.
            return float("inf")

    with active(runtime, store.save(model, source.folder / "counted.onnx")):
        yield count
