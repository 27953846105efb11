"""The converters on small graphs, without an export or a gate."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnxruntime import quantization

from helpers import operators, run_file
from onnxport.graph import editing, store
from onnxport.precision import fp16, trials
from onnxport.precision.int8 import dynamic
from onnxport.precision.int8.smoothing import measure_products
from onnxport.precision.int8.weighted import SEVEN_BITS, SIGNED, UNSIGNED
from onnxport.precision.source import Source, counting_elements
from onnxport.runtimes.onnx_runtime import OnnxRuntime

RNG = np.random.default_rng(0)
ROWS = RNG.standard_normal((3, 32), np.float32)
IDS = np.array([4, 0, 31])


def source_of(text, **shapes):
    """A graph in ONNX's own syntax, with random weights. A node is named after its output."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {text}')
    rng = np.random.default_rng(1)
    for name, shape in shapes.items():
        weight = rng.standard_normal(shape, np.float32) / 4
        model.graph.initializer.append(numpy_helper.from_array(weight, name))
    for node in store.nodes(model):
        node.name = node.output[0]
    onnx.save(model, "float.onnx")
    return Source.open(store.save(model, Path("work/source.onnx").absolute()))


def saved(model):
    path = editing.save(model, Path("work/converted.onnx"))
    onnx.checker.check_model(path, full_check=True)
    return path


def in_int8(source):
    nodes = dynamic.dynamic_nodes(source.model.graph, is_portable=False)
    # The last kind of weights never saturates, whatever the CPU.
    return dynamic.dynamic_settings(source, nodes)[-1]


def in_fp16(source):
    return fp16.fp16_setting(source, frozenset())


DYNAMIC = {
    "products that share an input": (
        """(float[3, 32] x) => (float[3, 32] y) {
            a = Gemm <transB = 1> (x, w, b)
            c = MatMul(x, v)
            y = Add(a, c)
        }""",
        {"w": (32, 32), "v": (32, 32), "b": (32,)},
        ROWS,
    ),
    "a lookup before a product": (
        "(int64[3] x) => (float[3, 32] a, float[3, 8] y) {a = Gather(t, x) y = MatMul(a, w)}",
        {"t": (32, 32), "w": (32, 8)},
        IDS,
    ),
    "a table that is a product's weight too": (
        "(int64[3] x) => (float[3, 32] y) {rows = Gather(t, x) a = Relu(rows) y = MatMul(a, t)}",
        {"t": (32, 32)},
        IDS,
    ),
    "an LSTM": (
        """(float[3, 1, 32] x) => (float[3, 2, 1, 8] y) {
            y = LSTM <hidden_size = 8, direction = "bidirectional"> (x, w, r, b)
        }""",
        {"w": (2, 32, 32), "r": (2, 32, 8), "b": (2, 64)},
        ROWS[:, None],
    ),
}


@pytest.mark.parametrize("kind", [SIGNED, SEVEN_BITS, UNSIGNED], ids=lambda kind: kind.label)
@pytest.mark.parametrize("case", DYNAMIC)
def test_dynamic_int8_computes_what_the_runtimes_own_quantizer_does(case, kind, monkeypatch):
    text, shapes, x = DYNAMIC[case]
    monkeypatch.setattr(dynamic, "kinds_to_try", lambda symmetric: [kind])
    path = saved(in_int8(source_of(text, **shapes)).convert(frozenset()))
    types = quantization.QuantType
    quantization.quantize_dynamic(
        "float.onnx",
        "theirs.onnx",
        per_channel=True,
        reduce_range=kind is SEVEN_BITS,
        weight_type=types.QUInt8 if kind is UNSIGNED else types.QInt8,
    )
    assert sorted(operators(path)) == sorted(operators("theirs.onnx"))
    for ours, theirs in zip(run_file(path, x), run_file("theirs.onnx", x), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


@pytest.mark.parametrize(("weight", "result"), [((2, 32, 8), "2, 3, 8"), ((32,), "3")])
def test_dynamic_int8_takes_a_weight_that_is_no_matrix(weight, result):
    source = source_of(f"(float[3, 32] x) => (float[{result}] y) {{y = MatMul(x, w)}}", w=weight)
    path = saved(in_int8(source).convert(frozenset()))
    assert "MatMulInteger" in operators(path)
    np.testing.assert_allclose(run_file(path, ROWS), run_file("float.onnx", ROWS), atol=0.05)


def test_only_the_first_layers_read_the_raw_columns():
    source = source_of(
        """(float[3, 32] x) => (float[3, 32] y) {
            moved = Relu(x)
            first = MatMul(moved, w)
            second = MatMul(first, w)
            flags = Greater(x, second)
            numbers = Cast <to = 1> (flags)
            y = MatMul(numbers, w)
        }""",
        w=(32, 32),
    )
    graph = source.model.graph
    assert [node.name for node in dynamic.reading_raw(graph, graph.inputs)] == ["first"]


TWO_LAYERS = "(float[3, 32] x) => (float[3, 64] y) {a = MatMul(x, w) y = MatMul(a, v)}"


@pytest.mark.parametrize("setting_for", [in_int8, in_fp16])
def test_a_weight_is_rounded_once_and_one_that_stays_is_not_copied(setting_for):
    source = source_of(TWO_LAYERS, w=(32, 64), v=(64, 64))
    setting, written = setting_for(source), []
    for _ in range(2):
        model = store.load(saved(setting.convert(frozenset({"y"}))), weights=False)
        (kept,) = [tensor for tensor in model.graph.initializer if tensor.name == "v"]
        assert kept.external_data[0].value == "source.weights"
        written.append(sum(file.stat().st_size for file in Path("work").iterdir()))
    assert written[0] == written[1]
    assert [node.op_type for node in source.model.graph] == ["MatMul", "MatMul"]


def test_the_cost_of_a_run_is_the_elements_of_its_float_tensors():
    source = source_of(TWO_LAYERS, w=(32, 16), v=(16, 64))
    with counting_elements(source, OnnxRuntime(optimizes=False, is_isolated=False)) as cost_of:
        assert cost_of([ROWS]) == 3 * (16 + 64)
        assert cost_of([ROWS[:, :5]]) == np.inf


def test_large_files_are_loaded_one_at_a_time_to_compare_their_speed(monkeypatch):
    smaller = saved(in_int8(source_of(TWO_LAYERS, w=(32, 64), v=(64, 64))).convert(frozenset()))
    monkeypatch.setattr(trials, "_LARGEST_TIMED_IN_TURNS_BYTES", 1000)
    monkeypatch.setattr(trials, "_TIMED_SECONDS", 0)
    monkeypatch.delattr(trials, "_in_turns")
    assert trials.speed_of(OnnxRuntime(is_isolated=False), Path("float.onnx"), smaller, [ROWS]) > 0


FP16 = {
    "an operator without fp16 inside a branch": """{
        a = MatMul(x, w)
        no = Constant <value = bool {0}> ()
        y = If(no) <
            then_branch = t () => (float[3, 32] p) {p = MatMul(a, w)},
            else_branch = e () => (float[3, 32] q) {b = MatMul(a, w) q = Max(a, b)}
        >
    }""",
    "a loop": """{
        a = MatMul(x, w)
        n = Constant <value = int64 {2}> ()
        y = Loop(n, , a) <body = b (int64 i, bool go, float[3, 32] s) => (bool on, float[3, 32] t) {
            on = Identity(go)
            t = MatMul(s, w)
        }>
    }""",
    "a sequence": """{
        a = MatMul(x, w)
        both = SequenceConstruct(a, x)
        n = Constant <value = int64 {0}> ()
        y = SequenceAt(both, n)
    }""",
    "numbers in attributes": """{
        a = MatMul(x, w)
        sizes = Shape(a)
        zeros = ConstantOfShape(sizes)
        ones = ConstantOfShape <value = float[1] {1}> (sizes)
        half = Constant <value_float = 0.5> ()
        y = Sum(a, zeros, ones, half)
    }""",
}


@pytest.mark.parametrize("kept", ["", "a", "y"])
@pytest.mark.parametrize("case", FP16)
def test_fp16_is_valid_and_close_whichever_node_stays_in_float32(case, kept):
    source = source_of(f"(float[3, 32] x) => (float[3, 32] y) {FP16[case]}", w=(32, 32))
    model = in_fp16(source).convert(frozenset({kept}))
    (wanted,) = run_file("float.onnx", ROWS)
    for each in (model, fp16.rounding_each_tensor(model)):
        got = run_file(editing.save(each, Path("work/converted.onnx")), ROWS)[0]
        np.testing.assert_allclose(got, wanted, atol=0.02)
    assert "Cast" in operators(saved(model))


def test_fp16_turns_no_weight_into_zero_or_infinity():
    rounded = fp16._as_half(np.array([0, 1e-12, -1e9, -np.inf, np.nan, 0.5], np.float32))
    np.testing.assert_array_equal(rounded, [0, 2**-24, -65504, -np.inf, np.nan, 0.5])


def measured_and_plain(source, inputs, kept=frozenset(), forbidden=()):
    """Convert with and without samples. Return the operators of the first, and both errors."""
    nodes, runtime = (
        dynamic.dynamic_nodes(source.model.graph, False),
        OnnxRuntime(is_isolated=False),
    )
    measured = measure_products(source, nodes, [(x,) for x in inputs[1:]], runtime, forbidden)
    errors, wanted = [], run_file("float.onnx", inputs[0])[0]
    for known in (None, measured):
        model = dynamic.dynamic_settings(source, nodes, known)[-1].convert(kept)
        errors.append(np.square(run_file(saved(model), inputs[0])[0] - wanted).mean())
    return [node.op_type for node in model.graph], errors[1], errors[0]


@pytest.mark.parametrize(
    ("result", "kept", "products", "further"),
    [("Add(a, b)", "", 2, 0), ("Add(a, b)", "b", 1, 1), ("Sum(a, b, n)", "", 2, 1)],
)
def test_a_loud_channel_is_scaled_down_in_its_norm_unless_others_read_that(
    result, kept, products, further
):
    loud = ", ".join(["60.0"] + ["1.0"] * 31)
    source = source_of(
        f"""(float[40, 32] x) => (float[40, 32] y) <float[32] g = {{{loud}}}> {{
            n = LayerNormalization(x, g, c)
            a = MatMul(n, w)
            b = Gemm <transB = 1> (n, v, c)
            y = {result}
        }}""",
        w=(32, 32),
        v=(32, 32),
        c=(32,),
    )
    inputs = np.random.default_rng(0).standard_normal((9, 40, 32), np.float32)
    kinds, error, plain = measured_and_plain(source, inputs, frozenset(kept))
    assert error < plain / 3
    assert kinds.count("Mul") == 2 * products + further


@pytest.mark.parametrize(
    ("made", "is_scaled"),
    [
        ("s = Sigmoid(x) r = Mul(x, s)", True),
        ("e = Erf(x) g = Add(e, one) h = Mul(x, half) r = Mul(h, g)", True),
        ("r = Identity(x)", False),
        ("a = Abs(x) s = Sigmoid(a) r = Mul(x, s)", False),
    ],
)
def test_rows_are_scaled_only_where_no_input_can_go_lower_than_the_samples(made, is_scaled):
    numbers = "<float one = {1}, float half = {0.5}>"
    text = f"(float[1, 40, 32] x) => (float[1, 40, 8] y) {numbers} {{{made} y = MatMul(r, w)}}"
    inputs = np.random.default_rng(0).random((9, 1, 40, 32), np.float32)
    inputs[:, :, 0] *= 100
    kinds, *_ = measured_and_plain(source_of(text, w=(32, 8)), inputs)
    assert ("ReduceMax" in kinds) == is_scaled


def test_a_loud_token_does_not_coarsen_the_others():
    text = "(float[1, 40, 32] x) => (float[1, 40, 8] y) {r = Relu(x) y = MatMul(r, w)}"
    source = source_of(text, w=(32, 8))
    inputs = np.random.default_rng(0).standard_normal((9, 1, 40, 32), np.float32)
    inputs[:, :, 0] *= 30
    inputs[0, :, 1] = 0
    kinds, error, plain = measured_and_plain(source, inputs)
    assert "ReduceMax" in kinds and error < plain / 4
    assert "ReduceMax" not in measured_and_plain(source, inputs, forbidden=["ReduceMax"])[0]
