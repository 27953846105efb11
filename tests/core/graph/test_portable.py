"""Each exact form against the operator that it replaces, over the operator's settings."""

import itertools

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from onnxport.graph import editing
from onnxport.graph.portable import fourier, images, recurrent, sampling
from onnxport.graph.portable import sequences as sequence_forms
from onnxport.graph.rules import apply_rules

node = helper.make_node


def values(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def check(rule, nodes, inputs, constants=None, opset=20, tolerance=2e-5):
    """The first axis of each input is free. The last node's outputs are compared."""

    def declared(name, array):
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
        return helper.make_tensor_value_info(name, element, [None, *array.shape[1:]])

    graph = helper.make_graph(
        nodes,
        "graph",
        [declared(*pair) for pair in inputs.items()],
        [helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, None) for n in nodes[-1].output],
        [numpy_helper.from_array(np.array(v), name) for name, v in (constants or {}).items()],
    )
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", opset)])
    converted = editing.from_proto(model)
    assert apply_rules(converted, [rule])
    rewritten = editing.to_proto(converted)
    assert not any(old in rewritten.graph.node for old in nodes)
    both = [
        onnxruntime.InferenceSession(each.SerializeToString()).run(None, inputs)
        for each in (rewritten, model)
    ]
    for got, wanted in zip(*both, strict=True):
        assert got.shape == wanted.shape
        np.testing.assert_allclose(got, wanted, atol=tolerance * np.abs(wanted).max())


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("index", [0, 1, -1, -2])
@pytest.mark.parametrize("split", [None, 3, [1, 4, 2]])
def test_a_piece_of_a_split(split, index, opset):
    constants = {"i": index} | ({} if split is None else {"n": split})
    nodes = [
        node("SplitToSequence", ["x", *constants.keys() - "i"], ["s"], keepdims=int(bool(split))),
        node("SequenceAt", ["s", "i"], ["y"]),
    ]
    check(sequence_forms.AS_SLICES, nodes, {"x": values(7, 2)}, constants, opset)


@pytest.mark.parametrize("new_axis", [0, 1])
def test_a_list_that_is_joined(new_axis):
    nodes = [
        node("SequenceConstruct", ["a", "b"], ["two"]),
        node("SequenceInsert", ["two", "a"], ["three"]),
        node("ConcatFromSequence", ["three"], ["y"], axis=-1, new_axis=new_axis),
    ]
    check(sequence_forms.AS_SLICES, nodes, {"a": values(2, 3), "b": values(2, 3) + 1})


@pytest.mark.parametrize(("parts", "onesided"), [(1, 1), (1, 0), (2, 0)])
def test_stft(parts, onesided):
    stft = node("STFT", ["x", "hop", "window"], ["y"], onesided=onesided)
    constants = {"hop": 5, "window": np.hanning(16).astype(np.float32)}
    check(fourier.STFT_AS_CONVOLUTION, [stft], {"x": values(2, 60, parts)}, constants)


@pytest.mark.parametrize("length", [None, 64, 512])
@pytest.mark.parametrize(
    ("parts", "inverse", "onesided"), [(1, 0, 0), (1, 0, 1), (2, 0, 0), (2, 1, 0)]
)
def test_dft(parts, inverse, onesided, length):
    constants = {"n": length} if length else {}
    dft = node("DFT", ["x", *constants], ["y"], axis=1, inverse=inverse, onesided=onesided)
    check(fourier.DFT_AS_PRODUCTS, [dft], {"x": values(2, 256, 3, parts)}, constants, opset=17)


@pytest.mark.parametrize(("stride", "dilation", "pad"), [(1, 1, 0), (3, 1, 1), (2, 2, 2)])
def test_col2im(stride, dilation, pad):
    image, block = np.array([9, 11]), np.array([3, 2])
    places = ((image + 2 * pad - dilation * (block - 1) - 1) // stride + 1).prod()
    settings = {"strides": [stride] * 2, "dilations": [dilation] * 2, "pads": [pad] * 4}
    col2im = node("Col2Im", ["x", "image", "block"], ["y"], **settings)
    constants = {"image": image, "block": block}
    check(images.COL2IM_AS_CONVOLUTION, [col2im], {"x": values(2, 12, int(places))}, constants)


@pytest.mark.parametrize("size", [(5, 7), (30, 9)])
@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_antialiased_resize(mode, size):
    settings = {"mode": mode, "antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5}
    resize = node("Resize", ["x", "", "", "sizes"], ["y"], **settings)
    check(
        images.RESIZE_AS_PRODUCTS, [resize], {"x": values(2, 3, 17, 20)}, {"sizes": [2, 3, *size]}
    )


@pytest.mark.parametrize("aligned", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["linear", "nearest"])
def test_grid_sample(mode, padding, aligned):
    settings = {"mode": mode, "padding_mode": padding, "align_corners": aligned}
    inputs = {"x": values(2, 3, 4, 5, 6), "grid": values(2, 3, 2, 4, 3) * 1.5}
    check(sampling.GRID_AS_GATHERS, [node("GridSample", list(inputs), ["y"], **settings)], inputs)


def test_a_deformable_convolution_with_groups_and_a_mask():
    settings = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 0], "group": 2}
    deform = node("DeformConv", ["x", "w", "moves", "b", "mask"], ["y"], offset_group=2, **settings)
    inputs = {"x": values(2, 4, 9, 8), "moves": values(2, 24, 5, 6), "mask": values(2, 12, 5, 6)}
    check(sampling.DEFORMED_AS_GATHERS, [deform], inputs, {"w": values(6, 2, 3, 2), "b": values(6)})


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(("kind", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_recurrent_layers_with_lengths(kind, gates, direction):
    count, outputs = 1 + (direction == "bidirectional"), ["y", "h", "c"][: 2 + (kind == "LSTM")]
    constants = {"w": values(count, gates * 4, 5), "r": values(count, gates * 4, 4) / 2}
    constants |= {"b": values(count, gates * 8), "start": values(count, 3, 4)}
    names = ["x", "w", "r", "b", "lengths", "start"]
    layer = node(kind, names, outputs, hidden_size=4, direction=direction)
    inputs = {"x": values(6, 3, 5), "lengths": np.array([6, 1, 4], np.int32)}
    check(recurrent.WITHOUT_LENGTHS, [layer], inputs, constants, opset=12)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("MaxPool", {}), *(("AveragePool", {"count_include_pad": n}) for n in (0, 1))],
)
def test_ceil_mode(kind, settings):
    for width, stride, pad, size in itertools.product((2, 3), (2, 3), (0, 1), (6, 7)):
        window = {"kernel_shape": [width] * 2, "strides": [stride] * 2, "pads": [pad] * 4}
        pool = node(kind, ["x"], ["y"], ceil_mode=1, **window, **settings)
        check(images.POOL_WITHOUT_CEIL_MODE, [pool], {"x": values(1, 2, size, size + 2)})


def test_a_layer_that_starts_from_zeros():
    nodes = [
        node("ConstantOfShape", ["shape"], ["zeros"]),
        node("GRU", ["x", "w", "r", "", "", "zeros"], ["y", "h"], hidden_size=2),
    ]
    constants = {"w": values(1, 6, 4), "r": values(1, 6, 2), "shape": [1, 3, 2]}
    check(recurrent.WITHOUT_ZERO_STATES, nodes, {"x": values(5, 3, 4)}, constants)


@pytest.mark.parametrize("summands", ["ab", "ba"])
def test_a_summand_for_each_channel(summands):
    inputs = {"a": values(2, 3, 1, 1), "b": values(2, 3, 4, 5)}
    check(images.SUMMAND_EXPANDED, [node("Add", list(summands), ["y"])], inputs)
