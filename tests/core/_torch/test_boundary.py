"""Only two packages may touch what torch keeps private or has deprecated."""

import ast
import re
import shutil
import subprocess
import sys
from pathlib import Path

import onnxport

CORE = Path(onnxport.__file__).parent
TORCHSCRIPT = CORE / "exporting" / "torchscript"
FORBIDDEN = re.compile(r"torch(\.\w+)*\.(_[A-Za-z]|jit\b|fx\b|symbolic_|register_custom)")


def files_outside(*folders):
    return [file for file in CORE.rglob("*.py") if not any(map(file.is_relative_to, folders))]


def private_uses(source):
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            names.append(ast.unparse(node))
        elif isinstance(node, ast.Import | ast.ImportFrom):
            package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names += [package + alias.name for alias in node.names]
    return {name for name in names if FORBIDDEN.match(name)}


def test_the_rest_of_the_core_uses_public_torch_alone():
    assert private_uses("from torch.utils import _pytree\ntorch.jit.load(torch.__version__)") == {
        "torch.utils._pytree",
        "torch.jit",
        "torch.jit.load",
    }
    files = files_outside(CORE / "_torch", TORCHSCRIPT)
    uses = {file.name: private_uses(file.read_text()) for file in files}
    assert {name: found for name, found in uses.items() if found} == {}


def test_only_the_table_of_exporters_names_the_torchscript_package():
    users = [f.name for f in files_outside(TORCHSCRIPT) if "exporting.torchscript" in f.read_text()]
    assert users == ["strategies.py"]


def test_a_model_exports_with_the_torchscript_package_deleted():
    without = shutil.ignore_patterns("torchscript", "*.pyc")
    copy = shutil.copytree(CORE, "core/onnxport", ignore=without)
    shutil.copytree(CORE.parents[1] / "runner", "runner", ignore=without)
    table = Path(copy, "exporting", "strategies.py")
    lines = table.read_text().splitlines(keepends=True)
    table.write_text("".join(line for line in lines if "TorchScriptExporter" not in line))
    code = """
import os, onnxport, torch
assert onnxport.__file__.startswith(os.getcwd())
result = onnxport.export(torch.nn.Linear(4, 2), torch.ones(2, 4), "model.onnx", optimize=False)
assert result.verified and result.exporter == "dynamo"
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd="core")
