"""Tables and files of texts, and lists that could be a pair."""

import json
from pathlib import Path

import pytest
import tiny_transformers as tiny

import onnxport
import onnxport_runner
from onnxport_runner import BadFile
from onnxport_runner.cli import main

TEXTS = ["one, with a comma", 'café and a "quote"']


def exported(folder, head):
    model = tiny.save(folder, head, "bert")
    return onnxport.run("transformers", model=str(model), output=folder / "model.onnx").path


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return exported(tmp_path_factory.mktemp("classifier"), "ForSequenceClassification")


@pytest.fixture
def predict(classifier, capfd):
    def predict(*words):
        capfd.readouterr()
        code = main([str(classifier), "--json", *words])
        out, err = capfd.readouterr()
        return code, [json.loads(line).get("score") for line in out.splitlines()], err

    return predict


@pytest.fixture
def scores(predict):
    return pytest.approx(predict(*(f"--text={text}" for text in TEXTS))[1], abs=1e-6)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'id,text,label\n7,"one, with a comma",0\n8,"café and a ""quote""",1\n'),
        ("a.CSV", '\ufeffText;id\r\none, with a comma;7\r\n\r\n"café and a ""quote""";8'),
        ("a.tsv", 'id\ttext\n7\tone, with a comma\n8\tcafé and a "quote"\n'),
    ],
)
def test_a_table_gives_the_answers_to_its_texts(predict, scores, name, content):
    Path(name).write_bytes(content.encode())
    assert predict(name)[:2] == (0, scores)


def test_another_column_must_be_named(predict, scores):
    Path("a.csv").write_text('id,review\n7,"one, with a comma"\n8,"café and a ""quote"""', "utf-8")
    code, found, err = predict("a.csv")
    assert (code, found) == (1, [None]) and "--text-column" in err
    assert predict("a.csv", "--text-column", "review")[:2] == (0, scores)


def test_a_bad_file_or_line_costs_only_itself(predict, scores):
    Path("texts").mkdir()
    Path("texts/a.txt").write_text("café", "cp1252")
    Path("texts/b.jsonl").write_text(f"{json.dumps(TEXTS[0])}\n{{oops\n{json.dumps(TEXTS[1])}")
    code, (bad_file, first, bad_line, second), err = predict("texts")
    assert (code, bad_file, bad_line, [first, second]) == (1, None, None, scores)
    assert "a.txt: It cannot be read: it is not UTF-8" in err and "b.jsonl:2" in err


def test_a_list_of_texts_is_never_read_as_one_pair(classifier, tmp_path):
    classify, embed = map(onnxport_runner.load, (classifier, exported(tmp_path, "")))
    for predictor, texts in ((embed, TEXTS), (embed, tuple(TEXTS)), (classify, TEXTS)):
        with pytest.raises(BadFile, match="many"):
            predictor(texts)
    assert "label" in classify(tuple(TEXTS)) and len(list(embed.many(TEXTS))) == 2
