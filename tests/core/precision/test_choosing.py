"""One part of the samples chooses among the trials, and another gives the figures."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from helpers import export, record, run_file
from lookup_models import WORDS, random_texts, tokenizer
from onnxport import Axis, Input, InputError, Model, VerificationError
from onnxport.precision.trials import TrialRunner
from scoring import IMAGE, RUN, numbered

ROWS = Input((Axis("batch", max=2), 16))


def classifier(coarse=0.0):
    """Its second layer has one unused weight so large that int8 rounds the others coarsely."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()))
    model.extend([nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 4)])
    with torch.no_grad():
        model[0].weight[0], model[0].bias[0], model[2].weight[:, 0] = 0, -1, coarse
        model[-1].bias -= model(torch.randn(500, 16)).mean(0)
    return model.eval()


def rows(count, seed=0):
    return np.random.default_rng(seed).standard_normal((count, 16), np.float32)


def labelled(model, count, wrong=0):
    """Write rows with the model's own classes, of which the first few are `wrong`."""
    values = rows(count)
    labels = model(torch.from_numpy(values)).argmax(1).numpy()
    labels[:wrong] = (labels[:wrong] + 1) % 4
    Path("data").mkdir()
    for number, row in enumerate(values):
        np.save(f"data/{number}.npy", row)
    lines = (json.dumps({"file": f"{n}.npy", "label": int(k)}) for n, k in enumerate(labels))
    Path("data/labels.jsonl").write_text("\n".join(lines))
    return "data/labels.jsonl"


def accuracy(model, values):
    found = np.concatenate([run_file("model.onnx", row[None])[0] for row in values])
    return np.mean(found.argmax(1) == model(torch.from_numpy(values)).argmax(1).numpy())


def test_only_the_chosen_file_meets_the_held_out_samples(monkeypatch):
    seen, put_to_gate = [], TrialRunner._put_to_gate

    def watched(self, gate, *place):
        seen.append({probe.feed[0].tobytes() for probe in gate.held_out})
        return put_to_gate(self, gate, *place)

    monkeypatch.setattr(TrialRunner, "_put_to_gate", watched)
    np.save("samples.npy", rows(80))
    result = export(classifier(30), ROWS, precision="int8", samples="samples.npy", measure="r2")
    *failed, last = result.approximation.trials
    assert failed and not any(trial.is_held_out for trial in failed) and last.is_held_out
    *choosing, held_out = seen
    assert len(held_out) == 40 and all(len(s) == 40 and s.isdisjoint(held_out) for s in choosing)
    assert result.approximation.choosing_samples == 40
    assert not any("flattering" in notice for notice in result.notices)


def test_the_held_out_samples_turn_down_a_file_that_the_others_chose():
    model = classifier()
    model[2].weight.data[:, 1:] *= 0.1
    np.save("samples.npy", rows(20))
    np.save("larger.npy", rows(20, 1) * 8)
    options = {"precision": "int8", "quantization": "static", "measure": "r2", "trials": 1}
    with pytest.raises(VerificationError, match="on 20 held-out samples"):
        export(model, ROWS, samples="samples.npy", held_out="larger.npy", **options)


def test_few_samples_are_called_too_few():
    np.save("samples.npy", rows(12))
    result = export(classifier(30), ROWS, precision="int8", samples="samples.npy", measure="top1")
    caveats = " ".join(record("model.onnx")["verification"]["caveats"])
    assert (
        "too few samples to choose on some" in caveats
        and "9 held-out samples are too few" in caveats
    )
    assert result.approximation.trials[-1].scores[0].interval == pytest.approx([0.7, 1], abs=0.01)


@pytest.mark.parametrize("max_drop", [0.02, 0.3])
def test_the_file_loses_no_more_accuracy_than_allowed(max_drop):
    model = classifier(3)
    options = {"precision": "int8", "measure": "top1", "max_drop": max_drop}
    result = export(model, ROWS, data=labelled(model, 400, wrong=40), **options)
    trials = result.approximation.trials
    score = trials[-1].scores[0]
    assert (score.measure, score.raw_files) == ("accuracy", 200)
    assert score.float32 == pytest.approx(0.9, abs=0.04) and score.value >= score.float32 - max_drop
    is_lenient, on_fresh_rows = max_drop > 0.1, accuracy(model, rows(300, 1))
    assert (len(trials) == 1) == is_lenient == (on_fresh_rows < 0.96)


def metric_of(model, inputs, samples, data):
    """All samples choose, since others are held out. So only what they lack can report."""
    options = {"samples": samples[:30], "held_out": samples[30:], "data": data, "max_drop": 0.1}
    return export(model, inputs, precision="fp16", **options).approximation.trials[-1].scores[0]


def test_rows_among_the_samples_never_report():
    model, values = classifier(), torch.from_numpy(rows(40))
    data = values, model(values).argmax(1)
    assert metric_of(model, ROWS, values, data).raw_files == 10


def test_texts_among_the_samples_never_report():
    network = nn.Sequential(nn.Embedding(len(WORDS), 8), nn.Linear(8, 2))
    network.register_forward_hook(lambda _, __, scores: scores.mean(1))
    reading = [{"kind": "read_text"}, {"kind": "tokenize", "tokenizer": tokenizer()}]
    model = Model(network.eval(), steps=[*reading, RUN, {"kind": "classify", "labels": ["x", "y"]}])
    texts = [f"{text} {a} {b}" for text in random_texts(1) for a in "abcde" for b in "fghijklm"]
    tokens = Input((1, Axis("tokens", max=16)), "int64", range=(0, len(WORDS) - 1))
    data = [(text, n % 2) for n, text in enumerate(texts)]
    assert metric_of(model, tokens, texts, data).raw_files == 10


class Finder(nn.Module):
    """Finds one box in the middle of any image, with one keypoint if asked."""

    def __init__(self, keypoints):
        super().__init__()
        self.layer = nn.Linear(3, 6 + 3 * keypoints)
        self.layer.weight.data = torch.rand_like(self.layer.weight) * 1e-4
        self.layer.weight.data[5] = 0
        self.layer.bias.data = torch.tensor([4, 4, 12, 12, 0.9, 0] + [8, 8, 0.9] * keypoints)

    def forward(self, images):
        return self.layer(images.mean((1, 2)))[:, None]


def finder(keypoints=0):
    boxes = {"kind": "boxes", "labels": ["cat"], "layout": "rows", "form": "corners"}
    boxes |= {"keypoints": [1, 3]} if keypoints else {}
    steps = [IMAGE | {"upright": False}, RUN, boxes]
    return Model(Finder(keypoints).eval(), steps=steps), Input((1, 16, 16, 3), range=(0, 255))


def photographs(count):
    """Write YOLO's folders. Each image has a tag that turns it, which the model ignores."""
    (tags := Image.Exif())[274] = 3
    Path("set/labels").mkdir(parents=True)
    for n in range(count):
        numbered(path := f"set/images/{n}.jpg", 5 * n, 16, 16)
        with Image.open(path) as image:
            image.copy().save(path, exif=tags)
        Path(f"set/labels/{n}.txt").write_text("0 0.5 0.5 0.5 0.5")
    return "set"


def test_copies_of_turned_photographs_among_the_samples_never_report():
    data = photographs(40)
    copies = sorted(Path(shutil.copytree("set/images", "copies")).iterdir())
    assert metric_of(*finder(), copies, data).raw_files == 10


@pytest.mark.parametrize(("keypoints", "required"), [(0, [0.8]), (1, [0.95, 0.9])])
def test_the_map_of_boxes_does_not_vouch_for_keypoints(keypoints, required):
    result = export(*finder(keypoints), precision="fp16", data=photographs(8))
    _, *scores = result.approximation.trials[-1].scores
    assert [score.required for score in scores if score.measure == "mAP50-95"] == required


@pytest.mark.parametrize(("wrong", "required"), [(0, 0.8), (68, 0.97)])
def test_labels_in_another_order_do_not_lower_the_agreement(wrong, required):
    model = classifier()
    result = export(model, ROWS, precision="fp16", measure="top1", data=labelled(model, 80, wrong))
    assert any("may be in another order" in notice for notice in result.notices) == bool(wrong)
    assert result.approximation.trials[-1].scores[1].required == required


def test_copies_of_an_example_count_once():
    model, values = classifier(), torch.from_numpy(rows(40)).repeat(5, 1)
    result = export(model, ROWS, precision="fp16", data=(values, model(values).argmax(1)))
    assert result.approximation.trials[-1].scores[0].raw_files == 20
    assert "On --data: 160 copies of examples are left out." in result.notices


def test_the_report_takes_trials_that_share_no_measure():
    result = export(classifier(), ROWS, precision="fp16")
    (last,) = trials = result.approximation.trials
    trials.insert(0, replace(last, scores=[replace(last.scores[0], measure="other")]))
    assert "relative to the float32 file" in result._repr_html_()


def test_a_metric_that_cannot_drop_gates_nothing():
    model = classifier()
    with pytest.raises(InputError, match=r"accuracy is 0\.0000 .* a drop cannot be told"):
        export(model, ROWS, precision="int8", data=labelled(model, 40, wrong=40))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"data": "."}, "--data has no effect at fp32"),
        ({"precision": "int8", "max_drop": 0.01}, "Give that as --data"),
    ],
)
def test_a_limit_without_its_gate_is_refused(options, words):
    with pytest.raises(InputError, match=words):
        export(classifier(), ROWS, **options)


@pytest.mark.parametrize(("coarse", "is_first"), [(0, True), (30, False)])
def test_close_calls_among_the_samples_do_not_refuse_a_file_for_the_held_out_ones(coarse, is_first):
    model, values = classifier(coarse), rows(20000)
    best = model(torch.from_numpy(values)).topk(2).values.detach().numpy()
    by_lead = values[np.argsort(best[:, 0] - best[:, 1])]
    samples, held_out = np.concatenate([by_lead[:16], by_lead[-16:]]), by_lead[8000::150]
    options = {"precision": "int8", "measure": "top1", "samples": samples, "held_out": held_out}
    result = export(model, ROWS, **options)
    assert (len(result.approximation.trials) == 1) == is_first
    assert accuracy(model, held_out) >= 0.97 > accuracy(model, samples)
    assert any("On --samples, which are harder" in notice for notice in result.notices)


def test_data_with_classes_shows_that_many_scores_are_no_embedding():
    model = nn.Linear(16, 40).eval()
    result = export(model, ROWS, precision="fp16", data=labelled(model, 80))
    assert [s.measure for s in result.approximation.trials[-1].scores] == ["accuracy", "top1"]
