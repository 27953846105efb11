"""`--end-to-end` as a user meets it, with a small plugin for a detector of bright patches."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from torch import nn

import onnxport
import onnxport_runner
from helpers import NET_LINE, Lambda, interface, metadata, operators, record
from onnxport import Axis, Input, Pixels
from onnxport.answers.boxes import share_unmatched
from onnxport.answers.generated import picture

PLUGIN = """
import torch
import onnxport

class Patches(torch.nn.Module):
    def forward(self, images):
        cells = torch.nn.functional.avg_pool2d(images, 4).flatten(2)
        places = torch.cartesian_prod(torch.arange(8.0), torch.arange(8.0)).T[[1, 0]] * 4 + 2
        return torch.cat([places + cells[:, :2], cells[:, 1:] * 8 + 8, cells], 1)

@onnxport.hookimpl
def build_model(options):
    size = {"height": 32, "width": 32}
    steps = [
        {"kind": "decode_image"},
        {"kind": "resize", "library": "opencv", "fit": "inside", "rounding": "half_even", **size},
        {"kind": "pad", "centred": True, **size},
        {"kind": "run"},
        {"kind": "boxes", "labels": ["red", "green", "blue"], "layout": "anchors"}
        | {"form": "centre", "threshold": 0.55, "iou": 0.3, "clip": True},
    ]
    return onnxport.Model(Patches(), steps=steps, metadata={"stride": 4})

@onnxport.hookimpl
def make_dummy_inputs(options):
    shape = (onnxport.Axis("batch"), 3, 32, 32)
    return onnxport.Input(shape, range=(0, 1), pixels=onnxport.Pixels(std=(255,)))
"""
DOCS = Path(__file__).parents[3] / "docs"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("end_to_end")
    (plugin := folder / "patches.py").write_text(PLUGIN)
    Image.fromarray(picture(70, 90)).save(folder / "photo.png")
    onnxport.run(plugin=str(plugin), output=folder / "plain.onnx")
    onnxport.run(
        plugin=str(plugin), output=folder / "whole.onnx", end_to_end=True, triton=folder / "served"
    )
    return folder


@pytest.mark.parametrize("settings", [{}, {"threshold": 0.3, "iou": 0.6}, {"max_boxes": 2}])
def test_the_runner_gives_the_plain_file_s_answers(folder, settings):
    images = [picture(70, 90, 1), np.zeros((70, 90, 3), np.uint8), picture(70, 90), picture(9, 40)]
    plain, whole = (
        [a["boxes"] for a in onnxport_runner.load(folder / name, **settings).many(images)]
        for name in ("plain.onnx", "whole.onnx")
    )
    assert plain[0] and not plain[1] and plain[2]
    assert not any(map(share_unmatched, whole, plain))


def test_the_command_draws_the_boxes(folder):
    from onnxport_runner.cli import main

    line = [str(folder / "whole.onnx"), str(folder / "photo.png"), "--iou", "0.1", "--draw", "out"]
    assert not main(line)
    (drawn,) = Path("out").iterdir()
    assert (np.asarray(Image.open(drawn).convert("RGB")) != picture(70, 90)).any()


def test_the_manual_s_consumer_works(folder):
    code = (DOCS / "end-to-end.md").read_text().partition("```python\n")[2].partition("```")[0]
    Image.fromarray(picture(70, 90)).save("photo.jpg")
    exec(code.replace('"best.onnx"', repr(str(folder / "whole.onnx"))), names := {})
    wanted = onnxport_runner.load(folder / "plain.onnx", threshold=0.4)("photo.jpg")["boxes"]
    assert names["counts"].tolist() == [len(wanted)] and wanted
    np.testing.assert_allclose(names["boxes"][0], [box["box"] for box in wanted], atol=1e-3)


def test_the_file_describes_itself_and_not_its_network(folder, cli):
    path = folder / "whole.onnx"
    assert interface(path)["images"] == ["batch", "image_height", "image_width", 3]
    assert "stride" not in metadata(path) and metadata(path)["network/stride"] == "4"
    assert json.loads(metadata(path)["labels"]) == ["red", "green", "blue"]
    (check,) = record(path)["end_to_end"]["checks"]
    assert check["grey_levels"] == 0 and check["detections"] > 100
    assert record(path)["axes"][0]["verified"] == [1, 2, 3, 4, 5]
    shown = cli(f"inspect {path}")[1]
    assert "threshold (0.55), iou (0.3)" in shown and "resizing is exact" in shown
    assert cli(f"bench {path} --batches 2 --threads 1 --seconds 0")[0] == 0
    config = (folder / "served/whole/config.pbtxt").read_text()
    assert "TYPE_UINT8" in config and "dims: [-1, -1, 3]" in config and '"counts"' in config


def before(model, operator, position, change, *numbers):
    """Pass an input of the first such node through a further one."""
    place, node = next((n, x) for n, x in enumerate(model.graph.node) if x.op_type == operator)
    names = [f"fault_{n}" for n in range(len(numbers))]
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, map(np.array, numbers), names))
    fault = onnx.helper.make_node(change, [node.input[position], *names], ["fault"])
    node.input[position] = "fault"
    model.graph.node.insert(place, fault)


def nms_for_one_image(model):
    nodes = list(model.graph.node)
    (nms,) = (node for node in nodes if node.op_type == "NonMaxSuppression")
    for position in (0, 1):
        cut = onnx.helper.make_node("Gather", [nms.input[position], "first"], [f"cut_{position}"])
        model.graph.node.insert(nodes.index(nms), cut)
        nms.input[position] = cut.output[0]
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([0]), "first"))


def half_a_pixel_off(model):
    place, floor = next((n, x) for n, x in enumerate(model.graph.node) if x.op_type == "Floor")
    source = next(node for node in model.graph.node if floor.input[0] in node.output)
    source.output[0] = "centred"
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(0.5), "half"))
    model.graph.node.insert(place, onnx.helper.make_node("Add", ["centred", "half"], floor.input))


def iou_built_in(model):
    before(model, "NonMaxSuppression", 3, "Clip", np.float32(0.3), np.float32(0.3))


def other_default(model):
    (default,) = (tensor for tensor in model.graph.initializer if tensor.name == "threshold")
    default.CopyFrom(onnx.numpy_helper.from_array(np.float32(0.6), "threshold"))


def wrong_network(model):
    before(model, "AveragePool", 0, "Mul", np.float32(1.01))


def filled_with_ones(model):
    (last,) = (node for node in model.graph.node if node.output == ["classes"])
    while last.op_type != "Where":
        (last,) = (node for node in model.graph.node if last.input[0] in node.output)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.int64(1), "one"))
    last.input[2] = "one"


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda model: None, "gives the steps' answers"),
        (nms_for_one_image, "of 5), it has 0 boxes"),
        (half_a_pixel_off, "grey levels"),
        (iou_built_in, "'iou': 0.85"),
        (other_default, "(image 1 of 5), it has"),
        (wrong_network, "model"),
        (filled_with_ones, "more than zeros"),
    ],
)
def test_verify_finds_each_fault_in_the_file(folder, cli, fault, words):
    fault(model := onnx.load(folder / "whole.onnx"))
    onnx.save(model, "edited.onnx")
    code, out, err = cli(f"verify edited.onnx --plugin {folder / 'patches.py'}")
    assert words in (err if code else out) and code == (fault.__name__ != "<lambda>"), err


def test_a_target_is_checked_and_a_forbidden_operator_is_refused(folder, cli):
    line = f"run --plugin {folder / 'patches.py'} --end-to-end"
    code, _, err = cli(f"{line} --forbid-op NonMaxSuppression")
    assert code == 1 and "NonMaxSuppression" in err and not Path("model.onnx").exists()
    assert cli(f"{line} --target opencv")[0] == 0
    checks = record("model.onnx")["end_to_end"]["checks"]
    assert [check["target"] for check in checks] == ["", "opencv"] and checks[1]["detections"]


@pytest.mark.parametrize("flags", ["--static", "--precision fp16"])
def test_a_classifier_gives_its_probabilities(cli, net, write, flags):
    write("classes.txt", "a\nb\nc\nd\ne\n")
    line = f"{NET_LINE} --pixels imagenet crop=0.875 --labels classes.txt --end-to-end {flags}"
    code, _, err = cli(line)
    assert code == 0, err
    from torchvision import transforms

    scaling = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    resizing = [transforms.Resize(36), transforms.CenterCrop(32)]
    prepare = transforms.Compose([*resizing, transforms.ToTensor(), scaling])
    images = np.stack([picture(50, 83, seed) for seed in range(3)])
    wanted = net.eval()(torch.stack([prepare(Image.fromarray(i)) for i in images])).softmax(1)
    (scores,) = onnxruntime.InferenceSession("model.onnx").run(["scores"], {"images": images})
    np.testing.assert_allclose(scores, wanted.detach(), atol=1e-3 if "fp16" in flags else 1e-6)
    assert onnxport_runner.load("model.onnx")(images[0])["index"] == wanted[0].argmax()


def test_a_network_that_mixes_its_rows_gets_one_image_at_a_time():
    model = Lambda(lambda x: (x / x.mean()).mean((2, 3)) + 1, unused=nn.Identity())
    inputs = Input((Axis("batch"), 1, 8, 8), pixels=Pixels(mean=(-1,), std=(255,)))
    result = onnxport.export(model, inputs, "model.onnx", end_to_end=True)
    assert result.verified and result.end_to_end.in_turns and "Loop" in operators("model.onnx")
    assert interface("model.onnx")["images"][-1] == 1


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "--pixels"),
        ("--pixels 0..1 --opset 11", "needs opset 13"),
        ("--pixels 0..1 --input-names x", "fixed names"),
    ],
)
def test_what_cannot_be_wrapped_is_refused_before_the_export(cli, net, flags, words):
    code, _, err = cli(f"{NET_LINE} --end-to-end {flags}")
    assert code == 2 and words in err and "Exporting" not in err


def test_a_target_without_float64_gets_a_file_without_it(folder):
    result = onnxport.run(plugin=str(folder / "patches.py"), end_to_end=True, target="web")
    assert [bool(check.detections) for check in result.end_to_end.checks] == [True, True]
