"""The steps of detectors, against torchvision, OpenCV and COCO's tools."""

import json
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco
from torch.nn import functional

import onnxport_runner
from onnxport_runner import BadFile, BadModel
from onnxport_runner.cli import main
from onnxport_runner.detecting.drawing import color_of, with_boxes
from onnxport_runner.detecting.suppression import gaussian_iou
from onnxport_runner.lines import json_line
from onnxport_runner.network import Network, Tensor
from onnxport_runner.pipeline import Pipeline
from onnxport_runner.vocabulary import parse

COLORS = ["red", "green", "blue"]
LETTERBOX = [
    {"kind": "decode_image", "library": "opencv"},
    {"kind": "resize", "library": "opencv", "height": 64, "width": 64, "fit": "inside"},
    {"kind": "pad", "height": 64, "width": 64, "value": [114], "centred": True},
    {"kind": "move_axis", "axis": -1, "to": 1},
    {"kind": "normalize", "mean": [0], "std": [255]},
    {"kind": "run"},
]
BOXES = {"kind": "boxes", "labels": COLORS, "layout": "anchors", "form": "centre"}
WIDE = (128, 256)
"""Its letterbox is a quarter of its size, with 16 rows of padding above."""
SEEDS = st.integers(0, 2**32 - 1)


def found(outputs, size=(64, 64), **settings):
    """Return the boxes for an image of that size, if the network gives these outputs."""
    network = Network(
        [Tensor("images", "float32", [1, 3, 64, 64])],
        [Tensor(str(n), "", ()) for n in range(len(outputs))],
        lambda feed: [np.asarray(output, np.float32) for output in outputs],
    )
    steps = Pipeline(parse([*LETTERBOX, BOXES | settings]))
    return steps(np.zeros((*size, 3), np.uint8), network)["boxes"]


def anchors(*rows):
    return np.transpose(rows)[None]


@given(SEEDS, st.floats(0, 1), st.floats(0, 1), st.integers(1, 40))
def test_suppression_keeps_what_torchvision_does(seed, threshold, iou, most):
    rng = np.random.default_rng(seed)
    table = np.hstack([rng.integers(8, 40, (60, 4)), rng.random((60, 3))]).astype("f4")
    boxes = torchvision.ops.box_convert(torch.from_numpy(table[:, :4]), "cxcywh", "xyxy")
    scores, classes = torch.from_numpy(table[:, 4:]).max(1)
    kept = torchvision.ops.batched_nms(boxes, scores, classes, iou)
    kept = kept[scores[kept] > threshold][:most]
    own = found([anchors(*table)], threshold=threshold, iou=iou, max_boxes=most)
    assert [(b["index"], b["box"]) for b in own] == [(classes[n], boxes[n].tolist()) for n in kept]


def test_boxes_and_keypoints_are_in_the_pixels_of_the_image():
    row = [20, 20, 8, 16, 0, 0.75, 0, *(20, 24, 0.5), *(70, 0, 0.25)]
    (box,) = found([anchors(row)], WIDE, keypoints=[2, 3], clip=True)
    assert box == {
        "label": "green",
        "index": 1,
        "score": 0.75,
        "box": [64, 0, 96, 48],
        "keypoints": [[80, 32, 0.5], [256, 0, 0.25]],
    }
    assert found([anchors(row[:7])], WIDE)[0]["box"] == [64, -16, 96, 48]


def test_every_layout_gives_the_same_box():
    corners, scores = [16, 20, 24, 28], [0, 0, 0.75]
    shares = [20 / 64, 8 / 32, 8 / 64, 8 / 32]
    answers = [
        found([anchors([20, 24, 8, 8, *scores])], WIDE),
        found([[[[*corners, 0.75, 2]]]], WIDE, layout="rows", form="corners"),
        found([[[[*shares, 0.75, 2]]]], WIDE, layout="rows", form="shares"),
        found([[0.75], [corners], [2]], WIDE, layout="lists", form="corners"),
        found([[[scores]], [[shares]]], WIDE, layout="queries", form="shares"),
    ]
    assert answers == 5 * [[{"label": "blue", "index": 2, "score": 0.75, "box": [64, 16, 96, 48]}]]


@pytest.mark.parametrize(
    "settings",
    [{"keypoints": [1, 2]}, {"oriented": True}, {"masks_output": 1}],
    ids=lambda settings: next(iter(settings)),
)
def test_an_image_with_nothing_in_it_has_no_boxes(settings):
    outputs = [anchors([20, 24, 8, 8, 0, 0, 0.1, 0, 0]), np.zeros((1, 2, 16, 16))]
    assert found(outputs, iou=0.5, **settings) == []


def test_a_detector_of_lists_may_return_none():
    outputs = [np.zeros(shape) for shape in [0, (0, 4), 0, (0, 17, 3), (0, 1, 64, 64)]]
    further = {"keypoints": [17, 3], "keypoints_output": 3, "masks_output": 4}
    assert found(outputs, layout="lists", form="corners", iou=0.5, **further) == []


def test_an_oriented_box_has_the_corners_that_opencv_gives():
    rows = [[30, 32, 20, 6, score, 0, 0, angle] for score, angle in [(0.9, 0.5), (0.8, 0.52)]]
    across = [30, 32, 20, 6, 0.7, 0, 0, 2.0]
    first, second = found([anchors(*rows, across)], WIDE, oriented=True, iou=0.7)
    assert (first["oriented"], second["oriented"][4]) == ([120, 64, 80, 24, 0.5], 2.0)
    corners = cv2.boxPoints(((120, 64), (80, 24), np.degrees(0.5)))
    np.testing.assert_allclose(sorted(first["corners"]), sorted(corners.tolist()), atol=1e-4)
    np.testing.assert_allclose(first["box"], [*corners.min(0), *corners.max(0)], atol=1e-4)


def test_the_overlap_of_oriented_boxes_is_that_of_their_gaussians():
    boxes = np.array([[0, 0, 20, 6, 0.5], [3, -2, 12, 9, 1.4]])
    points = np.stack(np.meshgrid(*2 * [np.arange(-40, 40, 0.25)]), -1)

    def density(x, y, width, height, angle):
        turned = (points - (x, y)) @ [
            [np.cos(angle), -np.sin(angle)],
            [np.sin(angle), np.cos(angle)],
        ]
        values = np.exp(-6 * ((turned / (width, height)) ** 2).sum(-1))
        return values / values.sum()

    common = np.sqrt(density(*boxes[0]) * density(*boxes[1])).sum()
    assert gaussian_iou(boxes, boxes)[0, 1] == pytest.approx(1 - np.sqrt(1 - common), abs=1e-5)


@given(SEEDS, st.sampled_from([(64, 64), (100, 200), (333, 111), (24, 48), (5, 320)]))
def test_a_mask_is_the_one_that_torch_computes_on_whole_planes(seed, size):
    rng = np.random.default_rng(seed)
    prototypes, weights = rng.normal(size=(1, 4, 16, 16)).astype("f4"), rng.normal(size=4)
    centre, sides = rng.uniform(0, 64, 2), rng.uniform(1, 50, 2)
    own = found([anchors([*centre, *sides, 1, 0, 0, *weights]), prototypes], size, masks_output=1)

    summed = torch.tensor(np.tensordot(weights, prototypes[0], 1))[None, None]
    plane = functional.interpolate(summed, (64, 64), mode="bilinear")[0, 0].numpy() > 0
    across, down = np.abs(np.arange(64) - centre[:, None]) < sides[:, None] / 2
    plane &= down[:, None] & across
    assert len(own) == plane.any()
    height, width = (round(side * 64 / max(size)) for side in size)
    inner = torch.tensor(plane[(64 - height) // 2 :, (64 - width) // 2 :][:height, :width])
    wanted = functional.interpolate(inner[None, None].float(), size, mode="bilinear")[0, 0].numpy()
    is_clear = np.abs(wanted - 0.5) > 1e-4
    for box in own:
        np.testing.assert_array_equal(box["mask"][is_clear], wanted[is_clear] > 0.5)


@given(SEEDS, st.sampled_from([0, 0.05, 0.5, 1]))
def test_json_has_a_mask_as_coco_encodes_it(seed, share):
    mask = np.random.default_rng(seed).random((5, 7)) < share
    runs = json.loads(json_line("a.jpg", {"boxes": [{"mask": mask}]}))["boxes"][0]["mask"]
    assert coco.frPyObjects(runs, 5, 7) == coco.encode(np.asfortranarray(mask, np.uint8))


def test_each_kind_is_drawn_where_it_is():
    mask = np.zeros((200, 200), bool)
    mask[60:80, 30:50] = True
    upright = {"label": "a", "index": 0, "score": 1, "box": [20, 50, 90, 120]}
    turned = {"index": 1, "corners": [[150, 100], [190, 140], [150, 180], [110, 140]]}
    boxes = [
        upright | {"mask": mask, "keypoints": [[70, 100, 0.9], [40, 100, 0.1]]},
        upright | turned | {"box": [110, 100, 190, 180]},
    ]
    image = with_boxes(np.zeros((200, 200, 3), np.uint8), boxes)
    seen = {
        (90, 85): color_of(0),
        (40, 70): (114, 0, 0),
        (70, 100): (255, 255, 255),
        (40, 100): (0, 0, 0),
        (170, 160): color_of(1),
        (190, 175): (0, 0, 0),
    }
    assert {point: image.getpixel(point) for point in seen} == seen


@pytest.fixture
def detector():
    """cells.onnx, which finds each cell of 16 by 16 pixels that is full of one colour."""
    centres = (np.indices((4, 4)).reshape(2, 16)[::-1] + 0.5) * 16
    numbers = ", ".join(map(str, np.vstack([centres, np.full((2, 16), 32.0)]).ravel()))
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        cells (float[batch, 3, 64, 64] images) => (float[batch, 7, 16] table)
        <float[1, 4, 16] cells = {{{numbers}}},
            int64[3] flat = {{0, 3, 16}}, int64[2] ones = {{1, 1}}>
        {{
            pooled = AveragePool <kernel_shape = [16, 16], strides = [16, 16]> (images)
            scores = Reshape (pooled, flat)
            rows = Shape <end = 1> (images)
            repeats = Concat <axis = 0> (rows, ones)
            boxes = Tile (cells, repeats)
            table = Concat <axis = 1> (boxes, scores)
        }}""")
    steps = [*LETTERBOX, BOXES | {"threshold": 0.6, "iou": 0.7}]
    model.metadata_props.add(key="onnxport_steps", value=json.dumps({"format": 1, "steps": steps}))
    onnx.save(model, "cells.onnx")
    return onnxport_runner.load("cells.onnx")


def painted(*cells):
    image = np.zeros((*WIDE, 3), np.uint8)
    for column, color in cells:
        image[:64, 64 * column : 64 * column + 64] = color
    return image


def write_clip(path, count=11):
    """A red cell moves to the right, and every fourth frame is empty."""
    Path(path).parent.mkdir(exist_ok=True)
    writer = cv2.VideoWriter(path, cv2.VideoWriter.fourcc(*"mp4v"), 10, WIDE[::-1])
    for number in range(count):
        writer.write(painted(*[(number % 4, (0, 0, 255))] * (number % 4 < 3)))
    writer.release()


@pytest.fixture
def predict(capfd, detector):
    def predict(line):
        capfd.readouterr()
        return main(["cells.onnx", *line.split()]), *capfd.readouterr()

    return predict


def test_the_thresholds_can_be_changed_at_predict_time(predict):
    Image.fromarray(painted((0, (255, 0, 0)), (1, (204, 0, 0)), (3, (0, 0, 140)))).save("a.png")
    assert predict("a.png") == (0, "a.png: red (1.000), red (0.800)\n", "")
    assert predict("a.png --threshold 0.5")[1] == "a.png: red (1.000), red (0.800), blue (0.549)\n"
    assert predict("a.png --iou 0.3")[1] == "a.png: red (1.000)\n"
    assert predict("a.png --max-boxes 1")[1] == "a.png: red (1.000)\n"
    assert predict("a.png --threshold 1")[1] == "a.png: no boxes\n"
    code, _, error = predict("a.png --threshold 25")
    assert code == 2 and "threshold 25.0, where it takes 0 to 1" in error


def test_a_video_gives_an_answer_for_each_frame(detector, predict):
    write_clip("in/clip.mp4")
    Image.fromarray(painted((2, (0, 255, 0)))).save("in/still.png")
    code, out, _ = predict("in --json --draw out")
    *frames, still = map(json.loads, out.splitlines())
    assert code == 0 and still["boxes"][0]["label"] == "green" and "frame" not in still
    assert [(line["frame"], line["time"]) for line in frames] == [(n, n / 10) for n in range(11)]
    lefts = [[box["box"][0] for box in line["boxes"]] for line in frames]
    assert lefts == ([[-32], [32], [96], []] * 3)[:11]
    assert [a["boxes"] for a in detector.frames("in/clip.mp4")] == [a["boxes"] for a in frames]
    assert predict("in/clip.mp4")[1].splitlines()[3] == "in/clip.mp4:3: no boxes"
    with pytest.raises(BadFile, match="Use frames"):
        detector("in/clip.mp4")

    video = cv2.VideoCapture("out/clip.mp4")
    drawn = [video.read()[1] for _ in range(12)]
    assert drawn[-1] is None and video.get(cv2.CAP_PROP_FPS) == 10
    assert [frame[96, 40:90].max() > 60 for frame in drawn[:4]] == [True, True, False, False]


def test_a_drawn_video_replaces_only_an_earlier_one(predict):
    write_clip("clip.mp4")
    write_clip("mine.mp4")
    before = Path("mine.mp4").read_bytes()
    assert [predict("clip.mp4 --draw drawn.mp4")[0] for _ in range(2)] == [0, 0]
    for target, words in [("mine.mp4", "--clobber"), (".", "own files"), ("a.png", "ends in .mp4")]:
        code, _, error = predict(f"clip.mp4 --draw {target}")
        assert code == 2 and words in error
    assert Path("mine.mp4").read_bytes() == before


def test_a_damaged_video_costs_only_its_own_answer(predict):
    write_clip("whole.mp4", 2)
    Path("cut.mp4").write_bytes(Path("whole.mp4").read_bytes()[:600])
    code, out, error = predict("cut.mp4 missing.mp4 whole.mp4 --draw out -q")
    assert code == 1 and len(out.splitlines()) == 2
    assert "cut.mp4: It cannot be read: it is cut short" in error and "missing.mp4: It" in error
    assert [path.name for path in Path("out").iterdir()] == ["whole.mp4"]


def test_frames_that_reuse_one_array_get_their_own_answers(detector):
    def camera(buffer):
        for column in range(3):
            buffer[:] = painted((column, (255, 0, 0)))
            yield buffer

    answers = detector.many(camera(painted()))
    assert [answer["boxes"][0]["box"][0] for answer in answers] == [-32, 32, 96]


def test_settings_that_contradict_each_other_are_refused():
    with pytest.raises(BadModel, match="need the form centre"):
        parse([BOXES | {"oriented": True, "form": "corners"}])
