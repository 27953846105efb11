import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxport import Axis, InputError, Pixels, parse_assignments, parse_shape
from onnxport.building.inputs.syntax import format_dynamic, parse_dtype, parse_dynamic, parse_pixels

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


WORDS = ["imagenet", "mean=", "std=", "crop=", "0.5", "255", ",", " ", "-", "nan", "bgr", "1e999"]


def texts(pieces, most):
    return st.lists(st.sampled_from(pieces), max_size=most).map("".join)


@given(texts(WORDS, 6))
def test_any_pixels_are_usable_or_refused(text):
    with contextlib.suppress(InputError):
        pixels = Pixels(**parse_pixels([text]))
        assert min(pixels.std) > 0 and 0 < pixels.crop_share <= 1
