"""Translates 0.x configs and checkpoints onto the 1.x stack."""

from __future__ import annotations

import string
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import onnxport
from onnxport import InputError
from onnxport_mmocr import legacy_pipeline
from onnxport_mmocr.workarounds import MMOCR

UNKNOWN_CHARACTERS = 0xF0000
"""Private-use characters stand in for a dictionary that is not at hand."""
_CHARACTERS = {
    "DICT36": string.digits + string.ascii_lowercase,
    "DICT37": string.digits + string.ascii_lowercase + " ",
}
_MOVED_TO_POSTPROCESSOR = ("text_repr_type", "alpha", "beta", "score_thr", "num_reconstr_points")
_KEPT_IN_HEAD = ("type", "in_channels", "with_bias", "out_channels")
_ONLY_FOR_TRAINING = {"loss", "init_cfg", "train_cfg", "test_cfg", "decoding_type"}
_DEFAULT_POSTPROCESSORS: dict[str, dict[str, Any]] = {
    "DB": {"text_repr_type": "quad"},
    "FCE": {"num_reconstr_points": 50, "alpha": 1.0, "beta": 2.0, "score_thr": 0.3},
    "TextSnake": {},
}
_NEW_IN_1_X = ("ASTER", "SVTR")
_DETECTORS = {"DBNet": "DB", "FCENet": "FCE", "TextSnake": "TextSnake"}


def is_legacy(config: Any) -> bool:
    return bool({"bbox_head", "label_convertor"} & config.model.keys())


def translate(config: Any, pipeline: list[dict[str, Any]], folder: Path) -> None:
    """Edits `config`. Where 1.x needs a dictionary file, one is written into `folder`."""
    model = config.model
    for key in ("train_cfg", "test_cfg", "pretrained", "show_score", "class_list", "openset"):
        model.pop(key, None)
    if model.type == "SDMGR":
        _key_information(model, config.get("data", {}).get("test", {}), folder)
    elif model.type in _DETECTORS:
        _detector(model)
    elif model.type == "CRNNNet" and not model.get("preprocessor"):
        _crnn(model, folder)
    else:
        raise InputError(
            f"The 0.x model {model.type} cannot be translated: its layers differ in 1.x.",
            "Use a 1.x config with its own checkpoint. From 0.x, the plugin takes SDMGR, CRNNNet, "
            f"{', '.join(_DETECTORS)}.",
        )
    model.data_preprocessor = legacy_pipeline.preprocessor(pipeline)


def _key_information(model: Any, dataset: dict[str, Any], folder: Path) -> None:
    model.kie_head = model.pop("bbox_head")
    head = model.kie_head
    head.pop("loss", None)
    head.relation_norm = dataset.get("norm", 10.0)
    count = head.pop("num_chars", 92) - 1
    path = Path(dataset.get("dict_file", ""))
    is_wildreceipt = count == 91 and any("wildreceipt" in part for part in path.parts)
    if is_wildreceipt and not path.is_file():
        path = MMOCR.folder / ".mim/dicts/sdmgr_dict.txt"
    characters = path.read_text("utf-8").splitlines() if path.is_file() else []
    placeholders = (chr(UNKNOWN_CHARACTERS + index) for index in range(len(characters), count))
    written = _write_dictionary([*characters, *placeholders][:count], folder)
    model.dictionary = {"type": "Dictionary", "dict_file": str(written), "with_padding": True}
    extractor = model.pop("extractor", None)
    if model.pop("visual_modality", False):
        model.roi_extractor = extractor or {
            "type": "mmdet.SingleRoIExtractor",
            "roi_layer": {"type": "RoIAlign", "output_size": 7},
            "featmap_strides": [1],
        }
    else:
        model.backbone = model.neck = None


def _detector(model: Any) -> None:
    prefix = _DETECTORS[model.type]
    head = dict(model.pop("bbox_head"))
    postprocessor = dict(head.pop("postprocessor", None) or _DEFAULT_POSTPROCESSORS[prefix])
    postprocessor.setdefault("type", f"{prefix}Postprocessor")
    postprocessor |= {key: head.pop(key) for key in _MOVED_TO_POSTPROCESSOR if key in head}
    kept = {key: head.pop(key) for key in _KEPT_IN_HEAD if key in head}
    if prefix == "FCE":
        kept["fourier_degree"] = postprocessor["fourier_degree"] = head.pop("fourier_degree", 5)
        postprocessor |= {"scales": head.pop("scales"), "nms_thr": head.pop("nms_thr", 0.1)}
    if head.get("downsample_ratio") == 1:
        del head["downsample_ratio"]
    if others := sorted(head.keys() - _ONLY_FOR_TRAINING):
        raise InputError(
            f"The 0.x setting model.bbox_head.{others[0]} has no place in 1.x.",
            "If inference does not need it, remove it from the config.",
        )
    model.det_head = {**kept, "postprocessor": postprocessor}


def _crnn(model: Any, folder: Path) -> None:
    convertor = model.pop("label_convertor")
    path = convertor.get("dict_file")
    characters = convertor.get("dict_list") or _CHARACTERS.get(convertor.get("dict_type"))
    if not path and not characters:
        raise InputError(
            f"The 0.x dictionary {convertor.get('dict_type', 'DICT90')} cannot be translated.",
            "Give its characters with --cfg-options model.label_convertor.dict_file=FILE",
        )
    model.type = "CRNN"
    for key in ("loss", "max_seq_len"):
        model.pop(key, None)
    if model.backbone.type == "VeryDeepVgg":
        model.backbone.type = "MiniVGG"
    model.decoder.postprocessor = {"type": "CTCPostProcessor"}
    model.decoder.dictionary = {
        "type": "Dictionary",
        "dict_file": path or str(_write_dictionary(characters, folder)),
        "with_padding": True,
        "with_unknown": convertor.get("with_unknown", True),
    }


def _write_dictionary(characters: Any, folder: Path) -> Path:
    path = folder / "dictionary.txt"
    path.write_text("\n".join(characters), "utf-8")
    return path


def has_old_weights(
    checkpoint: Any, state: dict[str, Tensor], model: Any, is_old_config: bool, told: str | None
) -> bool:
    """Whether MMOCR 0.x wrote the checkpoint. `told` is the user's `--weights-version`."""
    found = _version_of(checkpoint, state)
    if found and told and found != told:
        raise InputError(
            f"The checkpoint shows that MMOCR {found} wrote it.", "Drop --weights-version."
        )
    if version := found or told:
        return version == "0.x"
    if is_old_config:
        onnxport.notice("The checkpoint names no version, and only 0.x can train this config.")
    elif type(model).__name__ not in _NEW_IN_1_X:
        raise InputError(
            "The checkpoint does not say which MMOCR wrote it. 0.x and 1.x have the same keys "
            "here, and number the characters differently.",
            "Pass --weights-version 0.x or --weights-version 1.x",
        )
    return is_old_config


def _version_of(checkpoint: Any, state: dict[str, Tensor]) -> str | None:
    prefixes = {name.partition(".")[0] for name in state}
    if prefixes & {"bbox_head", "det_head", "kie_head"}:
        return "0.x" if "bbox_head" in prefixes else "1.x"
    meta = checkpoint.get("meta") if isinstance(checkpoint, dict) else None
    keys = set(meta) if isinstance(meta, dict) else set()
    if "mmengine_version" in keys:
        return "1.x"
    # The script with which 0.x publishes a model leaves only CLASSES in its meta.
    return "0.x" if keys & {"mmcv_version", "mmocr_version", "CLASSES"} else None


def translate_weights(state: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
    if hasattr(model, "decoder"):
        if type(model.decoder).__name__ != "CRNNDecoder":
            raise InputError(
                f"0.x weights cannot be translated for {type(model).__name__}.",
                "Its characters are in another order there. Use a 1.x checkpoint.",
            )
        return _with_blank_moved(state, model)
    head = "kie_head." if hasattr(model, "kie_head") else "det_head."
    # 0.x built SDMGR's backbone even where it had no use for it.
    unused = () if hasattr(model, "backbone") else ("backbone.", "neck.")
    if count := sum(name.startswith(unused) for name in state):
        onnxport.notice(
            f"The checkpoint's {count} keys of a backbone that is never run were left out."
        )
    return {
        name.replace("bbox_head.", head): tensor
        for name, tensor in state.items()
        if not name.startswith(unused)
    }


def _with_blank_moved(state: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
    """CTC's blank is class 0 in 0.x, and follows the characters in 1.x."""
    dictionary = model.decoder.dictionary
    order = list(range(1, dictionary.num_classes))
    order.insert(dictionary.padding_idx, 0)
    # The decoder's last two tensors are the weight and the bias of its classifier.
    last = [name for name in model.state_dict() if name.startswith("decoder.")][-2:]
    return {
        name: tensor[torch.tensor(order)] if name in last and len(tensor) == len(order) else tensor
        for name, tensor in state.items()
    }
