"""Saves, edits and exports the folders of tiny transformers models."""

import json
from pathlib import Path

import tiny_transformers as tiny
from transformers_census import SETTINGS

import onnxport
import onnxport_runner

TEXTS = ["Ünïcode, 猫 and an emoji 🙂 in one line", "x", "Two  spaces\tand a tab, then the end."]


def saved(auto_class, model_type, **settings):
    return tiny.save(
        Path(model_type), auto_class, model_type, **SETTINGS.get(model_type, {}) | settings
    )


def exported(model, **options):
    result = onnxport.run("transformers", model=str(model), output="model.onnx", **options)
    assert result.verified and result.answers.checked
    return onnxport_runner.load("model.onnx")


def edit(path, **settings):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | settings))
