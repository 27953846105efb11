"""Tables and files of texts, and lists that could be a pair."""

import json
from pathlib import Path

import pytest
import tiny_transformers as tiny

import onnxport
import onnxport_runner
from onnxport_runner import BadFile
from onnxport_runner.cli import main
from onnxport_runner.texts import entries_in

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
        ("a.txt", 'Text\tid\none, with a comma\t7\n"café and a ""quote"""\t8\n'),
        ("a.jsonl", "\n".join(json.dumps({"text": text, "text_pair": None}) for text in TEXTS)),
        ("a.tsv", 'id\ttext\n7\tone, with a comma\n8\tcafé and a "quote"\n'),
    ],
)
def test_a_table_gives_the_answers_to_its_texts(predict, scores, name, content):
    Path(name).write_bytes(content.encode())
    assert predict(name)[:2] == (0, scores)


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ('id\ttext\n1\t"Great\n2\tfine\n3\ta 12"\n', ['"Great', "fine", 'a 12"']),
        ('id\ttext\n1\t"Great" film\n2\t"open\n3\tlast', ['"Great" film', '"open', "last"]),
        ('id\ttext\n1\t"two\nlines"\n2\t"a ""b"""', ["two\nlines", 'a "b"']),
        ('text\nGood; but, slow\nsee you;\n"a,\nb"', ["Good; but, slow", "see you;", "a,\nb"]),
        ("id,text,label\n1,good, but slow,\n2,fine,\n", [None, "fine"]),
        ('id,text\n1,"open\n2,fine\n', [None, "fine"]),
        ("Reviews,,\n\n,text,label\n0,fine,1", ["fine"]),
    ],
)
def test_each_row_is_read_whole_or_is_an_error(content, texts):
    Path("a.tsv").write_text(content)
    found = [text for _, text in entries_in(Path("a.tsv"))]
    assert [None if isinstance(text, BadFile) else text[0] for text in found] == texts


def test_a_row_that_holds_the_word_is_no_header():
    Path("a.csv").write_text("id,sentence,type\n1,fine,text\n2,good,image")
    with pytest.raises(BadFile, match="--text-column"):
        entries_in(Path("a.csv"))


def test_a_table_of_labels_among_the_texts_is_left_out(predict, scores, classifier):
    Path("texts").mkdir()
    Path("texts/labels.csv").write_text("id,name\n0,good")
    assert "--text-column" in predict("texts")[2]
    Path("texts/a.txt").write_text("\n".join(TEXTS), "utf-8")
    code, found, err = predict("texts")
    assert (code, found) == (0, scores) and "labels.csv" in err
    options = {"model": str(classifier.parent), "samples": "texts"}
    assert "labels.csv" in str(onnxport.verify(classifier, "transformers", **options).notices)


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
    assert "a.txt" in err and "UTF-8" in err and "b.jsonl:2" in err


def test_a_list_of_texts_is_never_read_as_one_pair(classifier, tmp_path):
    classify, embed = map(onnxport_runner.load, (classifier, exported(tmp_path, "")))
    for predictor, texts in ((embed, TEXTS), (embed, tuple(TEXTS)), (classify, TEXTS)):
        with pytest.raises(BadFile, match="many"):
            predictor(texts)
    assert "label" in classify(tuple(TEXTS)) and len(list(embed.many(TEXTS))) == 2
