"""`onnxport-predict` and `load`, on files that onnxport exported."""

import json
import re
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
import skimage.data
import torch
from PIL import Image
from torchvision import transforms

import onnxport
import onnxport_runner
from helpers import Lambda, Net, export, metadata
from onnxport import Axis, Input, InputError, Model
from onnxport_runner.cli import main

PHOTOS = Input((Axis("batch", max=8), 3, 32, 32))
LABELS = ["cat", "café", "猫", "=1+1", "two\twords"]
TORCHVISION = transforms.Compose(
    [
        transforms.Resize(36),
        transforms.CenterCrop(32),
        transforms.ToTensor(),
        transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    torch.manual_seed(0)
    model, path = Net().eval(), tmp_path_factory.mktemp("runner") / "net.onnx"
    onnxport.export(Model(model, labels=LABELS), PHOTOS, path, pixels="imagenet crop=0.875")
    return model, path


@pytest.fixture
def model(exported):
    shutil.copy(exported[1], "net.onnx")
    Path("photos/more").mkdir(parents=True)
    Image.fromarray(skimage.data.chelsea()).save("photos/cat.png")
    Image.fromarray(skimage.data.coffee()[:, :301]).save("photos/more/cup ü.JPG", "jpeg")
    Image.fromarray(skimage.data.rocket()).save("photos/rocket.bmp")
    return exported[0]


@pytest.fixture
def predict(capfd):
    def predict(line):
        capfd.readouterr()
        return main(line.split()), *capfd.readouterr()

    return predict


def edit_steps(change):
    file = onnx.load("net.onnx")
    (entry,) = [entry for entry in file.metadata_props if entry.key == "onnxport_steps"]
    document = json.loads(entry.value)
    change(document)
    entry.value = json.dumps(document)
    onnx.save(file, "net.onnx")


def test_the_answers_are_those_of_torchvision_and_the_model(model, predict):
    code, out, _ = predict("net.onnx photos --json")
    answers = list(map(json.loads, out.splitlines()))
    assert code == 0 and len(answers) == 3
    for answer in answers:
        scores = model(TORCHVISION(Image.open(answer["file"]))[None])[0].softmax(0).detach()
        assert [entry["label"] for entry in answer["top"]] == [
            LABELS[index] for index in scores.argsort(descending=True)
        ]
        assert answer["label"] == LABELS[scores.argmax()]
        assert answer["score"] == pytest.approx(float(scores.max()), abs=1e-6)


def test_an_array_gives_the_answer_of_its_file(model):
    load = onnxport_runner.load("net.onnx")
    assert (
        load(skimage.data.chelsea()) == load("photos/cat.png") == load(Image.open("photos/cat.png"))
    )
    with pytest.raises(onnxport_runner.BadFile, match=r"uint8 as \[height, width, RGB\]"):
        load(np.zeros((3, 8, 8), np.float32))


def test_a_bad_file_costs_only_itself(model, predict):
    Path("photos/cut.png").write_bytes(Path("photos/cat.png").read_bytes()[:900])
    Path("photos/empty.jpg").touch()
    Path("photos/notes.txt").touch()
    code, out, err = predict("net.onnx photos absent.png --json")
    answers = {Path(line["file"]).name: line for line in map(json.loads, out.splitlines())}
    assert code == 1 and "notes.txt" in err and "Traceback" not in err
    assert [name for name in answers if "error" in answers[name]] == [
        "cut.png",
        "empty.jpg",
        "absent.png",
    ]
    assert sum("label" in answer for answer in answers.values()) == 3


@pytest.mark.parametrize(
    ("change", "says"),
    [
        (lambda document: document.update(format=2), "format 2"),
        (lambda document: document["steps"][1].update(kind="swirl"), "'swirl'"),
        (
            lambda document: document["steps"][1].update(width=10**9),
            "width 1000000000",
        ),
        (lambda document: document["steps"][1].update(width=True), "a whole number"),
        (lambda document: document["steps"][1].update(blur=1), "'blur'"),
        (lambda document: document["steps"][2].pop("height"), "setting height"),
        (lambda document: document["steps"].pop(0), "must decode"),
        (
            lambda document: document["steps"].insert(1, {"kind": "missing", "name": "Swirl"}),
            "Swirl",
        ),
    ],
)
def test_steps_that_cannot_be_run_are_refused_by_name(model, predict, cli, change, says):
    edit_steps(change)
    code, out, err = predict("net.onnx photos")
    assert (code, out) == (2, "") and says in err
    assert cli("inspect net.onnx")[0] == 0


def test_a_plugin_s_step_with_a_wrong_setting_counts_as_missing():
    steps = [{"kind": "decode_image"}, {"kind": "mirror", "twice": True}, {"kind": "run"}]
    result = export(Model(Net(), steps=steps), verify=False)
    assert any("'twice'" in notice for notice in result.notices)


def test_a_file_without_steps_is_refused(predict):
    export(Net())
    assert "onnxport_steps" not in metadata("model.onnx")
    assert "--pixels" in predict("model.onnx photo.png")[2]


def test_a_package_can_add_a_kind_of_step(model, write, monkeypatch):
    write(
        "site/negative.py",
        """
        from dataclasses import dataclass
        from onnxport_runner import Step

        @dataclass(frozen=True, kw_only=True)
        class Negative(Step):
            kind = "negative"
            white: int = 255

            def apply(self, data):
                data.values = self.white - data.values
        """,
    )
    write("site/negative-1.dist-info/METADATA", "Name: negative\nVersion: 1")
    write(
        "site/negative-1.dist-info/entry_points.txt",
        "[onnxport_runner.steps]\nnegative = negative:Negative",
    )
    monkeypatch.syspath_prepend("site")
    wanted = onnxport_runner.load("net.onnx")(255 - skimage.data.chelsea())
    steps = json.loads(metadata("net.onnx")["onnxport_steps"])["steps"]
    steps.insert(1, {"kind": "negative"})
    export(Model(model, steps=steps), PHOTOS)
    assert onnxport_runner.load("model.onnx")("photos/cat.png") == wanted


@pytest.mark.parametrize("batch", [Axis("batch", max=4), 2], ids=["free", "fixed"])
@pytest.mark.parametrize("mixes", [False, True])
def test_an_answer_does_not_depend_on_the_files_beside_it(model, batch, mixes):
    net = Lambda(lambda x: model(x - mixes * x.mean()), net=model)
    export(net, Input((batch, 3, 16, 16)), pixels="0..1")
    load, files = onnxport_runner.load("model.onnx"), sorted(Path("photos").rglob("*.*"))
    for file, answer in zip(files, load.many(files), strict=True):
        (alone,), (together,) = load(file)["outputs"].values(), answer["outputs"].values()
        np.testing.assert_allclose(together, alone, atol=1e-6)


def test_files_that_are_decoded_side_by_side_keep_their_order(model):
    export(model, PHOTOS, pixels="0..1")
    load, camera = onnxport_runner.load("model.onnx", threads=3), np.zeros((8, 8, 3), np.uint8)

    def sources():
        for level in (0, 99, 200):
            yield from [*sorted(Path("photos").rglob("*.*")), "gone.png"]
            for step in range(3):
                camera[:] = level + 20 * step
                yield camera

    filters, answers = list(warnings.filters), list(load.many(sources()))
    assert warnings.filters == filters
    for source, answer in zip(sources(), answers, strict=True):
        if isinstance(source, str):
            assert isinstance(answer, onnxport_runner.BadFile)
        else:
            (alone,), (together,) = load(source)["outputs"].values(), answer["outputs"].values()
            np.testing.assert_allclose(together, alone, atol=1e-6)


def test_bytes_in_the_file_give_the_same_answer(model):
    labelled = Model(model, labels=LABELS)
    export(labelled, PHOTOS, pixels="imagenet crop=0.875", input_format="uint8-nhwc")
    one, other = (
        onnxport_runner.load(name)("photos/cat.png") for name in ("net.onnx", "model.onnx")
    )
    assert one["score"] == pytest.approx(other["score"], abs=1e-6)


def test_an_image_in_a_list_goes_to_the_model_whole(model):
    net = Lambda(lambda images: model(images[0][None]), net=model)
    given = ([Input((3, Axis("height", 24, max=32), 16))],)
    export(net, given, pixels="0..1", input_format="uint8-nhwc", samples="photos")
    image = transforms.ToTensor()(Image.open("photos/cat.png").resize((16, 24), Image.BILINEAR))
    (got,) = onnxport_runner.load("model.onnx")("photos/cat.png")["outputs"].values()
    np.testing.assert_allclose(got, net([image]).detach(), atol=1e-5)


def test_probabilities_get_no_second_softmax(model):
    net = Lambda(lambda x: model(x).softmax(1), net=model)
    export(Model(net, labels=LABELS), Input((1, 3, 16, 16)), pixels="0..1")
    top = onnxport_runner.load("model.onnx")("photos/cat.png")["top"]
    image = transforms.ToTensor()(Image.open("photos/cat.png").resize((16, 16), Image.BILINEAR))
    assert top[0]["score"] == pytest.approx(float(net(image[None]).max()), abs=1e-6)


def test_pictures_are_drawn_and_never_over_an_input(model, predict):
    assert predict("net.onnx photos --draw drawn")[0] == 0
    assert Image.open("drawn/more/cup ü.png").height > 400
    before = Path("photos/cat.png").read_bytes()
    code, _, err = predict("net.onnx photos --draw photos")
    assert code == 2 and "cat.png" in err and Path("photos/cat.png").read_bytes() == before
    Path("photos/rocket.png").write_text("no result of a run")
    assert predict("net.onnx photos/rocket.bmp --draw photos")[0] == 2
    assert [predict("net.onnx photos/more --draw photos/more/out")[0] for _ in range(2)] == [0, 0]
    assert "gives none" in predict("net.onnx photos --out masks")[2]


def test_inspect_lists_the_steps_and_its_snippet_runs_a_file_without_torch(model, cli):
    out = cli("inspect net.onnx")[1]
    assert re.search(r"step 2 +resize.*pillow.*bilinear.*height 36", out) and "not checked" in out
    code = json.loads(cli("inspect net.onnx --json")[1])["runner_code"]
    code += "\nassert not {'torch', 'onnx', 'onnxport'} & set(sys.modules)"
    done = subprocess.run([sys.executable, "-c", code, "photos/cat.png"], capture_output=True)
    assert done.returncode == 0 and b"'score'" in done.stdout, done.stderr


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("labels.txt", "\ufeffa\r\n1\r\nc: d \r\n3\r\n4\r\n\r\n"),
        ("labels.txt", "2: c: d\n\n0:a\n"),
        ("labels.txt", "{0: 'a',\n 2: 'c: d'}"),
        ("labels.csv", 'Classes;\nname;id;seen\n"c: d";2.0;1\na;0;\n;;\n'),
        ("labels.txt", "0 a\n1 1\n2 c: d\n3 3\n4 4"),
        ("labels.json", '["a", 1, "c: d", 3, 4]'),
        ("labels.json", '{"0": ["n01", "a"], "2": ["n02", "c: d"]}'),
    ],
)
def test_labels_as_data_sets_ship_them(name, text):
    Path(name).write_bytes(text.encode())
    export(Model(Net(), labels=onnxport.read_labels(Path(name))), verify=False)
    assert json.loads(metadata("model.onnx")["labels"]) == ["a", "1", "c: d", "3", "4"]


@pytest.mark.parametrize(("labels", "says"), [(["a"], "1 labels"), ({5: "f"}, "up to id 5")])
def test_labels_that_do_not_fit_are_refused(labels, says):
    with pytest.raises(InputError, match=says):
        export(Model(Net(), labels=labels))
