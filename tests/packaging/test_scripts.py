"""The scripts' own logic, in a copy of the checkout where every program that they call is fake."""

import shutil
import subprocess
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts"


def fake(path, body=""):
    """A program that logs how it was called, and then runs `body`."""
    program = Path(path)
    program.parent.mkdir(parents=True, exist_ok=True)
    program.write_text(f'#!/bin/sh\necho "{program.name} $*" >> calls\n{body}\n')
    program.chmod(0o755)


def run(script, *arguments, **variables):
    shutil.copy(SCRIPTS / script, "scripts")
    variables["PATH"] = str(Path("bin").absolute())
    command = [f"scripts/{script}", *arguments]
    return subprocess.run(command, env=variables, capture_output=True, text=True)


def calls():
    return Path("calls").read_text()


@pytest.fixture(autouse=True)
def machine_without_a_browser():
    fake("bin/id", "echo 1000")
    for tool in ("bash", "cat", "cp", "dirname", "env"):
        Path("bin", tool).symlink_to(shutil.which(tool))
    fake("scripts/setup")
    fake(
        ".venv/bin/python",
        """case "$*" in
            *pytest*) echo "browser=$CHROMIUM offline=$HF_HUB_OFFLINE"; exit "${STATUS:-0}" ;;
            -c* | *compileall*) ;;
            *) exit 1 ;;
        esac""",
    )


@pytest.mark.parametrize("status", [0, 1])
def test_without_a_browser_its_tests_are_left_out_loudly(status):
    done = run("test", STATUS=str(status))
    assert done.returncode == status
    assert "playwright install" in calls() and "--ignore tests/browser" in calls()
    assert "did NOT run" in "".join(done.stderr.splitlines()[-4:])


def test_ci_never_leaves_them_out():
    done = run("test", CI="true")
    assert done.returncode == 1 and "Chromium could not be installed" in done.stderr
    assert "pytest" not in calls()


def test_root_installs_the_browser():
    fake("bin/id", "echo 0")
    fake("package/chromium")
    fake("bin/apt-get", '[ "$1" = update ] || cp package/chromium bin')
    done = run("test")
    assert done.returncode == 0 and f"browser={Path('bin/chromium').absolute()}" in done.stdout
    assert "--ignore" not in calls()


def test_the_quick_tier_needs_no_framework_browser_or_model():
    done = run("test", "--quick", "-x")
    assert done.returncode == 0 and "offline=1" in done.stdout
    assert "-m quick -o testpaths=tests/core -x" in calls()
    assert "framework" not in calls() and "playwright" not in calls()


@pytest.mark.parametrize(
    ("variables", "index"),
    [
        ({}, ""),
        ({"PIP_INDEX_URL": "file:///pip"}, "file:///pip"),
        ({"PIP_INDEX_URL": "file:///pip", "UV_DEFAULT_INDEX": "file:///uv"}, "file:///uv"),
    ],
)
def test_setup_hands_the_mirror_of_pip_to_uv(variables, index):
    fake(".venv/bin/uv", 'echo "$UV_DEFAULT_INDEX"')
    assert run("setup", "--upgrade", "-e", ".", **variables).stdout == f"{index}\n"
    assert "--upgrade -e ." in calls()
