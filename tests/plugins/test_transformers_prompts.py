"""The named prompts of sentence-transformers. The runner's answers are held to `encode`'s."""

import numpy as np
import pytest
import tiny_transformers as tiny
from sentence_transformers import CrossEncoder, SentenceTransformer

import onnxport
import onnxport_runner
from helpers import with_step_changed
from onnxport import InputError, VerificationError
from onnxport_runner.cli import main as predict_command
from transformers_folders import exported, saved

PROMPTS = {"query": "query: ", "document": "passage: ", "topic": "topic: "}
TEXT = "Zürich is far away"


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    """A folder, and the file that was made of it."""
    body, folder = (
        tiny.save(tmp_path_factory.mktemp("bert"), "", "bert"),
        tmp_path_factory.mktemp("s"),
    )
    SentenceTransformer(str(body), prompts=PROMPTS, default_prompt_name="query").save(str(folder))
    path = tmp_path_factory.mktemp("file") / "model.onnx"
    result = onnxport.run("transformers", model=str(folder), output=path)
    assert not [notice for notice in result.notices if "not checked" in notice]
    return str(folder), path


@pytest.mark.parametrize(
    ("name", "theirs"),
    [(None, {}), ("document", {"prompt_name": "document"}), ("", {"prompt": ""})],
)
def test_a_prompt_is_chosen_as_by_encode(embedder, name, theirs):
    folder, path = embedder
    texts, predict = [TEXT, TEXT * 20], onnxport_runner.load(path, prompt_name=name)
    own = [answer["embedding"] for answer in predict.many(texts)]
    np.testing.assert_allclose(own, SentenceTransformer(folder).encode(texts, **theirs), atol=1e-5)


def test_an_unknown_name_is_refused_with_the_known_ones(embedder, capsys):
    assert predict_command([str(embedder[1]), "--text", TEXT, "--prompt-name", "passage"]) == 2
    assert "no prompt 'passage'. Choose from 'query', 'document'" in capsys.readouterr().err
    with pytest.raises(InputError, match="no such prompt"):
        exported(embedder[0], prompt_name="passage")


def test_a_wrong_prompt_that_is_not_the_default_is_not_verified(embedder):
    folder, path = embedder
    wrong = with_step_changed(path, "add_prompt", prompts=["query: ", "passage: ", "topic:", ""])
    with pytest.raises(VerificationError, match="'prompt_name': 'topic'"):
        onnxport.verify(wrong, "transformers", model=folder)


def test_a_reranker_takes_a_prompt_and_the_export_sets_its_default():
    folder = saved("ForSequenceClassification", "bert", id2label={0: "score"})
    CrossEncoder(str(folder), prompts=PROMPTS).save("reranker")
    pair = ("a question?", "an answer")
    predict = exported("reranker", prompt_name="query")
    for name, own in (("query", predict), ("topic", predict.adjusted(prompt_name="topic"))):
        (wanted,) = CrossEncoder("reranker").predict([pair], prompt_name=name)
        assert own(pair)["score"] == pytest.approx(wanted, abs=1e-5)


def test_the_option_is_refused_for_other_tasks():
    with pytest.raises(InputError, match="--prompt-name has no effect"):
        exported(saved("ForTokenClassification", "bert"), prompt_name="query")
