"""The pieces of generation that need no model: the sandbox, sampling, streaming, resampling."""

import sys
import time

import numpy as np
import pytest
import tiny_transformers as tiny
import torch
import transformers
from scipy.signal import resample_poly

from onnxport_runner import BadFile, Data
from onnxport_runner.generating.rules import Rules
from onnxport_runner.generating.scores import chances
from onnxport_runner.generating.searches import search_for
from onnxport_runner.lines import readable
from onnxport_runner.pipeline import Pipeline
from onnxport_runner.sound import resampled
from onnxport_runner.steps.generation import Generate
from onnxport_runner.steps.inference import Run
from onnxport_runner.steps.tokens import Detokenize, ReadText
from onnxport_runner.templates import render
from onnxport_runner.text_stream import _GrowingText

DOUBLING = (
    "{% set n = namespace(s='a') %}{% for _ in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}"
)
LOOPS = "{% for _ in range(99999) %}{% for _ in range(99999) %}BODY{% endfor %}{% endfor %}"
ON_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux limits the memory.")


@pytest.mark.parametrize(
    ("template", "says"),
    [
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ namespace(__html__=1) }}", "may not hold"),
        ("{% include 'other' %}", "no loader"),
        ("{% if %}", "fails"),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "recursion"),
        (LOOPS.replace("BODY", "a" * 99), "characters"),
        pytest.param(DOUBLING, "512 MB", marks=ON_LINUX),
        ("{{ 9 ** (9 ** 9) }}", "over 5 s"),
    ],
    ids=lambda text: text[:20],
)
def test_a_template_stays_within_its_limits(template, says):
    started = time.monotonic()
    with pytest.raises(BadFile, match=says):
        render(template, {"messages": []})
    assert time.monotonic() - started < 30
    assert render("{{ dict(a=x) | tojson }}", {"x": "<é>"}) == '{"a": "<é>"}'


@pytest.mark.parametrize("size", [300, 50_001])
@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [
        (0.7, 50, 0.9, 0),
        (1, 0, 0.8, 0),
        (2, 0, 1, 0.05),
        (1, 0, 1, 0),
        (1, 999, 0.5, 0.1),
        (1, 5, 0, 0),
    ],
)
def test_probabilities_are_those_of_transformers(size, temperature, top_k, top_p, min_p):
    scores = np.random.default_rng(0).normal(0, 4, size).astype(np.float32)
    scores[::7] = -np.inf
    wanted = torch.from_numpy(scores)[None] / temperature
    for warper in (
        transformers.TopKLogitsWarper(top_k or size),
        transformers.TopPLogitsWarper(top_p) if top_p < 1 else transformers.MinPLogitsWarper(0),
        transformers.MinPLogitsWarper(min_p),
    ):
        wanted = warper(None, wanted)
    settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    own = np.bincount(*chances(scores, Generate(max_new_tokens=1, **settings)), size)
    np.testing.assert_allclose(own, wanted[0].softmax(0), rtol=1e-4, atol=1e-12)


@pytest.mark.parametrize("settings", [{}, {"do_sample": True}, {"num_beams": 2}], ids=str)
def test_scores_that_are_no_numbers_give_no_token(settings):
    rules = Rules(Generate(max_new_tokens=2, **settings), Data(None), given=1, count=2)
    with pytest.raises(BadFile, match="no numbers"):
        search_for(rules, np.array([1])).advance(np.full((1, 9), np.nan, np.float32))


def byte_fallback():
    pieces = ["<unk>", "<s>", "</s>", "▁", "a", "▁a", *(f"<0x{n:02X}>" for n in b"a\xe7\x8c\xab")]
    return transformers.LlamaTokenizer({piece: n for n, piece in enumerate(pieces)}, [])


def word_pieces():
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "'", "s", "n", "##'", "##t", "."]
    return transformers.BertTokenizer({piece: n for n, piece in enumerate(pieces)})


@pytest.mark.parametrize("make", [tiny.tokenizer, byte_fallback, word_pieces])
def test_what_is_streamed_is_never_taken_back(make):
    backend, rng = make().backend_tokenizer, np.random.default_rng(0)
    step = Detokenize(tokenizer=backend.to_str(), tidies=True)
    small = backend.get_vocab_size() < 99
    tokens = range(backend.get_vocab_size()) if small else backend.encode("a 猫.'s").ids
    streamed = 0
    for _ in range(300):
        made = rng.choice(tokens, 12)
        data = Data(None, made[None], prompt=backend.encode("a").ids, stop_strings=["aa a", "猫a"])
        data.detokenizer = step.reader(data)
        step.apply(data)
        text, last = _GrowingText(data), ""
        for count in range(1, 13):
            last, earlier = text.settled(made[:count]), last
            assert data.answer["text"].startswith(last) and last.startswith(earlier), made
        streamed += len(last) / max(len(data.answer["text"]), 1)
    assert streamed > 150


def test_only_a_generated_text_is_streamed():
    steps = Pipeline([ReadText(), Generate(max_new_tokens=1), Detokenize()])
    assert steps.gives_text and not steps.calling(Run()).gives_text


def test_a_generated_text_cannot_steer_the_terminal():
    assert readable("a\n\t👩\u200d🚀\x1b[2J\r") == "a\n\t👩\u200d🚀\\x1b[2J\\r"


@pytest.mark.parametrize("rate", [8000, 44_100, 48_000, 16_001])
def test_resampling_in_blocks_equals_resampling_the_whole(rate):
    sound = np.random.default_rng(0).normal(size=150_003).astype(np.float32)
    own = np.concatenate(list(resampled(np.array_split(sound, 7), rate, 16_000)))
    np.testing.assert_array_equal(own, resample_poly(sound, 16_000, rate))
