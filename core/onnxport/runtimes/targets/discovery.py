"""Finds a target by its entry point."""

from __future__ import annotations

import re
from importlib.metadata import entry_points

from onnxport.errors import InputError, brief, did_you_mean
from onnxport.runtimes.targets.base import TargetRuntime

GROUP = "onnxport.targets"


def installed() -> list[str]:
    return sorted(entry_points(group=GROUP).names)


def parse(text: str) -> tuple[str, str]:
    """Return the name and the version in NAME or NAME==VERSION. This imports no target."""
    name, equals, version = (part.strip() for part in text.partition("=="))
    if equals and not re.fullmatch(r"[0-9]+(\.[0-9]+){1,2}", version):
        raise InputError(f"--target {text} has no valid version.", f"Write it like {name}==1.17")
    if (name := name.lower()) not in installed():
        stem = re.split(r"[=<>~@ ]", name)[0]
        fix = f"Write a version as {stem}==1.17" if stem in installed() else ""
        raise InputError(
            f"There is no target named {name}. Installed: {', '.join(installed()) or 'none'}.",
            fix or did_you_mean(name, installed()).strip(),
        )
    return name, version


def load(text: str) -> TargetRuntime:
    name, version = parse(text)
    entries = list(entry_points(group=GROUP, name=name))
    if len({entry.value for entry in entries}) > 1:
        owners = " and ".join(entry.dist.name for entry in entries if entry.dist)
        raise InputError(
            f"{owners} both provide the target {name}.", "Remove one with pip uninstall."
        )
    try:
        target = entries[0].load()()
    except Exception as error:
        raise broken(name, brief(error)) from error
    if not isinstance(target, TargetRuntime):
        raise broken(name, "it does not extend onnxport.TargetRuntime.")
    if version and not target.TAKES_VERSION:
        raise InputError(
            f"The target {name} runs the version that is installed.",
            f"Install the one that you ship, and pass --target {name}",
        )
    target.version = version
    return target


def broken(name: str, why: str) -> InputError:
    return InputError(
        f"The target {name} does not start: {why}", "Install it again, or tell its author."
    )
