"""The preprocessing, inferer and post-processing of a bundle, built and fitted to the options."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from monai.inferers import SimpleInferer
from monai.transforms import Compose

import onnxport
from onnxport import InputError
from onnxport_monai import compatibility
from onnxport_monai.options import Options
from onnxport_monai.transforms import name_of, setting

_PREDICTION = "pred"


@dataclass
class Workflow:
    preprocessing: Any = None
    before: list[Any] = field(default_factory=list)
    inferer: Any = field(default_factory=SimpleInferer)
    after: list[Any] = field(default_factory=list)
    """Without those that save, and those for other keys."""
    image_key: str = "image"
    prediction_key: str = _PREDICTION
    unbuilt: dict[str, str] = field(default_factory=dict)
    """The reason for each part that could not be built."""
    is_refitted: bool = False
    """Its windows or its resizing were changed to the file's size."""

    def sources(self, transforms: Sequence[Any]) -> list[str]:
        """A name for each transform that no other has."""
        names = [name_of(transform) for transform in (*self.before, *self.after)]
        everything = [id(transform) for transform in (*self.before, *self.after)]
        return [
            name if names.count(name) == 1 else f"{name}[{everything.index(id(transform))}]"
            for transform in transforms
            for name in [name_of(transform)]
        ]

    @property
    def activation(self) -> str | None:
        found = (t for t in self.after if name_of(t) == "Activationsd")
        kinds = (
            k for t in found for k in ("sigmoid", "softmax") if setting(t, k, self.prediction_key)
        )
        return next(kinds, None)

    @property
    def has_overlapping_masks(self) -> bool:
        """Whether each channel is cut off by itself, so that a voxel may be in several."""
        key = self.prediction_key
        first = next((t for t in self.after if name_of(t) == "AsDiscreted"), None)
        if first is None:
            return self.activation == "sigmoid"
        return not setting(first, "argmax", key) and setting(first, "threshold", key) is not None


def build(parser: Any, options: Options) -> Workflow:
    workflow = Workflow()
    parts = {}
    for name in ("preprocessing", "inferer", "postprocessing"):
        try:
            with compatibility.building(f"The bundle's {name}", options):
                found = _id_of(name, parser.config)
                parts[name] = parser.get_parsed_content(found) if found else None
        except InputError as error:
            workflow.unbuilt[name] = error.message
    workflow.preprocessing = parts.get("preprocessing")
    workflow.inferer = parts.get("inferer") or workflow.inferer
    before, after = _flattened(workflow.preprocessing), _flattened(parts.get("postprocessing"))
    workflow.image_key = _first_key(before, "image")
    workflow.prediction_key = _first_key(after, _PREDICTION)
    workflow.before = [t for t in before if _applies(t, workflow.image_key)]
    workflow.after = [
        t for t in after if _applies(t, workflow.prediction_key) and "Save" not in name_of(t)
    ]
    return workflow


def _id_of(name: str, config: dict[str, Any]) -> str | None:
    """What the evaluator is given counts, under whichever id it stands."""
    evaluator = config.get("evaluator")
    given = evaluator.get(name) if isinstance(evaluator, dict) else None
    if isinstance(given, str) and given.startswith("@"):
        return given[1:]
    return f"evaluator#{name}" if given else name if name in config else None


def fit_to_size(workflow: Workflow, size: Sequence[int]) -> None:
    """A file with fixed axes takes only its own size, whatever the bundle infers on."""
    if hasattr(workflow.inferer, "roi_size"):
        workflow.is_refitted = not _is_same(workflow.inferer.roi_size, size)
        workflow.inferer.roi_size = workflow.inferer.orig_roi_size = tuple(size)
        workflow.inferer.roi_weight_map = None
        return
    resizes = [t for t in workflow.before if name_of(t) == "Resized"]
    for transform in (t for t in resizes[-1:] if t.resizer.size_mode == "all"):
        workflow.is_refitted = not _is_same(transform.resizer.spatial_size, size)
        transform.resizer.spatial_size = tuple(size)


def _is_same(own: Any, size: Sequence[int]) -> bool:
    return list(size) == ([own] * len(size) if isinstance(own, int) else list(own))


def require_fitting_head(workflow: Workflow, options: Options) -> None:
    if options.argmax and workflow.has_overlapping_masks:
        raise InputError(
            "The bundle cuts each channel off by itself, so a voxel may be in several masks, and "
            "--argmax would keep one.",
            "Drop --argmax. With --activation sigmoid the file returns a probability for each.",
        )
    if workflow.before and (options.argmax or hasattr(workflow.inferer, "roi_size")):
        onnxport.notice(
            "The file's steps blend and resample after --activation or --argmax, and the bundle "
            "before. Their masks may differ at the outlines."
        )


def _flattened(transform: Any) -> list[Any]:
    """A lazy Compose resamples once for all its parts, so it is not the same as they are."""
    if type(transform) is Compose and not transform.lazy:
        return [inner for part in transform.transforms for inner in _flattened(part)]
    return [] if transform is None else [transform]


def _first_key(transforms: Sequence[Any], usual: str) -> str:
    keys = [key for transform in transforms for key in getattr(transform, "keys", ())]
    return usual if usual in keys or not keys else keys[0]


def _applies(transform: Any, key: str) -> bool:
    """A transform of the bundle's own may do anything, whichever keys it names."""
    return "." in name_of(transform) or key in getattr(transform, "keys", (key,))
