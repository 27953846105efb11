"""Checkpoints are pickled models. Each usual kind loads, and none gets to run code."""

import os
import subprocess
import sys
import zipfile
from functools import partial
from pathlib import Path

import pytest
import torch
from ultralytics.cfg import get_cfg
from ultralytics.nn import tasks
from ultralytics.nn.distill_model import DistillationModel

import onnxport
import yolo
from onnxport_ultralytics import Options, build_model

IMAGES = torch.rand(1, 3, yolo.SIDE, yolo.SIDE, generator=torch.Generator().manual_seed(0))


class Calls:
    """Is pickled as a call."""

    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


def built(**options):
    return build_model(Options(weights=Path("best.pt"), **options))


def assert_loads_as(model, **options):
    with torch.no_grad():
        wanted = model.float().eval()(IMAGES)[0]
        torch.testing.assert_close(built(**options).module(IMAGES), wanted, atol=1e-3, rtol=1e-4)


def rename(names):
    """Change names in the checkpoint's pickle, which has each on a line."""
    with zipfile.ZipFile("best.pt") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile("best.pt", "w") as archive:
        for name, contents in members.items():
            for new, old in names.items() if name.endswith("data.pkl") else ():
                assert new.encode() in contents
                contents = contents.replace(new.encode(), old.encode())
            archive.writestr(name, contents)


@pytest.mark.parametrize("kind", ["detect", "detr"])
def test_an_unfinished_training_gives_its_average(kind):
    model, average = yolo.narrow(kind), yolo.narrow(kind).half()
    average.model[0].bn.bias.data += 1
    average.args, average.nc = get_cfg(), 3
    average.criterion = average.init_criterion()
    optimizer = torch.optim.AdamW(model.parameters()).state_dict()
    args = vars(get_cfg()) | {"imgsz": 64, "project": Path("runs")}
    saved = {"model": model, "ema": average, "optimizer": optimizer, "train_args": args}
    torch.save(saved, "best.pt")
    assert built().context.size == (64, 64)
    assert_loads_as(average)
    assert_loads_as(model, weights_key="model")


def test_a_distillation_gives_its_student():
    student = yolo.narrow()
    student.args = get_cfg(overrides={"imgsz": 64})
    torch.save({"ema": DistillationModel(yolo.narrow(), student)}, "best.pt")
    assert_loads_as(student)


def test_a_model_that_was_saved_fused_loads():
    model = yolo.narrow().fuse(verbose=False)
    yolo.save(model, Path("best.pt"))
    assert_loads_as(model)


def test_the_anchors_in_a_checkpoint_are_not_used():
    model = yolo.narrow().half().float()
    wanted = model(IMAGES)[0]
    model.model[-1].anchors += 5
    yolo.save(model, Path("best.pt"))
    torch.testing.assert_close(built().module(IMAGES), wanted, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("trust_pickle", [False, True])
def test_a_checkpoint_of_release_8_0_loads(trust_pickle):
    model = yolo.narrow("segment")
    model.args, model.names = get_cfg(), ["a", "b", "c"]
    del model.yaml["channels"]
    torch.save({"model": model}, "best.pt")
    rename(
        {
            "modules.conv\nConv\n": "modules\nConv\n",
            "ultralytics.utils\n": "ultralytics.yolo.utils\n",
        }
    )
    facts = built(trust_pickle=trust_pickle).context
    assert (facts.task, facts.labels, facts.size) == ("segment", ["a", "b", "c"], (640, 640))


def test_a_checkpoint_of_the_yolov5_repository_is_named():
    yolo.save(yolo.narrow(), Path("best.pt"))
    rename({"ultralytics.nn.tasks\n": "models.yolo\n"})
    with pytest.raises(onnxport.InputError, match="yolov5 repository"):
        built()


def test_a_state_dict_is_no_model():
    torch.save(yolo.narrow().state_dict(), "best.pt")
    with pytest.raises(onnxport.InputError, match="holds no Ultralytics model"):
        built()


@pytest.mark.parametrize("how", ["a function", "a constructor that evaluates its config"])
def test_a_pickle_runs_code_only_if_trusted(how):
    model = yolo.narrow()
    config = model.yaml | {"activation": "open('marker', 'w').close() or nn.SiLU()"}
    calls = (os.mkdir, "marker") if how == "a function" else (tasks.DetectionModel, config)
    torch.save({"model": model, "notes": Calls(*calls)}, "best.pt")
    with pytest.raises(onnxport.InputError, match="could run code"):
        built()
    assert not Path("marker").exists()
    built(trust_pickle=True)
    assert Path("marker").exists()


def test_the_config_in_a_checkpoint_is_never_evaluated():
    model = yolo.narrow()
    model.yaml["activation"] = "open('marker', 'w').close() or nn.SiLU()"
    yolo.save(model, Path("best.pt"))
    assert onnxport.run("ultralytics", weights="best.pt", static=True).answers.checked
    assert not Path("marker").exists()


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.model[0].register_forward_hook(model.model[1]),
        lambda model: vars(model).update(fuse=model.model[0]),
        lambda model: vars(model).update(forward=model.init_criterion),
        lambda model: vars(model).update(forward=partial(model.forward)),
        lambda model: vars(model).update(__deepcopy__=model.model[0]),
        lambda model: vars(model.model[0]).update(act=model.init_criterion),
        lambda model: model.model[0]._modules.update(act=torch._utils._rebuild_parameter),
    ],
    ids=["hook", "method", "forward", "partial", "special", "bound method", "function"],
)
def test_a_state_that_brings_behaviour_is_refused(change):
    model = yolo.narrow()
    change(model)
    torch.save({"model": model}, "best.pt")
    with pytest.raises(onnxport.InputError, match=r"needs its own \w+\.\w+ to load"):
        built()


def test_no_layer_is_dropped_for_the_package_that_it_comes_from():
    model = yolo.narrow()
    model.args = get_cfg()
    model.model[-1].cv2.append(model.init_criterion().bbox_loss)
    torch.save({"model": model}, "best.pt")
    with pytest.raises(onnxport.InputError, match=r"needs its own layer \d of a ModuleList"):
        built()


WATCHED_RUN = """
import os, sys

def watch(event, args):
    if event in ("socket.getaddrinfo", "socket.connect"):
        print("reached for the network", flush=True)
        os._exit(3)

sys.addaudithook(watch)
import onnxport
from PIL import Image

before = Image.open
assert onnxport.run("ultralytics", weights="best.pt", static=True).answers.checked
from ultralytics.utils import AUTOINSTALL, events

assert Image.open is before and not AUTOINSTALL and not events.ONLINE
assert "YOLO_OFFLINE" not in os.environ
"""


def test_a_run_is_silent_offline_and_leaves_no_settings(tmp_path):
    yolo.save(yolo.narrow(), Path("best.pt"))
    variables = {k: v for k, v in os.environ.items() if not k.startswith(("YOLO_", "XDG_"))}
    variables["HOME"] = str(tmp_path / "home")
    done = subprocess.run([sys.executable, "-c", WATCHED_RUN], env=variables, capture_output=True)
    assert (done.returncode, done.stdout) == (0, b""), done.stderr.decode()
    assert not [path for path in tmp_path.rglob("*") if path.name in ("Ultralytics", "runs")]
