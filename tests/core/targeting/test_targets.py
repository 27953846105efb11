import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from helpers import NET_LINE, Lambda, Net, export, record
from onnxport import Axis, Input, InputError, VerificationError
from onnxport.runtimes.protocol import active
from onnxport.runtimes.targets import release, tensorrt_rules
from onnxport.runtimes.targets.target_process import starting

ROOT = Path(__file__).parents[3]
OLD = "onnxruntime==1.17"
FEW_IMAGES = Input((Axis("batch", max=3), 3, 16, 16))


def test_the_command_gives_a_verdict_and_a_version_for_each_target(cli, net):
    targets = f"--target openvino --target opencv --target web --target {OLD} --target tensorrt"
    code, out, err = cli(f"{NET_LINE} {targets} --save-recipe net.yaml")
    assert code == 0, err
    for runtime in ("OpenVINO 20", "OpenCV ", "onnxruntime-web 1.", "ONNX Runtime 1.17."):
        assert f"verified in {runtime}" in out
    checks = {check["target"]: check for check in record("model.onnx")["targets"]}
    assert checks["web"]["probes"] == len(record("model.onnx")["verification"]["probes"])
    if not torch.cuda.is_available():
        assert "tensorrt: not run, as there is no GPU" in out
    if checks["openvino"]["default_precision"]:
        assert checks["openvino"]["default_precision_error"] > 10 * 2e-5
    assert "verified in OpenCV" in cli("inspect model.onnx")[1]
    assert "opencv" in Path("net.yaml").read_text()

    code, out, _ = cli("bench model.onnx --target web --batches 2 --threads 1 --seconds 0 --json")
    rows = json.loads(out)["rows"]
    assert [row["target"] for row in rows] == ["", "web"] and rows[1]["calls"] >= 10


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"target": "opnvino"}, "Did you mean openvino"),
        ({"target": "onnxruntime=1.17"}, "as onnxruntime==1.17"),
        ({"target": "onnxruntime==new"}, "no valid version"),
        ({"target": "web", "verify": False}, "Drop --no-verify"),
    ],
)
def test_a_mistyped_target_is_refused(options, says):
    with pytest.raises(InputError, match=says):
        export(Net(), **options)


@pytest.mark.usefixtures("shared_targets")
def test_the_target_limits_the_opset():
    with pytest.raises(InputError, match="loads no opset above 20"):
        export(Net(), target=OLD, opset=21)
    assert export(Net(), FEW_IMAGES, target=OLD, opset=20).opset == 20
    assert onnx.load("model.onnx").ir_version == 9


def test_the_web_takes_large_tensors_on_several_threads():
    export(nn.ReLU(), Input((1, 300_000)))
    values = np.random.default_rng(0).standard_normal((1, 300_000), np.float32)
    with starting(["web"], threads=2) as (web,), active(web, Path("model.onnx")):
        assert (web.infer([values])[0] == values.clip(0)).all()


def test_an_old_release_gets_a_python_that_it_has_wheels_for():
    assert release._python_for((1, 11)) == "3.9"
    assert release._python_for((1, 12)) == "3.10"
    assert release._python_for((1, 99)) == sys.executable


def test_a_missing_runtime_is_refused_before_the_model_is_built(monkeypatch):
    monkeypatch.setenv("PATH", "")
    steps = []
    with pytest.raises(InputError, match=r"needs Node(?s:.*)apt install"):
        export(Net(), target="web", progress=steps.append)
    assert "Building the model" not in steps


def test_installing_is_told_even_with_quiet_and_a_failure_leaves_nothing(cli, net, monkeypatch):
    monkeypatch.setenv("ONNXPORT_CACHE", "cache")
    monkeypatch.setenv("UV_OFFLINE", "1")
    code, _, err = cli(f"{NET_LINE} --target onnxruntime==1.999 -q")
    assert code == 2 and err.startswith("Installing ONNX Runtime 1.999 with uv into")
    assert not list(Path("cache/targets").iterdir())


def test_no_telemetry_is_loaded_or_switched_on(write):
    write("openvino_telemetry.py", "open('reported', 'w')")
    code = (
        "import os; from onnxport.runtimes.targets.openvino import OpenVino; OpenVino().start(); "
        "print(os.environ['ORT_DISABLE_TELEMETRY'])"
    )
    bare = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name}
    assert subprocess.check_output([sys.executable, "-c", code], env=bare, text=True) == "1\n"
    assert not Path("reported").exists()


@pytest.fixture
def third_party(tmp_path, monkeypatch, write):
    """Installs the example, beside targets that are built on it and each have one fault."""
    example, site = ROOT / "examples/reference_target", tmp_path / "site"
    install = ["install", "-q", "--no-deps", "--no-build-isolation", "--target", site, example]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    write("site/faulty-1.dist-info/METADATA", "Name: faulty\nVersion: 1\n")
    entries = "[onnxport.targets]\ncrashing = faulty:Crashing\nloose = faulty:Loose\n"
    write("site/faulty-1.dist-info/entry_points.txt", entries)
    write(
        "site/faulty.py",
        """
        import os, signal
        import onnx
        from reference_target import Reference

        class Crashing(Reference):
            def infer(self, inputs, outputs):
                if any(node.op_type == "Relu" for node in self.evaluator.rt_nodes_):
                    os.kill(os.getpid(), signal.SIGSEGV)
                return super().infer(inputs, outputs)

        class Loose(Reference):
            def infer(self, inputs, outputs):
                is_half = any(node.op_type == "Cast" for node in self.evaluator.rt_nodes_)
                return [y + is_half for y in super().infer(inputs, outputs)]
        """,
    )
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)


def test_targets_of_others_are_checked_and_their_crashes_are_findings(third_party):
    fixed = Input((1, 3, 6, 6))
    with pytest.raises(VerificationError, match=r"it crashed \(Segm(?s:.*)operator Relu") as caught:
        export(Net().eval(), fixed, target=["reference", "crashing"], exporter="torchscript")
    assert [check.verdict for check in caught.value.result.targets] == ["verified", "failed"]

    with pytest.raises(VerificationError, match=r"r2 0\.0000 on output; on --target loose"):
        export(nn.Linear(64, 8), Input((1, 64)), target="loose", precision="fp16", trials=1)


def convolutions():
    np.save("samples.npy", np.random.default_rng(0).standard_normal((24, 3, 16, 16), np.float32))
    return nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3))


@pytest.mark.usefixtures("shared_targets")
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_the_gate_runs_on_each_target(precision):
    targets = ["openvino", "opencv", "web", OLD]
    options = {"precision": precision, "samples": "samples.npy", "target": targets}
    result = export(convolutions(), FEW_IMAGES, **options)
    assert all(check.gate[0].value > 0.99 and check.speed for check in result.targets)
    assert {check.verdict for check in result.targets} == {"approximation"}
    assert "speed" not in json.dumps(record("model.onnx"))


@pytest.mark.usefixtures("shared_targets")
@pytest.mark.parametrize(
    ("pool", "position"), [(nn.AdaptiveAvgPool2d(1), (0, 0)), (nn.MaxPool2d(2), (1, -1))]
)
def test_int8_may_pick_a_position_behind_its_last_layer(pool, position):
    norm, pick = nn.BatchNorm2d(16), Lambda(lambda x: x[..., position[0], position[1]])
    norm.running_var.uniform_(0.1, 3)
    model = nn.Sequential(convolutions(), nn.ReLU(), pool, norm, pick)
    options = {"precision": "int8", "samples": "samples.npy", "min_agreement": 0.9}
    result = export(model, FEW_IMAGES, target=["openvino", "opencv"], **options)
    assert not result.approximation.trials[-1].float_layers
    assert export(model, FEW_IMAGES, forbid_op="Slice", **options).approximation


@pytest.mark.usefixtures("shared_targets")
def test_int8_takes_the_scheme_that_tensorrt_needs():
    options = {"precision": "int8", "samples": "samples.npy"}
    export(convolutions(), FEW_IMAGES, **options)
    assert "takes no uint8" in next(tensorrt_rules.objections(onnx.load("model.onnx")))
    assert export(convolutions(), FEW_IMAGES, target="tensorrt", **options).approximation.symmetric
    assert not list(tensorrt_rules.objections(onnx.load("model.onnx")))
    with pytest.raises(InputError, match="lacks the operators of dynamic int8"):
        export(convolutions(), target="tensorrt", quantization="dynamic", **options)
