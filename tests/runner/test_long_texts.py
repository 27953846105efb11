"""A long text gives the tokens that the whole of it would, though only one end is tokenized."""

import functools
import inspect
import random
from dataclasses import replace

import numpy as np
import pytest

from onnxport_runner import BadFile
from onnxport_runner.data import Data
from onnxport_runner.steps.tokens import Entities, Tokenize

tokenizers = pytest.importorskip("tokenizers")

PROSE = inspect.getsource(random)
UNITS = ["a", "ab", "=", " ", "\n", " \n", "7", "123", "東京", "\0", "e\u0301", "<mask>", "word "]
KINDS = ["wordpiece", "bytes", "digits", "unigram", "unsplit"]


@functools.cache
def trained(kind):
    """Return the tokenizer.json of a kind, with tokens for runs of one character."""
    models, splits, trainers = tokenizers.models, tokenizers.pre_tokenizers, tokenizers.trainers
    mask = tokenizers.AddedToken("<mask>", lstrip=True)
    sizes = {
        "show_progress": False,
        "vocab_size": 600,
        "special_tokens": ["<s>", "</s>", "<unk>", mask],
    }
    tokenizer, trainer = tokenizers.Tokenizer(models.BPE()), trainers.BpeTrainer(**sizes)
    if kind == "wordpiece":
        tokenizer.model = models.WordPiece(unk_token="<unk>")
        tokenizer.normalizer = tokenizers.normalizers.BertNormalizer()
        tokenizer.pre_tokenizer = splits.BertPreTokenizer()
        trainer = trainers.WordPieceTrainer(**sizes)
    elif kind == "unigram":
        tokenizer.model = models.Unigram()
        tokenizer.pre_tokenizer = splits.Sequence([splits.WhitespaceSplit(), splits.Metaspace()])
        trainer = trainers.UnigramTrainer(**sizes, unk_token="<unk>")
    elif kind == "digits":
        by_threes = splits.Split(tokenizers.Regex(r"\d{1,3}|\s*\n+|\s+|\w+"), "isolated")
        tokenizer.pre_tokenizer = splits.Sequence([by_threes, splits.ByteLevel(use_regex=False)])
    else:
        tokenizer.pre_tokenizer = splits.ByteLevel() if kind == "bytes" else splits.Metaspace()
    runs = [unit * n for unit in UNITS for n in range(1, 12)] * 9
    tokenizer.train_from_iterator([*PROSE.splitlines(), *runs], trainer)
    if kind == "unsplit":  # As Llama's, which takes a whole text for one word.
        tokenizer.pre_tokenizer = splits.Metaspace(prepend_scheme="first", split=False)
    processors, start, end = tokenizers.processors, ("<s>", 0), ("</s>", 1)
    template = processors.TemplateProcessing("<s> $A", "<s> $A <s>:1 $B:1", [start])
    tokenizer.post_processor = {
        "wordpiece": processors.BertProcessing(end, start),
        "bytes": processors.RobertaProcessing(end, start),
        "digits": processors.Sequence([processors.ByteLevel(), template]),
        "unigram": template,
    }.get(kind)
    return tokenizer.to_str()


def drawn_text(rng):
    pieces = []
    for _ in range(rng.randint(1, 4)):
        length, start = rng.choice([3, 40, 700, 12_000]) + rng.randrange(40), rng.randrange(9000)
        prose = PROSE[start : start + length]
        pieces.append(rng.choice([prose, "".join(prose.split()), rng.choice(UNITS) * length]))
    return "".join(pieces)


def tokenized(step, *texts):
    step.apply(data := Data(None, text=texts))
    return data


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_tokens_are_those_of_the_whole_text(kind, side):
    rng, whole = random.Random(kind + side), tokenizers.Tokenizer.from_str(trained(kind))
    step = Tokenize(tokenizer=trained(kind), max_length=128, truncates=True, cut_from=side)
    whole.enable_truncation(128, direction=side)
    for number in range(24):
        # The library's own truncation takes seconds for a pair of two long texts.
        texts = [drawn_text(rng), *[drawn_text(rng)[: rng.randrange(400)]] * (number % 3 == 0)]
        rng.shuffle(texts)
        data, wanted = tokenized(step, *texts), whole.encode(*texts)
        assert data.values[0].tolist() == wanted.ids
        assert data.beside["token_type_ids"][0].tolist() == wanted.type_ids
        assert data.marks == {"truncated": bool(wanted.overflowing)}


@pytest.mark.parametrize(
    ("kind", "side", "texts"),
    [
        ("bytes", "right", ["a" + " " * 30_000 + "<mask>"]),
        ("digits", "left", ["123" * 9000 + "1"]),
        ("unsplit", "left", ["a" * 30_001]),
        ("wordpiece", "right", ["se" + "\0" * 30_000 + "ed " * 20_000]),
        ("wordpiece", "right", ["a " * 4001, "b     " * 4000]),
        ("wordpiece", "right", ["a     " * 4000, "b " * 4000]),
    ],
    ids=["swallowed", "grouped", "merged", "joined", "first longer", "equal"],
)
def test_what_lies_far_beyond_the_cut_still_counts(kind, side, texts):
    whole = tokenizers.Tokenizer.from_str(trained(kind))
    whole.enable_truncation(256, direction=side)
    step = Tokenize(tokenizer=trained(kind), max_length=256, truncates=True, cut_from=side)
    assert tokenized(step, *texts).values[0].tolist() == whole.encode(*texts).ids


class Counting:
    """A tokenizer that counts the characters which it is given."""

    def __init__(self, step):
        self.inner, self.characters = step.loaded, 0
        vars(step)["loaded"] = self

    def encode(self, *texts, **settings):
        self.characters += sum(map(len, texts))
        return self.inner.encode(*texts, **settings)

    def __getattr__(self, name):
        return getattr(self.inner, name)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("kind", KINDS)
def test_little_of_ten_megabytes_is_tokenized(kind, side):
    step = Tokenize(tokenizer=trained(kind), max_length=128, truncates=True, cut_from=side)
    counting = Counting(step)
    for text in (PROSE, "".join(PROSE.split())):
        data = tokenized(step, "Which?", text * 400)
        assert data.values.tolist() == tokenized(replace(step), "Which?", text).values.tolist()
        assert data.marks["truncated"] and "128 tokens" in data.notes[0]
    assert counting.characters < 200_000


@pytest.mark.parametrize(
    ("settings", "texts", "words"),
    [
        ({"truncates": False}, ["word "], "128 tokens"),
        ({"max_length": 0}, ["word "], "10,000,000.*1,048,576"),
        ({}, ["     "], "whitespace"),
        ({}, ["word ", "word "], "262,144"),
    ],
)
def test_what_cannot_be_cut_is_refused_early(settings, texts, words):
    usual = {"tokenizer": trained("wordpiece"), "max_length": 128, "truncates": True}
    counting = Counting(step := Tokenize(**usual | settings))
    with pytest.raises(BadFile, match=words):
        tokenized(step, *(text * 2_000_000 for text in texts))
    assert counting.characters < 300_000


def test_a_text_that_just_fits_is_not_marked():
    step = Tokenize(tokenizer=trained("wordpiece"), max_length=10, truncates=True)
    fits, cut = tokenized(step, "a " * 8), tokenized(step, "a " * 9)
    assert (fits.marks, fits.notes) == ({"truncated": False}, []) and cut.marks["truncated"]


def test_an_entity_is_placed_in_the_whole_text():
    step = Tokenize(tokenizer=trained("wordpiece"), max_length=3, truncates=True, cut_from="left")
    data = tokenized(step, "a " * 50_000 + "b")
    data.values = np.ones((1, 3, 1))
    Entities(labels=["B-X"]).apply(data)
    assert [(e["word"], e["start"]) for e in data.answer["entities"]] == [("b", 100_000)]
