import json
from pathlib import Path

import pytest

from helpers import NET_LINE
from onnxport import parse_assignments


def test_assignments_take_python_and_json_literals_and_text():
    pairs = ["a=3", "b=1e-3", "c=true", "d=None", "e=(1, 2)", "f=resnet18.a1_in1k", "g=x=y"]
    values = [3, 1e-3, True, None, (1, 2), "resnet18.a1_in1k", "x=y"]
    assert list(parse_assignments(pairs).values()) == values


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.JSON", '\ufeff{\r\n\t"classes": "5"\r\n}'), ("a.Yaml", "classes:\t'5'\r\n")],
)
def test_a_quoted_number_in_an_argument_file(cli, net, name, text):
    Path(name).write_bytes(text.encode())
    assert cli(f"{NET_LINE} --args-file {name}")[0] == 0


def test_a_quoted_number_that_nothing_says_is_one_is_named(cli, net, write):
    write("net.py", Path("net.py").read_text().replace("classes=5", "classes"))
    write("a.json", json.dumps({"classes": "5"}))
    assert "classes is given as text" in cli(f"{NET_LINE} --args-file a.json")[2]
