import contextlib
from pathlib import Path

import onnx
import pytest
import yaml
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from onnxport import Axis, InputError, Pixels, parse_assignments, parse_shape, read_settings
from onnxport.batch import zoo
from onnxport.building.inputs.syntax import format_dynamic, parse_dtype, parse_dynamic, parse_pixels
from onnxport.cli import flags
from onnxport.graph import packing
from onnxport.pipeline import recipe
from onnxport_generic import Options as GenericOptions
from onnxport_generic.inputs import described_inputs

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


WORDS = ["imagenet", "mean=", "std=", "crop=", "0.5", "255", ",", " ", "-", "nan", "bgr", "1e999"]
YAML = ["a", "plugin", "generic", "options", "models", "name", "each", "with", "format", "1", "*.x"]
YAML += [
    ": ",
    "\n",
    "\n  ",
    "\n  - ",
    "[",
    "]",
    "{",
    "}",
    ",",
    "&a ",
    "*a",
    "\t",
    "'",
    "? ",
    "<<",
    "~",
]


def texts(pieces, most):
    return st.lists(st.sampled_from(pieces), max_size=most).map("".join)


@given(texts(WORDS, 6))
def test_any_pixels_are_usable_or_refused(text):
    with contextlib.suppress(InputError):
        pixels = Pixels(**parse_pixels([text]))
        assert min(pixels.std) > 0 and 0 < pixels.crop_share <= 1


@given(texts(["x", ":", "1x3", "..", "0", "-1", "mask", "int64", "[", "]", " ", "/", "1e3"], 7))
def test_any_input_is_described_or_refused(text):
    for given_as in ("input", "input_shape"):
        with contextlib.suppress(InputError):
            described = described_inputs(GenericOptions._parse({given_as: text}))
            assert bool(described) == bool(text or given_as == "input")


plain_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(YAML[:9]), inner, max_size=3)
    ),
)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("documents")


@settings(max_examples=300)
@given(texts(YAML, 14) | plain_values.map(yaml.safe_dump))
def test_any_recipe_or_zoo_is_read_or_refused(scratch, text):
    (scratch / "a.yaml").write_text(text)
    with contextlib.suppress(InputError):
        assert recipe.read(scratch / "a.yaml").folder == scratch
    with contextlib.suppress(InputError):
        assert zoo.read(scratch / "a.yaml").names


@given(
    st.dictionaries(st.sampled_from(sorted(GenericOptions.model_fields)), plain_values, max_size=2)
)
def test_any_value_of_an_option_is_taken_or_refused(values):
    with contextlib.suppress(InputError):
        given = recipe.Recipe(Path("/a"), layers=[recipe.Values(values, Path("/b"))])
        assert GenericOptions._parse(given.values(GenericOptions)).model_fields_set <= values.keys()


@given(st.dictionaries(st.text("abc", min_size=1), plain_values))
def test_a_mapping_in_a_recipe_reaches_the_model_as_it_was(arguments):
    assume("inf" not in repr(arguments))
    assert parse_assignments(GenericOptions._parse({"arg": arguments}).arg) == arguments


@given(
    st.lists(st.sampled_from(["--static", "--outputs", "--no_verify", "false", "a", "-o", "-1"]))
)
def test_rewriting_a_command_line_drops_no_value(words):
    line = flags.rewritten(words, GenericOptions)
    assert sum(word.endswith("a") for word in line) == words.count("a")
    assert not any("_" in word for word in line)


@given(st.integers(0, 2**17))
def test_a_streamed_field_is_what_protobuf_writes(length):
    tensor = onnx.TensorProto(raw_data=bytes(length))
    assert packing._field_header(9, length) + bytes(length) == tensor.SerializeToString()
