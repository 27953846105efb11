"""What people run without onnxport. `python baselines.py NAME`, in the folder of the subjects."""

import io
import sys

import torch


def old_recipe(model: torch.nn.Module, example: torch.Tensor, dynamo: bool) -> None:
    """Export, onnxoptimizer, onnxsim, and no check."""
    import onnx
    import onnxoptimizer
    import onnxsim

    buffer = io.BytesIO()
    with torch.no_grad():
        torch.onnx.export(model.eval(), (example,), buffer, dynamo=dynamo)
    passes = [
        "extract_constant_to_initializer",
        "eliminate_unused_initializer",
        "fuse_bn_into_conv",
    ]
    optimized = onnxoptimizer.optimize(onnx.load_from_string(buffer.getvalue()), passes)
    onnx.save(onnxsim.simplify(optimized)[0], "baseline.onnx")


def fastreid(exporter: str) -> None:
    from fastreid.config import get_cfg
    from fastreid.modeling import build_model
    from fastreid.utils.checkpoint import Checkpointer

    config = get_cfg()
    config.merge_from_file("r50.yml")
    model = build_model(config)
    Checkpointer(model).load("r50.pth")
    old_recipe(model, torch.randn(1, 3, 256, 128), exporter == "dynamo")


def resnet(width: str) -> None:
    import torchvision

    model = torchvision.models.resnet50(width_per_group=int(width))
    model.load_state_dict(torch.load(f"resnet{width}.pt"))
    old_recipe(model, torch.randn(1, 3, 224, 224), dynamo=False)


def swin() -> None:
    import torchvision

    model = torchvision.models.swin_t().eval()
    model.load_state_dict(torch.load("swin.pt"))
    example, batch = torch.randn(2, 3, 224, 224), {0: torch.export.Dim.AUTO}
    torch.onnx.export(model, (example,), "baseline.onnx", dynamic_shapes=(batch,), verify=True)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
