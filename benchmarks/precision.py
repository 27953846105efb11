"""Quantizes two trained networks on photographs, and times each file beside its float32 one."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import subjects
import timm
import torch
from onnx import TensorProto, helper, numpy_helper

MODELS = {
    "ResNet-50": (
        "--plugin generic --model torchvision.models:resnet50 --weights resnet50.pt "
        "--input images:1x3x224x224 --pixels imagenet --measure top1",
        (224, 224),
    ),
    "FastReID R50": ("--plugin fastreid --config-file r50.yml --weights r50.pth", (256, 128)),
}


def onnxport(line: str, folder: Path) -> dict:
    command = [sys.executable, "-m", "onnxport", *line.split(), "--json", "-q"]
    return json.loads(subprocess.run(command, cwd=folder, stdout=subprocess.PIPE).stdout)


def products_per_second(dtype: type) -> float:
    """Of one large matrix product on one core: the ceiling for a network in that type."""
    is_float, size = dtype is np.float32, 1024
    values = np.ones((size, size), np.float32 if is_float else np.uint8)
    graph = helper.make_graph(
        [helper.make_node("MatMul" if is_float else "MatMulInteger", ["x", "w"], ["y"])],
        "product",
        [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(values.dtype), None)],
        [
            helper.make_tensor_value_info(
                "y", TensorProto.FLOAT if is_float else TensorProto.INT32, None
            )
        ],
        [numpy_helper.from_array(values.astype(dtype), "w")],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings)
    started = time.perf_counter()
    for _ in range(50):
        session.run(None, {"x": values})
    return 50 * size**3 / (time.perf_counter() - started)


def compare(name: str, folder: Path) -> None:
    line, size = MODELS[name]
    calibration = subjects.crops(folder / f"seen{size[0]}", subjects.CALIBRATION_PHOTOS, 64, size)
    held_out = subjects.crops(folder / f"unseen{size[0]}", subjects.HELD_OUT_PHOTOS, 204, size)
    samples = f"--samples {calibration.name} --held-out {held_out.name}"
    onnxport(f"run {line} -o fp32.onnx", folder)
    for precision in ("fp16", "int8"):
        result = onnxport(
            f"run {line} {samples} --precision {precision} -o {precision}.onnx", folder
        )
        if result["failure"]:
            print(f"| {name} | {precision} | {result['failure']['message']} |")
            continue
        found, last = result["approximation"], result["approximation"]["trials"][-1]
        exact, own = onnxport(f"bench fp32.onnx {precision}.onnx --batches 1 --threads 2", folder)[
            "rows"
        ]
        print(
            f"| {name} | {precision} | {last['scores'][0]['measure']} "
            f"{last['scores'][0]['value']:.4f} | {len(last['float_layers'])} of {found['layers']} "
            f"| {own['size_bytes'] / exact['size_bytes']:.2f} "
            f"| {exact['median_ms'] / own['median_ms']:.2f} | {result['seconds']:.0f} s |",
            flush=True,
        )


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as name:
        trained = timm.create_model("resnet50.a1_in1k", pretrained=True)
        torch.save(trained.state_dict(), Path(name) / "resnet50.pt")
        subjects.fastreid_r50(Path(name))
        print("| Model | Precision | Gate | Layers in float32 | Size | Speed | Run |")
        for model in MODELS:
            compare(model, Path(name))
    for dtype in (np.float32, np.int8):
        print(f"{dtype.__name__}: {products_per_second(dtype) / 1e9:.0f} billion products a second")


if __name__ == "__main__":
    main()
