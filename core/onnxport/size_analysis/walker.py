"""Works out the shape of each tensor in a graph at given input sizes, without running the network.

Most nodes go through ONNX's shape inference, one at a time. A node whose inputs all have known
values, because they are constants or come from shapes, is run alone in the runtime instead. So the
arithmetic on sizes is the file's own, with its own rounding.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper
from onnx.external_data_helper import uses_external_data

from onnxport.errors import brief
from onnxport.graph import fused
from onnxport.graph.marks import Mark
from onnxport.graph.queries import ancestors, opset_of
from onnxport.graph.regions import element_type
from onnxport.runtimes.onnx_runtime import OnnxRuntime
from onnxport.runtimes.protocol import CannotLoad, InferenceFailed
from onnxport.spec import Array

_MAX_VALUES = 2**14
"""A larger tensor is known by its shape alone."""
_MAX_RANK = 64
"""A tensor with more values than this holds no shape, so shape inference does not need them."""
_KEEP_SHAPE = {"Relu", "LeakyRelu", "Sigmoid", "Erf", "Tanh", "BatchNormalization", "Identity"}


@dataclass(frozen=True, eq=False)
class Tensor:
    """What is known of a tensor. Two that are alike are one object, which makes lookups fast."""

    type: onnx.TypeProto
    shape: tuple[int | None, ...] | None
    value: Array | None = None
    failure: str = ""
    """Why the node that makes this tensor, or one before it, cannot run at these sizes."""

    @property
    def dtype(self) -> int:
        return self.type.tensor_type.elem_type

    @property
    def count(self) -> int | None:
        if self.shape is None or None in self.shape:
            return None
        return math.prod(size or 0 for size in self.shape)


UNKNOWN = Tensor(onnx.TypeProto(), None)
Tensors = dict[str, Tensor]


class Fragment:
    """A few nodes that run on their own. Raises `CannotLoad` if the runtime refuses them."""

    def __init__(
        self,
        nodes: Sequence[onnx.NodeProto],
        inputs: Mapping[str, np.dtype[Any]],
        outputs: Sequence[str],
        opset: int,
    ) -> None:
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)
            for name, dtype in inputs.items()
        ]
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        model = helper.make_model_gen_version(
            helper.make_graph(nodes, "fragment", declared, results),
            opset_imports=[helper.make_opsetid("", opset)],
        )
        self._runtime = OnnxRuntime(threads=1, optimizes=False, is_isolated=False)
        self._runtime.activate(model.SerializeToString())

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return self._runtime.infer(inputs)


class Evaluator:
    """Computes single nodes and keeps the results, since most recur from one size to the next."""

    def __init__(self, model: ir.Model) -> None:
        self.opset = opset_of(model)
        self._imports = [helper.make_opsetid(*entry) for entry in model.opset_imports.items()]
        self.evaluations = 0
        """How many results had to be computed, which is a measure of the work done."""
        self._tensors: dict[tuple[bytes, bytes | None], Tensor] = {}
        self._results: dict[tuple[bytes, tuple[Tensor, ...]], list[Tensor]] = {}
        self._fragments: dict[tuple[object, ...], Fragment] = {}

    def of_shape(self, dtype: int, shape: Sequence[int | None]) -> Tensor:
        return self._tensor(helper.make_tensor_type_proto(dtype, shape))

    def of_value(self, value: Array) -> Tensor:
        dtype = helper.np_dtype_to_tensor_dtype(value.dtype)
        kept = value if value.size <= _MAX_VALUES else None
        return self._tensor(helper.make_tensor_type_proto(dtype, value.shape), kept)

    def of_constant(self, tensor: onnx.TensorProto) -> Tensor:
        if uses_external_data(tensor) or math.prod(tensor.dims) > _MAX_VALUES:
            return self.of_shape(tensor.data_type, tensor.dims)
        return self.of_value(numpy_helper.to_array(tensor))

    def outputs(self, step: Step, inputs: tuple[Tensor, ...]) -> list[Tensor]:
        key = step.signature, inputs
        if (known := self._results.get(key)) is None:
            known = self._results[key] = self._compute(step, inputs)
        return known

    def _tensor(self, declared: onnx.TypeProto, value: Array | None = None) -> Tensor:
        key = declared.SerializeToString(), None if value is None else value.tobytes()
        if key not in self._tensors:
            dims = declared.tensor_type.shape.dim
            shape = tuple(dim.dim_value if dim.HasField("dim_value") else None for dim in dims)
            has_shape = declared.tensor_type.HasField("shape")
            self._tensors[key] = Tensor(declared, shape if has_shape else None, value)
        return self._tensors[key]

    def _compute(self, step: Step, inputs: tuple[Tensor, ...]) -> list[Tensor]:
        node, unknown = step.node, [UNKNOWN] * len(step.outputs)
        # A side that is not taken may fail.
        if not node.domain and (failed := next((t for t in inputs if t.failure), None)):
            return [failed] * len(step.outputs)
        if mark := Mark.of(node):
            return [self.of_shape(element_type(mark), mark.shape([t.shape for t in inputs]))]
        if fused.is_fused(node):
            return self._of_fused(step, inputs)
        if node.domain or UNKNOWN in inputs:
            return unknown
        if node.op_type in _KEEP_SHAPE and inputs[0].value is None and len(step.outputs) == 1:
            return [inputs[0]]
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            return [self.of_constant(node.attribute[0].t)]
        if node.op_type in ("Shape", "Size") and (read := _read_sizes(node, inputs[0])) is not None:
            return [self.of_value(read)]
        self.evaluations += 1
        try:
            outputs = self._inferred(step, inputs)
            _require_runnable(node, inputs, outputs)
            values = [tensor.value for tensor in inputs if tensor.value is not None]
            are_small = all((tensor.count or 0) <= _MAX_VALUES for tensor in outputs)
            if len(values) == len(inputs) and are_small:
                return self._run(step, values) or outputs
        except (onnx.shape_inference.InferenceError, InferenceFailed, ValueError) as error:
            failure = f"{node.op_type} fails: {brief(error, 160).partition(': ')[2]}"
            return [Tensor(onnx.TypeProto(), None, failure=failure)] * len(step.outputs)
        except (onnx.checker.ValidationError, onnx.defs.SchemaError):
            return unknown
        return outputs

    def _of_fused(self, step: Step, inputs: tuple[Tensor, ...]) -> list[Tensor]:
        if lacking := next((tensor for tensor in inputs if tensor.shape is None), None):
            return [lacking] * len(step.outputs)
        scalars = [t.value for t in inputs if t.shape == () and t.value is not None]
        total = int(scalars[0]) if scalars else None
        shapes = fused.output_shapes(step.node, [tensor.shape or () for tensor in inputs], total)
        return [self.of_shape(inputs[0].dtype, shape) for shape in shapes][: len(step.outputs)]

    def _inferred(self, step: Step, inputs: tuple[Tensor, ...]) -> list[Tensor]:
        given = list(zip(step.inputs, inputs, strict=True))
        small = {n: t.value for n, t in given if t.value is not None and t.value.size <= _MAX_RANK}
        types = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(step.node.op_type, self.opset),
            step.node,
            {name: tensor.type for name, tensor in given},
            {name: numpy_helper.from_array(value) for name, value in small.items()},
            opset_imports=self._imports,
        )
        return [self._tensor(types[name]) if name in types else UNKNOWN for name in step.outputs]

    def _run(self, step: Step, values: list[Array]) -> list[Tensor]:
        """Run a node. Return nothing if the runtime lacks it, or if it gives no tensors."""
        named = dict(zip(step.inputs, values, strict=True))
        key = step.signature, *(value.dtype for value in values)
        try:
            if key not in self._fragments:
                dtypes = {name: value.dtype for name, value in named.items()}
                self._fragments[key] = Fragment([step.node], dtypes, step.outputs, self.opset)
        except CannotLoad:
            return []
        results = self._fragments[key].run(list(named.values()))
        are_tensors = all(isinstance(result, np.ndarray) for result in results)
        return [self.of_value(result) for result in results] if are_tensors else []


class Step:
    """A node in protobuf, as ONNX's inference takes it, with what the walk needs read out once."""

    def __init__(self, node: onnx.NodeProto) -> None:
        self.node = node
        self.inputs = [name for name in node.input if name]
        self.outputs = [name for name in node.output if name]
        anonymous = onnx.NodeProto(op_type=node.op_type, domain=node.domain)
        anonymous.attribute.extend(node.attribute)
        anonymous.input.extend(name and str(self.inputs.index(name)) for name in node.input)
        anonymous.output.extend(name and "output" for name in node.output)
        self.signature = anonymous.SerializeToString()
        """Equal for nodes that compute the same from the same inputs."""
        self.branches = {
            attribute.name: (attribute.g, [Step(inner) for inner in attribute.g.node])
            for attribute in node.attribute
            if attribute.HasField("g")
        }


class Walker:
    """Walks the nodes that lead to the `wanted` tensors, at any sizes of the inputs."""

    def __init__(self, model: ir.Model, wanted: Collection[str], evaluator: Evaluator) -> None:
        graph, names, self._evaluator = model.graph, set(wanted), evaluator
        self._dtypes = {value.name: int(value.dtype or 0) for value in graph.inputs}
        constants = {
            name: evaluator.of_constant(ir.serde.serialize_tensor(value.const_value))
            for name, value in graph.initializers.items()
            if value.const_value is not None
        }
        self._steps: list[Step] = []
        ends = [value for node in graph for value in node.outputs if value.name in names]
        for step in (Step(ir.serde.serialize_node(node)) for node in ancestors(graph, ends)):
            if not step.branches and all(name in constants for name in step.inputs):
                self._walk([step], constants)
            else:
                self._steps.append(step)
        self._constants = constants

    def at(self, input_shapes: Mapping[str, Sequence[int]]) -> Tensors:
        """Return what is known of each tensor, by name, when the inputs have these shapes."""
        tensors = dict(self._constants)
        for name, shape in input_shapes.items():
            tensors[name] = self._evaluator.of_shape(self._dtypes[name], shape)
        self._walk(self._steps, tensors)
        return tensors

    def _walk(self, steps: Sequence[Step], tensors: Tensors) -> None:
        for step in steps:
            inputs = tuple([tensors.get(name, UNKNOWN) for name in step.inputs])
            if step.branches:
                outputs = self._taken_branch(step, inputs, tensors)
            else:
                outputs = self._evaluator.outputs(step, inputs)
            tensors.update(zip(step.outputs, outputs, strict=True))

    def _taken_branch(self, step: Step, inputs: Sequence[Tensor], tensors: Tensors) -> list[Tensor]:
        """Walk the branch that an If takes. Nothing is known behind a loop or an unknown If."""
        if step.node.op_type != "If":
            return [UNKNOWN] * len(step.outputs)
        taken = np.array(True) if fused.is_choice_of_kernel(step.node) else inputs[0].value
        if taken is None:
            return [UNKNOWN] * len(step.outputs)
        graph, steps = step.branches["then_branch" if taken.item() else "else_branch"]
        inner = tensors | {t.name: self._evaluator.of_constant(t) for t in graph.initializer}
        self._walk(steps, inner)
        return [inner.get(value.name, UNKNOWN) for value in graph.output]


def _read_sizes(node: onnx.NodeProto, source: Tensor) -> Array | None:
    if source.shape is None:
        return None
    bounds = {attribute.name: attribute.i for attribute in node.attribute}
    sizes = source.shape[bounds.get("start") : bounds.get("end")]
    if None in sizes:
        return None
    return np.array(sizes if node.op_type == "Shape" else source.count, np.int64)


def _require_runnable(
    node: onnx.NodeProto, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> None:
    """Raise for two faults that a frozen size causes, and that shape inference lets through."""
    if node.op_type == "Reshape":
        before, after = inputs[0].count, outputs[0].count
        if None not in (before, after) and before != after:
            raise ValueError(f"{before} values do not fit the shape {outputs[0].shape}")
    elif node.op_type == "Gather" and inputs[0].shape and inputs[1].value is not None:
        length = inputs[0].shape[next((a.i for a in node.attribute if a.name == "axis"), 0)]
        if length is not None and inputs[1].value.max(initial=-1) >= length:
            raise ValueError(f"an index lies past the {length} rows of its table")
