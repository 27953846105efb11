"""Models that were written for a GPU export on a machine that has none."""

import copy

import pytest
import torch
from torch import nn

from helpers import Lambda, Net, assert_matches, export, run_file
from onnxport import InputError

OFFSETS = torch.arange(5.0)
ON_A_GPU = {
    "cuda()": lambda y: y.cuda() + torch.arange(5.0).cuda(0),
    "to(device)": lambda y: y.to(torch.device("cuda:1")) + OFFSETS.to("cuda", non_blocking=True),
    "a keyword": lambda y: y + torch.arange(5.0, device="cuda"),
    "get_device": lambda y: y + OFFSETS.to(y.get_device()),
    "a type": lambda y: y.type(torch.cuda.FloatTensor) + torch.cuda.FloatTensor([0, 1, 2, 3, 4]),
    "isinstance": lambda y: y if isinstance(y, torch.cuda.FloatTensor) else y + OFFSETS,
    "current_device": lambda y: y + OFFSETS.to(torch.cuda.current_device()),
}


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_a_forward_that_names_a_gpu(exporter):
    net, tensor_type = Net().eval(), torch.cuda.FloatTensor

    def in_every_way(x):
        y = net(x)
        return {name: way(y) for name, way in ON_A_GPU.items()}

    export(Lambda(in_every_way, net=net), exporter=exporter)
    on_the_cpu = Lambda(lambda x: [net(x) + OFFSETS] * len(ON_A_GPU))
    assert_matches("model.onnx", on_the_cpu, torch.randn(3, 3, 16, 16))
    assert torch.cuda.FloatTensor is tensor_type


def test_a_constructor_that_names_a_gpu(cli, write):
    source = """
        import torch

        class Centred(torch.nn.Linear):
            def __init__(self):
                super().__init__(4, 2, device="cuda")
                self.device, self.mean = torch.device("cuda"), torch.ones(4).cuda()
                self.to(self.device)

            def forward(self, x):
                return super().forward(x.to(self.device) - self.mean)
        """
    write("net.py", source)
    torch.save((layer := nn.Linear(4, 2)).state_dict(), "w.pt")
    assert cli("run --plugin generic --model net.py:Centred --weights w.pt --input x:1x4")[0] == 0
    assert_matches("model.onnx", Lambda(lambda x: layer(x - 1)), torch.randn(3, 4))


def test_a_constructor_that_loads_onto_a_gpu(cli, write):
    source = """
        import torch

        class Loaded(torch.nn.Linear):
            def __init__(self):
                super().__init__(4, 2)
                self.load_state_dict(torch.load("w.pt", map_location="cuda"))

            def forward(self, x):
                with torch.cuda.device(0):
                    return super().forward(x)
        """
    write("net.py", source)
    torch.save((layer := nn.Linear(4, 2)).state_dict(), "w.pt")
    assert cli("run --plugin generic --model net.py:Loaded --input x:1x4")[0] == 0
    assert_matches("model.onnx", layer, torch.randn(3, 4))


def insists(x):
    assert x.is_cuda
    return x


@pytest.mark.parametrize(("first", "says"), [(insists, "needs a GPU"), (torch.Tensor.half, "half")])
def test_what_cannot_run_on_a_cpu_in_float32_is_not_blamed_on_the_inputs(first, says):
    net = Net().eval()
    with pytest.raises(InputError, match=says):
        export(Lambda(lambda x: net(first(x)), net=net))


def test_a_bfloat16_model_becomes_float32_and_stays_the_caller_s():
    model, x = Net().eval().bfloat16(), torch.randn(3, 3, 16, 16)
    export(model, x[:1].bfloat16())
    assert model.conv.weight.dtype == torch.bfloat16
    assert run_file("model.onnx", x)[0].dtype == "float32"
    assert_matches("model.onnx", copy.deepcopy(model).float(), x)
