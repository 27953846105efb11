"""Each metric of texts, held to the field's own library or to its definition."""

import json
import tracemalloc
from pathlib import Path

import jiwer
import numpy as np
import pytest
import seqeval.metrics
from scipy.special import log_softmax
from scipy.stats import pearsonr, spearmanr

from lookup_models import (
    WORDS,
    evaluated,
    for_texts,
    random_table,
    random_texts,
    rows_of,
    saved,
    tokenizer,
)
from onnxport._runner import pipeline, vocabulary
from onnxport.evaluating import measuring
from onnxport.evaluating.task import Example
from onnxport.evaluating.tasks.transcription import Transcription, as_spoken

RUN = {"kind": "run"}
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]


def write_lines(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def metrics(cli, line):
    return evaluated(cli, line)["files"][0]["metrics"]


def test_accuracy_of_texts_and_of_a_foreign_file_with_more_inputs(cli):
    table, texts = random_table(2), random_texts(40)
    for_texts("ours.onnx", table, RUN, {"kind": "classify", "labels": ["NEGATIVE", "POSITIVE"]})
    saved(
        "foreign.onnx",
        "(int32[n, t] attention_mask, int32[n, t] input_ids) => (float[n, 2] logits)",
        "rows = Gather(table, input_ids) logits = ReduceMean<axes=[1], keepdims=0>(rows)",
        table,
    )
    right = [rows_of(table, text).mean(0).argmax() == n % 2 for n, text in enumerate(texts)]
    rows = (f"{text},{('negative', 'positive')[n % 2]}" for n, text in enumerate(texts))
    Path("val.csv").write_text("\n".join(["sentence,label", *rows]))
    found = evaluated(cli, "foreign.onnx ours.onnx --data val.csv")
    assert [file["metrics"]["accuracy"] for file in found["files"]] == [np.mean(right)] * 2
    saved("fixed.onnx", "(int64[n, 4] x) => (float[n, 4, 2] y)", "y = Gather(table, x)", table)
    assert "only texts of 4 tokens" in cli("eval ours.onnx fixed.onnx --data val.csv")[2]


def test_correlations_are_scipy_s(cli):
    table, pairs = random_table(6), list(zip(random_texts(60), random_texts(60, 1), strict=True))
    for_texts("model.onnx", table, RUN, {"kind": "embedding"})
    a, b = (np.array([rows_of(table, pair[n]).mean(0) for pair in pairs]) for n in (0, 1))
    cosines = (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
    scores = np.round(3 * cosines + np.random.default_rng(0).normal(size=60))  # They have ties.
    rows = (f"{one},{other},{score}" for (one, other), score in zip(pairs, scores, strict=True))
    Path("val.csv").write_text("\n".join(rows))
    wanted = {"spearman": spearmanr(scores, cosines)[0], "pearson": pearsonr(scores, cosines)[0]}
    assert metrics(cli, "model.onnx --data val.csv") == pytest.approx(wanted, abs=1e-6)


@pytest.mark.parametrize("name", ["val.jsonl", "indices.jsonl", "val.conll"])
def test_f1_of_entities_is_seqeval_s(cli, name):
    table, texts, rng = random_table(5), random_texts(50), np.random.default_rng(0)
    for_texts("model.onnx", table, RUN, {"kind": "entities", "labels": TAGS}, is_pooled=False)
    said = [[TAGS[n] for n in rows_of(table, text).argmax(1)] for text in texts]
    truth = [[tag if rng.random() < 0.7 else TAGS[rng.integers(5)] for tag in s] for s in said]
    rows = [(text.split(), tags) for text, tags in zip(texts, truth, strict=True)]
    write_lines("val.jsonl", ({"tokens": words, "tags": tags} for words, tags in rows))
    write_lines(
        "indices.jsonl", ({"tokens": w, "ner_tags": [*map(TAGS.index, t)]} for w, t in rows)
    )
    blocks = ("\n".join(f"{w} NN {t}" for w, t in zip(*row, strict=True)) for row in rows)
    Path("val.conll").write_text("\n\n".join(["-DOCSTART- -X- O", *blocks]))
    wanted = {
        metric: getattr(seqeval.metrics, f"{metric}_score")(truth, said)
        for metric in ("f1", "precision", "recall")
    }
    assert metrics(cli, f"model.onnx --data {name}") == pytest.approx(wanted)


def test_spans_count_only_with_both_ends_and_their_type(cli):
    table = np.eye(5)[[0, 1, 2, 3, *[0] * 12]]
    for_texts("model.onnx", table, RUN, {"kind": "entities", "labels": TAGS}, is_pooled=False)
    spans = [{"start": 0, "end": 3, "label": "PER"}, {"start": 6, "end": 9, "label": "LOC"}]
    write_lines("val.jsonl", [{"text": "a b d c e", "spans": spans}])
    assert metrics(cli, "model.onnx --data val.jsonl")["f1"] == 0.5
    write_lines("val.jsonl", [{"text": "a b", "spans": [[0, 3, "DRUG"]]}])
    code, _, err = cli("eval model.onnx --data val.jsonl")
    assert code == 2 and "'DRUG'" in err and "'PER'" in err


def test_error_rates_are_jiwer_s_without_case_and_punctuation():
    truths, said = random_texts(30), random_texts(30)[:20] + random_texts(10, 1)
    found = [Example(str(n), "", f"{truth.upper()}.") for n, truth in enumerate(truths)]
    steps = pipeline.Pipeline(vocabulary.parse([{"kind": "read_text"}, RUN]))
    task = Transcription(found, steps, as_spoken)
    outcomes = [task.outcome(one, {"text": text}) for one, text in zip(found, said, strict=True)]
    assert measuring.value_of(task, outcomes) == pytest.approx(
        {
            "word_error": jiwer.wer(truths, said),
            "character_error": jiwer.cer(truths, said),
            "exact_match": 2 / 3,
        }
    )


@pytest.mark.parametrize("window", [0, 4])
def test_perplexity_counts_each_token_after_the_first_once(cli, window):
    table, texts = random_table(len(WORDS)), random_texts(20)
    generate = {"kind": "generate", "max_new_tokens": 1, "max_length": window}
    detokenize = {"kind": "detokenize", "tokenizer": tokenizer()}
    for_texts("model.onnx", table, generate, detokenize, is_pooled=False)
    for_texts("guessing.onnx", 0 * table, generate, detokenize, is_pooled=False)
    write_lines("val.jsonl", ({"text": text} for text in texts))
    losses = [
        -log_softmax(rows_of(table, before)[0])[WORDS.index(word)]
        for words in map(str.split, texts)
        for before, word in zip(words, words[1:], strict=False)
    ]
    found = evaluated(cli, "model.onnx guessing.onnx --data val.jsonl")["files"]
    wanted = [np.exp(np.mean(losses)), len(WORDS)]
    assert [file["metrics"]["perplexity"] for file in found] == pytest.approx(wanted, rel=1e-5)


def test_memory_does_not_hold_the_texts(cli):
    for_texts("model.onnx", random_table(2), RUN, {"kind": "classify"})
    peaks = []
    for count in (2, 150, 600):  # The first run pays for the imports.
        write_lines("val.jsonl", ({"text": "a" * 10_000, "label": n % 2} for n in range(count)))
        tracemalloc.start()
        metrics(cli, "model.onnx --data val.jsonl")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 450 * 1000
