"""How the command behaves as a process: its streams, its exit code and its shutdown."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import NET_LINE

ONNXPORT = [sys.executable, "-m", "onnxport"]


def command_with(body):
    """The real process, with `body` in place of the command's own work."""
    lines = [
        "import atexit, logging, sys, threading, time",
        "atexit.register(print, 'early handler', end='')",
        "from onnxport.cli import process",
        "def main():",
        *(f"    {line}" for line in body),
        "process.main = main",
        "process.console()",
    ]
    return [sys.executable, "-c", "\n".join(lines)]


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.mark.parametrize(
    ("ending", "code", "last_words"),
    [
        ("sys.exit()", 0, ""),
        ("sys.exit(2)", 2, ""),
        ("sys.exit('a reason')", 1, "a reason\n"),
        ("raise KeyError(7)", 1, "KeyError: 7\n"),
    ],
)
def test_threads_finish_and_each_exit_handler_runs_once(ending, code, last_words):
    body = [
        "atexit.register(print, 'late handler')",
        "threading.Timer(0.1, print, ['thread']).start()",
        ending,
    ]
    done = subprocess.run(command_with(body), capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (code, "thread\nlate handler\nearly handler")
    assert done.stderr.endswith(last_words) and bool(done.stderr) == bool(last_words)


def test_nothing_follows_the_verdict(net):
    """torch imports Triton where it is installed, whose bindings complain of leaks at the exit."""
    Path("net.py").write_text("import torch._dynamo\n" + Path("net.py").read_text())
    done = subprocess.run([*ONNXPORT, *NET_LINE.split(), "-q"], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_a_written_file_gives_exit_0_when_nobody_reads_the_output(net, closed_pipe):
    done = subprocess.run([*ONNXPORT, *NET_LINE.split()], stdout=closed_pipe, stderr=closed_pipe)
    assert done.returncode == 0
    assert Path("model.onnx").exists()


@pytest.mark.parametrize(("line", "code"), [("--help", 0), ("run --plugin nothing --json", 2)])
def test_closed_streams_keep_the_exit_code(closed_pipe, line, code):
    command = [*ONNXPORT, *line.split()]
    assert subprocess.run(command, stdout=closed_pipe, stderr=closed_pipe).returncode == code
    assert subprocess.run(["sh", "-c", '"$@" >&- 2>&-', "sh", *command]).returncode == code


@pytest.mark.parametrize("code", [0, 2])
def test_a_reader_may_leave_in_the_middle(code):
    body = [
        "import rich, typer",
        "print('first')",
        "sys.stdin.read()",
        "rich.print('second')",
        "typer.echo('third')",
        f"sys.exit({code})",
    ]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command_with(body), **pipes) as process:
        assert process.stdout.readline() == b"first\n"
        process.stdout.close()
        process.stdin.close()
        assert process.stderr.read() == b""
    assert process.returncode == code


def test_the_log_of_a_framework_goes_to_stderr():
    body = ["logging.getLogger('onnxport.frameworks').info('built')"]
    assert subprocess.run(command_with(body), capture_output=True).stderr == b"built\n"


def test_a_reader_of_the_progress_may_leave_after_one_line(net):
    command = [*ONNXPORT, *NET_LINE.split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as run:
        assert run.stdout.readline().startswith(b"Loading")
        run.stdout.close()
    assert run.returncode == 0 and Path("model.onnx").exists()


def test_an_output_name_need_not_fit_the_locale(net):
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    for start in ("run -o modèles/réseau.onnx", "verify modèles/réseau.onnx"):
        command = [*ONNXPORT, *start.split(), *NET_LINE.split()[1:]]
        done = subprocess.run(command, env=os.environ | ascii_only, capture_output=True)
        assert done.returncode == 0, done.stderr
    Path("recipe.yaml").write_bytes(b"format: 1\nplugin: generic\n")
    Path("zoo.yaml").write_bytes("format: 1\nmodels: [{name: é, recipe: recipe.yaml}]".encode())
    command = [*ONNXPORT, "batch", "zoo.yaml"]
    done = subprocess.run(command, env=os.environ | ascii_only, capture_output=True)
    assert done.returncode == 2
    assert b"PYTHONUTF8=1" in done.stderr


def test_a_file_that_a_plugin_left_open_is_flushed():
    body = ["global log", "log = open('plugin.log', 'w')", "log.write('a line')", "sys.exit()"]
    subprocess.run(command_with(body), check=True, capture_output=True)
    assert Path("plugin.log").read_text() == "a line"
