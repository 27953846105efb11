import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxport import Axis, InputError, parse_assignments, parse_shape, read_settings
from onnxport.inputs.syntax import format_dynamic, parse_dtype, parse_dynamic

sizes = st.integers(1, 10**6)


@given(st.lists(sizes, min_size=1, max_size=6))
def test_shapes_as_people_type_them(shape):
    for text in (
        "x".join(map(str, shape)),
        ",".join(map(str, shape)),
        str(shape),
        str(tuple(shape)),
    ):
        assert parse_shape(text) == tuple(shape)


@given(sizes, st.none() | sizes, st.integers(2, 64))
def test_a_suggested_range_reads_back(low, high, multiple):
    parsed = parse_dynamic(format_dynamic(Axis("height", min=low, max=high, multiple=multiple)))
    assert (parsed.axis, parsed.limits["min"], parsed.limits.get("max")) == ("height", low, high)
    assert parsed.limits["multiple"] == multiple


@pytest.mark.parametrize(
    "parse", [parse_shape, parse_dtype, parse_dynamic, lambda t: parse_assignments([t])]
)
@given(st.text("0123456789x,.=:-[]( )abé²\0", max_size=12))
def test_any_text_is_parsed_or_refused_cleanly(parse, text):
    with contextlib.suppress(InputError):
        assert parse(text) is not None


def test_assignments_take_python_and_json_literals_and_text():
    pairs = ["a=3", "b=1e-3", "c=true", "d=None", "e=(1, 2)", "f=resnet18.a1_in1k", "g=x=y"]
    values = [3, 1e-3, True, None, (1, 2), "resnet18.a1_in1k", "x=y"]
    assert list(parse_assignments(pairs).values()) == values


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"), [("a.JSON", '{\r\n\t"é": 1e-3}'), ("a.yml", "é: 1e-3\r\n")]
)
def test_settings_as_editors_save_them(tmp_path, encoding, name, text):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert read_settings(tmp_path / name) == {"é": 0.001}
