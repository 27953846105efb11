"""Stores a weight once that the model uses in several places.

An embedding that is tied to the output layer is read as it is, and transposed. Folding constants
turns the second into a copy, which can be a third of a language model. So each copy becomes a node
again. A runtime folds that node as it loads the file.
"""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from onnxport.graph import store
from onnxport.spec import Array

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)


def share(source: Path, destination: Path) -> bool:
    """Write the model without its copies, beside `source` or over it. False if it has none."""
    model = store.load(source, weights=False)
    graph, folder = model.graph, source.parent
    outputs = {value.name for inner in store.graphs(graph) for value in inner.output}
    # Transposing and reshaping keep the first and the last value, so few weights are read whole.
    originals: dict[tuple[object, ...], list[TensorProto]] = defaultdict(list)
    copies: set[str] = set()
    for tensor in list(graph.initializer):
        if not _is_large_weight(tensor) or tensor.name in outputs:
            continue
        alike = originals[tensor.data_type, store.external_length(tensor), _ends(tensor, folder)]
        if any(_derive(model, tensor, original, folder) for original in alike):
            copies.add(tensor.name)
        else:
            alike.append(tensor)
    if not copies:
        return False
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name in copies:
            del graph.initializer[index]
    destination.write_bytes(model.SerializeToString(deterministic=True))
    return True


def _is_large_weight(tensor: TensorProto) -> bool:
    return len(tensor.dims) > 1 and tensor.data_type in _FLOATS and uses_external_data(tensor)


def _derive(model: onnx.ModelProto, copy: TensorProto, original: TensorProto, folder: Path) -> bool:
    """Make the graph compute `copy` from `original`, if it has the same values."""
    values, stored = _bits(copy, folder), _bits(original, folder)
    if np.array_equal(values, stored):
        # The readers take the original itself, since converters look for a layer's weight there.
        for node in store.nodes(model):
            node.input[:] = [original.name if name == copy.name else name for name in node.input]
        return True
    if stored.ndim == 2 and np.array_equal(values, stored.T):
        node = helper.make_node("Transpose", [original.name], [copy.name], perm=[1, 0])
    elif values.shape != stored.shape and np.array_equal(values.ravel(), stored.ravel()):
        shape = numpy_helper.from_array(np.array(copy.dims, np.int64), f"{copy.name}/shape")
        model.graph.initializer.append(shape)
        node = helper.make_node("Reshape", [original.name, shape.name], [copy.name])
    else:
        return False
    node.name = f"{copy.name}/tied"
    model.graph.node.insert(0, node)
    return True


def _ends(tensor: TensorProto, folder: Path) -> bytes:
    values = _bits(tensor, folder).ravel()
    return values[0].tobytes() + values[-1].tobytes()


def _bits(tensor: TensorProto, folder: Path) -> Array:
    """The values as integers, mapped from their file. So they compare exactly, and NaN as well."""
    info = ExternalDataInfo(tensor)
    dtype = f"u{helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize}"
    return np.memmap(folder / info.location, dtype, "r", info.offset or 0, tuple(tensor.dims))
