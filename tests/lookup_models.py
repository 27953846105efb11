"""ONNX files with steps whose answers a test can work out by itself, made without an export."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["?", *"abcdefghijklmno"]


def saved(name, signature, body, table, steps=()):
    """Write a graph in ONNX's text form, which may use the weights `table`."""
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 17]> lookup {signature} {{ {body} }}'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(table), "table"))
    if steps:
        text = json.dumps({"format": 1, "steps": list(steps)})
        onnx.helper.set_model_props(model, {"onnxport_steps": text})
    Path(name).parent.mkdir(exist_ok=True)
    onnx.save(model, name)
    return name


def tokenizer():
    made = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "?"))
    made.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return made.to_str()


def for_texts(name, table, *steps, is_pooled=True):
    """Each word gives its row of the table. Pooled, a text gives the mean of those."""
    width = np.shape(table)[1]
    last = "ReduceMean<axes=[1], keepdims=0>" if is_pooled else "Identity"
    shape = f"batch, {width}" if is_pooled else f"batch, tokens, {width}"
    reading = [{"kind": "read_text"}, {"kind": "tokenize", "tokenizer": tokenizer()}]
    return saved(
        name,
        f"(int64[batch, tokens] input_ids) => (float[{shape}] scores)",
        f"rows = Gather(table, input_ids) scores = {last}(rows)",
        table,
        [*reading, *steps],
    )


def for_images(name, table, labels=()):
    """The scores are the image's mean colour times the table."""
    steps = [{"kind": "decode_image"}, {"kind": "move_axis", "axis": -1, "to": 1}, {"kind": "run"}]
    return saved(
        name,
        f"(float[batch, 3, 8, 8] images) => (float[batch, {np.shape(table)[1]}] scores)",
        "color = ReduceMean<axes=[2, 3], keepdims=0>(images) scores = MatMul(color, table)",
        table,
        [*steps, {"kind": "classify", "labels": list(labels)}],
    )


def random_texts(count, seed=0):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(WORDS[1:], rng.integers(2, 9))) for _ in range(count)]


def random_table(width, seed=0):
    return np.random.default_rng(seed).standard_normal((len(WORDS), width), np.float32)


def rows_of(table, text):
    return table[[WORDS.index(word) for word in text.split()]]


def evaluated(cli, line):
    """Return the JSON of `onnxport eval`, which must succeed and say nothing else."""
    code, out, err = cli(f"eval {line} --json --threads 1")
    assert (code, err) == (0, ""), err
    return json.loads(out)
