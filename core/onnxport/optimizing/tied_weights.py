"""Stores a weight once that the model uses in several places.

An embedding that is tied to the output layer is read as it is, and transposed. Folding constants
turns the second into a copy, which can be a third of a language model. So each copy becomes a node
again. A runtime folds that node as it loads the file.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx import TensorProto, helper
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from onnxport.graph import editing, store
from onnxport.graph.queries import Facts
from onnxport.graph.rules import Rule, apply_rules
from onnxport.spec import Array

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)

_Lookalikes = Sequence[Sequence[TensorProto]]
"""Groups of weights that may be copies of each other."""


def share(source: Path, destination: Path) -> bool:
    """Write the model without its copies, beside `source` or over it. Tell whether it had any."""
    proto, folder = store.load(source, weights=False), source.parent
    # Most models have none, and are not converted.
    if not (groups := _lookalikes(proto, folder)):
        return False
    model = editing.from_proto(proto, folder)
    rule = Rule("stored a tied weight once", None, partial(_derive_copies, groups, folder))
    if not apply_rules(model, [rule]):
        return False
    # `editing.save` would start a new data file, under the name of one that is still in use.
    destination.write_bytes(ir.to_proto(model).SerializeToString(deterministic=True))
    return True


def _lookalikes(model: onnx.ModelProto, folder: Path) -> _Lookalikes:
    """Group the weights by their first and last value, which transposing and reshaping keep.

    So few weights have to be read whole.
    """
    outputs = {value.name for graph in store.graphs(model.graph) for value in graph.output}
    groups: dict[tuple[object, ...], list[TensorProto]] = defaultdict(list)
    for tensor in model.graph.initializer:
        if _is_large_weight(tensor) and tensor.name not in outputs:
            values = _bits(tensor, folder).ravel()
            groups[tensor.data_type, values.size, int(values[0]), int(values[-1])].append(tensor)
    return [group for group in groups.values() if len(group) > 1]


def _is_large_weight(tensor: TensorProto) -> bool:
    return len(tensor.dims) > 1 and tensor.data_type in _FLOATS and uses_external_data(tensor)


def _derive_copies(groups: _Lookalikes, folder: Path, facts: Facts, _: Sequence[ir.Node]) -> bool:
    has_copies = False
    for group in groups:
        originals: list[TensorProto] = []
        for tensor in group:
            if any(_derive(facts.model.graph, tensor, original, folder) for original in originals):
                has_copies = True
            else:
                originals.append(tensor)
    return has_copies


def _derive(graph: ir.Graph, copy: TensorProto, original: TensorProto, folder: Path) -> bool:
    """Make the graph compute `copy` from `original`, and tell whether their values allow that."""
    values, stored = _bits(copy, folder), _bits(original, folder)
    old, source = graph.initializers[copy.name], graph.initializers[original.name]
    if np.array_equal(values, stored):
        # The readers take the original itself, since converters look for a layer's weight there.
        old.replace_all_uses_with(source)
        return True
    if stored.ndim == 2 and np.array_equal(values, stored.T):
        node = ir.node("Transpose", [source], {"perm": [1, 0]})
    elif values.shape != stored.shape and np.array_equal(values.ravel(), stored.ravel()):
        sizes = ir.Tensor(np.array(copy.dims, np.int64))
        graph.register_initializer(shape := ir.Value(name=f"{copy.name}/shape", const_value=sizes))
        node = ir.node("Reshape", [source, shape])
    else:
        return False
    node.name, node.outputs[0].name = f"{copy.name}/tied", copy.name
    graph[0].prepend(node)
    old.replace_all_uses_with(node.outputs[0])
    return True


def _bits(tensor: TensorProto, folder: Path) -> Array:
    """Map a weight from its file as integers, which compare exactly, and NaN as well."""
    info = ExternalDataInfo(tensor)
    dtype = f"u{helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize}"
    return np.memmap(folder / info.location, dtype, "r", info.offset or 0, tuple(tensor.dims))
