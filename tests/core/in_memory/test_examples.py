"""Loaders, datasets and lists, as the readers of files then find them."""

import itertools
import json
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset

from onnxport import InputError
from onnxport._support.arrays import keys_for
from onnxport._support.context import RunContext
from onnxport.in_memory.iterating import MOST_SAMPLES
from onnxport.in_memory.staging import as_files

X, Y = torch.arange(6 * 3 * 4.0).reshape(6, 3, 4), torch.tensor([2, 0, 1, 1, 0, 2])
TEXTS = ["Good.", "See example.com", "https://a.org/b.jpg", "a\nb", "Très bien", "x" * 5000 + ".y"]


class Rows:
    """As a Hugging Face dataset, it has a length and gives dicts, without torch's base class."""

    def __init__(self, **columns):
        self.columns = columns

    def __len__(self):
        return len(Y)

    def __getitem__(self, n):
        return {name: column[n] for name, column in self.columns.items()}


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


@contextmanager
def written(name, values, run=None):
    with as_files({name: values}, 0, run or RunContext()) as paths:
        yield paths[name]
    assert not paths[name].exists()


def inputs_in(files, shape=X.shape[1:]):
    found = [dict(np.load(file)) for file in files]
    return np.concatenate([one[keys_for(one, ["input"])[0]].reshape(-1, *shape) for one in found])


def table(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


LABELLED = {
    "dataset": lambda: TensorDataset(X, Y),
    "loader": lambda: DataLoader(TensorDataset(X, Y), 4),
    "loader of single rows": lambda: DataLoader(TensorDataset(X, Y), 1),
    "loader without batches": lambda: DataLoader(TensorDataset(X, Y), None),
    "loader of dicts": lambda: DataLoader(Rows(image=X, label=Y, id=range(6), name=TEXTS), 4),
    "loader of a stream": lambda: DataLoader(Stream(zip(X, Y, strict=True)), 5),
    "stream": lambda: Stream(zip(X, Y, strict=True)),
    "generator of batches": lambda: zip(X.split([2, 3, 1]), Y.split([2, 3, 1]), strict=True),
    "rows of lists": lambda: Rows(features=X.tolist(), label=Y.tolist(), idx=range(6)),
    "pairs": lambda: list(zip(X.numpy(), Y.tolist(), strict=True)),
    "all at once": lambda: (X.clone().requires_grad_(), Y[:, None]),
    "columns": lambda: {"x": X.bfloat16(), "y": Y.numpy()},
}


@pytest.mark.parametrize("make", LABELLED.values(), ids=LABELLED)
def test_each_form_gives_the_same_examples(make):
    with written("samples", make()) as folder:
        np.testing.assert_array_equal(inputs_in(sorted(folder.iterdir())), X)
    with written("data", make()) as path:
        rows = table(path)
        assert [row["label"] for row in rows] == Y.tolist()
        np.testing.assert_array_equal(inputs_in(path.parent / row["file"] for row in rows), X)


@pytest.mark.parametrize("values", [X, X.numpy(), list(X), X.split(2), X.unbind(), X.tolist()])
def test_samples_need_no_labels(values):
    with written("samples", values) as folder:
        np.testing.assert_array_equal(inputs_in(sorted(folder.iterdir())), X)


@pytest.mark.parametrize(
    "values",
    [
        list(zip(TEXTS, Y, strict=True)),
        (TEXTS, Y.tolist()),
        [(TEXTS[:5], Y[:5]), (TEXTS[5:], Y[5:].tolist())],
        (np.array(TEXTS), Y.numpy()),
        DataLoader(list(zip(TEXTS, Y, strict=True)), 4),
        {"text": TEXTS, "label": Y},
        Rows(text=TEXTS, label=Y.tolist(), idx=range(6)),
        DataLoader(Rows(text=TEXTS, label=Y.tolist(), idx=range(6)), 4),
    ],
)
def test_texts_stay_texts(values):
    with written("samples", values) as folder:
        assert [table(file)[0] for file in sorted(folder.iterdir())] == [[text] for text in TEXTS]
    with written("data", values) as path:
        found = [(row["text"], row["label"]) for row in table(path)]
        assert found == list(zip(TEXTS, Y.tolist(), strict=True))


def test_rows_of_texts_keep_their_pairs_tags_and_tokens():
    tagged = {"tokens": ["Ada", "wrote"], "labels": [1, 0]}
    with written("data", [(("a", "b"), 0.5), ("a", "b", 1), tagged]) as path:
        first, second, third = table(path)
    assert first == {"text": "a", "text_pair": "b", "label": 0.5} == second | {"label": 0.5}
    assert third.items() >= tagged.items()
    row = {"sentence": "a", "attention_mask": [1, 0], "input_ids": [7, 0], "label": 1}
    with written("samples", [row]) as folder:
        arrays = dict(np.load(next(folder.iterdir())))
    keys = keys_for(arrays, ["batch.input_ids", "batch.attention_mask"])
    assert [arrays[key].tolist() for key in keys] == [[7, 0], [1, 0]]
    assert keys_for(arrays, ["input"]) is None


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK", "F"])
def test_an_image_keeps_its_pixels(mode):
    image = Image.fromarray(np.uint8(X.reshape(6, 4, 3))).convert(mode)
    with written("samples", [{"image": image, "label": 1}]) as folder:
        saved = Image.open(next(folder.iterdir()))
        np.testing.assert_array_equal(saved, image.convert(saved.mode))


def test_a_sorted_loader_gives_samples_from_all_that_its_sampler_allows():
    numbers = TensorDataset(torch.arange(10_000.0)[:, None])
    state, run = torch.get_rng_state(), RunContext()
    for values, end in [
        (numbers, 10_000),
        (DataLoader(numbers, 512), 10_000),
        (DataLoader(numbers, 100, sampler=SubsetRandomSampler(range(5000))), 5000),
    ]:
        with written("samples", values, run) as folder:
            found = inputs_in(folder.iterdir(), ())
        assert len(set(found)) == MOST_SAMPLES and 0.9 * end < found.max() < end
    assert "picked at random" in run.notices[0] and state.equal(torch.get_rng_state())


@pytest.mark.parametrize("collate", [list, lambda rows: tuple(zip(*rows, strict=True))])
def test_no_sample_is_lost_from_batches_that_are_not_stacked(collate):
    loader = DataLoader([(x, {"boxes": x[:2]}) for x in X], 4, collate_fn=collate)
    with written("samples", loader) as folder:
        np.testing.assert_array_equal(inputs_in(sorted(folder.iterdir())), X)


def test_an_endless_loader_is_cut_off():
    run = RunContext()
    with written("samples", DataLoader(Stream(itertools.cycle(X)), 64), run) as folder:
        assert len(inputs_in(folder.iterdir())) == MOST_SAMPLES
    assert "only the first 256" in run.notices[0]


@pytest.mark.parametrize(
    "name, values, words",
    [
        ("samples", [], "samples is empty"),
        ("samples", 3, "cannot be of the type int"),
        ("samples", [X[0], None], r"samples\[1\] is NoneType"),
        ("samples", ["cat.jpg"], r"samples\[0\] names cat.jpg, which does not exist"),
        ("samples", {"train": Rows()}, "has the keys train"),
        ("samples", (1 / n for n in [0]), "Reading samples failed: ZeroDivisionError"),
        ("data", X, r"data\[0\] has no label"),
        ("data", (X, Y[:5]), "has 5 labels"),
        ("data", TensorDataset(X, X), "For boxes and masks, give a path"),
        ("data", [(X[0], {"boxes": X[0]})], "For boxes and masks, give a path"),
        ("data", [(Path("cat"), 1)], "does not exist"),
        ("data", DataLoader(TensorDataset(X, Y), 4, collate_fn=list), "stack a loader's batches"),
        ("data", DataLoader([0], collate_fn=lambda _: (X, Y[:5])), "Pass the dataset"),
    ],
)
def test_an_error_names_the_example(name, values, words):
    with pytest.raises(InputError, match=words), written(name, values):
        pass
