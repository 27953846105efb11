"""int8 and fp16 files of detectors, judged by what they detect."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional

from helpers import export, run_file
from onnxport import Axis, Input, InputError, Model, VerificationError
from onnxport._runner import pipeline, vocabulary
from onnxport.graph import editing, store
from onnxport.precision.detection_gate import DetectionGate, Detector, detector_for
from onnxport.precision.gate_inputs import Example, GateInputs, SizeProbes, Split
from onnxport.precision.int8.static import StaticInt8
from onnxport.precision.source import Source
from onnxport.probing.prober import Probe
from onnxport.report.text import rows_of
from onnxport.result import ProbeKind
from onnxport.runtimes.onnx_runtime import OnnxRuntime

LABELS, CELL, BINS = ["red", "green", "blue"], 8, 8
ANCHORS = {"layout": "anchors", "form": "centre", "iou": 0.5}
ROWS = {"layout": "rows", "form": "centre"}


def steps(**settings):
    boxes = {"kind": "boxes", "labels": LABELS, "threshold": 0.25, **settings}
    unread = {"kind": "missing", "name": "reading an image"}
    return [unread, {"kind": "run"}, boxes]


class Cells(nn.Module):
    """Finds each bright cell, with a class for each colour. It is built as YOLO is."""

    def __init__(self, height, width, top=0):
        super().__init__()
        self.stem, self.branch = nn.Conv2d(3, 16, CELL, CELL), nn.Conv2d(8, 8, 3, padding=1)
        self.classes, self.sides = nn.Conv2d(32, 3, 1), nn.Conv2d(32, 4 * BINS, 1)
        self.bins, self.top = nn.Conv2d(BINS, 1, 1, bias=False), top
        colours = torch.eye(3).repeat(6, 1)[:16, :, None, None]
        self.stem.weight.data = colours.repeat(1, 1, CELL, CELL) * 4 / CELL**2
        self.classes.weight.data = 2 * torch.eye(3, 32)[..., None, None]
        self.classes.bias.data[:] = -5
        self.bins.weight.data = torch.arange(float(BINS)).view(1, -1, 1, 1) / BINS
        grid = torch.meshgrid(
            torch.arange(width // CELL), torch.arange(height // CELL), indexing="xy"
        )
        self.register_buffer("anchors", torch.stack(grid).flatten(1) + 0.5)

    def forward(self, images):
        kept, passed = functional.silu(self.stem(images)).split(8, 1)
        coarse = functional.interpolate(functional.max_pool2d(kept, 2), scale_factor=2.0)
        joined = torch.cat([kept, passed, passed + functional.silu(self.branch(passed)), coarse], 1)
        logits = self.sides(joined).view(images.shape[0], 4, BINS, -1).transpose(1, 2)
        before, after = self.bins(logits.softmax(1))[:, 0].split(2, 1)
        boxes = torch.cat([self.anchors + (after - before) / 2, before + after], 1) * CELL
        scores = self.classes(joined).flatten(2).sigmoid()
        if not self.top:
            return torch.cat([boxes, scores], 1)
        best, classes = scores.max(1, keepdim=True)
        picks = best.topk(self.top).indices.expand(-1, 6, -1)
        return torch.cat([boxes, best, classes.float()], 1).gather(2, picks).transpose(1, 2)


def pictures(count, height=32, width=48, bright=0.15, seed=0):
    rng, cells = np.random.default_rng(seed), (count, 1, height // CELL, width // CELL)
    is_lit = (rng.random(cells) < bright) & (rng.integers(3, size=cells) == np.c_[:3][..., None])
    lit = (is_lit * rng.uniform(0.6, 1, cells)).repeat(CELL, 2).repeat(CELL, 3)
    return np.maximum(lit, rng.random(lit.shape) / 5).astype(np.float32)


def exported(network, images, settings=ANCHORS, **options):
    np.save("samples.npy", images)
    shape, options = (1, *images.shape[1:]), {"samples": "samples.npy"} | options
    return export(
        Model(network.eval(), steps=steps(**settings)), Input(shape, range=(0, 1)), **options
    )


def test_an_int8_detector_finds_the_same_boxes_and_says_by_which_measure():
    network, fresh = Cells(32, 48), pictures(1, seed=1)
    result = exported(network, pictures(48), precision="int8")
    (trial,) = result.approximation.trials
    assert [score.measure for score in trial.scores] == ["mAP50-95", "count", "scores"]
    assert any(text.startswith("mAP50-95") for name, text in rows_of(result) if name == "gate")
    assert "mAP50-95" in json.dumps(
        [entry.value for entry in onnx.load("model.onnx").metadata_props]
    )
    (got,), wanted = run_file("model.onnx", fresh), network(torch.tensor(fresh)).detach().numpy()
    assert (wanted[:, 4:] > 0.25).any()
    np.testing.assert_allclose(got[:, :4], wanted[:, :4], atol=0.15)
    np.testing.assert_allclose(got[:, 4:], wanted[:, 4:], atol=0.03)


def test_rows_may_change_their_order():
    network, images = Cells(32, 48, top=12), pictures(48)
    result = exported(network, images, ROWS, precision="int8")
    assert len(result.approximation.trials) == 1
    (got,), wanted = run_file("model.onnx", images[:1]), network(torch.tensor(images[:1]))
    assert np.abs(got - wanted.detach().numpy()).max() > CELL / 2


def test_fp16_keeps_a_box_in_its_place_far_from_the_corner():
    network, images = Cells(16, 1600), pictures(8, 16, 1600)
    result = exported(network, images, precision="fp16")
    (trial,) = result.approximation.trials
    assert trial.scores[0].value > 0.99 and not trial.float_layers


def test_samples_that_show_nothing_are_refused_and_few_are_noticed():
    with pytest.raises(InputError, match=r"finds nothing above its threshold of 0\.25") as error:
        exported(Cells(32, 48), pictures(8, bright=0), precision="int8")
    assert "--samples" in str(error.value) and not Path("model.onnx").exists()
    result = exported(Cells(32, 48), pictures(8), precision="fp16")
    assert "of the 100 detections" in str(result.notices)


def test_without_samples_only_outputs_in_a_fixed_order_can_be_compared():
    result = exported(Cells(32, 48), pictures(1), precision="fp16", samples=None)
    assert "compared outputs and not detections" in str(result.notices)
    with pytest.raises(InputError, match="generated inputs show nothing"):
        exported(Cells(32, 48, top=12), pictures(1), ROWS, precision="fp16", samples=None)


def test_the_search_spares_the_layer_that_moves_the_boxes_or_names_a_figure_that_passes():
    network, images = Cells(32, 48), pictures(32)
    network.sides.weight.data *= 20
    network.sides.bias.data[::BINS] = -30000  # One bin of each side takes all the steps.
    first, *_, last = exported(network, images, precision="int8").approximation.trials
    assert first.weakest.measure == "mAP50-95" and not first.passed
    assert "/model/sides/Conv" in last.float_layers
    with pytest.raises(VerificationError, match=r"asks for mAP50-95 0\.95") as error:
        exported(network, images, precision="int8", trials=1)
    advice = float(str(error.value).split("--min-agreement ")[1])
    (only,) = exported(network, images, precision="int8", min_agreement=advice).approximation.trials
    assert 0 <= min(first.weakest.value, only.scores[0].value) - advice < 0.001


def test_between_its_first_and_last_layers_a_detector_never_leaves_int8():
    export(Cells(32, 48).eval(), Input((Axis("batch"), 3, 32, 48)), verify=False)
    source = Source.open(store.save(onnx.load("model.onnx"), Path("work/source.onnx")))
    feeds, runtime = [(image[None],) for image in pictures(8)], OnnxRuntime(is_isolated=False)
    static = StaticInt8(source, feeds, runtime, False, for_cpu=True, with_silu=True)
    path = editing.save(static.settings()[0].convert(frozenset()), Path("work/int8.onnx"))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = "work/fused.onnx"
    onnxruntime.InferenceSession(path, options)
    ran = Counter(node.op_type for node in store.load(Path("work/fused.onnx"), False).graph.node)
    assert (ran["QLinearConv"], ran["QLinearSigmoid"], ran["QLinearMul"]) == (4, 2, 2)
    assert (ran["QuantizeLinear"], ran["DequantizeLinear"]) == (1, 2)
    assert ran["Conv"] == 1, "the sum over the bins stays in float32"


def test_pixels_and_probabilities_never_share_a_step():
    class Direct(nn.Module):
        def __init__(self):
            super().__init__()
            self.boxes, self.classes = nn.Conv2d(3, 4, 1), nn.Conv2d(3, 3, 1)
            self.boxes.weight.data *= 600

        def forward(self, images):
            return torch.cat([self.boxes(images), self.classes(images).sigmoid()], 1)

    network, images = Direct().eval(), pictures(16)
    np.save("samples.npy", images)
    result = export(network, Input((1, 3, 32, 48)), precision="int8", samples="samples.npy")
    (got,), wanted = run_file("model.onnx", images[:1]), network(torch.tensor(images[:1]))
    assert len(result.approximation.trials) == 1
    np.testing.assert_allclose(got[:, 4:], wanted[:, 4:].detach(), atol=0.01)


def candidates(seed):
    """Rows of a box, a score, a class and six further values, and prototypes for masks."""
    rng = np.random.default_rng(seed)
    centres = np.stack(np.meshgrid(*[np.arange(16, 128, 32)] * 2), -1).reshape(-1, 2)
    scores = np.r_[rng.uniform(0.2, 0.95, 8), rng.uniform(0, 0.04, 8)]
    points = np.c_[centres - 4, np.ones(16), centres + 4, np.ones(16)]
    rows = np.c_[centres, np.full((16, 2), [28, 14]), scores, rng.integers(3, size=16), points]
    prototypes = rng.standard_normal((1, 6, 32, 32)) * [[[1]], [[0]], [[0]], [[0]], [[0]], [[0]]]
    return [rows[None].astype(np.float32), prototypes.astype(np.float32)]


def judged(change, settings=ROWS, elsewhere=False, arrange=lambda outputs: outputs):
    """Return what a file misses whose outputs are changed, on the samples or at another size."""
    feed = (np.zeros((1, 3, 128, 128), np.float32),)
    probes = [
        Probe(ProbeKind.SIZE, "batch=2", {}, feed, arrange(candidates(n)), []) for n in range(21)
    ]
    answers = {probe: probe.expected for probe in probes}
    for number in [20] if elsewhere else range(20):
        rows, prototypes = candidates(number)
        change(rows[0], prototypes)
        answers[probes[number]] = arrange([rows, prototypes])
    inputs = GateInputs(Split([], probes[:20]), SizeProbes([probes[20:]], []), Example())
    detector = Detector.of(pipeline.Pipeline(vocabulary.parse(steps(**settings))))
    scores, problem = DetectionGate(detector, inputs, None).judge(answers)
    missed = [f"{score.measure} on {score.output}" for score in scores if score.margin < 0]
    return missed + ([problem.text] if problem else [])


def changing(columns, function, rows=slice(None)):
    def change(table, _):
        table[rows, columns] = function(table[rows, columns])

    return change


def weaker_red(table, _):
    table[table[:, 5] == 0, 4] *= 0.8


def as_lists(outputs):
    rows = outputs[0][0][outputs[0][0, :, 4] > 0.05]
    return [rows[:, 4], rows[:, :4], rows[:, 5].astype(np.int64)]


def as_queries(outputs):
    rows = outputs[0]
    return [rows[..., 4:5] * (rows[..., 5:6] == np.arange(3)), rows[..., :4] / 128]


def as_anchors(outputs):
    scores, shares = as_queries(outputs)
    return [np.concatenate([shares * 128, scores], 2).transpose(0, 2, 1)]


BOXES, COUNT, SCORES = (f"{name} on the boxes" for name in ("mAP50-95", "count", "scores"))


@pytest.mark.parametrize(
    ("settings", "arrange"),
    [
        (ROWS, lambda outputs: outputs[:1]),
        (ANCHORS, as_anchors),
        ({"layout": "queries"}, as_queries),
        ({"layout": "lists", "form": "centre"}, as_lists),
    ],
)
@pytest.mark.parametrize(
    ("change", "missed"),
    [
        (changing(slice(None), lambda rows: rows[::-1]), []),
        (changing(4, lambda scores: scores - 0.01), []),
        (changing(0, lambda x: x + 2), [BOXES]),
        (changing(5, lambda index: (index + 1) % 3, slice(2)), [BOXES]),
        (changing(4, lambda scores: scores / 4), [COUNT, SCORES]),
        (changing(4, lambda scores: scores * 0.85), [SCORES]),
        (weaker_red, [SCORES]),
        (changing(4, lambda scores: 0.251 + scores * 0.7), [COUNT, SCORES]),
    ],
    ids=["order", "slip", "moved", "classes", "nothing", "weaker", "one class", "flood"],
)
def test_what_misses_the_gate_in_each_layout(change, missed, settings, arrange):
    found = judged(change, settings, arrange=arrange)
    assert set(missed) <= set(found) and (BOXES in found) <= (BOXES in missed)
    assert bool(found) == bool(missed)


@pytest.mark.parametrize(
    ("settings", "change", "kind"),
    [
        ({"masks_output": 1}, lambda _, prototypes: prototypes.__iadd__(0.3), "masks"),
        ({"keypoints": [2, 3]}, changing(6, lambda x: x + 3), "keypoints"),
        ({"keypoints": [2, 3]}, changing(8, lambda seen: seen * 0), "keypoints"),
        ({"oriented": True}, changing(11, lambda angle: angle + 0.4), "boxes"),
    ],
)
def test_a_ruined_branch_misses_the_gate_though_boxes_and_scores_stay(settings, change, kind):
    assert judged(lambda *_: None, ROWS | settings) == []
    assert judged(change, ROWS | settings) == [f"mAP50-95 on the {kind}"]
    assert "at batch=2" in judged(change, ROWS | settings, elsewhere=True)[0]


def test_nan_misses_the_gate_even_where_no_score_shows_it():
    def change(_, prototypes):
        prototypes[..., -1, -1] = np.nan

    assert "unusable" in judged(change, ROWS | {"masks_output": 1})[-1]


def test_one_weak_box_of_a_rare_class_does_not_fail_the_scores():
    def with_a_rare_box(outputs):
        if outputs[0][0, 0, 4] == candidates(0)[0][0, 0, 4]:
            outputs[0][0, -1, 4:6] = 0.26, outputs[0][0, -1, 5] + 10
        return outputs

    assert SCORES not in judged(changing(5, lambda n: n + 5, -1), arrange=with_a_rare_box)


def test_the_count_and_further_lists_of_detections_are_not_compared_by_value():
    lists = as_lists(candidates(0))
    expected = [*lists, lists[0], np.array([len(lists[0])]), np.ones(4, np.float32)]
    probe = Probe(ProbeKind.SIZE, "", {}, (np.zeros((1, 3, 128, 128), np.float32),), expected, [])
    parsed = pipeline.Pipeline(vocabulary.parse(steps(layout="lists", form="centre")))
    detector = detector_for(parsed, Split([], [probe]), [True] * 4 + [False] * 2)
    assert detector.outputs == {0, 1, 2, 3, 4}
