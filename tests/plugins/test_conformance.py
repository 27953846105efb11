import pytest

from helpers import quick_output
from onnxport.testing import check_plugin

FASTREID = """
MODEL:
  BACKBONE: {NAME: build_repvgg_backbone, DEPTH: A0, FEAT_DIM: 1280}
INPUT: {SIZE_TEST: [64, 32]}
"""
SMALL_DECODER = [
    "model.encoder.n_layers=1",
    "model.decoder.n_layers=1",
    "model.decoder.max_seq_len=2",
]
CASES = {
    "fastreid": {"config_file": "reid.yml"},
    "monai": {"network": "SegResNet", "arg": "spatial_dims=2", "size": 16},
    "mmaction": {"config": "tsn_r18_8xb320-64x1x1-100e_kinetics400-audio-feature"},
    "mmocr": {"config": "nrtr_modality-transform_6e_st_mj", "cfg_options": SMALL_DECODER},
    "ultralytics": {"model": "yolov3-tiny.yaml", "imgsz": 64},
    "generic": {"model": "net.py:Net", "input": "images:1x3x8x8"},
}


@pytest.mark.parametrize("plugin", CASES)
def test_the_plugin_keeps_the_rules(net, write, plugin):
    write("reid.yml", FASTREID)
    assert check_plugin(plugin, random_weights=True, **CASES[plugin]).verified


@pytest.mark.parametrize("plugin", CASES)
def test_its_help_is_quick_and_has_its_options(plugin):
    first = next(iter(CASES[plugin])).replace("_", "-")
    assert first in quick_output(f"run --plugin {plugin} --help").lower()
