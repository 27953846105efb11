"""torchvision's detectors answer with boxes in the photograph's pixels."""

from dataclasses import replace
from pathlib import Path

import detector_models
import numpy as np
import pytest
import skimage.data
import torch
from PIL import Image
from torchvision.ops import batched_nms
from torchvision.transforms.functional import to_tensor

import onnxport
import onnxport_runner
import tiny_detectors
from helpers import prepared_by
from onnxport import InputError
from onnxport.answers.boxes import share_unmatched

CAT = Image.fromarray(skimage.data.chelsea()[::3, ::3])


def saved(name):
    """Return the model, and the options that name it."""
    model = detector_models.made_to_detect(getattr(tiny_detectors, name), torch.rand(2, 3, 64, 64))
    for layer_name, weight in model.named_parameters():
        if "cls" in layer_name or "classification" in layer_name:
            weight.data *= 12 if weight.ndim > 1 else 0
    if hasattr(model, "roi_heads"):
        model.roi_heads.box_predictor.cls_score.bias.data[0] = -50  # the background
    torch.save(model.state_dict(), "best.pt")
    Path("names.txt").write_text("background\ncat\ndog")
    return model, {"model": f"{tiny_detectors.__file__}:{name}", "weights": "best.pt"}


def assert_same(own, found, rows, scale=(1, 1, 1, 1)):
    assert len(own) == len(rows) > 0
    wanted = found["boxes"][rows].numpy() * scale
    np.testing.assert_allclose([box["box"] for box in own], wanted, atol=0.01)
    assert [box["index"] for box in own] == found["labels"][rows].tolist()


@torch.no_grad()
def test_a_file_of_a_fixed_size_maps_its_boxes_back():
    model, options = saved("ssd")
    options |= {"input": "1x3x48x80", "static": True, "labels": "names.txt"}
    result = onnxport.run("generic", **options)
    assert result.answers.checked and not result.answers.caveats
    (found,) = model([to_tensor(CAT.resize((80, 48), Image.Resampling.BILINEAR))])
    scale, rows = np.tile([CAT.width / 80, CAT.height / 48], 2), torch.arange(len(found["scores"]))
    own = onnxport_runner.load("model.onnx")(CAT)["boxes"]
    assert_same(own, found, rows[found["scores"] > 0.5], scale)
    assert {box["label"] for box in own} <= {"cat", "dog"}

    kept = batched_nms(found["boxes"], found["scores"], found["labels"], 0.1)
    fewer = onnxport_runner.load("model.onnx", threshold=0.0, iou=0.1)(CAT)["boxes"]
    assert_same(fewer, found, kept, scale)
    assert len(kept) < len(rows)


@torch.no_grad()
@pytest.mark.parametrize("name", ["retinanet", "fcos", "faster_rcnn", "mask_rcnn", "keypoint_rcnn"])
@pytest.mark.parametrize("inputs", [[], ["1x3x48x80"]])
def test_the_steps_give_the_model_s_own_detections(name, inputs):
    """The model stands in for the file, since an export with free sides takes minutes."""
    model, options = saved(name)
    CAT.save("cat.png")
    with prepared_by("generic", **options, input=inputs) as prepared:
        network = replace(prepared.network, infer=prepared.run)
        own = prepared.steps.pipeline(Path("cat.png"), network)["boxes"]
        wanted = prepared.infer_with_framework(Path("cat.png")).answer["boxes"]
    assert own and not share_unmatched(own, wanted)
    assert ("mask" in wanted[0], "keypoints" in wanted[0]) == ("mask" in name, "keypoint" in name)
    if not inputs:
        (found,) = model([to_tensor(CAT)])
        assert_same(own, found, torch.nonzero(found["scores"] > 0.5)[:, 0])
        if "masks" in found:
            np.testing.assert_array_equal(own[0]["mask"], found["masks"][0, 0] > 0.5)


def test_labels_that_leave_out_the_background_are_refused():
    _, options = saved("faster_rcnn")
    Path("names.txt").write_text("cat\ndog")
    with pytest.raises(InputError, match="2 labels, and the model has 3"):
        onnxport.run("generic", **options, labels="names.txt")


def test_a_detector_with_a_head_of_its_own_gives_boxes(write):
    source = """
import tiny_detectors, torch

def build():
    model = tiny_detectors.faster_rcnn()
    head = model.roi_heads.box_predictor
    head.cls_score = torch.nn.Sequential(torch.nn.Dropout(), head.cls_score)
    return model
"""
    write("own.py", source)
    with prepared_by("generic", model="own.py:build", random_weights=True) as prepared:
        assert prepared.steps.pipeline.steps[-1].kind == "boxes"
