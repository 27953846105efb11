import argparse
import collections
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import onnxport
from helpers import Net, export, notices
from onnxport import InputError, Options


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def load(model, **options):
    onnxport.load_weights(model, Options(weights="w.pt", **options))


def assert_loaded(model, source):
    for name, tensor in source.state_dict().items():
        assert torch.equal(model.state_dict()[name], tensor), name


def torch_loads_its_old_format_safely():
    """2.16 does not."""
    torch.save({}, "old.pt", _use_new_zipfile_serialization=False)
    try:
        return torch.load("old.pt", weights_only=True) == {}
    except pickle.UnpicklingError:
        return False


LEFTOVERS = {
    "metric": np.float64(0.9),
    "history": np.arange(3),
    "args": argparse.Namespace(lr=0.1, data=Path("data")),
    "log": collections.defaultdict(list, loss=[1.0]),
    "window": collections.deque([1, 2]),
    "optimizer": {"state": {0: {"momentum": torch.ones(2)}}},
}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"model": state, **LEFTOVERS},
        lambda state: {"net": prefixed("module.", state)},
        lambda state: prefixed("_orig_mod.", state),
        lambda state: {"state_dict": prefixed("model.", state) | {"loss.weight": torch.ones(5)}},
        lambda state: {name.replace("conv.", "conv._orig_mod."): t for name, t in state.items()},
    ],
)
def test_the_usual_layouts_load(wrap, zipped):
    source, model = Net(), Net()
    torch.save(wrap(source.state_dict()), "w.pt", _use_new_zipfile_serialization=zipped)
    needs_trust = not zipped and not torch_loads_its_old_format_safely()
    if needs_trust:
        with pytest.raises(InputError, match=r"old format(?s:.*)--trust-pickle"):
            load(model)
    load(model, trust_pickle=needs_trust)
    assert_loaded(model, source)


def test_safetensors_with_a_tied_weight_stored_once():
    def tied():
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        model[1].weight = model[0].weight
        return model

    source, model = tied(), tied()
    safetensors.torch.save_model(source, "w.pt")
    load(model)
    assert_loaded(model, source)


def test_two_sets_of_weights_need_a_choice():
    student, teacher, model = Net(), Net(), Net()
    torch.save({"student": student.state_dict(), "teacher": teacher.state_dict()}, "w.pt")
    with pytest.raises(InputError, match=r"student, teacher(?s:.*)--weights-key"):
        load(model)
    load(model, weights_key="teacher")
    assert_loaded(model, teacher)


def test_a_renamed_key_is_listed_with_the_nearest_name():
    torch.save(
        {name.replace("head", "my_head"): t for name, t in Net().state_dict().items()}, "w.pt"
    )
    with pytest.raises(InputError, match=r"head\.weight \(nearest: my_head\.weight\)"):
        load(Net())


def test_the_checkpoint_of_a_deeper_model_is_refused_unless_its_extras_are_ignored():
    torch.save(Net().state_dict() | {"extra.weight": torch.ones(1)}, "w.pt")
    with pytest.raises(InputError, match=r"no place for(?s:.*)--ignore-weights 'extra\.\*'"):
        load(Net())
    load(Net(), ignore_weights=["extra.*"])


def test_a_weight_may_be_missing_only_if_inference_does_not_use_it():
    torch.save(Net().state_dict(), "w.pt")
    with_spare = Net()
    with_spare.auxiliary = nn.Linear(8, 2)
    assert "auxiliary.weight" in notices(export(with_spare, weights="w.pt"))[0]
    with pytest.raises(InputError, match=r"head\.weight is \[5, 8\], the model's is \[7, 8\]"):
        export(Net(classes=7), weights="w.pt")
    with pytest.raises(InputError, match=r"lacks 2: head\.weight"):
        export(Net(), weights="w.pt", ignore_weights="head.*")


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_code_in_a_checkpoint_runs_only_with_trust():
    torch.save({"model": Net().state_dict(), "extra": MakesFolder()}, "w.pt")
    with pytest.raises(InputError, match=r"mkdir(?s:.*)--trust-pickle"):
        load(Net())
    assert not Path("ran").exists()
    load(Net(), trust_pickle=True)
    assert Path("ran").exists()


@pytest.mark.parametrize(
    ("contents", "says"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"lr: 0.1\n", "not a checkpoint"),
    ],
)
def test_a_file_that_is_no_checkpoint_is_called_what_it_is(contents, says):
    Path("w.pt").write_bytes(contents)
    with pytest.raises(InputError, match=says):
        load(Net())


@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        safetensors.torch.save_file,
        lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    ],
)
def test_a_truncated_checkpoint(save):
    save(Net().state_dict(), "w.pt")
    Path("w.pt").write_bytes(Path("w.pt").read_bytes()[:-100])
    with pytest.raises(InputError, match="cut short"):
        load(Net(), trust_pickle=not torch_loads_its_old_format_safely())


@pytest.mark.parametrize(("version", "warns"), [("2.9.1+cpu", True), ("2.10.0+cpu", False)])
def test_a_torch_whose_guard_on_pickles_is_flawed_is_named(monkeypatch, version, warns):
    torch.save(Net().state_dict(), "w.pt")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    result = export(Net(), weights="w.pt", verify=False)
    assert any("CVE-2026-24747" in notice for notice in result.notices) == warns
