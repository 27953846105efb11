"""Installs the real clients of a hub folder into the user's cache, and asks them for answers."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from onnxport.runtimes.targets.external import installed_in_cache

HERE = Path(__file__).parent
TRANSFORMERS_JS = "@huggingface/transformers@4.3.2"
# These go before the test's own environment, whose transformers is too new for optimum-onnx. All
# that they need besides, such as torch and ONNX Runtime, they take from there.
PYTHON_CLIENTS = """sentence-transformers==5.7.0 optimum-onnx==0.1.0 optimum==2.1.0
    transformers==4.57.6 huggingface-hub==0.36.2 tokenizers==0.22.2 fastembed==0.10.1 loguru mmh3
    py-rust-stemmers requests certifi charset-normalizer idna urllib3"""


def transformers_js(*calls):
    """Return the answer of a pipeline for each call: `task`, `folder`, `input` and options."""

    def install(folder):
        quiet = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier"]
        # Otherwise its script would download the libraries for a GPU.
        command = [shutil.which("npm"), "install", "--prefix", folder, *quiet, TRANSFORMERS_JS]
        _run(command, ONNXRUNTIME_NODE_INSTALL="skip")

    folder = _installed("transformers.js", TRANSFORMERS_JS, install)
    return json.loads(_run(["node", HERE / "pipelines.cjs", folder, json.dumps(calls)]))


def python_clients(**request):
    """Return what `embedders.py` makes of the request."""

    def install(folder):
        uv = shutil.which("uv", path=Path(sys.executable).parent) or "uv"
        where = ["--python", sys.executable, "--target", folder]
        _run([uv, "pip", "install", "--no-deps", *where, *PYTHON_CLIENTS.split()])

    folder = _installed("hub-clients", f"{PYTHON_CLIENTS} {sys.version}", install)
    command = [sys.executable, HERE / "embedders.py", json.dumps(request)]
    return json.loads(_run(command, PYTHONPATH=str(folder), HF_HUB_OFFLINE="1"))


def _installed(name, versions, install):
    return installed_in_cache(
        f"{name}-{hashlib.sha256(versions.encode()).hexdigest()[:8]}", name, install
    )


def _run(command, **variables):
    done = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout.strip().rpartition("\n")[2]
