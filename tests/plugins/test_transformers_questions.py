"""Question answering. The recorded answers are those of the pipeline of transformers 4.57.6."""

import json
from pathlib import Path

import numpy as np
import pytest
import tiny_transformers as tiny
import torch
import transformers

import onnxport
import onnxport_runner
from helpers import with_step_changed
from onnxport import VerificationError
from onnxport.answers.distance import task_measure
from onnxport_runner import BadFile
from onnxport_runner.cli import main as predict_command
from transformers_folders import exported, saved

SHORT = ("Where is it?", "Zürich lies on a lake, and 猫 means cat.")
LONG = ("Who came?", " ".join(f"Guest {n} came on day {n * n}." for n in range(14)))
RECORDED = [
    (SHORT, {}, 11, 26, 0.00980282),
    (SHORT, {"align_to_words": False}, 12, 13, 0.00772986),
    (SHORT, {"max_answer_len": 2}, 11, 14, 0.00922254),
    (SHORT, {"handle_impossible_answer": True}, 11, 26, 0.00980282),
    (LONG, {}, 45, 51, 0.00763598),
    (LONG, {"align_to_words": False}, 275, 289, 0.0015554),
    (LONG, {"max_answer_len": 2}, 30, 35, 0.0124708),
    (LONG, {"handle_impossible_answer": True}, 45, 51, 0.00763598),
    (("Who?", "a"), {"handle_impossible_answer": True}, 0, 0, 0.301196),
]


def save_with_fixed_weights(folder):
    """NumPy's old generator gives the same numbers in every release, which torch's need not."""
    labels = {0: "start", 1: "end"}
    tiny.save(folder, "ForQuestionAnswering", "bert", id2label=labels, intermediate_size=3072)
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(folder)
    numbers = np.random.RandomState(0)
    for _, weight in sorted(model.named_parameters()):
        if weight.ndim > 1:
            weight.data = torch.tensor(numbers.normal(0, 0.3, weight.shape)).float()
    model.save_pretrained(folder)
    names = ["input_ids", "token_type_ids", "attention_mask"]
    settings = {"cls_token": "<s>", "model_max_length": 120, "model_input_names": names}
    tiny.tokenizer(**settings).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def answerer(tmp_path_factory):
    """A folder, and the file that was made of it."""
    folder = save_with_fixed_weights(tmp_path_factory.mktemp("bert"))
    path = tmp_path_factory.mktemp("file") / "model.onnx"
    result = onnxport.run("transformers", model=str(folder), output=path)
    assert result.answers.checked == 3 and not result.notices
    return folder, path


@pytest.mark.parametrize(("pair", "settings", "start", "end", "score"), RECORDED)
def test_the_answer_is_that_of_the_old_pipeline(answerer, pair, settings, start, end, score):
    wanted = {"answer": pair[1][start:end], "start": start, "end": end}
    wanted["score"] = pytest.approx(score, rel=1e-4)
    assert onnxport_runner.load(answerer[1], **settings)(pair) == wanted


def test_flags_tables_and_json_lines_give_the_same_answer(answerer, write, capsys):
    write("a.jsonl", json.dumps({"text": SHORT[0], "text_pair": SHORT[1]}))
    write("b.tsv", "text\ttext_pair\n" + "\t".join(SHORT))
    given = ["a.jsonl", "b.tsv", "--text", SHORT[0], "--text-pair", SHORT[1]]
    assert predict_command([str(answerer[1]), *given]) == 0
    wanted = onnxport_runner.load(answerer[1])(SHORT)
    lines = [line.partition(": ")[2] for line in capsys.readouterr().out.splitlines()]
    assert lines == [f"{wanted['answer']} ({wanted['score']:.3f})"] * 3


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("Where?", "needs its context"),
        (("Where?", " "), "context is empty"),
        (("", "Here."), "question is empty"),
        (LONG[::-1], "give it before the context"),
        (("a" * 57, LONG[1]), "has 57 tokens, and a long context leaves room for 56"),
        (("Where?", "a " * 2**20), "context has 2,097,152 characters"),
    ],
    ids=range(6),
)
def test_what_is_no_question_with_a_context_is_refused(answerer, given, words):
    with pytest.raises(BadFile, match=words):
        onnxport_runner.load(answerer[1])(given)


def test_the_longest_question_is_answered(answerer):
    assert onnxport_runner.load(answerer[1])(("a" * 56, LONG[1][:70]))["answer"]


@pytest.mark.parametrize(
    ("kind", "change", "words"),
    [
        ("tokenize_windows", {"overlap": 59}, "long-question"),
        ("answer_span", {"no_answer_token": None}, "score is"),
    ],
)
def test_a_wrong_step_is_not_verified(answerer, kind, change, words):
    folder, path = answerer
    with pytest.raises(VerificationError, match=words):
        onnxport.verify(with_step_changed(path, kind, **change), "transformers", model=str(folder))


def test_a_tokenizer_that_pads_on_the_left_gets_the_context_first():
    folder = saved("ForQuestionAnswering", "llama")
    tiny.tokenizer(padding_side="left", truncation_side="left").save_pretrained(folder)
    answer = exported(Path(folder))(LONG)
    assert answer["answer"] == LONG[1][answer["start"] : answer["end"]] != ""


def test_the_gate_compares_the_texts_of_answers():
    _, measure = task_measure({"answer": "Prague", "score": 0.5})
    assert measure({"answer": "Prague"}, {"answer": "Prague"}) == 1
    assert measure({"answer": "Prague"}, {"answer": "1402"}) == 0
