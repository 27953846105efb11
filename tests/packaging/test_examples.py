import json
from pathlib import Path

import numpy as np
import skimage.data
from PIL import Image

import onnxport
from helpers import metadata, run_file
from onnxport.testing import check_plugin

EXAMPLES = Path(__file__).parents[2] / "examples"
TIMM, CARD = EXAMPLES / "timm_plugin.py", EXAMPLES / "model_card.py"


def test_the_example_plugins_conform_and_use_only_the_public_api():
    result = check_plugin(
        TIMM, with_plugins=[CARD], model="test_resnet", random_weights=True, licence="MIT"
    )
    assert result.inputs[0].shape == ["batch", 3, 160, 160]
    assert len(TIMM.read_text().splitlines()) < 80
    assert all("from onnxport." not in path.read_text() for path in EXAMPLES.glob("*.py"))


def test_a_timm_file_names_a_cat_with_its_own_metadata():
    options = {"model": "resnet18.a1_in1k", "pretrained": True, "input_format": "uint8-nhwc"}
    onnxport.run(TIMM, with_plugins=[CARD], licence="Apache-2.0", **options)
    cat = np.asarray(Image.fromarray(skimage.data.chelsea()).resize((224, 224)))
    stored = metadata("model.onnx")
    assert "cat" in json.loads(stored["labels"])[run_file("model.onnx", cat[None])[0].argmax()]
    assert stored["model_license"] == "Apache-2.0"
