"""The check of the answers, with a small plugin whose framework is torchvision."""

import json
from pathlib import Path

import onnx
import pytest
from PIL import Image

import onnxport
from helpers import record
from onnxport import VerificationError
from onnxport.answers.generated import picture
from onnxport.testing import check_plugin

PLUGIN = """
import onnxport

class Options(onnxport.Options):
    fault: str = ""

@onnxport.hookimpl
def build_model(options):
    from net import Net

    resize = {"kind": "resize", "source": "Resize", "height": 16, "width": 16}
    resize |= {"filter": "bicubic"} if options.fault == "filter" else {}
    steps = [{"kind": "decode_image", "source": "open"}, resize, {"kind": "run", "source": "net"}]
    activation = "sigmoid" if options.fault == "sigmoid" else "softmax"
    steps += [{"kind": activation}, {"kind": "classify"}]
    labels = list("bcdea" if options.fault == "labels" else "abcde")
    return onnxport.Model(Net(), steps=steps, labels=labels)

@onnxport.hookimpl
def make_dummy_inputs(options):
    pixels = onnxport.Pixels(mean=(100, 110, 120), std=(50,), bgr=options.fault == "colour")
    return onnxport.Input((onnxport.Axis("batch", max=2), 3, 16, 16), pixels=pixels)

@onnxport.hookimpl
def infer_with_framework(options, model, path):
    import numpy as np
    from PIL import Image
    from torchvision.transforms import functional

    if options.fault == "raises":
        raise RuntimeError("no decoder")
    image = Image.open(path)
    resized = functional.resize(image, [16, 16])
    inputs = functional.normalize(functional.pil_to_tensor(resized).float(), [100, 110, 120], 50)
    logits = model(inputs[None])
    score, index = logits[0].softmax(0).max(0)
    stages = {"open": np.asarray(image), "Resize": np.asarray(resized), "net": logits.numpy()}
    answer = {"label": "abcde"[index], "score": float(score)}
    return onnxport.Reference(inputs.numpy(), answer, stages)
"""


@pytest.fixture
def options(net, write):
    Path("photos").mkdir()
    for seed in range(3):
        Image.fromarray(picture(40, 50 + seed, seed)).save(f"photos/{seed}.png")
    return {"plugin": write("mine.py", PLUGIN), "random_weights": True}


@pytest.mark.parametrize("form", ["model", "uint8-nhwc"])
def test_the_summary_and_the_record_count_the_files(options, cli, form):
    code, out, _ = cli(
        f"run --plugin mine.py --random-weights --samples photos --input-format {form}"
    )
    assert code == 0 and "checked against the framework's own on 3 raw files" in out
    assert record("model.onnx")["answers"]["checked"] == 3


@pytest.mark.parametrize(
    ("fault", "says"),
    [
        ("filter", r"first to differ is step 2 \(resize, for Resize\)"),
        ("colour", r"step 3 \(reverse\).*The colour order is swapped"),
        ("sigmoid", r"step 6 \(sigmoid\).*score is"),
        ("labels", r"classify.*label is"),
    ],
)
def test_a_wrong_step_is_named_and_nothing_is_written(options, fault, says):
    with pytest.raises(VerificationError, match=says):
        onnxport.run(**options, samples="photos", fault=fault)
    assert not Path("model.onnx").exists()


@pytest.mark.parametrize(
    ("given", "says"),
    [
        ({}, "no raw files"),
        ({"samples": "photos", "fault": "raises"}, "inference failed"),
        ({"samples": "photos", "pixels": "crop"}, "--pixels"),
    ],
)
def test_answers_that_were_not_checked_say_so(options, given, says):
    result = onnxport.run(**options, **given)
    answers = record("model.onnx")["answers"]
    assert answers["checked"] == 0 and says in answers["not_checked"]
    # The framework's own words may name a sample, so only the summary has them.
    assert ("no decoder" in str(result.notices)) == ("fault" in given)
    assert b"no decoder" not in Path("model.onnx").read_bytes()


def test_verify_checks_the_steps_that_the_file_holds(options):
    onnxport.run(**options)
    assert onnxport.verify("model.onnx", **options, samples="photos").answers.checked == 3
    file = onnx.load("model.onnx")
    (entry,) = [entry for entry in file.metadata_props if entry.key == "onnxport_steps"]
    document = json.loads(entry.value)
    document["steps"][1]["filter"] = "nearest"
    entry.value = json.dumps(document)
    onnx.save(file, "model.onnx")
    with pytest.raises(VerificationError, match="resize"):
        onnxport.verify("model.onnx", **options, samples="photos")


@pytest.mark.parametrize(("fault", "says"), [("filter", "resize"), ("raises", "checked no answer")])
def test_the_conformance_kit_checks_the_hook_on_files_of_its_own(options, fault, says):
    with pytest.raises(AssertionError, match=says):
        check_plugin(**options, fault=fault)
