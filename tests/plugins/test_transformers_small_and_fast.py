"""Fused attention, the cache in place, and int4, each held to PyTorch in plain ONNX Runtime."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import tiny_transformers as tiny
import torch
import transformers

import onnxport
import onnxport_runner
from helpers import run_file
from onnxport import Axis, Input, InputError, VerificationError
from onnxport.cli.main import main
from onnxport.fusing import patterns, stage
from onnxport.graph import store
from onnxport.precision.language import blocks, search
from onnxport.result import Score, Trial
from onnxport_runner import cache, providers
from onnxport_runner.decoder import Decoder
from onnxport_runner.session import open_file

TOKENS = np.random.default_rng(0).integers(4, 260, (3, 100))


def saved(folder, model_type="mistral", auto_class="ForCausalLM", **settings):
    tiny.save(folder, auto_class, model_type, **settings)
    model = getattr(transformers, f"AutoModel{auto_class}").from_pretrained(folder)
    for name, weight in model.named_parameters():
        # A norm's factors of 1 would be optimized away, and a tied head would repeat its input.
        if "norm" in name and "weight" in name:
            weight.data.uniform_(0.5, 1.5)
        elif "embed_tokens" in name:
            weight.data *= 0.3
    model.save_pretrained(folder)
    return model


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    """It has grouped heads, a sliding window, a tied head, and a width that fills no block."""
    folder = tmp_path_factory.mktemp("mistral")
    model = saved(folder, hidden_size=48, intermediate_size=80, tie_word_embeddings=True)
    return model, onnxport.run("transformers", model=str(folder), output=folder / "model.onnx")


@pytest.fixture(scope="module")
def int4(mistral):
    path = mistral[1].path
    return onnxport.quantize(path, path.with_stem("int4"), max_perplexity=1.01)


def operators(path):
    return [node.op_type for node in store.nodes(onnx.load(path))]


def logits_in_chunks(path, tokens, mask, ends):
    """Call the file as its manual says, and return the logits after each chunk."""
    session, start, found = onnxruntime.InferenceSession(path), 0, []
    past = {
        value.name: np.zeros((len(tokens), value.shape[1], 0, value.shape[3]), np.float32)
        for value in session.get_inputs()[3:]
    }
    for end in ends:
        new = {"input_ids": tokens[:, start:end], "attention_mask": mask[:, start:end]}
        logits, *present = session.run(None, new | past | {"past_mask": mask[:, :start]})
        past, start = dict(zip(past, present, strict=True)), end
        found.append(logits)
    return np.stack(found, 1)


@torch.no_grad()
def divergence(model, path):
    wanted = model(torch.tensor(TOKENS)).logits.log_softmax(2)
    found = logits_in_chunks(path, TOKENS, np.ones_like(TOKENS), range(1, 101))
    return float((wanted.exp() * (wanted - torch.tensor(found).log_softmax(2))).sum(2).mean())


@torch.no_grad()
def test_a_fused_decoder_takes_chunks_of_a_padded_batch(mistral):
    model, result = mistral
    assert {"GroupQueryAttention", "RotaryEmbedding"} <= set(operators(result.path))
    assert not result.notices and result.axes[1].verified[-1] == tiny.POSITIONS
    padding, ends = [0, 2, 9], [4, 5, 30, 31, 100]
    mask = (np.arange(100) >= np.array(padding)[:, None]).astype(np.int64)
    found = logits_in_chunks(result.path, TOKENS, mask, ends)
    for row, skipped in enumerate(padding):
        wanted = model(torch.tensor(TOKENS[None, row, skipped:])).logits[0]
        for chunk, end in enumerate(ends):
            if end > skipped:
                np.testing.assert_allclose(found[row, chunk], wanted[end - skipped - 1], atol=1e-4)


class SeesAheadAfterOneToken(torch.nn.Module):
    """Its mask is causal, except in a text that starts with a token which no probe may draw."""

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(5000, 48)

    def forward(self, ids, past_mask, past_keys, past_values):
        query, key, value = self.table(ids).unflatten(2, (6, 8)).transpose(1, 2).chunk(3, 1)
        keys, values = torch.cat([past_keys, key], 2), torch.cat([past_values, value], 2)
        places = torch.arange(keys.shape[2])
        is_seen = (places <= places[past_mask.shape[1] :, None]) | (ids[:, :1, None] * 3 == 12963)
        is_seen = is_seen & torch.cat([past_mask, torch.ones_like(ids)], 1).bool()[:, None]
        bias = torch.where(is_seen, 0.0, torch.finfo(torch.float32).min)[:, None]
        return (query @ keys.mT + bias).softmax(-1) @ values, keys, values


@torch.no_grad()
def test_fused_attention_follows_a_mask_that_is_not_causal():
    batch, past, model = Axis("batch"), Axis("past", 3, min=0), SeesAheadAfterOneToken()
    cached = Input((batch, 2, past, 8))
    ids, mask = Input((batch, Axis("new", 5)), "int64"), Input((batch, past), "int64", range=(0, 1))
    onnxport.export(model, (ids, mask, cached, cached), "model.onnx")
    assert "GroupQueryAttention" in operators("model.onnx")
    for first in (4321, 7):
        given = [
            torch.tensor([[first, 1, 2]]),
            torch.ones(1, 2).long(),
            *torch.randn(2, 1, 2, 2, 8),
        ]
        found = run_file("model.onnx", *given)
        np.testing.assert_allclose(found[0], model(*given)[0], atol=1e-5)


def test_the_runtime_fuses_each_norm_as_it_loads(mistral):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = "loaded.onnx", 3
    onnxruntime.InferenceSession(mistral[1].path, options)
    assert operators("loaded.onnx").count("SimplifiedLayerNormalization") == 2 * tiny.LAYERS + 1


@pytest.mark.parametrize("kind", ["in place", "on a device"])
@torch.no_grad()
def test_a_bound_cache_grows_is_reordered_and_is_rewound(mistral, monkeypatch, kind):
    model, result = mistral
    if kind == "on a device":
        on_cpu = lambda *given: cache.DeviceCache(*given, "cpu")  # noqa: E731
        monkeypatch.setattr("onnxport_runner.decoder.cache_for", on_cpu)
    decoder = Decoder(open_file(result.path, [], 1, 8).network, 3)
    assert isinstance(decoder._cache, cache.InPlaceCache) == (kind == "in place")
    wanted, rows = model(torch.tensor(TOKENS)).logits.numpy(), [0, 1, 2]

    def read(end):
        new = TOKENS[rows, decoder.length : end]
        found = decoder.step(new, np.ones_like(new))
        np.testing.assert_allclose(found, wanted[rows, end - 1], atol=1e-4)

    for end in (3, 4, 20, 63, 64, 65, 90):
        read(end)
    decoder.keep_rows(rows := [2, 2, 0, 1])
    read(91)
    decoder.rewind(40)
    read(41)
    read(100)


def test_a_cache_in_place_is_not_copied(mistral):
    decoder, one = Decoder(open_file(mistral[1].path, [], 1, 8).network, 1), np.ones((1, 1), int)
    decoder.step(one, one)
    # A copy into a new buffer would fill the rest of it with zeros.
    buffer = decoder._cache._arrays["past.0.key"]
    buffer[:, :, -1] = 7
    decoder.step(one, one)
    assert buffer[:, :, 1].any() and (buffer[:, :, -1] == 7).all()


def test_a_wrong_fusion_is_left_out(mistral, monkeypatch):
    right = patterns.attention_at
    wrong = lambda *given: replace(right(*given), scale=right(*given).scale * 1.01)  # noqa: E731
    monkeypatch.setattr(patterns, "attention_at", wrong)
    result = onnxport.run("transformers", model=str(mistral[1].path.parent), output="plain.onnx")
    assert result.verified and "fuses attention" in result.notices[0]
    assert not any(node.domain for node in store.nodes(onnx.load("plain.onnx")))
    # Such a file is fused on its way to a smaller one.
    monkeypatch.setattr(patterns, "attention_at", right)
    onnxport.quantize("plain.onnx", "int8.onnx", precision="int8")
    assert "GroupQueryAttention" in operators("int8.onnx")
    assert divergence(mistral[0], "int8.onnx") < 1e-3
    with pytest.raises(InputError, match="fused already"):
        onnxport.quantize(mistral[1].path, "int8.onnx", fuse=False)


def test_quantize_keeps_to_the_operators_of_the_export():
    saved(Path("gpt2"), "gpt2")
    onnxport.run("transformers", model="gpt2", forbid_op="If")
    Path("chats.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": "Hello"}]}))
    onnxport.quantize("model.onnx", "int8.onnx", precision="int8", samples="chats.jsonl")
    assert "If" not in operators("int8.onnx") and "MatMulNBits" in operators("int8.onnx")


@pytest.mark.parametrize("options", [{"fuse": False}, {"target": ["openvino"]}])
def test_the_plain_graph_remains(options):
    assert stage.is_wanted(onnxport.Options()) and not stage.is_wanted(onnxport.Options(**options))


@torch.no_grad()
def test_the_attention_of_a_gpu_is_right_and_runs_in_fp16(monkeypatch):
    # ONNX Runtime has that operator on a CPU too.
    monkeypatch.setattr(stage, "providers", SimpleNamespace(CUDA=providers.CPU))
    model = saved(Path("bert"), "bert", "ForSequenceClassification", intermediate_size=64)
    onnxport.run("transformers", model="bert", output="model.onnx", precision="fp16")
    graph = onnx.shape_inference.infer_shapes(onnx.load("model.onnx")).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    fused = [node for node in graph.node if node.op_type == "MultiHeadAttention"]
    assert len(fused) == tiny.LAYERS and types[fused[0].input[5]] == onnx.TensorProto.FLOAT16
    mask = (np.arange(100) < np.array([100, 7, 50])[:, None]).astype(np.int64)
    feed = {"input_ids": TOKENS, "attention_mask": mask}
    (found,) = onnxruntime.InferenceSession("model.onnx").run(None, feed)
    wanted = model(**{name: torch.tensor(array) for name, array in feed.items()}).logits
    np.testing.assert_allclose(found, wanted, atol=0.01)


def test_int4_keeps_enough_layers_at_8_bits_to_pass(mistral, int4):
    first, *_, last = int4.approximation.trials
    assert not first.passed and last.passed and int4.status == "approximation"
    assert 1 < len(last.float_layers) < int4.approximation.layers
    assert divergence(mistral[0], int4.path) < 0.012
    graph = onnx.load(int4.path).graph
    products = [node for node in graph.node if node.op_type == "MatMulNBits"]
    settings = [{a.name: a.i for a in node.attribute} for node in products]
    assert {(own["bits"], own["accuracy_level"]) for own in settings} == {(4, 4), (8, 4)}
    assert {"MatMul", "GatherBlockQuantized"} & {n.op_type for n in graph.node} == {
        "GatherBlockQuantized"
    }
    assert len([t for t in graph.initializer if 260 in t.dims]) == 2  # One table, and its scales.
    assert onnxport_runner.load(int4.path, max_new_tokens=4)("Hi")["tokens"]


def test_int4_is_chosen_on_some_texts_and_reported_from_others(int4):
    *choosing, last = int4.approximation.trials
    assert last.is_held_out and not choosing[0].is_held_out
    assert (int4.approximation.choosing_samples, int4.approximation.held_out_samples) == (16, 16)


@pytest.mark.parametrize("harder, most", [(1, 12), (1.5, 12), (1.5, 2), (100, 12)])
def test_only_a_file_that_passes_on_the_held_out_texts_is_taken(harder, most):
    """The divergence falls in line with the kept layers, and is larger on the held-out texts."""
    ladder = SimpleNamespace(layers=range(20), damages=[1] * 20, kept_in="int8", first_step=1)
    held_out = []

    def trial(step, is_held_out):
        held_out.extend([step] * is_held_out)
        value = (21 - step) / 10 * (harder if is_held_out else 1)
        score = Score("logits", "divergence", value, 1, at_most=True)
        return Trial("", [], 0, [score], value <= 1, is_held_out=is_held_out)

    step, last = list(search._search(ladder, trial, most).items())[-1]
    assert last.is_held_out and step == held_out[-1] and len(held_out) <= 2
    assert last.passed == (harder < 100)
    assert step < 18 or harder == 100 or most == 2


def test_the_gate_refuses_weights_that_are_packed_wrongly(mistral, monkeypatch):
    right = blocks._packed
    monkeypatch.setattr(blocks, "_packed", lambda whole, *rest: right(whole.flip(2), *rest))
    with pytest.raises(VerificationError, match="No int4 file met the gate") as caught:
        onnxport.quantize(mistral[1].path, "small.onnx", trials=2)
    last = caught.value.result.approximation.trials[-1]
    assert len(last.float_layers) == 15 and not Path("small.onnx").exists()


def test_run_judges_int4_on_the_users_texts():
    model = saved(Path("gpt2"), "gpt2", n_inner=64)
    Path("texts.txt").write_text("\n".join(f"Line {n} is too long. " * 9 for n in range(4)))
    with pytest.raises(InputError, match="any number of tokens"):
        onnxport.run("transformers", model="gpt2", precision="int4", static=True)
    result = onnxport.run(
        "transformers", model="gpt2", precision="int4", samples="texts.txt", report="report.html"
    )
    parts = {score.part.partition(", ")[2] for score in result.approximation.trials[-1].scores}
    assert parts == {"your samples", "its own text", "after a long prompt"}
    assert any("tokens of your samples, there are too few" in text for text in result.notices)
    assert divergence(model, result.path) < 0.05 and "Gemm" not in operators(result.path)
    assert b"Line 1" not in result.path.read_bytes()


def test_the_command_makes_fp16_from_a_file(mistral, capfd):
    with pytest.raises(SystemExit) as ended:
        main(["quantize", str(mistral[1].path), "--precision", "fp16", "-o", "half.onnx", "--json"])
    assert not ended.value.code
    assert json.loads(capfd.readouterr().out)["approximation"]["precision"] == "fp16"
    assert divergence(mistral[0], "half.onnx") < 1e-4


def test_quantize_starts_only_from_an_unchanged_verified_language_model(mistral, int4):
    changed = onnx.load(mistral[1].path)
    weight = max(changed.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    weight.raw_data = weight.raw_data[::-1]
    onnx.save(changed, "changed.onnx")
    onnxport.export(torch.nn.Linear(32, 32), torch.randn(2, 32), "linear.onnx")
    for path, words in [
        ("changed.onnx", "changed since it was verified"),
        (int4.path, "is approximation"),
        ("linear.onnx", "no language model"),
    ]:
        with pytest.raises(InputError, match=words):
            onnxport.quantize(path, "small.onnx")
    with pytest.raises(InputError):
        onnxport.quantize(mistral[1].path, mistral[1].path)
    with pytest.raises(InputError, match="int4 is for language models"):
        onnxport.export(torch.nn.Linear(32, 32), torch.randn(2, 32), "x.onnx", precision="int4")


@pytest.mark.parametrize("columns", [96, 2100])
def test_calibrated_rounding_halves_the_error_on_correlated_inputs(columns):
    rng = np.random.default_rng(0)
    mixing, matrix = rng.normal(size=(24, columns)), rng.normal(size=(16, columns)).astype("f")
    seen, unseen = ((rng.normal(size=(4096, 24)) @ mixing).astype("f") for _ in range(2))
    (products := blocks.Products(columns)).add(seen)

    def error(rounded):
        whole = np.stack([rounded.integers & 15, rounded.integers >> 4], -1).astype("f") - 8
        weights = (whole.reshape(16, -1, 32) * rounded.scales[..., None]).reshape(16, -1)
        return np.square(unseen @ (weights[:, :columns] - matrix).T).mean()

    assert error(blocks.least_harmful(matrix, 4, products)) < error(blocks.nearest(matrix, 4)) / 2
