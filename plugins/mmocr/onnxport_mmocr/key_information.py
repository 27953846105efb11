"""SDMGR, which takes the text boxes of one document and classifies each box and each pair."""

from __future__ import annotations

from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

import onnxport
from onnxport import Axis, Input, Inputs
from onnxport_mmocr import images, legacy, prep_dir
from onnxport_mmocr.building import Built
from onnxport_mmocr.options import Options


class Extractor(images.ImageTask):
    """Runs MMOCR's own head, and hands it tensors where it would compute them from a sample."""

    def __init__(self, built: Built, options: Options) -> None:
        super().__init__(built, options)
        self.has_old_weights = built.is_legacy
        self.takes_old_ids = built.is_legacy or options.prep_dir is not None
        self.model.kie_head.convert_texts = lambda document: document["texts"]
        self.model.kie_head.compute_relations = lambda document: [document["relations"]]

    def forward(
        self,
        relations: Tensor,
        texts: Tensor,
        mask: Tensor | None = None,
        image: Tensor | None = None,
        boxes: Tensor | None = None,
    ) -> dict[str, Tensor]:
        head, ids = self.model.kie_head, texts.long()
        padding = head.dictionary.padding_idx
        is_character = ids > 0 if self.takes_old_ids else ids != padding
        if self.has_old_weights:
            # 0.x counts characters from 1, and row 0 of its embedding is the padding.
            ids = ids * is_character
        elif self.takes_old_ids:
            ids = (ids - 1).masked_fill(~is_character, padding)
        if mask is None:
            lengths = is_character.long().sum(1)
        else:
            # The mask is 1 only at the last character of each text.
            lengths = (mask[:, :, 0].long() * (torch.arange(ids.shape[1]) + 1)).sum(1)
        visual = None if image is None else self.model.extract_feat(self.preprocess(image), [boxes])
        nodes, edges = head(
            visual, {"texts": ([ids.shape[0]], [lengths], ids), "relations": relations}
        )
        return {"nodes": nodes.softmax(-1), "edges": edges.softmax(-1)}


def wrap(built: Built, options: Options) -> onnxport.Model:
    task, head = Extractor(built, options), built.model.kie_head
    count, length = Axis("num_texts", 6), Axis("num_chars", 5)
    characters = [character for character in head.dictionary.dict if len(character) == 1]
    first, padding = (1, -1) if task.takes_old_ids else (0, head.dictionary.padding_idx)
    limits = (min(first, padding), max(first + len(characters) - 1, padding))
    inputs = {
        "relations": Input((count, count, 5)),
        "texts": Input((count, length), "int32", range=limits),
    }
    metadata = {"first_character_id": first, "padding_id": padding, "softmax_inside": True}
    metadata["relation_norm"] = head.relation_norm
    if known := [c for c in characters if ord(c) < legacy.UNKNOWN_CHARACTERS]:
        metadata["dictionary"] = known
    if options.prep_dir:
        inputs["mask"] = Input((count, length, head.node_cls.in_features), range=(0, 1))
    if hasattr(built.model, "backbone"):
        inputs["image"] = images.image_input(
            built, options, 1, *images.spatial_axes(built, options)
        )
        inputs["boxes"] = Input((count, 4), range=(0, 4096))
        metadata |= images.metadata(built, options)
    sampler = partial(
        _random_document, head=head, ids=range(first, first + len(characters)), padding=padding
    )
    reader = prep_dir.reader(options.prep_dir, list(inputs)) if options.prep_dir else None
    return onnxport.Model(
        task,
        outputs={"nodes": {}, "edges": {0: "num_edges"}},
        metadata=metadata,
        measure="top1",
        context=Inputs(inputs, sampler=sampler, read_sample=reader),
    )


def _random_document(
    drawn: dict[str, Any], rng: np.random.Generator, head: Any, ids: range, padding: int
) -> dict[str, Any]:
    """Random boxes on a page, with texts of all lengths, including empty ones."""
    count, longest = drawn["texts"].shape
    lengths = rng.integers(0, longest, (count, 1), endpoint=True)
    lengths[rng.integers(count)] = longest
    characters = rng.integers(ids.start, ids.stop, (count, longest))
    height, width = drawn["image"].shape[2:] if "image" in drawn else (1024, 512)
    # Sorting two random points puts the top left corner of each box first.
    corners = np.sort(rng.random((count, 2, 2)), 1) * (width, height)
    boxes = corners.reshape(-1, 4).astype(np.float32)
    sample = SimpleNamespace(gt_instances=SimpleNamespace(bboxes=torch.from_numpy(boxes)))
    document = {
        "texts": np.where(np.arange(longest) < lengths, characters, padding),
        "relations": type(head).compute_relations(head, [sample])[0].numpy(),
        "boxes": boxes,
    }
    if "mask" in drawn:
        is_last = (np.arange(longest) == lengths - 1)[..., None]
        document["mask"] = np.broadcast_to(is_last, drawn["mask"].shape)
    return {name: values for name, values in document.items() if name in drawn}
