import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torch import nn

from helpers import export
from onnxport import Axis, Input
from onnxport._support.arrays import ArrayStore
from onnxport.building.inputs import samples
from onnxport.building.inputs.describe import plan_for

IMAGE = Input((Axis("batch"), 3, 64, 64), range=(0, 1))
IMAGE_BYTES = 3 * 64 * 64 * 4


def photos(count):
    folder, rng = Path(f"photos{count}"), np.random.default_rng(0)
    folder.mkdir()
    for index in range(count):
        Image.fromarray(rng.integers(0, 255, (64, 64, 3), np.uint8)).save(folder / f"{index}.png")
    return folder


def export_with(folder, **options):
    return export(nn.Conv2d(3, 3, 3, padding=1), IMAGE, samples=folder, static=True, **options)


def peak_array_bytes(count, **options):
    """NumPy reports its allocations to tracemalloc."""
    folder = photos(count)
    tracemalloc.start()
    try:
        result = export_with(folder, **options)
        assert sum(probe.kind == "sample" for probe in result.verification.probes) == count
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("options", [{"measure": "r2"}, {"precision": "fp16"}], ids=str)
def test_memory_does_not_grow_with_the_samples(options):
    export_with(photos(9), **options)  # The first run pays for imports.
    few, many = (peak_array_bytes(count, **options) for count in (20, 120))
    # Held in memory, each image would cost three times its size: input, expected and actual.
    assert (many - few) / 100 < IMAGE_BYTES / 4


def test_a_large_stack_is_read_in_batches_that_cover_it(monkeypatch):
    monkeypatch.setattr(samples, "_LARGEST_BATCH_BYTES", 4 * IMAGE_BYTES)
    stack = np.random.default_rng(0).random((10, 3, 64, 64), np.float32)
    np.save("stack.npy", stack)
    found = samples.read_samples(Path("stack.npy"), plan_for(IMAGE), ArrayStore(Path()))
    assert [sample.count for sample in found] == [4, 4, 2]
    np.testing.assert_array_equal(np.concatenate([s.feed[0][: s.count] for s in found]), stack)
