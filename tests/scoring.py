"""Scores steps around a function of arrays, so that a test decides what a model answers."""

from pathlib import Path

import numpy as np
from PIL import Image

from onnxport._runner import network, pipeline, vocabulary
from onnxport.evaluating.measuring import outcomes_of, value_of
from onnxport.evaluating.reading import read_task

IMAGE, RUN = {"kind": "decode_image"}, {"kind": "run"}


def picture(path, values, mode=None, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(np.asarray(values, np.uint8))
    if mode == "P":
        image.putpalette(np.random.default_rng(0).bytes(768))
    image.save(path, **options)


def numbered(path, number, width=64, height=64):
    """Write a picture whose pixels tell `looking_up` which answer to give."""
    picture(path, np.full((height, width, 3), number))


def looking_up(outputs):
    return lambda images: np.float32(outputs[int(images.flat[0])])[None]


class Scored:
    def __init__(self, data, steps, function, labels=None):
        own = pipeline.Pipeline(vocabulary.parse(steps))
        rank = 5 if steps[0].get("rank") == 3 else 4
        calls = network.Network(
            [network.Tensor("x", "float32", [1, *[None] * (rank - 1)])],
            [network.Tensor("y", "float32", [1])],
            lambda feed: [function(feed[0])],
        )
        self.task = read_task(Path(data), own, {"labels": labels})
        self.outcomes, _ = outcomes_of(self.task, own, calls, range(len(self.task.examples)))
        self.figures = value_of(self.task, self.outcomes)
        self.by_class = self.task.by_class(self.outcomes)
        self.notes = " ".join(self.task.notes(self.outcomes))
        self.words = list(map(self.task.in_words, self.outcomes))

    def assert_counts_repeat_examples(self):
        """Check that a resample scores as the data would, with each example so many times."""
        counts = np.random.default_rng(1).integers(3, size=len(self.outcomes))
        counts[[example.is_reference for example in self.task.examples]] = 1
        repeated = [self.outcomes[n] for n in np.arange(len(counts)).repeat(counts)]
        drawn, wanted = self.task.figures(self.outcomes, counts), value_of(self.task, repeated)
        np.testing.assert_allclose(list(drawn.values()), list(wanted.values()))
        assert drawn != self.figures
