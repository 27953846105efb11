"""mAP on COCO's and YOLO's annotations, against COCO's own program."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from onnxport import InputError
from onnxport._support import context
from scoring import IMAGE, RUN, Scored, looking_up, numbered, picture

NAMES = ["cat", "hot dog", "bird"]
CATEGORIES = {7: "Bird", 3: "cat", 90: "hot_dog", 1: "never annotated"}
IDS = [3, 90, 7]
BOX = [16, 8, 48, 24]
LINE = "0.5 0.25 0.5 0.25"


def scored(data, rows, labels=NAMES, **settings):
    """`rows` has a box, a score and a class for each detection in each image."""
    boxes = {"kind": "boxes", "labels": labels, "layout": "rows", "form": "corners"}
    function = rows if callable(rows) else looking_up(rows)
    return Scored(data, [IMAGE, RUN, boxes | settings], function)


def write_coco(objects, categories=CATEGORIES, path="coco/annotations/instances_val2017.json"):
    images, annotations = [], []
    for n, own in enumerate(objects):
        numbered(f"coco/val2017/{n}.png", n)
        images.append({"id": 50 - n, "file_name": f"{n}.png", "width": 64, "height": 64})
        for box, category, is_crowd in own:
            annotations.append(
                {"id": len(annotations) + 1, "image_id": 50 - n, "category_id": category}
                | {"bbox": list(box), "area": box[2] * box[3], "iscrowd": int(is_crowd)}
            )
    named = [{"id": number, "name": name} for number, name in categories.items()]
    Path(path).parent.mkdir(exist_ok=True)
    document = {"images": images, "annotations": annotations, "categories": named}
    Path(path).write_text(json.dumps(document))
    return path


def test_the_figures_are_those_of_pycocotools():
    rng, objects, rows, results = np.random.default_rng(0), [], [], []
    for n in range(20):
        boxes = rng.uniform([0, 0, 12, 12], [30, 30, 30, 30], (n % 6, 4))
        kinds = rng.integers(3, size=len(boxes))
        objects.append([(b, IDS[k], rng.random() < 0.2) for b, k in zip(boxes, kinds, strict=True)])
        found = [
            (
                box + rng.normal(0, 1, 4),
                round(rng.uniform(0.01, 1), 2),
                rng.choice([kind] * 4 + [0]),
            )
            for box, kind in zip(boxes, kinds, strict=True)
            for _ in range(rng.integers(3))
        ]
        found += [(np.array([50, 50, 9, 9]), 0.25, 0)] * (120 if n == 5 else 1)
        rows.append(np.float32([[*b[:2], *b[:2] + b[2:], s, k] for b, s, k in found]))
        results += [
            {"image_id": 50 - n, "category_id": IDS[int(k)], "score": s}
            | {"bbox": [left, top, right - left, bottom - top]}
            for left, top, right, bottom, s, k in rows[-1].tolist()
        ]
    truth = COCO(write_coco(objects))
    truth.dataset["info"] = {}
    coco = COCOeval(truth, truth.loadRes(results), "bbox")
    coco.evaluate(), coco.accumulate(), coco.summarize()
    write_coco([], path="coco/annotations/instances_train2017.json")
    Path("coco/val2017/LICENSE.txt").write_text("No label file.")
    own = scored("coco", rows)
    assert 0.05 < coco.stats[0] < coco.stats[1] < 0.9
    assert list(own.figures.values()) == pytest.approx(coco.stats[:2], abs=1e-9)
    bird = coco.eval["precision"][:, :, coco.params.catIds.index(7), 0, -1].mean()
    assert own.by_class["Bird"][0] == pytest.approx(bird)


def test_a_resample_counts_images_several_times():
    write_coco([[([16, 8, 32, 16], 3, False)]] * 8)
    rows = [[[16, 8, 48 + 3 * n, 24, 0.5 + n / 20, 0]] for n in range(8)]
    scored("coco", rows).assert_counts_repeat_examples()


@pytest.mark.parametrize(
    ("labels", "categories", "index"),
    [
        (["0", "1"], {1: "cat", 5: "dog"}, 0),
        (["0", "1", "2"], {1: "cat", 2: "dog"}, 1),
        (["0", "1", "2"], {1: "2", 2: "0"}, 2),
    ],
    ids=["in order", "with a background", "digits by name"],
)
def test_categories_for_a_model_without_names(labels, categories, index):
    write_coco([[([16, 8, 32, 16], 1, False)]], categories)
    assert scored("coco", [[[*BOX, 0.9, index]]], labels).figures["mAP50"] == 1


def test_other_labels_are_an_error_that_shows_both():
    write_coco([[([16, 8, 32, 16], 90, False)]])
    with pytest.raises(InputError, match=r"(?s)hot_dog.*'car', 'bus'"):
        scored("coco", [], ["car", "bus"])
    with pytest.raises(InputError, match=r"(?s)90 hot_dog.*2 classes"):
        scored("coco", [], ["0", "1"])


@pytest.mark.parametrize("data", ["set", "set/data.yaml", "set/images/val"])
@pytest.mark.parametrize("line", [LINE, "0.25 0.125 0.75 0.125 0.5 0.375"], ids=["box", "polygon"])
def test_yolo_labels_as_people_save_them(write, data, line):
    write("set/data.yaml", "path: /elsewhere\nval: images/val\nnames: [bird, cat]")
    for n, name in enumerate(["val/a.PNG", "val/b.c.png", "val/empty.png", "train/other.png"]):
        numbered(f"set/images/{name}", n)
    write("set/labels/val/a.txt", "").write_bytes(f"\ufeff1 {line}\r\n\r\n1 {line}\r\n".encode())
    write("set/labels/val/b.c.txt", f"1 {line}")
    write("set/labels/val/._a.txt", "junk")
    own = scored(data, [[[*BOX, 0.9, 0]], [[*BOX, 0.01, 0]], [[*BOX, 0.8, 0]]])
    assert own.figures["mAP50-95"] == pytest.approx((51 + 50 * 2 / 3) / 101)
    assert own.words == ["1 of 1 found, 0 false", "0 of 1 found, 0 false", "0 of 0 found, 1 false"]
    assert list(own.by_class) == ["cat"]


def test_poses_are_scored_on_their_boxes(write):
    numbered("set/images/a.png", 0)
    write("set/labels/a.txt", f"2 {LINE} 0.9 0.9 2 0.1 0.1 1")
    own = scored("set", [[[*BOX, 0.9, 2, *[0] * 6]]], keypoints=[2, 3])
    assert own.figures["mAP50-95"] == 1 and "not the keypoints" in own.notes


@pytest.mark.parametrize(("angle", "wanted"), [(np.pi / 4, 1), (-np.pi / 4, 0)])
def test_rotated_boxes_are_scored_with_their_angle(write, angle, wanted):
    numbered("set/images/a.png", 0)
    write("set/labels/a.txt", "0 " + " ".join(str(v / 64) for v in (12, 8, 52, 48, 48, 52, 8, 12)))
    rows = [[[30, 30, 40 * 2**0.5, 4 * 2**0.5, 0.9, 0, angle]]]
    assert scored("set", rows, oriented=True, form="centre").figures["mAP50-95"] == wanted
    write("set/labels/a.txt", f"0 {LINE}")
    with pytest.raises(InputError, match="rotated"):
        scored("set", rows, oriented=True, form="centre")


@pytest.mark.parametrize("upright", [True, False])
def test_a_turned_photograph_is_scored_as_its_annotator_saw_it(write, upright):
    (tags := Image.Exif())[274] = 6
    picture("set/images/a.jpg", np.zeros((32, 64, 3)), exif=tags)
    write("set/labels/a.txt", "0 0.5 0.5 1 1")
    boxes = {"kind": "boxes", "labels": NAMES, "layout": "rows", "form": "corners"}

    def whole(images):
        return np.float32([[[0, 0, images.shape[2], images.shape[1], 0.9, 0]]])

    own = Scored("set", [IMAGE | {"upright": upright}, RUN, boxes], whole)
    assert own.figures["mAP50-95"] == 1


@pytest.mark.parametrize(
    ("name", "line", "words"),
    [
        ("a", "0 32 16 32 16", r"a\.txt, line 1.*between 0 and 1"),
        ("a", f"cat {LINE}", r"a\.txt, line 1"),
        ("a", f"0 {LINE} 0.9", "5 further numbers"),
        ("a", f"3 {LINE}", "do not match the model's: 3"),
        ("a", "", "no annotated object"),
        ("b", f"0 {LINE}", r"no image.*b\.txt"),
    ],
)
def test_bad_yolo_labels_are_named(write, name, line, words):
    numbered("set/images/a.png", 0)
    write(f"set/labels/{name}.txt", line)
    with pytest.raises(InputError, match=words):
        scored("set", [])


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"width": 64', '"width": 128', "annotations are for 128 x 64"),
        ("0.png", "gone.png", r"missing: gone\.png"),
        ('"bbox"', '"box"', "Annotation 1 .* no 'bbox'"),
        ('"category_id": 3', '"category_id": 4', "category_id 4 is not listed"),
        ("}]}", "", "not valid JSON"),
    ],
)
def test_bad_coco_annotations_are_named(old, new, words):
    path = Path(write_coco([[([16, 8, 32, 16], 3, False)]]))
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=words):
        scored(path, [])


@pytest.mark.parametrize(
    ("box", "doubt"),
    [([40, 8, 24, 16], ""), ([40, 8, 64, 24], "two corners"), ([0.6, 0.1, 0.4, 0.2], "shares")],
)
def test_boxes_in_another_form_than_cocos_get_a_note(box, doubt):
    write_coco([[(box, 3, False)]])
    with context.recording(context.RunContext()) as run:
        scored("coco", [[[*BOX, 0.9, 0]]])
    assert [doubt in notice for notice in run.notices] == [True] * bool(doubt)
