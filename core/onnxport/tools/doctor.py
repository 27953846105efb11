"""`onnxport doctor`: whether all that is installed works.

Each check runs in a process of its own, since a broken library can crash or hang as it is imported.
"""

from __future__ import annotations

import platform
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.metadata import version

from onnxport._support import children
from onnxport.errors import OnnxportError, brief
from onnxport.host import discovery
from onnxport.runtimes.installation import rival_runtimes
from onnxport.version import __version__

_LIBRARIES = ("torch", "onnx", "onnxruntime", "onnxscript", "onnxsim", "onnxoptimizer")
_PLUGIN = "plugin "
_TIME_LIMIT_SECONDS = 300


@dataclass(frozen=True)
class Finding:
    subject: str
    is_good: bool
    words: str
    fix: str = ""


def examine() -> list[Finding]:
    subjects = [*_LIBRARIES, *(_PLUGIN + name for name in discovery.installed())]
    with ThreadPoolExecutor(4) as pool:
        findings = list(pool.map(_in_own_process, subjects))
    python = f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    return [Finding("onnxport", True, __version__), Finding("Python", True, python), *findings]


def _in_own_process(subject: str) -> Finding:
    with children.Child(partial(_check, subject), fork=False, log=children.NOWHERE) as child:
        try:
            return child.result(_TIME_LIMIT_SECONDS)
        except (children.Crashed, children.TimedOut):
            return Finding(subject, False, "Importing it crashes or hangs.", _reinstall(subject))


def _reinstall(subject: str) -> str:
    if subject.startswith(_PLUGIN):
        return "Install it and its framework again."
    return f"Run: pip install --force-reinstall --no-deps {subject}"


def _check(subject: str) -> Finding:
    try:
        is_plugin = subject.startswith(_PLUGIN)
        words = _plugin(subject.removeprefix(_PLUGIN)) if is_plugin else _library(subject)
    except OnnxportError as error:
        return Finding(subject, False, error.message, error.fix)
    except Exception as error:
        return Finding(subject, False, brief(error), _reinstall(subject))
    return Finding(subject, True, words)


def _library(name: str) -> str:
    if name == "onnxruntime" and (fault := rival_runtimes()):
        raise OnnxportError(*fault.split(". ", 1))
    module = import_module(name)
    if name == "torch":
        return f"{module.__version__}, with {module.cuda.device_count()} CUDA devices"
    if name == "onnxruntime":
        return f"{module.__version__}, with {', '.join(module.get_available_providers())}"
    return version(name)


def _plugin(name: str) -> str:
    from onnxport.host.host import Host, implementations

    plugin = discovery.load(name)
    if "build_model" not in implementations(plugin):
        return f"{plugin.version}, for --with"
    framework = Host(plugin).import_framework(None)
    return (
        f"{plugin.version}, with {framework}"
        if framework
        else f"{plugin.version}, which names no framework"
    )
