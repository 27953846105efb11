"""The file holds the weights that were asked for, and its record has their hash."""

import hashlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import onnxport
from helpers import Net, assert_matches, notices, record
from onnxport import InputError

PLUGIN = """
import onnxport

@onnxport.hookimpl
def build_model(options):
    import os, pathlib, numpy, safetensors.torch, torch
    from net import Net
    with open("builds", "a") as log:
        log.write("x")
    model = Net()
{}
    return model

@onnxport.hookimpl
def make_dummy_inputs():
    return onnxport.Input((2, 3, 8, 8))
"""


@pytest.fixture
def trained(net):
    """Unlike `net`, its weights differ from those that the run's seed gives."""
    model = Net().eval()
    torch.save(model.state_dict(), "best.pt")
    return model


@pytest.fixture
def run(write, trained):
    def run(body, weights="best.pt", **options):
        plugin = write("mine.py", PLUGIN.format(textwrap.indent(body, "    ")))
        return onnxport.run(plugin, weights=weights, **options)

    return run


def entry(path):
    return {"name": "(withheld)", "sha256": hashlib.sha256(Path(path).read_bytes()).hexdigest()}


def assert_exported(model, source):
    assert record("model.onnx")["weights"] == {"source": "checkpoint", **source}
    assert_matches("model.onnx", model, torch.randn(2, 3, 8, 8))


NO_KEY_MATCHES = "model.load_state_dict({'a': torch.load(options.weights)}, strict=False)"


@pytest.mark.parametrize(
    "body",
    [
        "pass",
        "onnxport.read_checkpoint(options)",
        "onnxport.load_weights(Net(), options)",
        NO_KEY_MATCHES,
        f"torch.manual_seed(5); model = Net(); {NO_KEY_MATCHES}",
        f"model.conv.weight.data = torch.arange(216.).view(8, 3, 3, 3) / 99; {NO_KEY_MATCHES}",
        "onnxport.load_weights(model, options, pathlib.Path('other.pt'))",
        "onnxport.load_weights(model, options); model.head = torch.nn.Linear(8, 3)",
        "onnxport.load_weights(model, options); model.head.reset_parameters()",
    ],
)
def test_a_plugin_that_does_not_load_the_weights_is_refused(run, body):
    torch.save(Net().state_dict(), "other.pt")
    with pytest.raises(InputError, match=r"mine did not load --weights best\.pt(?s:.*)load_weig"):
        run(body)
    assert not Path("model.onnx").exists()


def test_a_plugin_that_overwrites_what_it_loaded_gets_a_notice(run):
    torch.save(Net().state_dict(), "other.pt")
    body = "onnxport.load_weights(model, options); model.load_state_dict(torch.load('other.pt'))"
    assert "holds none of that checkpoint's values" in notices(run(body))[0]


def test_a_missing_file_that_the_plugin_ignores_is_refused(run):
    with pytest.raises(InputError, match="did not load"):
        run("pass", weights="absent.pt")


@pytest.mark.parametrize(
    ("weights", "body"),
    [
        ("best.pt", "onnxport.load_weights(model, options)"),
        ("best.pt", "model.load_state_dict(torch.load(options.weights))"),
        ("best.pt", "model.load_state_dict(onnxport.read_checkpoint(options))"),
        ("best.pt", "onnxport.load_weights(model, options, torch.load(options.weights))"),
        (
            "run/w.bin",
            "state = safetensors.torch.load_file(options.weights)\n"
            "model.load_state_dict({name[4:]: value for name, value in state.items()})",
        ),
    ],
)
def test_a_plugin_may_load_by_its_own_means_and_is_built_once(run, trained, weights, body):
    Path("run").mkdir()
    renamed = {f"old_{name}": value for name, value in trained.state_dict().items()}
    safetensors.torch.save_file(renamed, "run/w.bin")
    assert notices(run(body, weights)) == []
    assert_exported(trained, entry(weights))
    assert Path("builds").read_text() == "x"


def test_a_folder_records_the_file_that_holds_the_values(run, trained, write):
    write("run/notes.txt", "lr 0.1")
    torch.save(Net().state_dict(), "run/first.pt")
    torch.save(trained.state_dict(), "run/last.pt")
    run("model.load_state_dict(torch.load(options.weights / 'last.pt'))", "run")
    assert_exported(trained, entry("run/last.pt"))


@pytest.mark.parametrize("condition", ["True", "options.weights.exists()"])
def test_a_format_of_the_plugin_s_own(run, trained, condition):
    np.savez("w.npz", **{name: value.numpy() for name, value in trained.state_dict().items()})
    state = "{name: torch.tensor(value) for name, value in numpy.load(options.weights).items()}"
    assert run(f"if {condition}: model.load_state_dict({state})", "w.npz").notices == []
    assert_exported(trained, entry("w.npz"))


def test_one_weight_from_the_file_does_not_excuse_the_random_ones(run, trained):
    torch.save({"conv.weight": trained.conv.weight}, "best.pt")
    with pytest.raises(InputError, match=r"still random: conv\.bias, head\.weight, head\.bias"):
        run("model.load_state_dict(torch.load(options.weights), strict=False)")


def test_every_checkpoint_is_recorded(run, trained):
    torch.save(trained.head.state_dict(), "head.pt")
    result = run(
        "onnxport.load_weights(model, options)\n"
        "onnxport.load_weights(model.head, options, pathlib.Path('head.pt'))"
    )
    both = [entry("best.pt"), entry("head.pt")]
    assert_exported(trained, {**entry("head.pt"), "checkpoints": both})
    assert [one["name"] for one in result.weights["checkpoints"]] == ["best.pt", "head.pt"]


REWRITE = "open('best.pt', 'r+b').write(open('next.pt', 'rb').read())"
REPLACE = "os.replace('next.pt', 'best.pt')"


@pytest.fixture
def next_epoch(trained):
    torch.save(Net().state_dict(), "next.pt")


@pytest.mark.parametrize(
    "body",
    [
        f"state = onnxport.read_checkpoint(options)\n{REWRITE}\nmodel.load_state_dict(state)",
        f"onnxport.load_weights(model, options, convert=lambda state: {REWRITE} and state)",
        f"model.load_state_dict(torch.load(options.weights))\n{REPLACE}",
    ],
)
def test_a_checkpoint_that_changes_while_it_loads_is_refused(run, next_epoch, body):
    with pytest.raises(InputError, match=r"best\.pt changed while"):
        run(body)


@pytest.mark.parametrize(
    "body",
    [
        f"onnxport.load_weights(model, options)\n{REWRITE}",
        "onnxport.load_weights(model, options)\nos.remove('best.pt')",
        f"state = onnxport.read_checkpoint(options)\n{REPLACE}\nmodel.load_state_dict(state)",
    ],
)
def test_a_change_after_loading_leaves_the_hash_of_what_was_loaded(run, trained, next_epoch, body):
    loaded = entry("best.pt")
    run(body)
    assert_exported(trained, loaded)


@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
def test_assigned_tensors_do_not_follow_a_later_rewrite(run, trained, save):
    save(trained.state_dict(), "best.pt")
    loaded = entry("best.pt")

    def overwrite(step):
        if step == "Running the model":
            with Path("best.pt").open("r+b") as stream:
                stream.write(bytes(Path("best.pt").stat().st_size))

    run("model.load_state_dict(onnxport.read_checkpoint(options), assign=True)", progress=overwrite)
    assert_exported(trained, loaded)


def test_a_path_that_is_not_ascii_under_an_ascii_locale(trained):
    folder = Path("modèles")
    folder.mkdir()
    Path("net.py").rename(folder / "réseau.py")
    torch.save(trained.state_dict(), folder / "w.pt")
    safetensors.torch.save_file(trained.state_dict(), folder / "w.safetensors")
    torch.jit._script.script(trained).save("w.ts")
    Path("w.ts").rename(folder / "w.ts")
    with (folder / "w.pt2").open("wb") as stream:
        torch.export.save(torch.export.export(trained, (torch.ones(2, 3, 8, 8),)), stream)
    script = """if True:
        import sys, onnxport
        model, *files = sys.argv[1:]
        for file in files:
            onnxport.run("generic", model=model, weights=file, input="x:2x3x8x8", optimize=False)
        for file in files[2:]:
            onnxport.run("generic", weights=file, input="x:2x3x8x8", static=True)
    """
    files = [f"modèles/w.{suffix}" for suffix in ("pt", "safetensors", "ts", "pt2")]
    done = subprocess.run(
        [sys.executable, "-c", script, "modèles/réseau.py:Net", *files],
        env=os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"},
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr[-2000:].decode(errors="replace")
    assert_exported(trained, entry(files[-1]))
