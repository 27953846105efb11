"""Generated recipes and zoos are read or refused, and never end in a traceback."""

import contextlib
from pathlib import Path

import pytest
import yaml
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from onnxport import InputError, parse_assignments
from onnxport.batch import zoo
from onnxport.pipeline import recipe
from onnxport_generic import Options as GenericOptions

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
