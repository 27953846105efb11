"""Rank-1 and mAP on Market-1501's layout, against FastReID's evaluator."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from onnxport import InputError
from onnxport_fastreid.framework import import_fastreid, root
from scoring import IMAGE, RUN, Scored, looking_up, picture

ROOT = Path("market/Market-1501-v15.09.15")
STEPS = [IMAGE, RUN, {"kind": "embedding"}]


@pytest.fixture
def vectors():
    """People seen by several cameras, with junk, distractors, and a query that has no match."""
    rng, vectors = np.random.default_rng(0), []
    people = rng.normal(size=(16, 8))
    gallery = [(p, rng.integers(1, 4)) for p in range(-1, 14) for _ in range(6)] + [(14, 1)]
    for folder, seen in (("query", [(p, 1) for p in range(1, 15)]), ("bounding_box_test", gallery)):
        for person, camera in seen:
            name = f"{person:04}_c{camera}s1_{len(vectors):06}_00.jpg".replace("-001", "-1")
            picture(ROOT / folder / name, np.full((8, 8), len(vectors)), quality=100)
            vectors.append((people[abs(person)] + rng.normal(size=8)) * rng.uniform(1, 9))
    (ROOT / "query/Thumbs.db").touch()
    return vectors


def test_the_figures_are_those_of_fastreid(vectors):
    import_fastreid(None, Path("reid.yml"))
    # The package around it needs a torch from before 2.0.
    evaluate_rank = runpy.run_path(root() / "fastreid/evaluation/rank.py")["evaluate_rank"]
    features, labels = [], []
    for folder in ("query", "bounding_box_test"):
        paths = sorted((ROOT / folder).glob("[0-9]*.jpg"))
        own = [vectors[Image.open(path).getpixel((0, 0))] for path in paths]
        features.append(torch.nn.functional.normalize(torch.tensor(np.float32(own))).numpy())
        labels.append(np.array([(int(path.name[:4]), int(path.name[6])) for path in paths]).T)
    (people, cameras), (known, their_cameras) = labels
    ranks, precisions, _ = evaluate_rank(
        1 - features[0] @ features[1].T, people, known, cameras, their_cameras, use_cython=False
    )
    own = Scored("market", STEPS, looking_up(vectors))
    assert 0.1 < ranks[0] < ranks[4] < 1
    wanted = {"rank1": ranks[0], "rank5": ranks[4], "mAP": np.mean(precisions)}
    assert own.figures == pytest.approx(wanted)
    assert "1 of the queries are left out" in own.notes and "first match at rank 1" in own.words
    own.assert_counts_repeat_examples()


@pytest.mark.parametrize("value", [1, 0, np.nan])
def test_a_model_that_tells_nobody_apart_finds_nobody_first(vectors, value):
    own = Scored(ROOT, STEPS, lambda _: np.full((1, 4), value, np.float32))
    assert own.figures["rank5"] == 0 and own.figures["mAP"] < 0.05


def test_a_file_without_an_identity_is_named(vectors):
    picture(ROOT / "query/someone.jpg", np.zeros((8, 8)))
    with pytest.raises(InputError, match=r"someone\.jpg"):
        Scored(ROOT, STEPS, looking_up(vectors))
