"""A run replaces only what a run left there."""

from pathlib import Path

import onnx
import pytest
import safetensors.torch
import torch

from helpers import NET_LINE

LINE = f"{NET_LINE} --static --no-optimize"
CONFIG = Path("repo/model/config.pbtxt")
EDITS = """
dynamic_batching { preferred_batch_size: [2, 4] }  # it's a [guess]
instance_group [{ count: 2, kind: KIND_GPU, gpus: [] }, { kind: KIND_CPU }]
parameters [{ key: "a[0]" value: { string_value: '#' } }]
"""


@pytest.mark.parametrize("flag", ["-o", "--keep-failed", "--report", "--save-recipe"])
@pytest.mark.parametrize("name", ["other.pt", "weights.onnx", "safe.onnx", "a.json", "a.yaml"])
def test_a_file_of_the_user_s_stays(net, cli, flag, name):
    torch.save(net.state_dict(), "other.pt")
    torch.save(net.state_dict(), "weights.onnx")
    safetensors.torch.save_file(net.state_dict(), "safe.onnx")
    Path("a.json").write_text('{"format": 1, "labels": []}')
    Path("a.yaml").write_text("format: 1\nplugin: generic  # by hand\n")
    before = Path(name).read_bytes()
    code, _, err = cli(LINE, flag, name)
    assert code == 2 and name in err and Path(name).read_bytes() == before


def test_anyone_s_onnx_file_and_an_earlier_run_s_files_are_replaced(net, cli):
    foreign = '<ir_version: 7, opset_import: ["": 13]> g (float[2] x) => (float[2] y) {y = Abs(x)}'
    onnx.save(onnx.parser.parse_model(foreign), "net.bin")
    for opset, report in ((15, "r.json"), (16, "r.json"), (15, "r.html"), (16, "r.html")):
        assert (
            cli(f"{LINE} -o net.bin --opset {opset} --report {report} --save-recipe r.yaml")[0] == 0
        )
    assert onnx.load("net.bin").opset_import[0].version == 16
    assert "opset: 16" in Path("r.yaml").read_text()

    edited = Path("r.yaml").read_text() + "# mine\n"
    Path("r.yaml").write_text(edited)
    assert cli(f"{LINE} --save-recipe r.yaml")[0] == 2 and Path("r.yaml").read_text() == edited


def test_a_triton_config_keeps_its_edits_and_must_fit(net, cli):
    line = f"{NET_LINE} --no-optimize --triton repo"
    assert cli(line)[0] == 0 and "use_tf32" in CONFIG.read_text()
    assert cli(f"{line} --output-names scores")[0] == 0 and "scores" in CONFIG.read_text()

    edited = CONFIG.read_text() + EDITS
    CONFIG.write_text(edited)
    assert cli(f"{line} --output-names scores --opset 15")[0] == 0
    served = Path("repo/model/1/model.onnx").read_bytes()
    assert CONFIG.read_text() == edited and served == Path("model.onnx").read_bytes()

    code, _, err = cli(line)
    assert code == 2 and "no output scores" in " ".join(err.split())
    assert CONFIG.read_text() == edited and served == Path("model.onnx").read_bytes()
    assert served == Path("repo/model/1/model.onnx").read_bytes()


@pytest.mark.parametrize(
    "config", ['platform: "pytorch_libtorch"', 'backend: "python"', 'default_model_filename: "a"']
)
def test_a_triton_config_for_another_model_does_not_fit(net, cli, write, config):
    write(str(CONFIG), config)
    code, _, err = cli(f"{NET_LINE} --no-optimize --triton repo")
    assert code == 2 and "would serve another model" in " ".join(err.split())
