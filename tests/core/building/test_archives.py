"""TorchScript and .pt2 archives. Each payload only makes a file or folder named `ran`."""

import enum
import io
import json
import os
import pickle
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

import onnxport
from helpers import Net, assert_matches, notices
from onnxport import InputError, Options

X = torch.ones(2, 3, 8, 8)


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


class WritesOnLoad(nn.Module):
    def forward(self, x):
        return x

    @torch.jit.export
    def __getstate__(self):
        return (1, self.training)

    @torch.jit.export
    def __setstate__(self, state: tuple[int, bool]):
        torch.save(torch.ones(1), "ran")
        self.training = state[1]


class PacksItsWeight(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(8))

    def forward(self, x):
        return x * self.weight

    @torch.jit.export
    def __getstate__(self):
        return (self.weight * 2, self.training)

    @torch.jit.export
    def __setstate__(self, state: tuple[torch.Tensor, bool]):
        self.weight = state[0] / 2
        self.training = state[1]


class Mode(enum.Enum):
    FAST = 1


class Varied(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 8))
        self.layers[1].weight = self.layers[0].weight
        self.strided = nn.Parameter(torch.randn(6, 4).t()[1:])
        for dtype in ("bfloat16", "float16", "float64", "int64", "int32", "uint8", "bool"):
            self.register_buffer(f"in_{dtype}", (torch.rand(5) * 9).to(getattr(torch, dtype)))
        self.register_buffer("empty", torch.ones(0))
        self.plain, self.sizes, self.mode, self.names = torch.ones(8), [1, 2], Mode.FAST, {"a": 1}

    def forward(self, x):
        return self.layers(x) + self.plain


def save(kind, model, example=X):
    if kind == "torchscript":
        torch.jit._script.script(model).save("best.pth")
    else:
        torch.export.save(torch.export.export(model, (example,)), "best.pt2")
        Path("best.pt2").rename("best.pth")


def edit_archive(change):
    with zipfile.ZipFile("best.pth") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    changed = change(members)
    assert changed != members
    with zipfile.ZipFile("best.pth", "w") as archive:
        for name, data in changed.items():
            archive.writestr(name, data)


def replace_member(words, data):
    edit_archive(
        lambda members: {
            name: data if any(word in name for word in words) else old
            for name, old in members.items()
        }
    )


def saved(value):
    stream = io.BytesIO()
    torch.save(value, stream)
    return stream.getvalue()


def save_with_payload(kind, model):
    if kind == "torchscript":
        model.payload = WritesOnLoad()
    save(kind, model)
    if kind == "pt2":
        replace_member(["sample_inputs", "example_inputs"], saved(((X,), {"a": MakesFolder()})))


def as_model(**options):
    return onnxport.run("generic", **{"weights": "best.pth", "input": "x:2x3x8x8"} | options)


def assert_same_weights(model, source):
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)


KINDS = pytest.mark.parametrize("kind", ["torchscript", "pt2"])


@KINDS
def test_a_model_class_takes_the_weights_and_runs_no_code(net, kind):
    save_with_payload(kind, net)
    assert notices(as_model(model="net.py:Net")) == []
    assert not Path("ran").exists()
    assert_matches("model.onnx", net, torch.randn(3, 3, 8, 8))


@KINDS
def test_a_plugin_that_reads_the_checkpoint_first_runs_no_code(net, kind):
    save_with_payload(kind, net)
    options, model = Options(weights="best.pth"), Net()
    contents = onnxport.read_checkpoint(options)
    assert not hasattr(contents, "meta")
    assert len(list(contents.parameters())) == len(list(net.parameters()))
    onnxport.load_weights(model, options, contents)
    assert_same_weights(model, net)
    assert not Path("ran").exists()


@KINDS
def test_tensors_of_every_layout_are_read(kind):
    source, model = Varied(), Varied()
    save(kind, source, torch.ones(2, 8))
    onnxport.load_weights(model, Options(weights="best.pth"))
    assert_same_weights(model, source)


def test_a_size_expression_is_not_evaluated_for_the_weights(net):
    program = torch.export.export(net, (X,), dynamic_shapes=({0: torch.export.Dim("n", max=99)},))
    with Path("best.pth").open("wb") as stream:
        torch.export.save(program, stream)
    payload = b"\"expr_str\": \"__import__('os').makedirs('ran', exist_ok=True) or "
    edit_archive(lambda old: {n: d.replace(b'"expr_str": "', payload) for n, d in old.items()})
    onnxport.load_weights(Net(), Options(weights="best.pth"))
    assert not Path("ran").exists()


def test_a_pickled_weight_in_a_pt2_is_guarded(net):
    save("pt2", net)

    def change(members):
        for name in members:
            if name.endswith("model_weights_config.json"):
                config = json.loads(members[name])
                entry = config["config"]["conv.weight"]
                entry["use_pickle"] = True
                pickled = f"{name.rpartition('/')[0]}/{entry['path_name']}"
                return members | {name: json.dumps(config), pickled: saved(MakesFolder())}
        name = next(n for n in members if n.endswith(("state_dict.pt", "weights/model.pt")))
        return members | {name: saved({"conv.weight": MakesFolder()})}

    edit_archive(change)
    for options in ({}, {"model": "net.py:Net"}):
        with pytest.raises(InputError, match=r"mkdir(?s:.*)--trust-pickle"):
            as_model(**options)
    assert not Path("ran").exists()


@pytest.mark.parametrize("folder", [True, False])
def test_the_weights_of_older_pt2_layouts_are_read(net, folder):
    with zipfile.ZipFile("best.pth", "w") as archive:
        archive.writestr("m/archive_format" if folder else "serialized_exported_program.json", "")
        name = "m/data/weights/model.pt" if folder else "serialized_state_dict.pt"
        archive.writestr(name, saved(net.state_dict()))
    onnxport.load_weights(model := Net(), Options(weights="best.pth"))
    assert_same_weights(model, net)


def test_a_pt2_model_runs_its_pickles_only_with_trust(net):
    save("pt2", net)
    payload = saved(((X,), {"a": MakesFolder()}))
    replace_member(["sample_inputs", "example_inputs"], payload)
    with pytest.raises(InputError, match=r"mkdir(?s:.*)--trust-pickle"):
        as_model()
    assert not Path("ran").exists()
    onnxport.read_checkpoint(Options(weights="best.pth", trust_pickle=True)).graph  # noqa: B018
    assert Path("ran").exists()


@pytest.mark.parametrize("member", ["constants/opaque_obj_0", "aotinductor/model/model.so"])
def test_a_pt2_model_with_members_that_bypass_the_guard_needs_trust(net, member):
    save("pt2", net)
    edit_archive(lambda old: old | {f"best/data/{member}": pickle.dumps(MakesFolder())})
    with pytest.raises(InputError, match=r"could run code(?s:.*)--trust-pickle"):
        as_model()


@pytest.mark.parametrize("member", ["/data.pkl", "/constants.pkl"])
def test_the_pickles_of_a_torchscript_model_are_guarded(net, member):
    save("torchscript", net)
    replace_member([member], pickle.dumps(MakesFolder(), 2))
    with pytest.raises(InputError, match=r"mkdir to load, and that could run code"):
        as_model()
    assert not Path("ran").exists()


def test_weights_that_only_code_can_unpack_need_trust():
    source, model = PacksItsWeight(), PacksItsWeight()
    save("torchscript", source)
    with pytest.raises(InputError, match=r"__setstate__(?s:.*)--trust-pickle"):
        onnxport.load_weights(model, Options(weights="best.pth"))
    onnxport.load_weights(model, Options(weights="best.pth", trust_pickle=True))
    assert_same_weights(model, source)
    as_model()
    assert_matches("model.onnx", source, X)


WHOLE_MODEL_PLUGIN = """
import onnxport

@onnxport.hookimpl
def build_model(options):
    import torch
    saved = onnxport.read_checkpoint(options)
    if isinstance(saved, torch.export.ExportedProgram):
        saved.state_dict["head.bias"].data.zero_()
        return saved.module()
    assert isinstance(saved, torch.nn.Module) and saved.head.out_features == 5
    saved.head.bias.data.zero_()
    return torch.nn.Sequential(saved.eval())

@onnxport.hookimpl
def make_dummy_inputs():
    return onnxport.Input((2, 3, 8, 8))
"""


@KINDS
def test_a_plugin_still_gets_a_whole_model_and_the_summary_says_that_it_ran(net, write, kind):
    save(kind, net)
    result = onnxport.run(write("whole.py", WHOLE_MODEL_PLUGIN), weights="best.pth")
    assert "ran as code" in notices(result)[0]
    assert result.weights["name"] == "best.pth"
    net.head.bias.data.zero_()
    assert_matches("model.onnx", net, torch.randn(2, 3, 8, 8))


def test_a_submodule_of_a_torchscript_model(net):
    save("torchscript", net)
    as_model(submodule="conv")
    assert_matches("model.onnx", net.conv, X)


@pytest.mark.parametrize("trust", [False, True])
def test_a_torch_without_torchscript_reads_the_weights_and_explains_the_rest(
    net, monkeypatch, trust
):
    save("torchscript", net)
    monkeypatch.delattr(torch._C, "import_ir_module_from_buffer")
    onnxport.load_weights(model := Net(), Options(weights="best.pth", trust_pickle=trust))
    assert_same_weights(model, net)
    with pytest.raises(InputError, match=r"can no longer run(?s:.*)from its class"):
        as_model(trust_pickle=trust)
