"""From a checkpoint to a file that answers as `YOLO.predict` does, in our runner and in theirs."""

import ast
from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision import transforms
from ultralytics import YOLO
from ultralytics.data import augment

import onnxport
import onnxport_runner
import yolo
from helpers import interface, metadata, run_file, with_step_changed
from onnxport_ultralytics import network


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    return yolo.write_pictures(tmp_path_factory.mktemp("pictures"))


def export(model, **options):
    yolo.save(model, Path("best.pt"))
    return onnxport.run("ultralytics", weights="best.pt", output="best.onnx", **options)


def predicted(path, picture, **settings):
    """Each detection's class, score and box by Ultralytics, which here unpickles by itself."""
    (result,) = YOLO(path).predict(picture, verbose=False, device=torch.device("cpu"), **settings)
    found = result.boxes if result.obb is None else result.obb
    return in_order(torch.column_stack([found.cls, found.conf, found.xyxy]).numpy())


def answered(path, picture, **settings):
    boxes = onnxport_runner.load(path, **settings)(picture)["boxes"]
    return in_order(np.reshape([[b["index"], b["score"], *b["box"]] for b in boxes], (-1, 6)))


def in_order(rows):
    return rows[np.argsort(rows[:, 1])]


def assert_alike(got, wanted):
    assert len(wanted) and got.shape == wanted.shape
    np.testing.assert_allclose(got[:, :2], wanted[:, :2], atol=1e-4)
    np.testing.assert_allclose(got[:, 2:], wanted[:, 2:], atol=0.02)


@pytest.mark.parametrize(
    ("kind", "nms_free", "shape", "further"),
    [
        ("detect", False, [7, "anchors"], set()),
        ("segment", False, [15, "anchors"], {"mask"}),
        ("pose", False, [13, "anchors"], {"keypoints"}),
        ("obb", False, [8, "anchors"], {"oriented", "corners"}),
        ("segment", True, ["detections", 14], {"mask"}),
        ("obb", True, ["detections", 7], {"oriented", "corners"}),
        ("detr", False, [30, 6], set()),
    ],
)
def test_each_kind_answers_as_predict_does(pictures, kind, nms_free, shape, further):
    result = export(yolo.narrow(kind, end2end=kind != "detr"), samples=pictures, nms_free=nms_free)
    assert result.answers.checked == 4 and not result.answers.caveats
    assert interface("best.onnx")["images"] == ["batch", 3, "height", "width"]
    assert interface("best.onnx")["output0"] == ["batch", *shape]
    picture = pictures / "0001.jpg"
    wanted = predicted("best.pt", picture, nms=False if nms_free else None)
    assert_alike(answered("best.onnx", picture), wanted)
    assert_alike(predicted("best.onnx", picture, imgsz=yolo.SIDE), wanted)
    first = onnxport_runner.load("best.onnx")(picture)["boxes"][0]
    assert set(first) == {"label", "index", "score", "box", *further}
    # The smallest image has fewer anchors than a head without NMS keeps.
    images = np.random.default_rng(0).random((3, 3, 32, 32), np.float32)
    together, alone = run_file("best.onnx", images)[0], run_file("best.onnx", images[2:])[0]
    np.testing.assert_allclose(together[2:], alone, atol=1e-3)


def test_the_interface_is_that_of_their_own_export_and_holds_nothing_private():
    export(yolo.narrow("pose"), static=True, imgsz=[64, 120])
    first = Path("best.onnx").read_bytes()
    onnxport.run("ultralytics", weights="best.pt", output="best.onnx", static=True, imgsz=[64, 120])
    assert Path("best.onnx").read_bytes() == first and b"someone" not in first
    Path("best.onnx").rename("ours.onnx")
    YOLO("best.pt").export(format="onnx", imgsz=[64, 128], simplify=False)
    assert interface("ours.onnx") == interface("best.onnx")
    ours, theirs = metadata("ours.onnx"), metadata("best.onnx")
    assert set(theirs) - set(ours) == {"date"}
    assert {key for key in theirs if ours.get(key) != theirs[key]} == {
        "date",
        "args",
        "description",
    }
    settings = [ast.literal_eval(each["args"]) for each in (ours, theirs)]
    assert all(settings[0][key] == settings[1][key] for key in ("batch", "dynamic", "nms"))


def test_a_fixed_size_is_letterboxed_whole(pictures):
    result = export(yolo.narrow(), static=True, imgsz=[64, 128], samples=pictures)
    assert result.answers.checked == 4 and "rect=False" in result.answers.caveats[0]
    picture = pictures / "0001.jpg"
    assert_alike(answered("best.onnx", picture), predicted("best.onnx", picture))


def test_a_size_that_predict_maps_back_wrongly_is_no_refusal():
    # It shrinks to 32 by 96, from which predict infers a width of 95.
    samples = yolo.shapes.write_pictures(Path("odd"), [(65, 193)])
    answers = export(yolo.narrow("segment"), samples=samples).answers
    assert answers.checked == 1 and "misjudges" in answers.caveats[0]


def test_a_grey_model_may_take_bytes(pictures):
    result = export(yolo.narrow(channels=1), samples=pictures, input_format="uint8-nhwc")
    assert result.answers.checked == 4 and result.inputs[0].shape[-1] == 1
    picture = pictures / "0001.jpg"
    assert_alike(answered("best.onnx", picture), predicted("best.pt", picture))


@pytest.mark.parametrize(
    "own",
    [
        None,
        augment.classify_transforms(yolo.SIDE, (0.4, 0.5, 0.6), (0.2, 0.3, 0.4), "BICUBIC"),
        transforms.Compose([augment.CenterCrop(yolo.SIDE), augment.ToTensor()]),
    ],
    ids=["default", "its own", "of release 8.0"],
)
def test_a_classifier_follows_its_pickled_transforms(pictures, own):
    model = yolo.narrow("classify")
    model.transforms = own
    assert export(model, samples=pictures, static=True).answers.checked == 4
    picture = pictures / "0001.jpg"
    wanted = YOLO("best.pt").predict(picture, verbose=False)[0].probs
    answer = onnxport_runner.load("best.onnx")(picture)
    assert answer["index"] == wanted.top1
    assert answer["score"] == pytest.approx(float(wanted.top1conf), abs=1e-5)


def test_wrong_steps_are_refused_without_samples_where_the_defaults_find_nothing():
    model = yolo.narrow()
    for branch in model.model[-1].cv3:
        branch[-1].bias.data -= 6
    answers = export(model, imgsz=64).answers
    assert answers.checked == 2 and not answers.caveats
    for kind, change in (("pad", {"centred": False}), ("boxes", {"form": "corners"})):
        changed = with_step_changed("best.onnx", kind, **change)
        with pytest.raises(onnxport.VerificationError, match="framework's own answer"):
            onnxport.verify(changed, "ultralytics", weights="best.pt", imgsz=64)


def test_a_head_that_picks_wrongly_in_a_batch_is_refused(monkeypatch):
    right = network._columns
    monkeypatch.setattr(
        network, "_columns", lambda table, picks: right(table, picks[:1].expand_as(picks))
    )
    with pytest.raises(onnxport.VerificationError, match="a plugin's patch_for_export"):
        export(yolo.narrow(end2end=True), nms_free=True, exporter="torchscript", imgsz=64)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--weights best.pt --nms-free", "this model has none"),
        ("--weights best.pt --imgsz 1 2 3", "--imgsz"),
        ("--weights net.yaml", "--random-weights --model net.yaml"),
        ("--random-weights", "--model yolo11n.yaml"),
        ("--random-weights --model nothing.yaml", "cannot build nothing.yaml"),
        ("--random-weights --model yolo26n-depth.yaml", "task is depth"),
    ],
)
def test_bad_options_get_a_short_error(cli, write, flags, words):
    yolo.save(yolo.narrow(), Path("best.pt"))
    write("net.yaml", "nc: 3")
    code, _, err = cli(f"run --plugin ultralytics {flags}")
    assert code == 2 and words in err and "Traceback" not in err
