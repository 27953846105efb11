"""The verified float32 graph that every trial starts from, and the runs that measure it.

It is converted to onnx-ir once, with its weights left on disk. A trial edits a copy. Nodes and
values keep their names in a copy, so whatever outlives one copy refers to them by name.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from onnxport._support import context
from onnxport._support.arrays import as_real
from onnxport.graph import editing, fused, store
from onnxport.graph.queries import graphs_in, name_of, nodes_in, stored_tensor
from onnxport.runtimes.protocol import InferenceFailed, Runtime, active
from onnxport.spec import Array, Feed

WEIGHTED_OPS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul", "LSTM", "GRU"})
"""The operators with weights, which take most of a model's size and time."""
FLOAT32 = ir.TensorType(ir.DataType.FLOAT)
_NEW_WEIGHTS = "converted.data"
_LARGEST_IN_MEMORY_BYTES = 1024


@dataclass(frozen=True)
class Setting:
    """One way to convert the graph, such as int8 with unsigned weights."""

    label: str
    convert: Callable[[frozenset[str]], ir.Model]
    """Returns a new model, given the names of the nodes that stay in float32."""


@dataclass(frozen=True)
class Source:
    model: ir.Model
    """Its nodes have unique names, and its values have their inferred types. Never edit it."""
    folder: Path
    """Where its external data is, and so where each graph made from it must be saved."""
    size_bytes: int

    @classmethod
    def open(cls, path: Path) -> Source:
        proto = store.load(path, weights=False)
        size, seen = store.total_bytes(proto), {""}
        for number, node in enumerate(store.nodes(proto)):
            if node.name in seen:
                node.name = f"{node.name or node.op_type}_{number}"
            seen.add(node.name)
        fused.declare_types(proto)
        typed = onnx.shape_inference.infer_shapes(proto)
        return cls(editing.from_proto(typed, path.parent), path.parent, size)

    def copy(self) -> ir.Model:
        return editing.copy(self.model)

    def keep(self, array: Array) -> ir.TensorProtocol:
        """Return new weights as a tensor that many trials can share. A large one goes to disk."""
        if array.nbytes <= _LARGEST_IN_MEMORY_BYTES:
            return ir.Tensor(array)
        with (self.folder / _NEW_WEIGHTS).open("ab") as stream:
            stream.write(bytes(-stream.tell() % store.ALIGNMENT))
            offset = stream.tell()
            stream.write(np.ascontiguousarray(array).data)
        dtype, shape = ir.DataType.from_numpy(array.dtype), ir.Shape(array.shape)
        return ir.ExternalTensor(
            _NEW_WEIGHTS, offset, array.nbytes, dtype, shape=shape, name="", base_dir=self.folder
        )


def stored_tensors(model: ir.Model) -> list[ir.TensorProtocol]:
    """Return the tensors of all initializers and Constants, without reading their data."""
    values = [value for graph in graphs_in(model.graph) for value in graph.initializers.values()]
    values += [node.outputs[0] for node in nodes_in(model.graph) if node.op_type == "Constant"]
    return [tensor for tensor in map(stored_tensor, values) if tensor is not None]


def add_initializer(graph: ir.Graph, name: str, tensor: ir.TensorProtocol | Array) -> ir.Value:
    stored = ir.Tensor(tensor) if isinstance(tensor, np.ndarray) else tensor
    shape = ir.Shape(stored.shape.numpy())
    value = ir.Value(name=name, type=ir.TensorType(stored.dtype), shape=shape, const_value=stored)
    graph.register_initializer(value)
    return value


def named_node(operator: str, inputs: Sequence[ir.Value], name: str, **attributes: int) -> ir.Node:
    """Make a node that has the same name as its one output."""
    node = ir.node(operator, inputs, attributes, name=name)
    node.outputs[0].name = name
    return node


def interpose(
    value: ir.Value, new_name: str, build: Callable[[ir.Value], Sequence[ir.Node]]
) -> ir.Value:
    """Put the nodes that `build` makes between a node's output and all its readers.

    Return the last one's result, which takes over the name and the type of the value.
    """
    name, uses, graph, producer = value.name, value.uses(), value.graph, value.producer()
    assert isinstance(graph, ir.Graph) and producer is not None
    nodes = build(value)
    result = nodes[-1].outputs[0]
    value.name = new_name
    result.name, result.type, result.shape = name, value.type, value.shape
    graph.insert_after(producer, nodes)
    for reader, position in uses:
        reader.replace_input_with(position, result)
    if value.is_graph_output():
        graph.outputs[graph.outputs.index(value)] = result
    return result


def observe(
    source: Source, names: Collection[str], feeds: Sequence[Feed], runtime: Runtime, activity: str
) -> Iterator[dict[str, Array]]:
    """Run the graph on each feed, and yield its inputs and the named float32 tensors.

    `activity` is for the progress line.
    """
    model = source.copy()
    graph = model.graph
    for value in (value for node in graph for value in node.outputs):
        if value.name in names and not value.is_graph_output():
            value.type, value.shape = FLOAT32, None
            graph.outputs.append(value)
    fed = [value for value in graph.inputs if not value.is_initializer()]
    observed = [name_of(value) for value in (*fed, *graph.outputs)]
    with active(runtime, editing.save(model, source.folder / "observed.onnx")):
        for number, feed in enumerate(feeds, 1):
            if number % 16 == 1:
                context.progress(f"{activity} ({number} of {len(feeds)})")
            inputs = list(map(as_real, feed))
            yield dict(zip(observed, [*inputs, *runtime.infer(inputs)], strict=True))


@contextmanager
def counting_elements(source: Source, runtime: Runtime) -> Iterator[Callable[[Feed], float]]:
    """Give a function that runs the graph and counts the elements of all its float32 tensors.

    That is the cost of a run, and it is the same on any machine. torch's own count leaves out the
    matrix of a fused attention, which the graph holds in full. `runtime` must not optimize.
    """
    model = source.copy()
    graph = model.graph
    floats = [value for node in graph for value in node.outputs if value.type == FLOAT32]
    sizes = [named_node("Size", [value], f"{value.name}/elements") for value in floats]
    graph.extend(sizes)
    # ONNX Runtime orders the nodes by working back from the outputs. With one running sum as the
    # only output, it takes each size at once and frees the tensor. With an output for each size,
    # it would hold all tensors until the end.
    total = add_initializer(graph, "/elements", np.array(0, np.int64))
    for size in sizes:
        graph.append(named_node("Add", [total, size.outputs[0]], f"{size.name}/sum"))
        total = graph[-1].outputs[0]
    total.type = ir.TensorType(ir.DataType.INT64)
    graph.outputs.clear()
    graph.outputs.append(total)
    editing.remove_unused(model)

    def count(feed: Feed) -> float:
        try:
            return float(runtime.infer(feed)[0])
        except InferenceFailed:
            # The gate will report this failure, and no larger size is needed for that.
            return float("inf")

    with active(runtime, editing.save(model, source.folder / "counted.onnx")):
        yield count
