import hashlib
import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import onnxport
from helpers import NET_LINE, assert_matches, interface, quick_output, record


def test_a_run_writes_a_verified_file_and_sums_it_up(cli, net):
    code, out, err = cli(f"{NET_LINE} -o out/net.onnx")
    assert code == 0
    for part in (
        "Verified out/net.onnx",
        "images: float32 [batch, 3, 32, 32]",
        "opset 17",
        "error",
    ):
        assert part in out
    assert "Exporting" in err
    assert_matches("out/net.onnx", net, torch.randn(5, 3, 32, 32))
    told = record("out/net.onnx")
    assert (told["format"], told["status"]) == (1, "verified")
    assert told["weights"]["sha256"] == hashlib.sha256(Path("best.pt").read_bytes()).hexdigest()


def test_absolute_paths_stay_out_of_the_file(cli, net, tmp_path):
    line = NET_LINE.replace("net.py", f"{tmp_path}/net.py").replace("best", f"{tmp_path}/best")
    assert cli(line)[0] == 0
    assert tmp_path.name.encode() not in Path("model.onnx").read_bytes()


def test_json_is_alone_on_stdout_and_equals_the_report(cli, net):
    Path("net.py").write_text(Path("net.py").read_text() + "\nimport os\nos.write(1, b'noise')")
    code, out, err = cli(f"{NET_LINE} --json -q --report r.json")
    assert (code, err) == (0, "")
    assert json.loads(out) == json.loads(Path("r.json").read_text())
    assert json.loads(out)["verified"]


def test_underscores_many_values_and_axes(cli, net):
    more = "--output_names scores --dynamic images:2=height,8..64,multiple=8 --static --no_optimize"
    assert cli(f"{NET_LINE} {more}")[0] == 0
    assert interface("model.onnx") == {"images": [1, 3, "height", 32], "scores": [1, 5]}


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ("--plugin generik", "Did you mean generic"),
        ("--weights none.pt", "none.pt"),
        ("--arg classes=7", "another shape"),
        ("--arg clases=7", "clases"),
        ("--model net.py:Nett", "Did you mean Net"),
        ("--model nowhere.py:Net", "does not exist"),
        ("--input extra:1x2:floot", "floot"),
        ("--input extra:1x2", "rejects its inputs"),
        ("--input extra:1xx2", "not a shape"),
        ("--opset eleven", "--opset eleven"),
        ("--opset 99", "no opset 99"),
        ("--dynamic 9", "names no axis"),
        ("--dynamic batch,5..2", "allows no size"),
        ("--outputs logits", "The outputs are: output"),
        ("--input-names a b", "one distinct name"),
        ("--random-weights", "exclude each other"),
        ("--samples none", "do not exist"),
        ("--forbid-op gelu", "Did you mean Gelu"),
        ("--custom-ops none.so", "cannot be loaded"),
        ("--no-clobber", "exists"),
        ("--report best.pt", "would overwrite"),
        ("--no-such-flag", "No such option"),
    ],
)
def test_bad_input_is_one_message_and_leaves_the_output_alone(cli, net, change, says):
    Path("model.onnx").write_text("old")
    code, _, err = cli(f"{NET_LINE} -q {change}")
    assert code == 2
    assert says in err
    assert "Traceback" not in err and len(err.splitlines()) < 8
    assert Path("model.onnx").read_text() == "old"


@pytest.mark.parametrize("output", ["best.pt/net.onnx", ".", "best.pt", "link.onnx"])
def test_a_bad_output_is_found_before_any_work(cli, net, output):
    Path("link.onnx").symlink_to("best.pt")
    code, _, err = cli(f"{NET_LINE} -o {output}")
    assert code == 2
    assert err.startswith("Error")


def test_the_model_file_is_never_overwritten(cli, net):
    assert cli(f"{NET_LINE} -o net.py")[0] == 2
    assert "class Net" in Path("net.py").read_text()


def test_a_plugin_of_ours_that_is_not_installed_gets_its_install_command(monkeypatch):
    monkeypatch.setattr("onnxport.host.discovery.installed", lambda: {"generic": []})
    with pytest.raises(onnxport.InputError, match=r"Installed: generic\.\n.* \./plugins/fastreid$"):
        onnxport.run("fastreid")


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("--help", "verify"),
        ("--version", onnxport.__version__),
        ("plugins", "generic"),
        ("run --help", "--plugin"),
        ("run --plugin generic --help", "--call-arg"),
        ("run --plugin generic --help-all", "--min-agreement"),
        ("bench --help", "--batches"),
        ("batch --help", "--jobs"),
    ],
)
def test_help_imports_neither_torch_nor_a_framework(line, says):
    assert says in quick_output(line)


def test_a_terminal_gets_a_live_line(net):
    reader, terminal = pty.openpty()
    command = [sys.executable, "-m", "onnxport", *NET_LINE.split()]
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stderr=terminal, stdout=subprocess.PIPE, env=environment) as run:
        os.close(terminal)
        shown = b""
        with pytest.raises(OSError):  # how a terminal says that its last writer has gone
            while True:
                shown += os.read(reader, 4096)
        assert run.stdout.read().startswith(b"Verified")
    assert b"\x1b[2K" in shown and b"Loading PyTorch" in shown


def test_names_from_a_model_do_not_steer_the_terminal(cli, net):
    code, out, _ = cli(NET_LINE, "--output-names", "\x1b[2J[bold]x\nVerified")
    assert code == 0 and "\\x1b[2J[bold]x\\nVerified" in out
