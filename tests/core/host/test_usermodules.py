"""A second run in one process sees the edits that were made after the first."""

import importlib
import os
import sys
from pathlib import Path

import numpy as np
import pytest

import onnxport
from helpers import run_file
from onnxport.host.usercode import imports_restored

MODEL = """
import torch
from factors import FACTOR

class Net(torch.nn.Module):
    def forward(self, x):
        return x * FACTOR * 1
"""
PLUGIN = """
import onnxport

@onnxport.hookimpl
def build_model():
    from edited import Net
    return onnxport.Model(Net(), outputs=["first"])

@onnxport.hookimpl
def make_dummy_inputs():
    return onnxport.Input((1, 2))
"""


@pytest.fixture(autouse=True)
def files(write, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.setattr(sys, "path", list(sys.path))
    write("edited.py", MODEL)
    write("factors.py", "FACTOR = 2")
    yield
    for name in list(sys.modules):
        if name.partition(".")[0] in ("edited", "factors", "own_plugin", "package", "library"):
            del sys.modules[name]


@pytest.fixture(params=["absent", "empty", "absolute"])
def working_directory_on_path(request, files):
    sys.path[:0] = {"absent": [], "empty": [""], "absolute": [str(Path.cwd())]}[request.param]


def edit(name, old, new):
    """Keeps the size and the time, as far as Python's bytecode cache can tell."""
    path, before = Path(name), Path(name).stat()
    path.write_text(path.read_text().replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def exported_factor(plugin="generic", **options):
    onnxport.run(plugin, **options)
    return run_file("model.onnx", np.ones((1, 2), "float32"))[0][0, 0]


@pytest.mark.parametrize("model", ["edited.py:Net", "edited:Net"])
def test_a_model_file_and_its_sibling(working_directory_on_path, model):
    assert exported_factor(model=model, input="x:1x2") == 2
    edit("edited.py", "* 1", "* 3")
    assert exported_factor(model=model, input="x:1x2") == 6
    edit("factors.py", "2", "5")
    assert exported_factor(model=model, input="x:1x2") == 15


def test_a_plugin_file_and_what_its_hooks_import(working_directory_on_path, write):
    write("own_plugin.py", PLUGIN)
    assert exported_factor("own_plugin.py") == 2
    edit("factors.py", "2", "5")
    assert exported_factor("own_plugin.py") == 5
    edit("own_plugin.py", "first", "later")
    assert onnxport.run("own_plugin.py").outputs[0].name == "later"


def import_in_a_run(name):
    with imports_restored():
        return onnxport.import_code(name)


def test_unedited_code_on_the_caller_s_path_runs_once():
    """Running it again would register its classes twice, which frameworks refuse."""
    sys.path.insert(0, str(Path.cwd()))
    assert import_in_a_run("edited") is import_in_a_run("edited")


def test_a_module_that_the_caller_imported_stays_and_an_edit_gets_a_notice():
    sys.path.insert(0, str(Path.cwd()))
    own = importlib.import_module("edited")
    assert onnxport.run("generic", model="edited.py:Net", input="x:1x2").notices == []
    edit("edited.py", "* 1", "* 3")
    (notice,) = onnxport.run("generic", model="edited.py:Net", input="x:1x2").notices
    assert "old code" in notice
    assert sys.modules["edited"] is own
    edit("edited.py", "* 3", "* 30")
    importlib.reload(own)
    assert exported_factor(model="edited.py:Net", input="x:1x2") == 60


def test_a_new_submodule_of_the_caller_s_package(write):
    write("package/__init__.py", "")
    write("package/sizes.py", "WIDTH = 1")
    write("package/model.py", "from . import sizes")
    sys.path.insert(0, str(Path.cwd()))
    own = importlib.import_module("package")
    assert import_in_a_run("package.model").sizes.WIDTH == 1
    edit("package/sizes.py", "1", "2")
    assert import_in_a_run("package.model").sizes.WIDTH == 2
    assert sys.modules["package"] is own


@pytest.mark.parametrize("folder", [".venv/lib/site-packages", "."])
def test_an_installed_package_in_the_working_directory_stays(write, folder):
    write(f"{folder}/library/__init__.py", "")
    write(f"{folder}/library-1.0.dist-info/RECORD", "library/__init__.py,,\n")
    write("factors.py", "import library\nFACTOR = 2")
    sys.path.insert(0, str(Path(folder).absolute()))
    library = import_in_a_run("factors").library
    edit("factors.py", "2", "5")
    again = import_in_a_run("factors")
    assert (again.FACTOR, again.library) == (5, library)
