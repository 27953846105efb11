"""The integer form of float64 is held to NumPy, bit by bit."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper

from onnxport.graph import editing
from onnxport.graph.portable.float64 import float64_regions, retyping_rule
from onnxport.graph.portable.integer_floats import encoded
from onnxport.graph.queries import Facts
from onnxport.graph.rules import apply_rules, rewritten

RANDOM = np.random.default_rng(0)
SPECIAL = [0, 0.1, 0.7, 0.5, 1, 1.5, 2.5, 3, 90, 1 - 2**-53, 2**52 + 1, 2**60, np.inf, np.nan]
SPECIAL = np.array([*SPECIAL, *np.negative(SPECIAL)])
WIDE = RANDOM.standard_normal(4000) * 2.0 ** RANDOM.integers(-40, 40, 4000)
NEAR = WIDE * (1 + RANDOM.integers(-8, 8, 4000) * 2.0 ** RANDOM.integers(-53, -20, 4000))
SIZES = np.arange(4000.0)
LEFT = np.concatenate([SPECIAL.repeat(len(SPECIAL)), WIDE, WIDE, SIZES])
RIGHT = np.concatenate([np.tile(SPECIAL, len(SPECIAL)), WIDE[::-1], NEAR, np.full(4000, 0.7)])


def in_integers(operator, arrays, result, **attributes):
    def declared(name, dtype):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), [None])

    feed = dict(zip("ab", arrays, strict=False))
    node = helper.make_node(operator, list(feed), ["y"], **attributes)
    inputs = [declared(name, array.dtype) for name, array in feed.items()]
    graph = helper.make_graph([node], "one", inputs, [declared("y", result.dtype)])
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])
    converted = editing.from_proto(model)
    apply_rules(converted, [retyping_rule([], float64_regions(Facts(converted)))])
    model = editing.to_proto(converted)
    feed = {name: encoded(x) if x.dtype == np.float64 else x for name, x in feed.items()}
    (got,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    return np.abs(got).view(np.float64) * np.sign(got) if result.dtype == np.float64 else got


FUNCTIONS = {
    **{"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide},
    **{"Min": np.minimum, "Max": np.maximum, "Reciprocal": np.reciprocal, "Neg": np.negative},
    "Sign": np.sign,
    **{"Floor": np.floor, "Ceil": np.ceil, "Round": np.rint, "Equal": np.equal},
    **{"Less": np.less, "GreaterOrEqual": np.greater_equal},
}


@pytest.mark.parametrize("operator", FUNCTIONS)
@np.errstate(all="ignore")
def test_arithmetic_is_exact(operator):
    # Adding 0 turns -0 into 0, since the integers have one zero.
    arrays = [LEFT + 0, RIGHT + 0][: FUNCTIONS[operator].nin]
    wanted = FUNCTIONS[operator](*arrays)
    np.testing.assert_array_equal(in_integers(operator, arrays, wanted), wanted)


@pytest.mark.parametrize(
    ("values", "to"),
    [
        (LEFT, TensorProto.FLOAT),
        (LEFT, TensorProto.BOOL),
        (LEFT[np.isfinite(LEFT)], TensorProto.INT64),
        (np.float32([*LEFT, 1e-42, 3.4e38]), TensorProto.DOUBLE),
        (RANDOM.integers(-(2**62), 2**62, 999) >> RANDOM.integers(0, 63, 999), TensorProto.DOUBLE),
    ],
)
@np.errstate(all="ignore")
def test_casts_are_exact(values, to):
    wanted = values.astype(helper.tensor_dtype_to_np_dtype(to))
    np.testing.assert_array_equal(in_integers("Cast", [values], wanted, to=to), wanted)


@pytest.mark.parametrize("taken", [True, False])
@pytest.mark.parametrize("as_integers", [False, True])
def test_float64_is_replaced_in_both_branches_of_an_if(as_integers, taken):
    original = editing.from_proto(
        onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        g (float x, bool c) => (float y) <double half = {0.5}> {
            wide = Cast<to = 11>(x)
            chosen = If(c) <
                then_branch = yes () => (double t) { t = Mul(wide, half) },
                else_branch = no () => (double e) { e = Constant<value = double {7}>() }
            >
            y = Cast<to = 1>(chosen)
        }""")
    )
    before, regions = editing.to_proto(original), float64_regions(Facts(original))
    rule = retyping_rule([], regions) if as_integers else retyping_rule(regions)
    model, _ = rewritten(original, [rule])
    assert not float64_regions(Facts(model)) and editing.to_proto(original) == before
    session = onnxruntime.InferenceSession(editing.to_proto(model).SerializeToString())
    feed = {"x": np.array(3, np.float32), "c": np.array(taken)}
    assert session.run(None, feed)[0] == (1.5 if taken else 7)
