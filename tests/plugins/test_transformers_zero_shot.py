"""Zero-shot classification. The runner's answers are held to the pipeline's."""

import json

import pytest
import tiny_transformers as tiny
import transformers

import onnxport
import onnxport_runner
from helpers import with_step_changed
from onnxport import InputError, VerificationError
from onnxport_runner import BadFile, BadModel
from onnxport_runner.cli import main as predict_command
from transformers_folders import TEXTS, saved

TASK = "zero-shot-classification"
LABELS = ["art", "food, hot", "law", "a {long} journey"]


def labelled(*names):
    return {"id2label": dict(enumerate(names)), "label2id": {n: i for i, n in enumerate(names)}}


@pytest.fixture(scope="module")
def nli(tmp_path_factory):
    """A folder, and the file of a plain export. Padding would change this model's logits."""
    folder = tmp_path_factory.mktemp("convbert")
    names = labelled("contradiction", "neutral", "ENTAILMENT")
    tiny.save(folder, "ForSequenceClassification", "convbert", **names)
    tiny.tokenizer(model_max_length=100).save_pretrained(folder)
    path = tmp_path_factory.mktemp("file") / "model.onnx"
    result = onnxport.run("transformers", model=str(folder), output=path)
    assert [notice for notice in result.notices if "--candidate-labels" in notice]
    assert not [notice for notice in result.notices if "not checked" in notice]
    return folder, path


def assert_as_the_pipeline(folder, path, texts, **settings):
    theirs = transformers.pipeline(TASK, str(folder))
    answers = list(onnxport_runner.load(path, **settings).many(texts))
    for text, answer in zip(texts, answers, strict=True):
        wanted = theirs(text, **settings)
        assert [entry["label"] for entry in answer["top"]] == wanted["labels"]
        assert [e["score"] for e in answer["top"]] == pytest.approx(wanted["scores"], abs=1e-5)
        assert answer.items() >= answer["top"][0].items()
    return answers


@pytest.mark.parametrize(
    "settings",
    [
        {"candidate_labels": LABELS},
        {"candidate_labels": LABELS, "multi_label": True, "hypothesis_template": "{0}? {0}!"},
        {"candidate_labels": " a, b,c ,d,e,f,g,"},
        {"candidate_labels": ["food, hot"]},
    ],
)
def test_labels_are_ranked_as_by_the_pipeline(nli, settings):
    long = " ".join(map(str, range(3000)))
    answers = assert_as_the_pipeline(*nli, ["ab", "cd", TEXTS[0], long], **settings)
    assert answers[-1]["truncated"] and answers[-1]["notes"] and not answers[0]["truncated"]


@pytest.mark.filterwarnings("error")
def test_without_labels_a_plain_export_classifies_a_pair(nli):
    pair = {"text": "It rains.", "text_pair": "It is wet."}
    (wanted,) = transformers.pipeline("text-classification", str(nli[0]))([pair])
    predict = onnxport_runner.load(nli[1])
    assert predict.adjusted(candidate_labels=LABELS)("a")["label"] in LABELS
    assert {key: predict(pair)[key] for key in wanted} == pytest.approx(wanted, abs=1e-5)


@pytest.mark.parametrize(
    ("flags", "labels"), [(["a, b"], {"a", "b"}), (["a, b", "c", "d"], {"a, b", "c", "d"})]
)
def test_the_flag_is_split_at_commas_unless_it_is_repeated(nli, capsys, flags, labels):
    given = [f"--candidate-labels={flag}" for flag in flags]
    assert predict_command([str(nli[1]), "--text", "x", "--json", *given]) == 0
    assert {entry["label"] for entry in json.loads(capsys.readouterr().out)["top"]} == labels


@pytest.mark.parametrize("template", ["no place", "{} {}", "{0.__class__}", "{:>999999}", "{"])
def test_a_template_that_does_not_just_take_the_label_is_refused(nli, template):
    with pytest.raises(BadModel, match="with a single"):
        onnxport_runner.load(nli[1], candidate_labels=LABELS, hypothesis_template=template)


@pytest.mark.parametrize("labels", [[], " , ", ["a", ""], [1]])
def test_empty_labels_are_refused(nli, labels):
    with pytest.raises(BadModel, match="candidate"):
        onnxport_runner.load(nli[1], candidate_labels=labels)


@pytest.mark.parametrize(
    ("given", "label", "words"),
    [(("a", "b"), "art", "for one text"), ("", "art", "is empty"), ("a", "art" * 40, "no room")],
)
def test_a_text_that_cannot_be_a_premise_is_refused(nli, given, label, words):
    with pytest.raises(BadFile, match=words):
        onnxport_runner.load(nli[1], candidate_labels=label)(given)


def test_a_wrong_column_is_not_verified(nli):
    wrong = with_step_changed(nli[1], "rank_hypotheses", contradiction=1)
    with pytest.raises(VerificationError, match="multi_label"):
        onnxport.verify(wrong, "transformers", model=str(nli[0]))


def test_a_file_for_this_task_says_when_labels_are_lacking():
    """BART reads a text's last end token, of which a pair has more than a single text."""
    folder = saved("ForSequenceClassification", "bart", **labelled("entailment", "not_entailment"))
    onnxport.run("transformers", model=str(folder), task=TASK, output="model.onnx")
    assert_as_the_pipeline(folder, "model.onnx", ["a"], candidate_labels=LABELS, multi_label=True)
    with pytest.warns(UserWarning, match="Without --candidate-labels"):
        predict = onnxport_runner.load("model.onnx")
    same_length = ["abcde", "ab</s>cd", ("ab", "cd"), "abcde"]
    alone = [predict(text)["score"] for text in same_length]
    assert [answer["score"] for answer in predict.many(same_length)] == pytest.approx(alone)


def test_a_model_without_a_label_for_entailment_is_refused():
    folder = saved("ForSequenceClassification", "bert")
    with pytest.raises(InputError, match="no label for entailment"):
        onnxport.run("transformers", model=str(folder), task=TASK, output="model.onnx")
