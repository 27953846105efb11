"""Data and classifiers that invite a wrong figure: each gets the right one, a note or an error."""

from pathlib import Path

import numpy as np
import pytest
import torch

import onnxport
from lookup_models import for_images, for_texts, random_table, saved
from onnxport import InputError
from scoring import picture

ROWS = np.random.default_rng(0).normal(size=(120, 3)).astype(np.float32)
COLORS = ["red", "green", "blue"]


def scored(file, data, **options):
    found = onnxport.evaluate(file, data=data, threads=1, **options)
    return found.files[0].metrics["accuracy"], " ".join(found.notices)


def for_rows(table, last="Identity"):
    signature = f"(float[batch, 3] x) => (float[batch, {np.shape(table)[1]}] y)"
    return saved("rows.onnx", signature, f"z = MatMul(x, table) y = {last}(z)", table)


def colored(names):
    for name, color in zip(names, np.eye(3) * 255, strict=True):
        picture(f"val/{name}/0.png", np.full((8, 8, 3), color))


def listed(*labels):
    colored(COLORS)
    rows = (f"val/{color}/0.png,{label}" for color, label in zip(COLORS, labels, strict=False))
    Path("a.csv").write_text("\n".join(["image_path,label", *rows]))
    return "a.csv"


def test_among_names_that_are_numbers_a_tensor_holds_indices_and_a_text_names():
    model, names, indices = for_rows(np.eye(3)), ["0", "2", "1"], ROWS.argmax(1)
    accuracy, notes = scored(model, (ROWS, indices), labels=names)
    assert accuracy == 1 and "1 is taken as an index" in notes
    accuracy, notes = scored(model, (ROWS, [names[n] for n in indices]), labels=names)
    assert accuracy == 1 and "1 is taken as a name" in notes
    assert scored(model, (ROWS, indices + 1), labels=["1", "2", "3"]) == (1, "")


@pytest.mark.parametrize(
    ("names", "labels"),
    [("1 2 3", ["1.0", "2.0"]), ("01 02 03", ["1", "2"]), ("-1 0 1", ["-1.0", "0.0", "1.0"])],
)
def test_a_number_names_its_class_however_it_is_written(names, labels):
    assert scored(for_images("m.onnx", np.eye(3), names.split()), listed(*labels))[0] == 1


def test_minus_one_is_not_the_class_one():
    with pytest.raises(InputError, match="'-1'"):
        scored(for_images("m.onnx", np.eye(3), ["1", "2", "3"]), listed("-1", "2", "3"))


@pytest.mark.parametrize("labels", [None, ["yes"], ["no", "yes"]])
@pytest.mark.parametrize(("last", "kind"), [("Identity", "logit"), ("Sigmoid", "probability")])
def test_one_score_without_a_threshold_is_a_logit_or_a_probability(labels, last, kind):
    model = for_rows([[1], [-1], [0]], last)
    accuracy, notes = scored(model, (ROWS, ROWS[:, 0] > ROWS[:, 1]), labels=labels)
    assert accuracy == 1 and kind in notes


def test_one_score_does_not_tell_three_classes():
    with pytest.raises(InputError, match="one score, which tells two classes apart"):
        scored(for_rows([[1], [-1], [0]]), (ROWS, ROWS.argmax(1)))


def test_guessing_gets_a_note_and_a_rare_class_does_not():
    model, truth = for_rows(np.eye(3)), ROWS.argmax(1)
    assert "guessing" in scored(model, (ROWS, truth[::-1].copy()))[1]
    shifted = ROWS + np.float32([1.5, 0, 0])
    assert scored(model, (shifted, shifted.argmax(1))) == (1, "")


def test_the_first_of_several_outputs_is_named():
    signature = "(float[batch, 3] x) => (float[batch, 3] features, float[batch, 3] y)"
    model = saved("m.onnx", signature, "features = Neg(x) y = MatMul(x, table)", np.eye(3))
    assert "The first output, features," in scored(model, (ROWS, ROWS.argmax(1)))[1]


def test_what_class_folders_hold_besides_is_left_out_and_named():
    colored(names := ["__background__", "green", "blue"])
    np.save("val/blue/0.npy", ROWS)
    Path("val/blue/1.heic").touch()
    model = for_images("m.onnx", np.eye(3), names)
    found = onnxport.evaluate(model, data="val", threads=1)
    assert (found.examples, found.files[0].metrics["accuracy"]) == (3, 1)
    assert "2 of the files" in found.notices[0] and ".heic, .npy" in found.notices[0]
    Path("val/labels.csv").write_text("id,name\n0,red")
    with pytest.raises(InputError, match=r"move labels\.csv away"):
        scored(model, "val")


def test_columns_are_not_paired_or_dropped_in_silence():
    model = for_texts("m.onnx", random_table(2), {"kind": "run"}, {"kind": "classify"})

    def read(text):
        Path("a.csv").write_text(text)
        found = onnxport.evaluate(model, data="a.csv", threads=1)
        return " ".join([found.description, *found.notices])

    assert read("question,sentence,label\na b,c d,0") == "1 pair in 1 class"
    assert read("id,review,sentiment\n1,c d,0") == "1 text in 1 class"
    assert "alone, without document" in read("query,document,label\na b,c d,0")
    assert "read as text, text_pair, label" in read("a b,c d,0\na,c,1")
    with pytest.raises(InputError, match="no columns named text and label"):
        read("t1,c d,0\nt2,c,1")


def test_a_model_in_memory_takes_its_sizes_from_a_file_that_is_like_it():
    colored(COLORS)
    body = "f = Cast<to=1>(x) c = ReduceMean<axes=[1, 2], keepdims=0>(f) y = MatMul(c, table)"
    steps = [{"kind": "decode_image"}, {"kind": "run"}, {"kind": "classify", "labels": COLORS}]
    saved("bytes.onnx", "(uint8[n, 8, 8, 3] x) => (float[n, 3] y)", body, np.eye(3), steps)
    model = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    files = "bytes.onnx", for_images("floats.onnx", np.eye(3), COLORS)
    found = onnxport.evaluate(*files, data="val", model=model, inputs=torch.zeros(1, 3, 8, 8))
    assert [file.metrics["accuracy"] for file in found.files] == [1, 1, 1]


def test_ids_and_a_mask_need_no_token_types_and_their_order_is_said():
    inputs = ", ".join(f"int64[n, 3] {x}" for x in ("ids", "attention_mask", "token_type_ids"))
    body = "a = Mul(ids, attention_mask) b = Add(a, token_type_ids) y = Cast<to=1>(b)"
    model = saved("m.onnx", f"({inputs}) => (float[n, 3] y)", body, [0])
    ids, mask = np.int64([[1, 2, 3], [2, 1, 3]]), np.int64([[1, 1, 0], [1, 1, 0]])
    accuracy, notes = scored(model, list(zip(ids, mask, [1, 0], strict=True)))
    assert accuracy == 1 and "in the order ids, attention_mask, token_type_ids" in notes


def test_a_map_of_scores_is_not_taken_for_classes():
    model = saved("m.onnx", "(float[n, 2, 3] x) => (float[n, 2, 3] y)", "y = Neg(x)", [0])
    with pytest.raises(InputError, match=r"shape \[1, 2, 3\]"):
        scored(model, (ROWS.reshape(-1, 2, 3), [0, 1] * 30))
