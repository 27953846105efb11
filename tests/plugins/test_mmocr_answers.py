"""From an image file to MMOCR's own text and polygons."""

import json
from pathlib import Path

import numpy as np
import pytest
import skimage.data
import torch
from PIL import Image

import onnxport
import onnxport_runner
from helpers import metadata
from onnxport import InputError, VerificationError
from onnxport.answers.generated import picture
from onnxport_mmocr import Options, build_model
from onnxport_mmocr.workarounds import import_framework
from onnxport_runner.vocabulary import parse_step

CRNN = "crnn_mini-vgg_5e_mj"
DBNET = "dbnet_resnet18_fpnc_1200e_icdar2015"
SMALL_DBNET = [
    "model.backbone.base_channels=4",
    "model.backbone.stem_channels=4",
    "model.neck.in_channels=[4,8,16,32]",
    "model.neck.lateral_channels=8",
    "model.neck.out_channels=4",
    "model.det_head.in_channels=16",
    "model.det_head.postprocessor.mask_thr=0.5",
    "model.det_head.postprocessor.min_text_score=0.0",
    "model.det_head.postprocessor.text_repr_type=poly",
    "test_dataloader.dataset.pipeline.1.scale=(190,120)",
]
OLD_CRNN = """
model = dict(
    type="CRNNNet",
    backbone=dict(type="VeryDeepVgg", leaky_relu=False, input_channels=3),
    decoder=dict(type="CRNNDecoder", in_channels=512, rnn_flag=True),
    label_convertor=dict(type="CTCConvertor", dict_type="DICT36", with_unknown=False),
)
test_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="ResizeOCR", height=32, min_width=32, max_width=96, keep_aspect_ratio=True),
    dict(type="ToTensorOCR"),
    dict(type="NormalizeOCR", mean=[0.5, 0.4, 0.2], std=[0.5, 0.25, 0.1]),
    dict(type="Collect", keys=["img"]),
]
"""


@pytest.fixture(autouse=True)
def lines():
    Path("lines").mkdir()
    Image.fromarray(skimage.data.page()[10:45]).save("lines/title.png")
    Image.fromarray(picture(41, 70)).save("lines/short.jpg")


def run(config, **options):
    return onnxport.run("mmocr", config=config, samples="lines", random_weights=True, **options)


def steps_of(config, **options):
    return build_model(Options(config=config, random_weights=True, **options)).steps


def test_a_line_is_read_as_by_the_inferencer_and_a_shifted_dictionary_is_caught(monkeypatch):
    from onnxport_mmocr import steps

    assert run(CRNN, static=True, dynamic="width").answers.checked == 2
    answer = onnxport_runner.load("model.onnx")("lines/title.png")
    assert answer["text"] and 0 < answer["score"] < 1

    def shifted(decoder, right=steps.text_decoding):
        step = right(decoder)
        return step | {"dictionary": np.roll(step["dictionary"], 1)}

    monkeypatch.setattr(steps, "text_decoding", shifted)
    with pytest.raises(VerificationError, match=r"is step \d \(decode_text.*text is"):
        run(CRNN, static=True, dynamic="width")


def test_the_polygons_are_those_of_the_inferencer():
    sizes = {"static": True, "dynamic": ["height,96..192", "width,96..192"]}
    result = run(DBNET, cfg_options=SMALL_DBNET, with_preprocessing=True, **sizes)
    assert result.answers.checked == 1
    assert "title.png" in str(result.notices)  # It is too flat.
    assert "1 files were not checked" in str(result.verification.caveats)
    assert b"title.png" not in Path("model.onnx").read_bytes()
    answer = onnxport_runner.load("model.onnx")("lines/short.jpg")
    assert len(answer["polygons"]) == len(answer["scores"]) > 0


@pytest.mark.parametrize("shape", ["quad", "poly"])
def test_the_regions_of_a_map_are_those_of_the_postprocessor(shape):
    import_framework()
    from mmocr.models.textdet import DBPostprocessor
    from mmocr.structures import TextDetDataSample

    from onnxport_mmocr.steps import text_regions

    own = DBPostprocessor(shape, mask_thr=0.6, min_text_score=0.65)
    maps = np.float32(picture(300, 500)[None, :, :, 0] / 255)
    sample = TextDetDataSample(metainfo={"scale_factor": (0.7, 1.3)})
    wanted = own(torch.tensor(maps), [sample])[0].pred_instances
    data = onnxport_runner.Data(None, maps, scale=(0.7, 1.3))
    parse_step(text_regions(own), 1).apply(data)
    assert len(wanted.scores) > 50
    np.testing.assert_allclose(data.answer["scores"], wanted.scores, atol=1e-6)
    for got, polygon in zip(data.answer["polygons"], wanted.polygons, strict=True):
        np.testing.assert_allclose(got, polygon, atol=1e-4)


def test_the_pipeline_is_that_of_the_data_set_and_a_missing_step_is_named():
    steps = steps_of("psenet_resnet50_fpnf_600e_ctw1500")
    assert (steps[1]["width"], steps[1]["height"]) == (1280, 1280)
    assert steps[-1] == {"kind": "missing", "name": "PSEPostprocessor"}


def test_the_scaling_of_0_x_reaches_a_file_that_takes_bytes(write):
    assert (
        run(write("old.py", OLD_CRNN), input_format="uint8-nhwc", static=True).answers.checked == 2
    )
    facts = metadata("model.onnx")
    np.testing.assert_allclose(json.loads(facts["mean"]), [127.5, 102, 51])
    np.testing.assert_allclose(json.loads(facts["std"]), [127.5, 63.75, 25.5])


@pytest.mark.parametrize(
    ("meta", "told", "is_old"),
    [({"CLASSES": 0}, None, True), ({}, "0.x", True), ({}, "1.x", False), ({}, None, None)],
)
def test_the_version_of_a_recognizer_s_weights_is_never_guessed(meta, told, is_old):
    import_framework()
    state = build_model(Options(config=CRNN, random_weights=True)).module.model.state_dict()
    torch.save({"meta": meta, "state_dict": state}, "published.pth")
    options = Options(config=CRNN, weights="published.pth", weights_version=told)
    if is_old is None:
        with pytest.raises(InputError, match=r"--weights-version 0\.x or"):
            build_model(options)
        return
    name, bias = list(state.items())[-1]
    loaded = build_model(options).module.model.state_dict()[name]
    torch.testing.assert_close(loaded, bias.roll(-1) if is_old else bias)
