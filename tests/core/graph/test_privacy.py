"""A file goes to strangers. Its bytes are searched for all that its maker typed or named."""

import getpass
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from helpers import Net, record
from onnxport.graph.privacy import WITHHELD, public

SECRETS = (
    *("Roe_Jane", "hf_s3cr3t", "me:hunter2", "intranet", "patients", "acme_merger"),
    *("best_of_bob", "secret_project", "held_back"),
)
LINE = (
    "run --plugin generic --model secret_project/net.py:build --input images:1x3x32x32 "
    "--weights secret_project/best_of_bob.pt --samples patients --pixels imagenet "
    "--arg token=hf_s3cr3t --arg url=https://me:hunter2@intranet/x --arg acme_merger=1 "
    "--ignore-weights held_back.* --report report.json"
)


@pytest.fixture(autouse=True)
def project(net, write):
    source = Path("net.py").read_text()
    write("secret_project/net.py", f"{source}\n\ndef build(**settings):\n    return Net()\n")
    torch.save(Net().state_dict(), "secret_project/best_of_bob.pt")
    Path("patients").mkdir()
    rng = np.random.default_rng(0)
    for number in range(12):
        pixels = rng.integers(0, 20 * number + 30, (40, 40, 3), np.uint8)
        Image.fromarray(pixels).save(f"patients/Roe_Jane_19{number:02}.png")


def leaked(path):
    content = Path(path).read_bytes()
    words = (*SECRETS, str(Path.cwd()), torch.__path__[0], f"/{getpass.getuser()}/")
    return [word for word in words if word.encode() in content]


@pytest.mark.parametrize(
    "more",
    [
        "--exporter torchscript",
        "--exporter dynamo",
        "--exporter torchscript --no-optimize",
        "--exporter dynamo --no-optimize",
        "--exporter dynamo --precision fp16",
        "--precision int8 --min-agreement 0.5",
    ],
)
def test_nothing_private_is_in_the_file_and_the_report_has_it(cli, more):
    code, _, err = cli(f"{LINE} {more}")
    assert code == 0, err
    assert not leaked("model.onnx")
    assert {"Roe_Jane", "hf_s3cr3t", "best_of_bob"} <= set(leaked("report.json"))
    assert len(record("model.onnx")["weights"]["sha256"]) == 64


def test_nor_is_it_in_a_rejected_file(cli):
    assert cli(f"{LINE} --forbid-op Conv --keep-failed kept.onnx")[0] == 1
    assert not leaked("kept.onnx")


def test_text_in_a_new_place_is_private_until_it_is_listed():
    entry = {"status": "verified", "new": ["a", {"b": "c", "d": 1}], "options": {"e": {"f": 2}}}
    assert json.loads(json.dumps(public(entry))) == {
        "status": "verified",
        "new": [WITHHELD, {"b": WITHHELD, "d": 1}],
        "options": {"e": WITHHELD},
    }
