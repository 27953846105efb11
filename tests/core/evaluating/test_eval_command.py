"""`onnxport eval` on classifiers of images: its rows, its labels, its report and its errors."""

import json
import os
import pty
from pathlib import Path

import numpy as np
import pytest
import torch
from onnxruntime.quantization import quantize_dynamic
from PIL import Image
from sklearn.metrics import f1_score

from helpers import NET_LINE, run_file
from lookup_models import evaluated, for_images, saved
from onnxport._support.context import Advance
from onnxport.cli.display import displayed

COLORS = ["red", "green", "blue"]
SEES_NO_BLUE = np.diag([1, 1, 0])


def pictures(names=COLORS, root="val", count=10, side=8):
    """In each folder, pictures in which that folder's channel is the brightest."""
    rng = np.random.default_rng(0)
    for channel, name in enumerate(names):
        Path(root, name).mkdir(parents=True)
        for number in range(count):
            pixels = rng.integers(0, 100, (side, side, 3), np.uint8)
            pixels[..., channel] += 120
            Image.fromarray(pixels).save(f"{root}/{name}/{number}.png")


@pytest.fixture
def colors():
    pictures()
    for_images("good.onnx", np.eye(3), COLORS)
    for_images("blind.onnx", SEES_NO_BLUE, COLORS)


def test_a_worse_file_shows_in_its_figures_classes_and_changes(cli, colors):
    found = evaluated(cli, "good.onnx blind.onnx --data val --report r.json")
    good, blind = found["files"]
    assert (found["format"], found["metric"], found["examples"]) == (1, "accuracy", 30)
    assert (good["metrics"]["accuracy"], good["differences"]) == (1, {})
    assert blind["metrics"]["accuracy"] == pytest.approx(2 / 3)
    assert blind["intervals"]["accuracy"] == pytest.approx([0.4878, 0.8077], abs=1e-4)
    low, high = blind["difference_intervals"]["accuracy"]
    assert low < blind["differences"]["accuracy"] == pytest.approx(-1 / 3) and -1 / 3 < high < 0
    assert blind["classes"] == [{"name": "blue", "examples": 10, "first": 1, "value": 0}]
    assert (blind["worse"], blind["better"], len(blind["changes"])) == (10, 0, 10)
    said = [change["answer"] for change in blind["changes"]]
    truth = [name for name in COLORS for _ in range(10)]
    wanted = f1_score(truth, truth[:20] + said, average="macro")
    assert blind["metrics"]["macro_f1"] == pytest.approx(wanted)
    assert good["size_bytes"] == Path("good.onnx").stat().st_size
    assert 0 < good["network_ms"] < good["total_ms"]
    assert json.loads(Path("r.json").read_text()) == found


def test_the_table_and_the_page_keep_names_as_text(cli):
    names = ["red", "green", "<b>[bold]blue"]
    pictures(names)
    for_images("good.onnx", np.eye(3), names)
    for_images("[b]lind.onnx", SEES_NO_BLUE, names)
    for _ in range(2):  # A report replaces an earlier one.
        code, out, err = cli("eval good.onnx [b]lind.onnx --data val --report r.html")
        assert (code, err) == (0, "") and out.splitlines()[3].startswith("[b]lind.onnx    0.6667")
    page = Path("r.html").read_text()
    assert "&lt;b&gt;[bold]blue" in page and "<b>[bold]" not in page
    assert page.count('src="data:image/jpeg') == 10


def test_other_tools_files_and_pytorch_are_rows_beside_ours(cli, net):
    pictures(list("012"), side=32)
    files = sorted(Path("val").rglob("*.png"))
    images = np.float32([np.asarray(Image.open(file)).transpose(2, 0, 1) / 255 for file in files])
    net.head.weight.data *= 30
    net.head.bias.data -= net(torch.from_numpy(images)).mean(0)
    torch.save(net.state_dict(), "best.pt")
    line = f"{NET_LINE} --pixels 0..1"
    assert cli(line, "--static")[0] == 0
    names = {"input_names": ["x"], "output_names": ["y"], "dynamo": False}
    torch.onnx.export(net, (torch.zeros(4, 3, 32, 32),), "four.onnx", **names)
    quantize_dynamic("four.onnx", "int8.onnx", op_types_to_quantize=["MatMul"])
    answers = np.concatenate([run_file("model.onnx", image[None])[0] for image in images]).argmax(1)
    rows = (
        f"{file},{(answer + (n < 6)) % 5}"
        for n, (file, answer) in enumerate(zip(files, answers, strict=True))
    )
    Path("labels.csv").write_text("\n".join(["file,label", *rows]))
    assert len(set(answers)) > 1

    found = evaluated(cli, "four.onnx model.onnx int8.onnx --data labels.csv")
    assert [file["metrics"]["accuracy"] for file in found["files"]] == [0.8] * 3
    assert "four.onnx takes the steps of model.onnx." in found["notices"]
    found = evaluated(cli, f"four.onnx --data labels.csv {line.removeprefix('run')}")
    assert [(file["name"], file["metrics"]["accuracy"]) for file in found["files"]] == [
        ("PyTorch", 0.8),
        ("four.onnx", 0.8),
    ]


def foreign(table, side=8):
    return saved(
        "foreign.onnx",
        f"(float[4, 3, {side}, {side}] x) => (float[4, 3] y)",
        "color = ReduceMean<axes=[2, 3], keepdims=0>(x) y = MatMul(color, table)",
        table,
    )


def test_borrowed_steps_that_do_not_fit_are_refused_or_doubted(cli, colors):
    foreign(np.eye(3), side=9)
    code, _, err = cli("eval foreign.onnx good.onnx --data val")
    assert code == 2 and "[4, 3, 9, 9]" in err and "[batch, 3, 8, 8]" in err
    assert "has no steps" in cli("eval foreign.onnx --data val")[2]
    foreign(np.eye(3)[::-1])
    notices = evaluated(cli, "foreign.onnx good.onnx --data val")["notices"]
    assert any(notice.startswith("foreign.onnx is far behind good.onnx") for notice in notices)


@pytest.mark.parametrize(
    ("folders", "labels"),
    [
        (["Dark_Red", "GREEN", "blue"], ["dark red", "green", "blue"]),
        (["0", "1", "2"], COLORS),
        (["a", "b", "c"], []),
        (["n01440764", "n01443537", "n01484850"], ["tench", *(f"c {n}x" for n in range(999))]),
    ],
    ids=["names", "numbers", "sorted", "wordnet"],
)
def test_folders_name_the_classes_in_the_usual_ways(cli, folders, labels):
    pictures(folders, count=2)
    Path("val", folders[0], ".DS_Store").write_text("")
    Path("val", folders[0], "0.png").rename(Path("val", folders[0], "0.PNG"))
    for_images("model.onnx", np.eye(3, len(labels) or 3), labels)
    found = evaluated(cli, "model.onnx --data val")
    assert found["examples"] == 6 and found["files"][0]["metrics"]["accuracy"] == 1
    assert ("top5_accuracy" in found["files"][0]["metrics"]) == (len(labels) == 1000)
    assert bool(found["notices"]) == (not labels)


def test_other_labels_are_an_error_that_shows_both_until_they_are_named(cli, colors):
    pictures(["rot", "grün", "blau"], "de")
    code, out, err = cli("eval good.onnx --data de")
    assert (code, out) == (2, "") and "'grün'" in err and "'green'" in err
    Path("names.txt").write_text("rot\ngrün\nblau\n")
    found = evaluated(cli, "good.onnx --data de --labels names.txt")
    assert found["files"][0]["metrics"]["accuracy"] == 1


def test_classes_in_another_order_get_a_note(cli):
    pictures()
    for_images("model.onnx", np.eye(3), sorted(COLORS))
    assert "may be in another order" in evaluated(cli, "model.onnx --data val")["notices"][0]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "\ufeffLabel;File\r\n\r\nred;red\\0.png\r\nred;blue/0.png\r\n"),
        ("a.tsv", "red/0.png\t0\nblue/0.png\t0\n"),
        ("a.txt", "red/0.png 0\nblue/0.png 0\n\n"),
        ("a.jsonl", '{"file":"red/0.png","label":0}\n{"file_name":"blue/0.png","label":0}'),
    ],
)
def test_tables_and_lists_name_files_in_a_folder_nearby(cli, colors, name, text):
    Path(name).write_bytes(text.encode())
    found = evaluated(cli, f"good.onnx --data {name}")
    assert (found["examples"], found["files"][0]["metrics"]["accuracy"]) == (2, 0.5)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("good.onnx", "--data PATH is required"),
        ("--data val", "No file was named"),
        ("none.onnx --data val", "none.onnx"),
        ("good.onnx --data none", "do not exist"),
        ("good.onnx --data val/red", "no class folders"),
        ("good.onnx --data .", "holds splits"),
        ("good.onnx --data lacking.txt", "line 2: there is no file"),
        ("good.onnx --data damaged.txt", "cannot be read"),
        ("good.onnx --data val/red/0.png", "is not text"),
        ("good.onnx --data val --report mine.json", "mine.json"),
        ("good.onnx --data val --threads -1", "--threads"),
    ],
)
def test_bad_input_is_named(cli, colors, line, words):
    Path("lacking.txt").write_text("red/0.png 0\nred/none.png 0")
    Path("damaged.txt").write_text("red/0.png 0\nbad.png 0")
    Path("val/bad.png").write_text("no picture")
    Path("mine.json").write_text("{}")
    code, out, err = cli(f"eval {line}")
    assert (code, out) == (2, "") and words in err and "Traceback" not in err
    assert Path("mine.json").read_text() == "{}"


def test_a_terminal_draws_counted_work_as_a_bar(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    ours, theirs = pty.openpty()
    stderr = os.dup(2)
    try:
        os.dup2(theirs, 2)
        with displayed(quiet=False, verbose=False) as show:
            show(Advance.of("Evaluating", 1000, 4000))
    finally:
        os.dup2(stderr, 2)
    shown = os.read(ours, 2**16).decode()
    for descriptor in (ours, theirs, stderr):
        os.close(descriptor)
    assert "Evaluating: 1,000 of 4,000" in shown and "━" in shown
