"""The engine of graph rules, its builder and its queries, on small graphs written as text."""

import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

from onnxport.graph import editing, queries, store
from onnxport.graph.queries import Facts
from onnxport.graph.rules import Rule, apply_rules, each_node, rewritten

NESTED = """
g (float[N] x, bool c, int64 n) => (float[N] y) {
    two = Constant<value = float {2}>()
    a = Pow(x, two)
    y = If(c) <
        then_branch = yes () => (float[N] t) { t = Pow(a, two) },
        else_branch = no () => (float[N] e) {
            e = Loop(n, , a) <body = step (int64 i, bool go, float[N] v) => (bool on, float[N] w) {
                on = Identity(go)
                w = Pow(v, two)
            }>
        }
    >
}"""


def parsed(text):
    return editing.from_proto(
        onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]>{text}')
    )


def operators(model):
    return [node.op_type for node in queries.nodes_in(model.graph)]


def values(model):
    return ir.convenience.create_value_mapping(model.graph)


def run(model, **feed):
    proto = editing.to_proto(model)
    onnx.checker.check_model(proto, full_check=True)
    return onnxruntime.InferenceSession(proto.SerializeToString()).run(None, feed)


SQUARES = Rule(
    "wrote a square as a product",
    {"Pow"},
    each_node(lambda builder, _: builder.input(0) * builder.input(0)),
    lambda _, node: np.array_equal(queries.constant(node.inputs[1]), 2),
)


@pytest.mark.parametrize(("taken", "power"), [(True, 4), (False, 8)])
def test_a_rule_enters_if_and_loop(taken, power):
    model, x = parsed(NESTED), np.float32([1, 2, 3])
    assert apply_rules(model, [SQUARES]) == [SQUARES]
    assert operators(model) == ["Mul", "If", "Mul", "Loop", "Identity", "Mul"]
    assert run(model, x=x, c=np.array(taken), n=np.array(2))[0].tolist() == (x**power).tolist()
    assert {"a", "t", "w", "y"} <= values(model).keys()


def test_rewriting_a_copy_leaves_the_model_and_always_gives_the_same_bytes():
    model = parsed(NESTED)
    before = editing.to_proto(model).SerializeToString()
    one, other = (editing.to_proto(rewritten(model, [SQUARES])[0]) for _ in range(2))
    assert one.SerializeToString() == other.SerializeToString() != before
    assert editing.to_proto(model).SerializeToString() == before


def test_a_graph_without_the_operator_is_neither_copied_nor_inferred(monkeypatch):
    monkeypatch.delattr(onnx.shape_inference, "infer_shapes")
    monkeypatch.delattr(editing, "copy")
    model = parsed("g (float[N] x) => (float[N] y) { y = Relu(x) }")
    typed = Rule("", {"Pow"}, SQUARES.rewrite, lambda facts, n: facts.rank(n.inputs[0]) == 1)
    assert rewritten(model, [typed]) == (model, [])


def test_a_rewrite_that_declines_leaves_no_trace():
    def declining(builder, node):
        builder.input(0).op("Neg")

    model = parsed(NESTED)
    assert not apply_rules(model, [Rule("", {"Pow"}, each_node(declining))])
    assert len(values(model)["x"].uses()) == 1


def test_an_input_that_replaces_an_output_keeps_both_names():
    model = parsed("g (float[N] x) => (float[N] y) { a = Relu(x) y = Relu(a) }")
    apply_rules(model, [Rule("", {"Relu"}, each_node(lambda builder, _: builder.input(0)))])
    assert [value.name for value in (*model.graph.inputs, *model.graph.outputs)] == ["x", "y"]
    assert run(model, x=np.float32([-1]))[0] == -1


def test_a_rule_may_edit_the_whole_graph_and_the_next_sees_the_new_types():
    def narrow(facts, nodes):
        nodes[0].attributes["to"] = ir.AttrInt64("to", ir.DataType.FLOAT16)
        return facts.dtype(nodes[0].inputs[0]) == ir.DataType.FLOAT

    def look(facts, node):
        seen.append(facts.dtype(node.inputs[0]))

    seen = []
    model = parsed("g (float[N] x) => (bool[N] y) { a = Cast<to = 11>(x) y = IsNaN(a) }")
    looking, whole = Rule("", {"IsNaN"}, SQUARES.rewrite, look), Rule("", None, narrow)
    assert apply_rules(model, [looking, whole, looking]) == [whole]
    assert seen == [ir.DataType.DOUBLE, ir.DataType.FLOAT16]


def test_facts_tell_apart_two_bodies_that_use_one_name():
    model = parsed("""
    g (float[N, 3] x, bool c) => (float[] y) {
        y = If(c) <
            then_branch = yes () => (t) { v = Cast<to = 11>(x) t = Cast<to = 1>(v) },
            else_branch = no () => (e) { v = Shape(x) e = Cast<to = 1>(v) }
        >
    }""")
    facts = Facts(model)
    found = [body[0].outputs[0] for body in queries.bodies_of(model.graph[0])]
    assert [facts.dtype(value) for value in found] == [ir.DataType.DOUBLE, ir.DataType.INT64]
    assert [facts.shape(value) for value in found] == [[None, 3], [2]]
    assert [value in queries.from_input_values(model.graph) for value in found] == [True, False]
    assert all(map(facts.varies, found))


def test_dependence_reaches_the_values_that_a_loop_carries():
    model = parsed(NESTED)
    found = queries.downstream(model.graph, [values(model)["x"]])
    assert {"a", "t", "v", "w", "e", "y"} <= {value.name for value in found}
    assert values(model)["two"] not in found


def test_removing_an_if_removes_what_only_its_bodies_read():
    model = parsed(NESTED)
    model.graph.outputs[0] = values(model)["two"]
    editing.remove_unused(model)
    assert operators(model) == ["Constant"]


def test_weights_stay_in_their_file(tmp_path):
    proto = editing.to_proto(
        parsed("g (float[N] x) => (float[N] y) <float two = {2}> { a = Pow(x, two) y = Add(a, w) }")
    )
    weight = np.arange(4096, dtype=np.float32)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    model = editing.load(store.save(proto, tmp_path / "raw.onnx"))
    saved = editing.save(rewritten(model, [SQUARES])[0], tmp_path / "new.onnx")
    assert store.locations(store.load(saved, weights=False)) == ["raw.weights"]
    assert np.array_equal(queries.constant(values(editing.load(saved))["w"]), weight)
    assert queries.constant(values(editing.from_proto(proto))["w"]) is None


def test_a_sparse_constant_has_a_type_and_no_known_values(tmp_path):
    proto = editing.to_proto(parsed("g () => (float[] y) { y = Constant<value_float = 1.0>() }"))
    parts = map(onnx.numpy_helper.from_array, (np.float32([5]), np.int64([2])))
    sparse = onnx.helper.make_sparse_tensor(*parts, [2, 3])
    proto.graph.node[0].attribute[0].CopyFrom(onnx.helper.make_attribute("sparse_value", sparse))
    model = editing.from_proto(proto, tmp_path)
    (value,) = model.graph.outputs
    assert Facts(model).shape(value) == [2, 3] and queries.constant(value) is None


def test_onnx_ir_gets_sympy_only_when_it_uses_it():
    script = """
import sys
from onnxport.graph.quick_import import import_onnx_ir
import_onnx_ir()
import onnx_ir
assert "sympy" not in sys.modules
if hasattr(onnx_ir.SymbolicDim, "evaluate"):
    assert (onnx_ir.SymbolicDim("max(n, 3)") + 1).evaluate({"n": 7}) == 8
import sympy
assert isinstance(sympy.Max, type)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
