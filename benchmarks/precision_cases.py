"""The trained networks that the precision benchmark converts, with their samples."""

import itertools
import pydoc_data.topics
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import subjects
import timm
import torch
import transformers
from PIL import Image
from torchvision.datasets import ImageFolder

import onnxport
from onnxport import Axis, Input

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
VIT = "google/vit-base-patch16-224"
IMAGENET = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
CALIBRATION, HELD_OUT = 64, 204
"""The samples that the makers get. The files are judged on further ones."""
MOST_LABELLED = 2000

Feed = dict[str, np.ndarray]


@dataclass
class Case:
    export: Callable[..., onnxport.Result]
    """Takes the output's path, and options."""
    measure: str
    calibration: list[Feed]
    held_out: list[Feed]
    judged: list[Feed]
    """No maker sees these."""
    is_transformer: bool = False
    labels: dict[int, int] = field(default_factory=dict)
    """By the id of each feed that has one, its class."""
    data: Path | None = None
    """The class folders with the images of `calibration` and `held_out`."""


def photographs(folder: Path, judged: int, size: tuple[int, int], mean, std) -> list[list[Feed]]:
    groups = []
    for photos, count in (
        (subjects.CALIBRATION_PHOTOS, CALIBRATION),
        (subjects.HELD_OUT_PHOTOS, HELD_OUT + judged),
    ):
        files = sorted(subjects.crops(folder / str(count), photos, count, size).iterdir())
        pixels = (np.stack([np.asarray(Image.open(file)) for file in files]) - mean) / std
        planes = np.ascontiguousarray(pixels.transpose(0, 3, 1, 2), np.float32)
        groups.append([{"images": image[None]} for image in planes])
    return [groups[0], groups[1][:HELD_OUT], groups[1][HELD_OUT:]]


def resnet(name: str, folder: Path, judged: int) -> Case:
    model = timm.create_model(f"{name}.a1_in1k", pretrained=True).eval()
    export = partial(onnxport.export, model, {"images": Input((Axis("batch"), 3, 224, 224))})
    return Case(export, "top1", *photographs(folder, judged, (224, 224), *map(np.array, IMAGENET)))


def fastreid(folder: Path, judged: int) -> Case:
    subjects.fastreid_r50(folder)
    files = {"config_file": folder / "r50.yml", "weights": folder / "r50.pth"}

    def export(path: Path, **options) -> onnxport.Result:
        return onnxport.run("fastreid", output=path, input_names="images", **files, **options)

    return Case(export, "cosine", *photographs(folder, judged, (256, 128), 0, 1))


class Classifier(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.vit = transformers.AutoModelForImageClassification.from_pretrained(VIT)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.vit(images).logits


def vit(folder: Path, judged: int) -> Case:
    inputs = {"images": Input((Axis("batch"), 3, 224, 224))}
    export = partial(onnxport.export, Classifier().eval(), inputs)
    return Case(
        export, "top1", *photographs(folder, judged, (224, 224), 127.5, 127.5), is_transformer=True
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


def minilm(folder: Path, judged: int) -> Case:
    """On sentences of the Python reference, which every installation has."""
    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    sentences = sorted(set(re.findall(r"(?<=\. )[A-Z][a-z ,]{40,140}\.", text)))
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    chosen = np.random.default_rng(0).permutation(sentences)[: CALIBRATION + HELD_OUT + judged]
    tokens = [tokenizer(str(sentence), return_tensors="np") for sentence in chosen]
    feeds = [{"ids": each["input_ids"], "mask": each["attention_mask"]} for each in tokens]
    shape = (Axis("batch"), Axis("tokens", 16, max=512))
    inputs = {
        "ids": Input(shape, "int64", range=(0, 30521)),
        "mask": Input(shape, "int64", range=(0, 1)),
    }
    export = partial(onnxport.export, SentenceEncoder().eval(), inputs)
    ends = itertools.pairwise([0, CALIBRATION, CALIBRATION + HELD_OUT, None])
    return Case(export, "cosine", *(feeds[start:end] for start, end in ends), is_transformer=True)


def labelled_resnet(name: str, images: Path, folder: Path, judged: int) -> Case:
    """On a folder of each of ImageNet's classes. At most half of the images are for the judge."""
    name = f"{name}.a1_in1k"
    settings = timm.data.resolve_model_data_config(timm.create_model(name))
    found = ImageFolder(images, timm.data.create_transform(**settings))
    order = np.random.default_rng(0).permutation(len(found))
    judged = min(judged, len(order) // 2)
    feeds, labels = [], {}
    for position, number in enumerate(order[: judged + MOST_LABELLED]):
        (planes, label), file = found[number], Path(found.samples[number][0])
        feeds.append({"images": planes[None].numpy()})
        labels[id(feeds[-1])] = label
        if position >= judged:
            (own := folder / "data" / str(label)).mkdir(parents=True, exist_ok=True)
            shutil.copy(file, own)

    def export(path: Path, **options) -> onnxport.Result:
        model = {"model": "timm:create_model", "arg": [f"model_name={name}", "pretrained=true"]}
        return onnxport.run("generic", output=path, input_names="images", **model, **options)

    parts = feeds[judged:][:CALIBRATION], feeds[judged:][CALIBRATION:], feeds[:judged]
    return Case(export, "top1", *parts, labels=labels, data=folder / "data")


CASES: dict[str, Callable[[Path, int], Case]] = {
    "ResNet-50": partial(resnet, "resnet50"),
    "ResNet-18": partial(resnet, "resnet18"),
    "FastReID-R50": fastreid,
    "ViT-B": vit,
    "MiniLM": minilm,
}
LABELLED_CASES: dict[str, Callable[[Path, Path, int], Case]] = {
    "ResNet-50": partial(labelled_resnet, "resnet50"),
    "ResNet-18": partial(labelled_resnet, "resnet18"),
}
