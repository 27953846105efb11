"""The gate's mAP against COCO's own program, and the overlaps that it is made of."""

import numpy as np
import pytest
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from onnxport.comparing.average_precision import mean_average_precision
from onnxport.comparing.detections import Findings

SIDE, POINTS = 64, 5


def thing(rng, place, index):
    box = np.concatenate([place[:2], place[:2] + place[2:]])
    rows, columns = np.mgrid[:SIDE, :SIDE]
    centre = place[:2] + place[2:] / 2
    mask = ((columns - centre[0]) / place[2]) ** 2 + ((rows - centre[1]) / place[3]) ** 2 < 0.25
    points = place[:2] + np.linspace(0, 1, POINTS)[:, None] * place[2:]
    return {"index": index, "score": rng.random(), "box": box, "mask": mask, "keypoints": points}


def scenes(seed):
    """Crowded images with near misses, doubles and wrong classes. Some have no true object."""
    rng, truths, answers = np.random.default_rng(seed), [], []
    for number in range(12):
        places = [np.r_[rng.uniform(0, 30, 2), rng.uniform(12, 30, 2)] for _ in range(number % 7)]
        truths.append([thing(rng, place, int(rng.integers(3))) for place in places])
        found = [
            thing(rng, place + rng.normal(0, 1, 4), true["index"] + int(rng.random() < 0.2))
            for place, true in zip(places, truths[-1], strict=True)
            for _ in range(rng.integers(3))
        ]
        found.append(thing(rng, np.array([20.0, 20, 15, 15]), 0))
        answers.append(sorted(found, key=lambda box: -box["score"]))
    return truths, answers


def as_coco(images):
    annotations = []
    for number, box in ((number, box) for number, boxes in enumerate(images) for box in boxes):
        sides = box["box"][2:] - box["box"][:2]
        annotations.append(
            {"id": len(annotations) + 1, "image_id": number, "category_id": box["index"]}
            | {"bbox": [*box["box"][:2], *sides], "area": sides.prod(), "score": box["score"]}
            | {"segmentation": coco_masks.encode(np.asfortranarray(box["mask"], np.uint8))}
            | {"keypoints": np.c_[box["keypoints"], [2] * POINTS].ravel().tolist()}
            | {"num_keypoints": POINTS, "iscrowd": 0}
        )
    coco = COCO()
    coco.dataset = {
        "images": [{"id": n, "height": SIDE, "width": SIDE} for n in range(len(images))],
        "categories": [{"id": n} for n in range(4)],
        "annotations": annotations,
    }
    coco.createIndex()
    return coco


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("kind", "coco_kind"), [("boxes", "bbox"), ("masks", "segm"), ("keypoints", "keypoints")]
)
def test_the_map_is_that_of_pycocotools(kind, coco_kind, seed):
    truths, answers = scenes(seed)
    judge = COCOeval(as_coco(truths), as_coco(answers), coco_kind)
    judge.params.kpt_oks_sigmas = np.full(POINTS, 0.05)
    judge.evaluate()
    judge.accumulate()
    precisions = judge.eval["precision"][..., 0, -1]
    pairs = zip(map(Findings.of, truths), map(Findings.of, answers), strict=True)
    ours = mean_average_precision([found.matches(truth, kind) for truth, found in pairs])
    assert 0.05 < ours < 0.8 and ours == pytest.approx(precisions[precisions >= 0].mean())


def test_a_turned_box_is_judged_by_its_angle_and_not_by_the_upright_box_around_it():
    def bar(angle):
        return Findings.of([{"index": 0, "score": 1, "box": [], "oriented": [9, 9, 40, 8, angle]}])

    assert bar(0.7).overlaps(bar(-0.7), "boxes") < 0.5
    assert bar(0.7).overlaps(bar(0.7 + np.pi), "boxes") > 0.99
