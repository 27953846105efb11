"""Word accuracy and H-mean on MMOCR's annotation files, against its evaluators."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest

import onnxport_runner
from onnxport import InputError
from onnxport_mmocr.workarounds import import_framework
from onnxport_runner.vocabulary import parse_step
from scoring import IMAGE, RUN, Scored, looking_up, numbered

LETTERS = [*"abcdefghijklmnopqrstuvwxyzH0123456789-!", "<EOS>"]
READ = {"kind": "decode_text", "method": "attention", "dictionary": LETTERS, "end": 39}
TRUE = ["Hello", "EXIT", "no-1", "stop!", "park", "a1", "sale"]
SAID = ["Hello", "exit", "no1", "stop!", "bark", "a11", ""]


def annotate(name, instances, side=64):
    entries = []
    for n, own in enumerate(instances):
        numbered(f"set/imgs/test/{n}.png", n, side, side)
        entries.append({"img_path": f"imgs/test/{n}.png", "instances": own})
    Path(f"set/{name}_test.json").write_text(json.dumps({"metainfo": {}, "data_list": entries}))
    Path(f"set/{name}_train.json").write_text("{}")


def reading(data):
    each = [np.eye(len(LETTERS))[[*map(LETTERS.index, text), 39]] for text in SAID]
    return Scored(data, [IMAGE, RUN, READ], looking_up(each))


@pytest.mark.parametrize("data", ["set", "set/labels.txt", "set/rows.json"])
def test_word_accuracy_is_that_of_mmocr(write, data):
    import_framework()
    from mmocr.evaluation import WordMetric

    annotate("textrecog", [[{"text": text}] for text in TRUE])
    rows = [{"filename": f"imgs/test/{n}.png", "text": text} for n, text in enumerate(TRUE)]
    write("set/labels.txt", "\n".join(" ".join(row.values()) for row in rows))
    write("set/rows.json", "\n".join(map(json.dumps, rows)))
    metric = WordMetric(["exact", "ignore_case_symbol"])
    pairs = zip(SAID, TRUE, strict=True)
    metric.process([], [{"pred_text": {"item": a}, "gt_text": {"item": b}} for a, b in pairs])
    wanted, own = metric.compute_metrics(metric.results), reading(data)
    assert round(own.figures["word_accuracy"], 4) == wanted["word_acc_ignore_case_symbol"] > 0.5
    assert round(own.figures["exact_match"], 4) == wanted["word_acc"]
    assert own.figures["character_error"] == 11 / 28 and "cannot write 'E'" in own.notes
    own.assert_counts_repeat_examples()


def test_labels_that_a_recognizer_cannot_give_are_an_error():
    annotate("textrecog", [[{"text": "出口"}]])
    with pytest.raises(InputError, match=r"(?s)'出', '口'.*has 39: '!'"):
        reading("set")
    annotate("textrecog", [[{"text": "a", "polygon": [0, 0, 1, 0, 1, 1]}]])
    with pytest.raises(InputError, match="reads a crop"):
        reading("set")


@pytest.mark.parametrize("shape", ["polygon", "rectangle"])
def test_hmean_is_that_of_mmocr(shape):
    import_framework()
    from mmocr.evaluation import HmeanIOUMetric

    rng, step = np.random.default_rng(0), {"kind": "text_regions", "shape": shape}
    metric, maps, instances = HmeanIOUMetric(), np.zeros((12, 160, 160), np.float32), []
    for n, scores in enumerate(maps):
        true = []
        for centre in rng.uniform(20, 140, (n % 7, 2)):
            angle, is_text = rng.uniform(0, 180), rng.random() < 0.7
            core = cv2.boxPoints((centre, (24, 6), angle)).astype(np.int32)
            cv2.fillPoly(scores, [core], rng.uniform(0.31, 0.6) + 0.2 * is_text)
            outline = cv2.boxPoints((centre + rng.normal(0, 2, 2), (32, 14), angle)).ravel()
            true += [{"polygon": outline.tolist(), "ignore": rng.random() < 0.2}] * is_text
        instances.append(true)
        parse_step(step, 1).apply(data := onnxport_runner.Data(None, scores[None]))
        ignored = np.array([one["ignore"] for one in true], bool)
        truth = {"polygons": [one["polygon"] for one in true], "ignored": ignored}
        metric.process([], [{"pred_instances": data.answer, "gt_instances": truth}])
    annotate("textdet", instances, 160)
    own = Scored("set", [IMAGE, RUN, step], looking_up(maps))
    assert own.figures == pytest.approx(metric.compute_metrics(metric.results))
    assert 0.3 < own.figures["hmean"] < 0.9 and "or more" in own.notes
    own.assert_counts_repeat_examples()
