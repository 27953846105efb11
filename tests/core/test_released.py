"""Files in format 1, and a plugin for API 1, keep working.

The JSON, ONNX and recipe files in `released/` were written by the first release, so never make them
again with newer code. `{folder}` stands where they had an absolute path, and the state file's
entries for files outside that folder are removed. `targeted.*` are from commit df0db7d, which
stored `--target` as `target_runtimes`.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import onnxport
from helpers import interface, metadata, operators, record, run_file
from onnxport.batch import state, zoo
from onnxport.testing import check_plugin

RELEASED = Path(__file__).parent / "released"
MODEL = "--plugin generic --model net.py:Net --weights best.pt --input images:1x3x8x8:0..1"
API_1 = (
    "--plugin api1_plugin.py net.py --checkpoint best.pt --labels a b --example given "
    "--legacy true --settings settings.yaml --opts classes=5"
)


@pytest.fixture(autouse=True)
def files(tmp_path):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)


def released(name):
    return json.loads((RELEASED / name).read_text().replace("{folder}", Path.cwd().as_posix()))


def keys(value, path=""):
    """The path of every value in a JSON document, with its type unless it is null."""
    if isinstance(value, dict):
        inner = [keys(item, f"{path}.{key}") for key, item in value.items()]
    else:
        inner = [keys(item, f"{path}[]") for item in value] if isinstance(value, list) else []
    kind = "number" if type(value) in (int, float) else type(value).__name__
    return {path}.union([] if value is None else [f"{path}: {kind}"], *inner)


def assert_has_every_key(new, old):
    assert new["format"] == old["format"] == 1
    assert not keys(old) - keys(new)


def assert_same_file(name):
    """The interface, answers and record keys of the file that the release wrote."""
    old, images = RELEASED / name, torch.rand(2, 3, 8, 8)
    assert interface(name) == interface(old)
    torch.testing.assert_close(run_file(name, images), run_file(old, images))
    assert_has_every_key(record(name), record(old))


def test_a_saved_recipe_runs_and_its_report_has_every_key(cli):
    Path("verified.onnx").unlink()
    Path("verified.json").unlink()
    assert cli("run recipes/net.yaml")[0] == 0
    assert_same_file("verified.onnx")
    assert_has_every_key(json.loads(Path("verified.json").read_text()), released("verified.json"))


def test_a_recipe_with_target_runtimes_runs_on_its_targets():
    Path("targeted.onnx").unlink()
    (check,) = onnxport.run("targeted.yaml", static=True).targets
    assert check.target == "tensorrt"


def test_a_zoo_with_target_runtimes_keeps_its_targets(write):
    write(
        "targets.yaml",
        """
        defaults:
          plugin: generic
          options: {model: "net.py:Net", input: "x:1x3x8x8", target-runtimes: opencv}
        models:
          - name: by-default
          - {name: own, options: {target_runtimes: [web]}}
          - {name: overridden, recipe: targeted.yaml, options: {target: web, output: other.onnx}}
          - recipe: targeted.yaml
        """,
    )
    targets = [job.options["target"] for job in zoo.read(Path("targets.yaml")).jobs]
    assert targets == ["opencv", ["web"], "web", ["tensorrt"]]


def test_a_recipe_with_both_names_of_target_loses_neither(cli):
    with Path("targeted.yaml").open("a") as recipe:
        recipe.write("  target: web\n")
    code, _, err = cli("run targeted.yaml")
    assert code == 2 and "line 6" in err and "target_runtimes" in err


def test_a_record_with_target_runtimes_is_read_whole(cli):
    shown = json.loads(cli("inspect targeted.onnx --json")[1])["record"]
    assert_has_every_key(shown, record("targeted.onnx"))
    assert shown["options"]["target_runtimes"] == [shown["targets"][0]["target"]] == ["tensorrt"]


@pytest.mark.parametrize(
    ("name", "more", "exit_code"),
    [("fp16", "--precision fp16", 0), ("rejected", "--with wrong_patch.py", 1)],
)
def test_other_reports_have_every_key(cli, name, more, exit_code):
    assert cli(f"run {MODEL} {more} --report new.json")[0] == exit_code
    new, old = json.loads(Path("new.json").read_text()), released(f"{name}.json")
    assert_has_every_key(new, old)
    if old["failure"]:
        assert [new["failure"][k] for k in ("kind", "stage")] == ["VerificationError", "patch"]
    else:
        assert_has_every_key(record("model.onnx"), record("fp16.onnx"))


@pytest.mark.parametrize(("name", "status"), [("verified", "verified"), ("fp16", "approximation")])
def test_a_file_s_record_is_read_whole(cli, name, status):
    code, out, _ = cli(f"inspect {name}.onnx")
    assert code == 0 and f"{status}, by its own record" in out
    shown = json.loads(cli(f"inspect {name}.onnx --json")[1])["record"]
    assert_has_every_key(shown, record(f"{name}.onnx"))


def test_a_file_is_verified_within_its_recorded_range(cli):
    code, out, _ = cli(f"verify verified.onnx {MODEL} --json")
    height = next(axis for axis in json.loads(out)["axes"] if axis["name"] == "height")
    assert (code, height["min"], height["max"], height["multiple"]) == (0, 4, 32, 2)


def test_an_approximation_is_recognized_and_can_be_timed(cli):
    code, _, err = cli(f"verify fp16.onnx {MODEL}")
    assert code == 1 and "fp16 approximation" in err
    assert cli("bench fp16.onnx verified.onnx --seconds 0 --threads 1")[0] == 0


def test_a_zoo_runs_and_its_results_and_state_have_every_key():
    command = [sys.executable, "-m", "onnxport", "batch", "zoo.yaml", "--json"]
    done = subprocess.run(command, capture_output=True, timeout=300)
    new, old = json.loads(done.stdout), released("batch.json")
    assert done.returncode == 1
    assert_has_every_key(new, old)
    for key in ("name", "status"):
        assert [model[key] for model in new["models"]] == [model[key] for model in old["models"]]
    saved = json.loads(Path(".onnxport/zoo/best-static.json").read_text())
    assert_has_every_key(saved, released("batch_state.json"))


def test_a_batch_s_state_is_honoured():
    (job,) = [job for job in zoo.read(Path("zoo.yaml")).jobs if job.name == "best-static"]
    Path("onnx").mkdir()
    Path("best-static.onnx").rename("onnx/best-static.onnx")
    job.state.parent.mkdir(parents=True)
    saved = released("batch_state.json")
    job.state.write_text(json.dumps(saved))
    assert state.unchanged(job) is None  # its key is a hash of another folder and other versions
    job.state.write_text(json.dumps(saved | {"key": state._key(job)}))
    assert state.unchanged(job).result == saved["outcome"]["result"]
    Path("net.py").write_text("# edited")
    assert state.unchanged(job) is None


def test_a_plugin_for_api_1_exports_and_verifies(cli):
    assert cli(f"verify api1.onnx {API_1}")[0] == 0
    Path("api1.onnx").unlink()
    code, out, _ = cli(f"run {API_1}")
    assert code == 0 and "The checkpoint has" in out
    assert_same_file("api1.onnx")
    assert not {"HardSwish", "HardSigmoid"} & set(operators("api1.onnx"))
    assert metadata("api1.onnx").items() >= {"example": "given", "labels": '["a", "b"]'}.items()
    assert "--example" in cli("run --plugin api1_plugin.py --help")[1]


def test_a_plugin_for_api_1_works_from_python():
    options = {"source": "net.py", "weights": "best.pt"}
    check_plugin("api1_plugin.py", **options)
    assert onnxport.verify("api1.onnx", "api1_plugin.py", **options).verified
    with pytest.raises(onnxport.InputError) as caught:
        onnxport.run("api1_plugin.py", source="net.py")
    assert caught.value.fix == "Pass --checkpoint."
