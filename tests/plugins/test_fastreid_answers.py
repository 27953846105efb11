"""From an image file to the embedding that FastReID's test transforms and model give."""

from pathlib import Path

import numpy as np
import pytest
import skimage.data
from PIL import Image

import onnxport
import onnxport_runner


@pytest.mark.parametrize(
    ("config", "size", "key"),
    [
        ("INPUT: {SIZE_TEST: [64, 32]}\nTEST: {FLIP: {ENABLED: true}}", [64, 32], "embedding"),
        ("INPUT: {SIZE_TEST: [41], CROP: {ENABLED: true, SIZE: [32]}}", [32, 32], "label"),
        ("INPUT: {SIZE_TEST: [0]}", ["height", "width"], "embedding"),
    ],
    ids=["flip", "short side and crop", "no resize"],
)
def test_the_answer_is_the_framework_s(write, config, size, key):
    head = "{NAME: ClasHead, NUM_CLASSES: 6}" if key == "label" else "{NAME: EmbeddingHead}"
    backbone = "{DEPTH: 18x, FEAT_DIM: 512}"
    write("reid.yml", f"MODEL: {{BACKBONE: {backbone}, HEADS: {head}}}\n{config}")
    Path("people").mkdir()
    Image.fromarray(skimage.data.astronaut()[::5, 100:400:5]).save("people/tall.jpg")
    Image.fromarray(skimage.data.coffee()[::7, ::7]).convert("RGBA").save("people/wide.png")
    Image.fromarray(skimage.data.camera()[::8, ::9].astype(np.uint16) * 3).save("people/deep.png")
    options = {"normalize": "FLIP" in config, "random_weights": True, "samples": "people"}
    options["batch_size"] = 1
    result = onnxport.run("fastreid", config_file="reid.yml", output="model.onnx", **options)
    assert result.inputs[0].shape[2:] == size and result.answers.checked == 3
    answer = onnxport_runner.load("model.onnx")("people/tall.jpg")
    assert key in answer and "notes" not in answer
    assert "were cut" in onnxport_runner.load("model.onnx")("people/deep.png")["notes"][0]
    if options["normalize"]:
        assert np.linalg.norm(answer["embedding"]) == pytest.approx(1)
