from hypothesis import given
from hypothesis import strategies as st

from onnxport.cli import flags
from onnxport_generic import Options as GenericOptions


@given(
    st.lists(st.sampled_from(["--static", "--outputs", "--no_verify", "false", "a", "-o", "-1"]))
)
def test_rewriting_a_command_line_drops_no_value(words):
    line = flags.rewritten(words, GenericOptions)
    assert sum(word.endswith("a") for word in line) == words.count("a")
    assert not any("_" in word for word in line)


def test_a_switch_takes_a_value_as_in_argparse_scripts():
    line = ["--static", "False", "--trust_pickle=yes", "--verify", "net.py", "--optimize=maybe"]
    wanted = ["--no-static", "--trust-pickle", "--verify", "net.py", "--optimize=maybe"]
    assert flags.rewritten(line, GenericOptions) == wanted
