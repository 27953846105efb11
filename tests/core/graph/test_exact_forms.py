"""The exact forms, inside bodies and in each dtype, against NumPy in float64."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from helpers import Lambda, assert_matches, export
from onnxport.graph import editing, store
from onnxport.graph.exact_forms import EXACT_RULES, EXACT_STATISTICS
from onnxport.graph.rules import apply_rules

TYPES = {np.float32: "float", np.float64: "double"}


def rewritten_in_a_branch(nodes, rules, x):
    """Return the rules that applied, the operators that are left, and the branch's result."""
    kind = TYPES[x.dtype.type]
    model = editing.from_proto(
        onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]>
        g ({kind}[a, 1, b] x, bool c) => ({kind}[] y)
        <{kind}[1] one = {{1}}, {kind}[1] nil = {{0}}> {{
            y = If(c) <
                then_branch = yes () => ({kind}[] t) {{ {nodes} }},
                else_branch = no () => ({kind}[] e) {{ e = Identity(x) }}
            >
        }}""")
    )
    applied = apply_rules(model, rules)
    proto = editing.to_proto(model)
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    (result,) = session.run(None, {"x": x, "c": np.array(True)})
    return applied, {node.op_type for node in store.nodes(proto)}, result


@pytest.mark.parametrize("dtype", TYPES)
def test_the_logarithm_of_a_sigmoid(dtype):
    x = np.linspace(-60, 5, 66, dtype=dtype).reshape(1, 1, -1)
    _, _, result = rewritten_in_a_branch("s = Sigmoid(x) t = Log(s)", EXACT_RULES, x)
    wanted = -np.logaddexp(0, -x.astype(np.float64))
    np.testing.assert_allclose(result, wanted, rtol=500 * np.finfo(dtype).eps)


def test_a_float64_model_that_takes_the_logarithm_of_a_sigmoid_is_exported():
    model = Lambda(lambda x: x.double().sigmoid().log().float())
    export(model, torch.randn(2, 3), exporter="torchscript")
    assert_matches("model.onnx", model, torch.tensor([[-50.0, 0, 3]]))


def test_a_sigmoid_far_from_any_logarithm_stays():
    x = np.ones((1, 1, 1), np.float32)
    assert not rewritten_in_a_branch("s = Sigmoid(x) u = Exp(s) t = Log(u)", EXACT_RULES, x)[0]


@pytest.mark.parametrize("dtype", TYPES)
def test_an_elu_of_tiny_values(dtype):
    x = np.array([[[-1e-9, -1e-6, -2, 3]]], dtype)
    _, _, result = rewritten_in_a_branch("t = Elu(x)", EXACT_RULES, x)
    np.testing.assert_allclose(result, np.where(x < 0, np.expm1(x), x), rtol=1e-6)


@pytest.mark.parametrize("dtype", TYPES)
def test_a_maximum_that_is_tested_for_nan(dtype):
    nodes = "m = ReduceMax<axes = [2]>(x) n = IsNaN(m) t = Where(n, one, nil)"
    x = np.array([[[1, np.nan, 2]], [[1, 3, 2]]], dtype)
    assert rewritten_in_a_branch(nodes, EXACT_RULES, x)[2].ravel().tolist() == [1, 0]


def test_a_norm_inside_an_if_is_summed_in_float64():
    x = np.full((1, 1, 200_000), 0.7, np.float32)
    x[..., :700] = np.random.default_rng(0).standard_normal(700)
    nodes = "t = InstanceNormalization(x, one, nil)"
    _, operators, result = rewritten_in_a_branch(nodes, [EXACT_STATISTICS], x)
    assert "InstanceNormalization" not in operators
    wide = x.astype(np.float64)
    np.testing.assert_allclose(result, (wide - wide.mean()) / (wide.var() + 1e-5) ** 0.5, atol=2e-5)


@pytest.mark.parametrize("kind", ["float16", "double"])
def test_a_norm_in_another_dtype_stays(kind):
    model = onnx.parser.parse_model(f"""
    <ir_version: 8, opset_import: ["" : 17]>
    g ({kind}[1, 1, n] x, {kind}[1] s) => ({kind}[] y) {{ y = InstanceNormalization(x, s, s) }}""")
    assert not apply_rules(editing.from_proto(model), [EXACT_STATISTICS])
