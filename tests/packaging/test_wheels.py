"""Builds every distribution from its source archive, and runs the wheels outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from PIL import Image

import onnxport
from helpers import IMAGES, NET_LINE

ROOT = Path(__file__).parents[2]
PROJECTS = [ROOT, *sorted(path.parent for path in ROOT.glob("plugins/*/pyproject.toml"))]
ZOO = """
defaults: {options: {random_weights: true}}
models:
  - {name: a, plugin: fastreid, options: {config_file: reid.yml}}
  - {name: b, plugin: monai, options: {network: SegResNet, arg: {spatial_dims: 2}, size: 16}}
  - {name: c, plugin: mmaction, options: {config: bsn_tem_1xb16-400x100-20e_activitynet-feature}}
  - {name: d, plugin: mmocr, options: {config: crnn_mini-vgg_5e_mj, static: true}}
"""


def call(*command):
    # PYTHONPATH could put the checkout ahead of the packages under test.
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, capture_output=True, text=True, env=variables)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def environment_with(*packages):
    """A new environment that sees the installed dependencies, but not the checkout's packages."""
    venv.create("env")
    python = Path("env/bin/python").absolute()
    site = next(Path("env").glob("lib/*/site-packages"))
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    install(python, "--ignore-installed", *packages)
    return python


def install(python, *arguments):
    call(python, "-m", "pip", "install", "--no-deps", "--no-build-isolation", *arguments)


def test_a_new_plugin_installs_exports_and_passes_its_own_tests():
    python = environment_with(ROOT)
    assert "cd onnxport-my-net" in call("env/bin/onnxport", "new-plugin", "my-net")
    install(python, "./onnxport-my-net")
    line = "run --plugin my-net --random-weights --classes 4 --report r.html"
    assert "[batch, 4]" in call("env/bin/onnxport", *line.split())
    assert "2 passed" in call(python, "-m", "pytest", "onnxport-my-net")
    again = subprocess.run(["env/bin/onnxport", "new-plugin", "x", "--folder", "onnxport-my-net"])
    assert again.returncode == 2


def test_the_wheels_are_typed_licensed_and_work(net, tmp_path):
    for project in PROJECTS:
        call(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", project)
    wheels = sorted(Path("dist").glob("*.whl"))
    assert len(wheels) == len(PROJECTS)
    for wheel in wheels:
        names = {Path(name).name for name in zipfile.ZipFile(wheel).namelist()}
        assert {"py.typed", "LICENSE"} <= names

    python = environment_with(*wheels)
    assert str(tmp_path) in call(python, "-c", "import onnxport; print(onnxport.__file__)")
    listed = call("env/bin/onnxport", "plugins")
    assert [row.split()[0] for row in listed.splitlines()] == [p.name for p in PROJECTS[1:]]
    assert "broken" not in listed
    assert call("env/bin/onnxport", *NET_LINE.split(), "--pixels", "0..1").startswith("Verified")
    assert "decode_image" in call("env/bin/onnxport", "inspect", "model.onnx")
    Path("val/0").mkdir(parents=True)
    Image.new("RGB", (32, 32)).save("val/0/black.png")
    call("env/bin/onnxport", "eval", "model.onnx", "--data", "val", "--report", "eval.html")
    assert list(Path("env").glob("lib/*/*/onnxport/evaluating/imagenet_ids.txt"))
    # A model of each plugin, all in one batch.
    Path("reid.yml").write_text(
        "MODEL: {BACKBONE: {DEPTH: 18x, FEAT_DIM: 512}}\nINPUT: {SIZE_TEST: [64, 32]}"
    )
    Path("zoo.yaml").write_text(ZOO)
    assert call("env/bin/onnxport", "batch", "zoo.yaml").endswith("4 verified\n")


def test_the_runner_installs_alone_and_answers_without_torch(net):
    onnxport.export(onnxport.Model(net, labels=list("abcde")), IMAGES, "net.onnx", pixels="0..1")
    Image.new("RGB", (40, 30), "teal").save("photo.jpg")
    # The git URL has the files as they are now, which may not have been committed yet.
    shutil.copytree(ROOT / "runner", "clone/runner", ignore=shutil.ignore_patterns("__pycache__"))
    git = ["git", "-C", "clone", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Add the runner"]):
        call(*git, *command)
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", ROOT / "runner")
    (wheel,) = Path("dist").absolute().glob("*.whl")
    url = f"git+{Path('clone').absolute().as_uri()}#subdirectory=runner"
    for number, source in enumerate((wheel.as_uri(), url)):
        folder = Path(f"alone{number}").absolute()
        venv.create(folder, with_pip=True)
        (folder / "bin/uv").symlink_to(Path(sys.executable).with_name("uv"))
        call("env", f"VENV={folder}", ROOT / "scripts/setup", f"onnxport-runner[image] @ {source}")
        assert not [
            path for name in ("torch", "onnxport") for path in folder.glob(f"lib/*/*/{name}")
        ]
        answer = call(folder / "bin/onnxport-predict", "net.onnx", "photo.jpg", "--json")
        assert json.loads(answer)["label"] in "abcde"


def shared_code_of(python, plugin):
    """The folder from which an installed plugin imports the code in plugins/openmmlab."""
    code = f"from onnxport_{plugin}._openmmlab import configs; print(configs.__file__)"
    return Path(call(python, "-c", code).strip()).parent


def test_each_openmmlab_plugin_has_its_own_copy_of_the_shared_code():
    python = environment_with(ROOT, ROOT / "plugins/mmaction", ROOT / "plugins/mmocr")
    site = next(Path("env").resolve().glob("lib/*/site-packages"))
    for plugin in ("mmaction", "mmocr"):
        assert shared_code_of(python, plugin) == site / f"onnxport_{plugin}" / "_openmmlab"
        assert not (site / f"onnxport_{plugin}" / "_openmmlab.py").exists()
    call(python, "-m", "pip", "uninstall", "--yes", "onnxport-mmaction")
    assert not (site / "onnxport_mmaction").exists()
    assert "--prep-dir" in call("env/bin/onnxport", "run", "--plugin", "mmocr", "--help")


@pytest.mark.parametrize("plugin", ["mmaction", "mmocr"])
def test_an_editable_openmmlab_plugin_uses_the_shared_code_of_its_checkout(plugin):
    checkout = shutil.copytree(ROOT / "plugins", Path("plugins").resolve())
    python = environment_with(ROOT, "--editable", checkout / plugin)
    assert shared_code_of(python, plugin) == checkout / "openmmlab" / "onnxport_openmmlab"


def test_the_checkout_has_no_symbolic_link_to_the_shared_code():
    """Git on Windows would turn it into a text file."""
    assert not [path for path in (ROOT / "plugins").rglob("*") if path.is_symlink()]


def test_the_core_names_no_framework_and_plugins_use_only_its_public_api():
    for source in (ROOT / "core").rglob("*.py"):
        text = source.read_text().lower()
        assert not [
            name
            for name in ("fastreid", "monai", "mmaction", "mmocr", "ultralytics")
            if name in text
        ]
    for source in (ROOT / "plugins").glob("*/onnxport_*/*.py"):
        assert "from onnxport." not in source.read_text(), source
