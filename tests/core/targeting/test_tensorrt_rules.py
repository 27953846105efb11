import onnx
import pytest

from onnxport.runtimes.targets.tensorrt_rules import objections

IF = """y = If(c) <then_branch = a () => (float[2, 2] p) {p = Relu(x)},
    else_branch = b () => (%s q) {q = %s}>"""
LOOP = """%s = Loop(%s, c, x) <body = b (int64 i, bool go, float[2, 2] v) => (%s)
    {on = Identity(go) w = %s each = Neg(v)}>"""
CARRIED = "bool on, float[2, 2] w"
# Each pair is a graph that breaks a limit, and one that differs in little else.
CASES = {
    "same rank": (
        IF % ("float[2]", "ReduceMax<axes = [0], keepdims = 0>(x)"),
        IF % ("float[2, 2]", "Neg(x)"),
    ),
    "fixed number of turns": (
        LOOP % ("z, y", "count", f"{CARRIED}, float[2, 2] each", "Relu(v)"),
        LOOP % ("z, y", "two", f"{CARRIED}, float[2, 2] each", "Relu(v)"),
    ),
    "keep their shape": (
        LOOP % ("y", "count", "bool on, float[4, 2] w", "Concat<axis = 0>(v, v)"),
        LOOP % ("y", "count", CARRIED, "Relu(v)"),
    ),
    "sorted=0": ("y, i = TopK<sorted = 0>(x, one)", "y, i = TopK(x, one)"),
    "k under": ("y, i = TopK(free, many)", "y, i = TopK(free, one)"),
    "fixed shape": ("y = EyeLike(free)", "y = EyeLike(x)"),
    "fixed size": ("y = Hardmax(free)", "y = Hardmax<axis = 0>(free)"),
    "reduction=add": ('y = ScatterND<reduction = "add">(x, one, x)', "y = ScatterND(x, one, x)"),
}


def found(nodes):
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> '
        "g (float[2, 2] x, float[2, n] free, bool c, int64 count) => (float[] y) "
        f"<int64 two = {{2}}, int64[1] one = {{1}}, int64[1] many = {{4000}}> {{{nodes}}}"
    )
    return list(objections(model))


@pytest.mark.parametrize("limit", CASES)
def test_a_limit_of_the_operator_table_is_named(limit):
    breaking, keeping = CASES[limit]
    (objection,) = found(breaking)
    assert limit in objection and not found(keeping)
