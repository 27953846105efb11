import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch
import transformers

import onnxport
from helpers import NET_SOURCE, Net, assert_matches, interface, record, run_file
from onnxport import InputError

IMAGES = "images:1x3x32x32"


def run(**options):
    return onnxport.run("generic", **{"input": IMAGES, **options})


def assert_is(model):
    assert_matches("model.onnx", model, torch.randn(3, 3, 32, 32))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '{"classes": 3}'),
        ("a.yaml", "classes: 3"),
        ("a.py", "param_dict = dict(classes=3)"),
    ],
)
def test_arguments_from_a_file(net, write, name, text):
    model = Net(3)
    safetensors.torch.save_file(model.state_dict(), "w.safetensors")
    run(model="net.py:Net", args_file=write(name, text), weights="w.safetensors")
    assert_is(model)


@pytest.mark.parametrize("imports", ["from parts import Net", "from .parts import Net"])
def test_a_file_imports_its_siblings_from_any_directory(net, write, imports):
    write("project/models/parts.py", NET_SOURCE)
    write("project/models/main.py", imports)
    if "." in imports:
        write("project/models/__init__.py", "")
    run(model="project/models/main.py:Net", weights="best.pt")
    assert_is(net)
    assert not {"parts", "models", "main"} & sys.modules.keys()


def test_a_model_pickled_by_its_own_script_needs_no_trust(net, write):
    script = "\nif __name__ == '__main__':\n    m = Net(3); torch.save(m, 'whole.pt')"
    write("train.py", f"{NET_SOURCE}{script}; torch.save(m.state_dict(), 'state.pt')")
    subprocess.run([sys.executable, "train.py"], check=True)
    model = Net(3)
    model.load_state_dict(torch.load("state.pt"))
    for source in ("train.py", "train.py:Net"):
        run(model=source, weights="whole.pt")
        assert_is(model)
    with pytest.raises(InputError, match=r"__main__\.Net"):
        run(weights="whole.pt")


def test_a_pickle_of_torch_layers_needs_no_code():
    model = torch.nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)
    torch.save(model, "whole.pt")
    run(weights="whole.pt", input="src:1x5x8")
    assert_matches("model.onnx", model, torch.randn(3, 5, 8))


@pytest.mark.parametrize("how", ["script", "trace"])
def test_a_torchscript_archive(net, how):
    if how == "script":
        torch.jit._script.script(net).save("model.ts")
    else:
        torch.jit._trace.trace(net, torch.ones(1, 3, 32, 32)).save("model.ts")
    (notice,) = run(weights="model.ts").notices
    assert "model.ts" in notice and "code" in notice
    assert_is(net)


def test_only_a_package_that_is_installed_is_shared_between_jobs(write, monkeypatch):
    import onnxport_generic

    monkeypatch.syspath_prepend(write("my-packages/own_net.py", NET_SOURCE).parent)
    onnxport_generic.import_framework(onnxport_generic.Options(model="own_net:Net"))
    assert "own_net" not in sys.modules


def test_a_pt2_archive_describes_its_own_inputs(net):
    shapes = ({0: torch.export.Dim("n")},)
    program = torch.export.export(net, (torch.ones(2, 3, 32, 32),), dynamic_shapes=shapes)
    torch.export.save(program, "model.pt2")
    onnxport.run("generic", weights="model.pt2")
    assert interface("model.onnx")["images"] == ["batch", 3, 32, 32]
    assert_is(net)


def test_a_factory_that_loads_its_own_weights():
    arguments = ["model_name=resnet18.a1_in1k", "pretrained=true"]
    run(model="timm:create_model", arg=arguments)
    assert record("model.onnx")["weights"] == {"source": "model"}
    assert_is(timm.create_model("resnet18.a1_in1k", pretrained=True))
    with pytest.raises(InputError, match=r"fc\.weight(?s:.*)--random-weights"):
        run(model="timm:create_model", arg=[*arguments, "num_classes=3"])


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"model": "net.py:Net"}, "--random-weights"),
        ({"weights": "best.pt"}, r"best\.pt(?s:.*)--model"),
        ({}, "--model"),
        ({"model": "net.py:Net", "weights": "best.pt", "input": []}, "--input"),
        ({"model": "net.py:Net", "weights": "best.pt", "input": "x:1x4x8x8"}, "rejects"),
        ({"model": "no_such_package:Net"}, "no_such_package"),
    ],
)
def test_what_is_missing_is_named(net, options, says):
    with pytest.raises(InputError, match=says):
        run(**options)


def test_a_transformer_with_token_ids_a_mask_and_a_constant():
    config = transformers.GPT2Config(vocab_size=99, n_positions=40, n_embd=16, n_layer=1, n_head=2)
    model = transformers.GPT2Model(config).eval()
    model.save_pretrained("gpt")
    result = run(
        model="transformers:AutoModel.from_pretrained",
        arg="pretrained_model_name_or_path=gpt",
        input=["input_ids:1x8:int64", "attention_mask:1x8:int64:mask"],
        call_arg="use_cache=False",
        dynamic="1=sequence,1..40",
    )
    assert result.inputs[0].range == (0, 98)
    assert interface("model.onnx")["last_hidden_state"] == ["batch", "sequence", 16]
    ids, mask = (
        torch.randint(99, (3, 21)),
        (torch.arange(21) < torch.tensor([[21], [4], [9]])).long(),
    )
    expected = model(ids, attention_mask=mask).last_hidden_state
    torch.testing.assert_close(torch.from_numpy(run_file("model.onnx", ids, mask)[0]), expected)


TWO_WAYS = """
import torch

class Two(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.table = torch.nn.Embedding(20, width)

    def forward(self, x, ids):
        return x * 2, self.table(ids)
"""


@pytest.mark.parametrize(
    ("keep", "batch"), [("", 1), ("--keep_batch 1", 1), ("--keep_batch 0", "batch")]
)
def test_the_old_converter_s_command_line(cli, write, keep, batch):
    write("two.py", TWO_WAYS)
    write("params.py", "param_dict = {'width': 4}")
    torch.save({"table.weight": torch.randn(20, 4)}, "w.pt")
    code, _, _ = cli(
        "run --plugin generic --model_type pytorch --model_weights_file w.pt "
        "--model_def_file two.py --model_class_name Two --params_file params.py "
        "--input_shape [1,3,8,8]/[1,10] "
        f"--model_input_type float,int64 --output_num 2 --op_set 11 --output two.onnx {keep}"
    )
    assert code == 0
    assert interface("two.onnx") == {
        "input_0": [batch, 3, 8, 8],
        "input_1": [batch, 10],
        "output_0": [batch, 3, 8, 8],
        "output_1": [batch, 10, 4],
    }


def test_the_old_converter_with_a_dotted_class_and_a_whole_model(cli):
    import torchvision

    model = torchvision.models.squeezenet1_1()
    torch.save(model, "whole.pt")
    line = "--model_class_name torchvision.models.squeezenet1_1 --input_shape [1,3,64,64]"
    assert cli(f"run --plugin generic --model_path whole.pt {line}")[0] == 0
    assert Path("model.onnx").exists()
    assert_matches("model.onnx", model, torch.randn(1, 3, 64, 64))
