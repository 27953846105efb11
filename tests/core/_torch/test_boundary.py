"""Only `onnxport._torch` may touch what torch keeps private or has deprecated."""

import ast
import re
from pathlib import Path

import onnxport

CORE = Path(onnxport.__file__).parent
FORBIDDEN = re.compile(r"torch(\.\w+)*\.(_[A-Za-z]|jit\b|fx\b|symbolic_|register_custom)")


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
    files = [file for file in CORE.rglob("*.py") if not file.is_relative_to(CORE / "_torch")]
    uses = {file.name: private_uses(file.read_text()) for file in files}
    assert {name: found for name, found in uses.items() if found} == {}
