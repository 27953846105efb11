import contextlib

from hypothesis import given
from hypothesis import strategies as st

from onnxport import InputError
from onnxport_generic import Options as GenericOptions
from onnxport_generic.inputs import described_inputs


def texts(pieces, most):
    return st.lists(st.sampled_from(pieces), max_size=most).map("".join)


@given(texts(["x", ":", "1x3", "..", "0", "-1", "mask", "int64", "[", "]", " ", "/", "1e3"], 7))
def test_any_input_is_described_or_refused(text):
    for given_as in ("input", "input_shape"):
        with contextlib.suppress(InputError):
            described = described_inputs(GenericOptions._parse({given_as: text}))
            assert bool(described) == bool(text or given_as == "input")
