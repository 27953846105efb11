"""Builds every distribution from its source archive, and runs the wheels outside the checkout."""

import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

from helpers import NET_LINE

ROOT = Path(__file__).parents[2]
PROJECTS = [ROOT, *sorted(path.parent for path in ROOT.glob("plugins/*/pyproject.toml"))]


def call(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def test_the_wheels_are_typed_licensed_and_work(net, tmp_path):
    for project in PROJECTS:
        call(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", project)
    wheels = sorted(Path("dist").glob("*.whl"))
    assert len(wheels) == len(PROJECTS)
    for wheel in wheels:
        names = {Path(name).name for name in zipfile.ZipFile(wheel).namelist()}
        assert {"py.typed", "LICENSE"} <= names

    # The new environment borrows torch and the rest, but not the links to the checkout.
    venv.create("env")
    python = tmp_path / "env" / "bin" / "python"
    call(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", *wheels)
    packages = next(Path("env").glob("lib/*/site-packages"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert str(tmp_path) in call(python, "-c", "import onnxport; print(onnxport.__file__)")
    listed = call("env/bin/onnxport", "plugins")
    assert [row.split()[0] for row in listed.splitlines()] == [p.name for p in PROJECTS[1:]]
    assert "broken" not in listed
    assert call("env/bin/onnxport", *NET_LINE.split()).startswith("Verified")


def test_the_core_names_no_framework_and_plugins_use_only_its_public_api():
    for source in (ROOT / "core").rglob("*.py"):
        text = source.read_text().lower()
        assert not [name for name in ("fastreid", "monai", "mmaction", "mmocr") if name in text]
    for source in (ROOT / "plugins").glob("*/onnxport_*/*.py"):
        assert "from onnxport." not in source.read_text(), source
