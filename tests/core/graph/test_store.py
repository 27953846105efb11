import numpy as np
import onnx
import onnx_ir
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from onnxport.graph import packing, store


@given(st.integers(0, 2**17))
def test_a_streamed_field_is_what_protobuf_writes(length):
    tensor = onnx.TensorProto(raw_data=bytes(length))
    assert packing._field_header(9, length) + bytes(length) == tensor.SerializeToString()


def model_with_tensors():
    """A large initializer, a large constant, a small initializer, and 2 kB of indices."""
    large = np.arange(1000, dtype=np.float32)
    tensors = {"large": large, "small": large[:1], "indices": np.arange(256)[::-1]}
    nodes = [
        helper.make_node("Constant", [], ["constant"], value=numpy_helper.from_array(-large / 2)),
        helper.make_node("Sum", ["large", "small", "constant"], ["sum"]),
        helper.make_node("Gather", ["sum", "indices"], ["y"]),
    ]
    output = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [256])
    initializers = [numpy_helper.from_array(values, name) for name, values in tensors.items()]
    return helper.make_model(helper.make_graph(nodes, "g", [], [output], initializers))


@pytest.mark.parametrize(
    "save", [store.save, lambda model, path: store.save_ir(onnx_ir.from_proto(model), path)]
)
def test_only_large_tensors_become_external_and_packing_restores_them(tmp_path, save):
    path = save(model_with_tensors(), tmp_path / "work" / "model.onnx")
    saved = store.load(path, weights=False)
    assert list(map(store.external_length, store.tensors(saved))) == [4000, 0, 0, 4000]
    packed = store.load(packing.pack(path, tmp_path / "model.onnx"), weights=False)
    assert not store.locations(packed)
    for got, wanted in zip(*map(store.tensors, (packed, model_with_tensors())), strict=True):
        np.testing.assert_array_equal(numpy_helper.to_array(got), numpy_helper.to_array(wanted))


def test_a_data_file_is_found_wherever_a_model_can_name_one():
    model = model_with_tensors()
    in_function = model.functions.add().node.add().attribute.add().tensors.add()
    in_function.external_data.add(key="location", value="a")
    model.graph.sparse_initializer.add().values.external_data.add(key="location", value="b")
    assert store.locations(model) == ["a", "b"]
