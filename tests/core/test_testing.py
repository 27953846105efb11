"""The conformance kit fails a plugin that breaks each rule, and the host names a faulty install."""

import pytest

import onnxport
from onnxport.testing import check_plugin

PLUGIN = """
import numpy as np
import onnxport
from onnxport import Axis, Input, Inputs
{top}

@onnxport.hookimpl
def build_model():
    from torch import nn
    return nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.GELU())

@onnxport.hookimpl
def make_dummy_inputs():
    return Inputs({{"x": Input((Axis("batch"), 4))}}, sampler=lambda drawn, rng: {{"x": {values}}})

@onnxport.hookimpl
def patch_for_export(model, stack):
    import torch
    {patch}
"""
GOOD = {
    "top": "",
    "values": "rng.random(drawn['x'].shape)",
    "patch": "model[1] = torch.nn.Identity()",
}


def test_a_good_plugin_passes(write, tmp_path):
    assert check_plugin(write("mine.py", PLUGIN.format(**GOOD))).verified
    assert not list(tmp_path.glob("*.onnx"))


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"top": "import torch"}, "imports torch"),
        ({"values": "rng.random((2, 4))"}, "must have the shape"),
        ({"values": "np.random.rand(*drawn['x'].shape)"}, "One seed gives two"),
        ({"values": "np.ones(drawn['x'].shape)"}, "Two seeds give the same"),
        ({"patch": "model[2] = torch.nn.ReLU()"}, "changes the outputs"),
        ({"patch": "model[0].weight.data.mul_(2)"}, "writes into"),
        ({"patch": "torch.nn.Dropout.forward = lambda self, x: x"}, r"leaves .*Dropout\.forward"),
        (
            {"patch": "torch.nn.functional.dropout = lambda x, *_: x"},
            r"leaves .*functional\.dropout",
        ),
    ],
)
def test_each_rule_can_fail(write, monkeypatch, change, says):
    import torch

    for owner, name in ((torch.nn.Dropout, "forward"), (torch.nn.functional, "dropout")):
        monkeypatch.setattr(owner, name, getattr(owner, name))  # to have it put back
    with pytest.raises(AssertionError, match=says):
        check_plugin(write("mine.py", PLUGIN.format(**GOOD | change)))


@pytest.mark.parametrize(
    ("old", "new", "says"),
    [
        (
            "import numpy as np",
            "API_VERSION = 2",
            "mine is written for plugin API 2(?s:.*)newer onnxport",
        ),
        (
            "@onnxport.hookimpl\ndef patch",
            "def patch",
            "mine is not marked(?s:.*)@onnxport.hookimpl",
        ),
        ("return Inputs", "return 3 or Inputs", "mine gave a int(?s:.*)tensors or"),
        ("return nn.Seq", "return [] and nn.Seq", "mine returned list(?s:.*)must return a Module"),
    ],
)
def test_a_fault_names_the_plugin_and_the_cure(write, old, new, says):
    with pytest.raises(onnxport.InputError, match=says):
        onnxport.run(write("mine.py", PLUGIN.format(**GOOD).replace(old, new)))


def test_broken_and_duplicate_plugins_are_listed_and_stop_no_other(cli, net, write, monkeypatch):
    from helpers import NET_LINE

    for owner, name in (("one", "twin"), ("two", "twin"), ("three", "cracked")):
        write(f"site/{owner}-1.dist-info/METADATA", f"Name: {owner}\nVersion: 1")
        write(f"site/{owner}-1.dist-info/entry_points.txt", f"[onnxport.plugins]\n{name} = cracked")
    write("site/cracked.py", "raise SystemExit('no licence')")
    monkeypatch.syspath_prepend("site")
    code, out, _ = cli("plugins")
    rows = {row.split()[0]: row for row in out.splitlines()}
    assert code == 0 and "broken" not in rows["generic"]
    assert "broken" in rows["cracked"] and "no licence" in rows["cracked"]
    assert "both provide" in rows["twin"] and "pip uninstall" in rows["twin"]
    assert cli(NET_LINE)[0] == 0
