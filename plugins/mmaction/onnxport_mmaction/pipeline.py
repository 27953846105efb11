"""What a config's test pipeline feeds the model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

_CROPS = {"CenterCrop": 1, "ThreeCrop": 3, "TenCrop": 10}
_UNCROPPED_SIZE = (224, 224)


@dataclass(frozen=True)
class Clips:
    length: int
    count: int
    crops: int
    height: int
    width: int
    steps: dict[str, dict[str, Any]]
    """The steps of the pipeline, by their type."""
    sampling: dict[str, Any]


def test_pipeline(config: Any) -> list[dict[str, Any]]:
    dataset = (config.get("test_dataloader") or {}).get("dataset")
    if not dataset:  # A 0.x config.
        dataset = config.get("data", {}).get("test")
    # Wrappers such as RepeatDataset hold the dataset that has the pipeline.
    while dataset and "dataset" in dataset:
        dataset = dataset["dataset"]
    named = config.get("test_pipeline") or config.get("val_pipeline") or []
    return list((dataset or {}).get("pipeline") or named)


def clips_of(pipeline: list[dict[str, Any]]) -> Clips:
    steps = {str(step["type"]).rpartition(".")[2]: dict(step) for step in pipeline}
    sampling = next((step for name, step in steps.items() if "Sample" in name), {})
    crop = next((name for name in steps if name in _CROPS), None)
    if crop:
        size = steps[crop]["crop_size"]
    else:
        size = steps.get("Resize", {}).get("scale", _UNCROPPED_SIZE)
    width, height = (size, size) if isinstance(size, int) else size
    if min(width, height) < 0:  # only the short side is given
        width = height = max(width, height)
    return Clips(
        length=sampling.get("clip_len", 1),
        count=sampling.get("num_clips", 1),
        crops=_CROPS.get(crop or "", 1),
        height=int(height),
        width=int(width),
        steps=steps,
        sampling=sampling,
    )
