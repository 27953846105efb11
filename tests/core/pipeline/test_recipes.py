import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import onnxport
from helpers import NET_LINE, Net, assert_matches, interface, metadata, record
from onnxport import InputError

CARD = Path(__file__).parents[3] / "examples" / "model_card.py"
RECIPE = """\
format: 1
plugin: generic
options:
  model: net.py:Net
  weights: best.pt
  input: images:1x3x32x32
  opset: 13
  tolerance: 0.001
  arg: {classes: 5}
"""


def test_a_saved_run_gives_the_same_bytes_from_anywhere_and_after_a_move(cli, net, monkeypatch):
    shutil.copy(CARD, "card.py")
    np.save("sample.npy", np.ones((3, 32, 32)))
    more = "--with card.py --licence MIT --samples sample.npy --static -o out/net.onnx"
    assert cli(f"{NET_LINE} {more} --save-recipe recipes/net.yaml")[0] == 0
    saved = yaml.safe_load(Path("recipes/net.yaml").read_text())
    assert (saved["format"], saved["folder"], saved["with"]) == (1, "..", ["card.py"])
    first = Path("out/net.onnx").read_bytes()
    shutil.rmtree("out")
    shutil.copytree(".", moved := Path.cwd().with_name(f"{Path.cwd().name} moved ü"))
    monkeypatch.chdir(moved.parent)
    code, out, _ = cli("run", f"{moved.name}/recipes/net.yaml")
    assert (code, out.splitlines()[0]) == (0, f"Verified {moved.name}/out/net.onnx")
    assert (moved / "out/net.onnx").read_bytes() == first
    assert metadata(moved / "out/net.onnx")["model_license"] == "MIT"
    assert Path.cwd() == moved.parent


def test_flags_override_a_recipe_and_their_paths_start_from_the_working_directory(cli, net, write):
    write("project/r.yaml", RECIPE)
    write("other.py", Path("net.py").read_text())
    torch.save((model := Net(3)).state_dict(), "three.pt")
    line = "--model other.py:Net --model-path three.pt --arg classes=3 --opset 15 -o here.onnx"
    assert cli(f"run --recipe project/r.yaml {line}")[0] == 0
    assert record("here.onnx")["options"]["opset"] == 15
    assert_matches("here.onnx", model, torch.randn(3, 3, 32, 32))


def test_a_saved_run_never_takes_a_file_of_the_same_name_beside_it(cli, net, write):
    write("recipes/net.py", Path("net.py").read_text().replace("relu", "tanh"))
    cli(f"{NET_LINE} --model net:Net --save-recipe recipes/r.yaml")
    Path("link.yaml").symlink_to("recipes/r.yaml")
    Path("model.onnx").unlink()
    assert cli("run link.yaml")[0] == 0
    assert_matches("model.onnx", net, torch.randn(3, 3, 32, 32))


def test_a_recipe_serves_python_and_verify_too(cli, net, write):
    write("r.yaml", RECIPE)
    assert onnxport.run("r.yaml", static=True).inputs[0].shape == [1, 3, 32, 32]
    assert cli("verify model.onnx --recipe r.yaml --static")[0] == 0
    assert cli("run r.yaml -o r.yaml")[0] == 2
    assert Path("r.yaml").read_text() == RECIPE


def test_a_recipe_keeps_the_old_script_s_flags(cli, net):
    line = "run --plugin generic --model_def_file net.py --model_class_name Net --op_set 12"
    cli(f"{line} --model_weights_file best.pt --input_shape [1,3,8,8] --save-recipe a/r.yml")
    first = Path("model.onnx").read_bytes()
    Path("model.onnx").unlink()
    assert cli("run a/r.yml")[0] == 0
    assert Path("model.onnx").read_bytes() == first


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + RECIPE.replace("\n", "\r\n"),
        RECIPE.replace("\n  ", "\n\t"),
        RECIPE.replace("opset: ", "opset:\t"),
        RECIPE.replace("13", '"13"').replace("0.001", "1e-3").replace("format: 1", "format: '1'"),
        RECIPE.replace("{classes: 5}", "[classes=5]").replace("opset", "op-set"),
        RECIPE.replace("format: 1\n", "---\n# ours\n") + "  samples:\n  static: no\n",
        RECIPE.replace("1x3x32x32", "[1, 3, 32, 32]").replace("{classes: 5}", "{classes: '5'}"),
    ],
)
def test_recipes_as_people_save_them(net, text):
    Path("Run.YML").write_bytes(text.encode())
    result = onnxport.run("Run.YML")
    assert (result.opset, result.verification.tolerance) == (13, 0.001)
    assert interface("model.onnx") == {"images": ["batch", 3, 32, 32], "output": ["batch", 5]}


BOMB = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (
            RECIPE.replace("weights", "wieghts"),
            r"r\.yaml, line 5: .* wieghts\.\nDid you mean weights",
        ),
        (RECIPE.replace("plugin", "plugn"), r"line 2: .*\nDid you mean plugin"),
        (RECIPE + "opset: 12", r"line 10: (?s:.*)Flags go under options"),
        (RECIPE + "  opset: 12", "line 10: opset is given twice"),
        (RECIPE.replace("format: 1", "format: 2"), "newer onnxport"),
        (RECIPE.replace("  opset", "\topset"), r"line 7 (?s:.*)not tabs"),
        ("plugin: generic\noptions: [a]", "line 2: options must hold"),
        ("options: {}", "names no plugin"),
        ("models: []", "onnxport batch"),
        ("plugin: !!python/object/apply:os.getcwd []", "not valid YAML"),
        pytest.param("a: " + "[" * 5000, "nested more than 64", id="deep"),
        pytest.param(BOMB, "expands to more than", id="aliases"),
        pytest.param("#" * 2**23 + "\n", "larger than 8 MB", id="large"),
        ("a: &a [*a]", "alias inside"),
        (RECIPE + "folder: nowhere", "line 10: .*nowhere is no folder"),
        (RECIPE + '  output: "a\\0b"', "null character"),
        (RECIPE + "  static: !!bool x", "cannot be parsed"),
    ],
)
def test_a_faulty_recipe_is_refused_with_its_line(text, says):
    Path("r.yaml").write_text(text)
    with pytest.raises(InputError, match=says):
        onnxport.run("r.yaml")
