"""The Python API as a notebook uses it."""

import copy
import inspect
import re
import subprocess
import sys
import tempfile
import typing
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import onnxport
import onnxport_runner
from helpers import Net
from onnxport import InputError, Options, VerificationError

NAMES = ["<b>cat</b>", "dog", "cup", "rocket", "tree"]
EXAMPLE = torch.zeros(1, 3, 16, 16)


def assert_no_temporary_name(*texts):
    for text in texts:
        assert not re.search(r"onnxport-\w{8}\b|\[\d{9}\]|\[\]\.jsonl", str(text))


@pytest.fixture(scope="module")
def photos():
    """Images of one colour each, their tensors, and a model that tells some of them apart."""
    colours = np.random.default_rng(0).integers(0, 256, (40, 1, 1, 3), np.uint8)
    pixels = np.tile(colours, (1, 16, 16, 1))
    torch.manual_seed(0)
    model, tensors = Net().eval(), torch.tensor(pixels).permute(0, 3, 1, 2) / 255
    with torch.no_grad():
        model.head.bias -= model(tensors).mean(0)
        truth = model(tensors).argmax(1)
    truth[:10] = (truth[:10] + 1) % 5
    return model.train(), list(map(Image.fromarray, pixels)), tensors, truth


@pytest.fixture(scope="module")
def exported(photos, tmp_path_factory):
    model, images, tensors, _ = photos
    folder = tmp_path_factory.mktemp("notebook")
    images[0].save(folder / "first.png")
    samples = [str(folder / "first.png"), images[1], (tensors[2], 4)]
    given = {"labels": NAMES, "pixels": "0..1", "samples": samples, "report": folder / "r.json"}
    return onnxport.export(model, EXAMPLE, folder / "net.onnx", **given)


def test_export_takes_labels_and_samples_from_memory(photos, exported):
    labels = [probe.label for probe in exported.verification.probes if probe.kind == "sample"]
    assert [label.removeprefix("sample ") for label in labels[1:]] == [
        *("samples[0] first.png", "samples[1]", "samples[2]")
    ]
    report = exported.path.with_name("r.json").read_text()
    assert_no_temporary_name(report, exported.to_dict(), exported.path.read_bytes())
    answer = onnxport_runner.load(exported.path)(np.array(photos[1][20]))
    assert answer["label"] == NAMES[photos[3][20]]


def test_labels_may_be_a_file_or_a_mapping():
    Path("classes.txt").write_text("cat\ndog\n")
    names = onnxport.api._names
    assert names("classes.txt") == names(np.array(["cat", "dog"])) == ["cat", "dog"]
    assert names({"dog": 1, "cat": 0}) == names({"0": "cat", 1: "dog"}) == {0: "cat", 1: "dog"}
    for wrong in ({"cat", "dog"}, 2, {"cat": 0, "dog": 0}, {"cat": "dog"}):
        with pytest.raises(InputError, match="labels must"):
            onnxport.export(Net(), EXAMPLE, "net.onnx", labels=wrong)


def test_a_result_shows_its_summary_and_its_report(exported):
    assert str(exported) == repr(exported) and len(repr(exported)) < 1000
    assert repr(exported).startswith(f"Verified {exported.path}\n  input    input: float32 [batch")
    html = exported._repr_html_()
    assert "computes what the model computes" in html and not re.search("<(html|body|meta)", html)
    (style,) = re.findall("<style>(.*?)</style>", html, re.DOTALL)
    selectors = ",".join(re.findall(r"([^{}]+)\{", style)).split(",")
    assert all(re.match(r"\s*(\.onnxport\b|@media)", selector) for selector in selectors)


def test_verify_takes_a_live_model_and_leaves_it_as_it_was(photos, exported):
    model, _, tensors, _ = photos
    before = copy.deepcopy(model.state_dict())
    assert onnxport.verify(exported.path, model, EXAMPLE, samples=tensors).verified
    assert model.training and model.norm.training
    assert all(value.equal(before[name]) for name, value in model.state_dict().items())
    wrong = copy.deepcopy(model)
    wrong.head.weight.data *= 1.05
    with pytest.raises(VerificationError) as caught:
        onnxport.verify(exported.path, wrong, EXAMPLE)
    assert repr(caught.value.result).startswith(f"Rejected\n{caught.value.message}")
    with pytest.raises(InputError, match="needs an example"):
        onnxport.verify(exported.path, model)


def test_evaluate_gives_one_figure_for_each_form_of_the_data(photos, exported):
    model, images, tensors, truth = photos
    loader = DataLoader(TensorDataset(tensors, truth), 16, shuffle=True)
    rows = [{"image": one, "label": NAMES[n]} for one, n in zip(images, truth, strict=True)]
    for data in (loader, rows):
        found = onnxport.evaluate(exported.path, data=data, model=model, inputs=EXAMPLE)
        assert [(file.name, file.metrics["accuracy"]) for file in found.files] == [
            *(("PyTorch", 0.75), (str(exported.path), 0.75))
        ]
    assert model.training and "0.7500" in repr(found)
    wrong = copy.deepcopy(model)
    wrong.head.bias.data[0] += 100
    found = onnxport.evaluate(
        [exported.path], data=rows, model=wrong, inputs=EXAMPLE, report="found.html"
    )
    assert found.files[1].differences["accuracy"] > 0.2
    assert all(re.fullmatch(r"data\[\d\d?\]", change.name) for change in found.files[1].changes)
    assert "<b>cat" not in found._repr_html_()
    assert_no_temporary_name(found.to_dict(), Path("found.html").read_text())
    with pytest.raises(InputError, match="data=data"):
        onnxport.evaluate(exported.path, loader)


class Mean(nn.Module):
    def forward(self, values, weights):
        return (values * weights[..., None]).mean(1)


def test_the_live_model_takes_each_length_that_the_file_does():
    example = {"values": torch.randn(2, 5, 3), "weights": torch.rand(2, 5)}
    onnxport.export(Mean(), example, "mean.onnx", dynamic=["values:1=time", "weights:1=time"])
    rows = [
        {"weights": torch.ones(n), "label": n % 3, "values": torch.eye(3)[[n % 3] * n]}
        for n in range(1, 10)
    ]
    found = onnxport.evaluate("mean.onnx", data=rows, model=Mean(), inputs=example)
    assert [file.metrics["accuracy"] for file in found.files] == [1, 1]


def test_the_gate_takes_its_data_from_a_loader():
    torch.manual_seed(0)
    model, values = (
        nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 3)),
        torch.randn(80, 32),
    )
    data = DataLoader(TensorDataset(values, model(values).argmax(1)), 32)
    result = onnxport.export(
        model, values[:2], "half.onnx", precision="fp16", samples=data, data=data
    )
    score = result.approximation.trials[-1].scores[0]
    assert (score.measure, score.float32, score.raw_files) == ("accuracy", 1, 40)
    assert "samples" not in result.options
    assert_no_temporary_name(result.to_dict())


def test_an_error_of_a_recipe_s_run_names_the_sample(net, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(Path.cwd()))
    options = "{model: 'net.py:Net', weights: best.pt, input: 'images:1x3x32x32'}"
    Path("net.yaml").write_text(f"plugin: generic\noptions: {options}\n")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    samples = [torch.rand(3, 32, 32), {"a": torch.rand(3), "b": torch.rand(3)}]
    with pytest.raises(InputError, match=r"The sample samples\[1\] does not hold") as caught:
        onnxport.run("../net.yaml", samples=samples, report="r.html")
    assert_no_temporary_name(caught.value.args, caught.value.result, Path("r.html").read_text())
    with pytest.raises(InputError, match="recipe cannot hold samples"):
        onnxport.run("../net.yaml", samples=samples, save_recipe="other.yaml")


@pytest.mark.parametrize(
    "call, absent", [(onnxport.run, set()), (onnxport.export, {"output", "save_recipe"})]
)
def test_the_keywords_are_the_options(call, absent):
    parameters = inspect.signature(call).parameters.values()
    keywords = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}
    assert keywords - {"labels", "with_plugins", "progress"} == set(Options.model_fields) - absent
    hints = typing.get_type_hints(call, localns={"nn": nn})
    for name, field in Options.model_fields.items():
        if typing.get_origin(field.annotation) is typing.Literal:
            assert hints[name] == field.annotation | None


def test_dir_lists_the_public_names_without_importing_them():
    code = "import sys, onnxport; print(*dir(onnxport)); assert 'pydantic' not in sys.modules"
    listed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert listed.split() == sorted(onnxport.__all__)


def test_a_dataset_of_some_classes_is_matched_by_their_names():
    onnxport.export(torch.nn.Softmax(1), torch.rand(1, 4), "four.onnx", labels=list("abcd"))
    rows = torch.utils.data.TensorDataset(torch.eye(4)[[1, 3, 3]], torch.tensor([0, 1, 1]))
    loader = torch.utils.data.DataLoader(torch.utils.data.Subset(rows, range(3)), 2)
    rows.classes = ["b", "d"]
    assert onnxport.evaluate("four.onnx", data=loader).files[0].metrics["accuracy"] == 1
    rows.classes = ["b", "x"]
    with pytest.raises(onnxport.InputError, match="do not match the model's: 'x'"):
        onnxport.evaluate("four.onnx", data=loader)
