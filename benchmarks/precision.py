"""Converts trained networks to fp16 and int8, and reports the gate's figures, size and speed."""

import argparse
import json
import pydoc_data.topics
import re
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
import transformers
from onnx import TensorProto, helper, numpy_helper

import onnxport
from onnxport import Axis, Input

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MODELS = {
    "ResNet-18": (
        "--plugin generic --model torchvision.models:resnet18 --weights resnet18.pt "
        "--input images:1x3x224x224 --pixels imagenet --measure top1",
        (224, 224),
    ),
    "ResNet-50": (
        "--plugin generic --model torchvision.models:resnet50 --weights resnet50.pt "
        "--input images:1x3x224x224 --pixels imagenet --measure top1",
        (224, 224),
    ),
    "FastReID R50": ("--plugin fastreid --config-file r50.yml --weights r50.pth", (256, 128)),
}


def command(line: str, folder: Path) -> dict:
    words = [sys.executable, "-m", "onnxport", *line.split(), "--json", "-q"]
    return json.loads(subprocess.run(words, cwd=folder, stdout=subprocess.PIPE).stdout)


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
    if name == "FastReID R50":
        subjects.fastreid_r50(folder)
    else:
        network = name.lower().replace("-", "")
        trained = timm.create_model(f"{network}.a1_in1k", pretrained=True)
        torch.save(trained.state_dict(), folder / f"{network}.pt")
    calibration = subjects.crops(folder / "seen", subjects.CALIBRATION_PHOTOS, 64, size)
    held_out = subjects.crops(folder / "unseen", subjects.HELD_OUT_PHOTOS, 204, size)
    samples = f"--samples {calibration.name} --held-out {held_out.name}"
    command(f"run {line} -o fp32.onnx", folder)
    for precision in ("fp16", "int8"):
        result = command(
            f"run {line} {samples} --precision {precision} -o {precision}.onnx", folder
        )
        if result["failure"]:
            print(f"| {name} | {precision} | {result['failure']['message']} |")
            continue
        found, last = result["approximation"], result["approximation"]["trials"][-1]
        exact, own = command(f"bench fp32.onnx {precision}.onnx --batches 1 --threads 2", folder)[
            "rows"
        ]
        print(
            f"| {name} | {precision} | {last['scores'][0]['measure']} "
            f"{last['scores'][0]['value']:.4f} | {len(last['float_layers'])} of {found['layers']} "
            f"| {own['size_bytes'] / exact['size_bytes']:.2f} "
            f"| {exact['median_ms'] / own['median_ms']:.2f} | {result['seconds']:.0f} s |",
            flush=True,
        )


class SentenceEncoder(torch.nn.Module):
    """MiniLM with the mean pooling that sentence-transformers puts behind it."""

    def __init__(self) -> None:
        super().__init__()
        self.bert = transformers.AutoModel.from_pretrained(MINILM)

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        tokens, weights = self.bert(ids, mask).last_hidden_state, mask[..., None].float()
        mean = (tokens * weights).sum(1) / weights.sum(1).clamp(min=1e-9)
        return torch.nn.functional.normalize(mean)


def write_sentences(folder: Path, count: int) -> None:
    """Sentences of the Python reference, which every installation has."""
    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    sentences = sorted(set(re.findall(r"(?<=\. )[A-Z][a-z ,]{40,140}\.", text)))
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    folder.mkdir()
    for index, sentence in enumerate(np.random.default_rng(0).permutation(sentences)[:count]):
        tokens = tokenizer(str(sentence), return_tensors="np")
        np.savez(folder / f"{index:03}", ids=tokens["input_ids"], mask=tokens["attention_mask"])


def compare_embeddings(folder: Path) -> None:
    write_sentences(folder / "sentences", 200)
    shape = (Axis("batch"), Axis("tokens", 16, max=512))
    inputs = {
        "ids": Input(shape, "int64", range=(0, 30521)),
        "mask": Input(shape, "int64", range=(0, 1)),
    }
    model = onnxport.Model(SentenceEncoder().eval(), measure="cosine")
    for precision in ("fp16", "int8"):
        path, samples = folder / f"{precision}.onnx", folder / "sentences"
        result = onnxport.export(model, inputs, path, precision=precision, samples=samples)
        found = result.approximation
        last, score = found.trials[-1], found.trials[-1].scores[0]
        print(
            f"MiniLM in {precision}: cosine {score.value:.4f}, {score.worst:.4f} at worst, "
            f"{score.same_neighbour:.1%} of {found.held_out_samples} keep their neighbour, "
            f"{len(last.float_layers)} of {found.layers} layers in float32, "
            f"size {last.size_bytes / found.float32_bytes:.2f}, "
            f"compared up to {found.compared_sizes['tokens'][-1]} tokens",
            flush=True,
        )


def main() -> None:
    known = [*MODELS, "MiniLM"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=known, default=known)
    print("| Model | Precision | Gate | Layers in float32 | Size | Speed | Run |")
    for model in parser.parse_args().models:
        with tempfile.TemporaryDirectory() as name:
            if model == "MiniLM":
                compare_embeddings(Path(name))
            else:
                compare(model, Path(name))
    for dtype in (np.float32, np.int8):
        print(f"{dtype.__name__}: {products_per_second(dtype) / 1e9:.0f} billion products a second")


if __name__ == "__main__":
    main()
