"""The tasks that generate. The runner's tokens are held to those of `generate()`."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import skimage.data
import soundfile
import tiny_transformers as tiny
import torch
import transformers
from PIL import Image
from transformers_census import SETTINGS

import onnxport
import onnxport_runner
from helpers import interface, run_file
from onnxport import ExportError, VerificationError
from onnxport_runner import BadFile, BadModel
from onnxport_runner.cli import main as predict_command
from onnxport_transformers import decoders

PROMPTS = ["Once upon a time, far away", "Hi", "Zürich → 東京"]


def saved(auto_class, model_type, **generation):
    folder = tiny.save(Path(model_type), auto_class, model_type, **SETTINGS.get(model_type, {}))
    model = getattr(transformers, f"AutoModel{auto_class}").from_pretrained(folder)
    vars(model.generation_config).update(generation)
    model.generation_config._from_model_config = False
    model.generation_config.save_pretrained(folder)
    return model


def exported(folder, output="model.onnx", **options):
    result = onnxport.run("transformers", model=str(folder), output=output, **options)
    assert result.verified and result.answers.tokens >= 48 and not result.answers.caveats
    return result


def ids_of(text):
    return tiny.tokenizer()(text, return_tensors="pt")


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    """Its window of 16 tokens slides within each of these tests."""
    folder = tiny.save(tmp_path_factory.mktemp("mistral"), "ForCausalLM", "mistral")
    return transformers.AutoModelForCausalLM.from_pretrained(folder), exported(
        folder, folder / "model.onnx"
    ).path


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    folder = tiny.save(tmp_path_factory.mktemp("t5"), "ForSeq2SeqLM", "t5")
    return folder, exported(folder, tmp_path_factory.mktemp("sets") / "t5").path


def test_a_continuation_is_generate_s_up_to_the_model_s_limit(mistral):
    model, path = mistral
    predict = onnxport_runner.load(path, max_new_tokens=500)
    for prompt in PROMPTS:
        given = ids_of(prompt)
        wanted = model.generate(**given, max_length=tiny.POSITIONS)[0, given.input_ids.shape[1] :]
        assert predict(prompt)["tokens"] == wanted.tolist()
    with pytest.raises(BadFile, match="128"):
        predict("a" * 200)
    with pytest.raises(BadFile, match="no room"):
        predict("a" * 126)


def test_an_answer_says_why_it_ended(mistral, capsys):
    _, path = mistral
    assert predict_command([str(path), "--text", "Hi", "--max-new-tokens", "3", "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out).items() >= {"finish_reason": "length", "truncated": False}.items()
    assert "3 new tokens" in err and "--max-new-tokens" in err
    full = onnxport_runner.load(path)("a" * 124)
    assert full["finish_reason"] == "length" and "Shorten the prompt" in full["notes"][0]


def test_the_file_alone_decodes_a_left_padded_batch(mistral):
    """This loop shares no code with the runner's."""
    model, path = mistral
    batch = tiny.tokenizer(padding_side="left")(PROMPTS, padding=True, return_tensors="pt")
    wanted = model.generate(**batch, max_new_tokens=30, eos_token_id=None)[:, -30:]
    tokens, mask = batch.input_ids.numpy(), batch.attention_mask.numpy()
    shapes = [shape for name, shape in interface(path).items() if name.startswith("past.")]
    past = [np.zeros((3, heads, 0, width), np.float32) for _, heads, _, width in shapes]
    seen = mask[:, :0]
    for expected in wanted.T.tolist():
        logits, *past = run_file(path, tokens, mask, seen, *past)
        seen, tokens, mask = np.hstack([seen, mask]), logits.argmax(1)[:, None], mask[:, -1:]
        assert tokens.ravel().tolist() == expected


def test_the_generation_config_is_followed_or_named():
    config = {"num_beams": 2, "repetition_penalty": 1.3, "forced_eos_token_id": tiny.END}
    config |= {"min_length": 30, "max_length": 30, "renormalize_logits": True}
    first = saved("ForCausalLM", "gpt2", **config).generate(**ids_of("Hi"))[0, 4:].tolist()
    config |= {"suppress_tokens": first[:1], "stop_strings": ["the end"]}
    first = saved("ForCausalLM", "gpt2", **config | {"stop_strings": None}).generate(**ids_of("Hi"))
    config["bad_words_ids"] = [first[0, 5:7].tolist()]
    model = saved("ForCausalLM", "gpt2", **config, encoder_repetition_penalty=1.5)
    assert exported("gpt2").notices == [
        "The runner does not follow the generation config's encoder_repetition_penalty."
    ]
    with pytest.warns(UserWarning, match="encoder_repetition_penalty"):
        predict = onnxport_runner.load("model.onnx")
    keywords = {"encoder_repetition_penalty": 1.0, "tokenizer": tiny.tokenizer()}
    answer, wanted = predict("Hi"), model.generate(**ids_of("Hi"), **keywords)[0, 4:].tolist()
    assert answer["tokens"] == wanted != first[0, 4:].tolist() and wanted[-1] == tiny.END
    assert len(wanted) == 26 and answer["finish_reason"] == "length"
    with pytest.raises(BadFile, match="--max-new-tokens"):
        predict("a" * 30)
    assert len(predict.adjusted(max_new_tokens=9, min_new_tokens=9)("a" * 30)["tokens"]) == 9


def test_a_stop_token_at_the_last_place_is_a_stop():
    first = saved("ForCausalLM", "gpt2").generate(**ids_of("Hi"), max_new_tokens=1)[0, -1].item()
    saved("ForCausalLM", "gpt2", eos_token_id=first)
    path = exported("gpt2").path
    for limit in (1, 9):
        answer = onnxport_runner.load(path, max_new_tokens=limit)("Hi")
        assert (answer["tokens"], answer["finish_reason"]) == ([first], "stop")
        assert "notes" not in answer


def test_a_forced_first_token_follows_a_prompt_of_one_token():
    banned = {"begin_suppress_tokens": list(range(4, 200)), "max_new_tokens": 9}
    model = saved("ForCausalLM", "gpt2", forced_bos_token_id=77, **banned)
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.post_processor = None
    tokenizer.save_pretrained("gpt2")
    predict = onnxport_runner.load(exported("gpt2").path)
    for prompt in ("a", "hello"):
        wanted = model.generate(**tokenizer(prompt, return_tensors="pt"))[0, len(prompt) :]
        assert predict(prompt)["tokens"] == wanted.tolist()
    assert predict("a")["tokens"][0] == 77


def test_a_text_that_outgrows_the_short_positions_is_read_again():
    short = {"original_max_position_embeddings": 110}
    factors = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0, 5, 9, 20]}
    rope = {"rope_parameters": factors | short | {"rope_theta": 1e4}, "sliding_window": None}
    folder = tiny.save(Path("phi3"), "ForCausalLM", "phi3", **short, **rope)
    prompt = ids_of("abc defg" * 13)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    predict = onnxport_runner.load(exported(folder).path, max_new_tokens=20)
    wanted = model.generate(**prompt, max_new_tokens=20)[0, 106:].tolist()
    assert predict("abc defg" * 13)["tokens"] == wanted and len(wanted) > 10


@pytest.fixture
def without_positions(monkeypatch):
    """The file is right about such a module, and so is each prompt alone."""
    takes = decoders._takes
    monkeypatch.setattr(
        decoders, "_takes", lambda m, name: name != "position_ids" and takes(m, name)
    )


def test_a_decoder_that_counts_padding_as_positions_is_refused(without_positions, write):
    saved("ForCausalLM", "gpt2")
    write("even.txt", "one\ntwo\nsix")
    with pytest.raises(VerificationError, match=r"--dynamic batch,1\.\.1"):
        exported("gpt2", samples="even.txt")
    result = onnxport.run("transformers", model="gpt2", output="alone.onnx", dynamic=["batch,1..1"])
    (caveat,) = result.answers.caveats
    assert "padded" in caveat


def test_tokens_are_compared_where_the_tokenizer_cannot_travel(request):
    tiny.save(Path("gpt2"), "ForCausalLM", "gpt2", vocab_size=384)
    Path("gpt2/tokenizer.json").unlink()
    transformers.ByT5Tokenizer().save_pretrained("gpt2")
    answers = onnxport.run("transformers", model="gpt2", output="model.onnx").answers
    assert answers.tokens == 72 and "72" in answers.not_checked
    request.getfixturevalue("without_positions")
    with pytest.raises(VerificationError, match=r"--dynamic batch,1\.\.1"):
        exported("gpt2")


def test_mamba_generates_with_its_state():
    model, ids = saved("ForCausalLM", "mamba"), ids_of(PROMPTS[0])
    result = onnxport.run("transformers", model="mamba", output="model.onnx")
    assert result.verified and result.answers.tokens >= 48
    wanted = model.generate(**ids, max_new_tokens=60, do_sample=False)[0, ids.input_ids.shape[1] :]
    assert (
        onnxport_runner.load("model.onnx", max_new_tokens=60)(PROMPTS[0])["tokens"]
        == wanted.tolist()
    )
    # A prompt may come in pieces, which the library's own cache gets wrong.
    state = [np.zeros((1, *info.shape[1:]), np.float32) for info in result.inputs[2:]]
    for piece in ids.input_ids.chunk(3, 1):
        logits, *state = run_file("model.onnx", piece, torch.ones_like(piece), *state)
    np.testing.assert_allclose(logits, model(**ids).logits[:, -1].detach(), atol=1e-4)


def test_a_model_with_both_kinds_of_state_is_refused():
    saved("ForCausalLM", "falcon_h1")
    with pytest.raises(ExportError, match="cache"):
        exported("falcon_h1")


def test_an_encoder_and_a_decoder_answer_as_generate_does(t5):
    folder, path = t5
    model, predict = (
        transformers.AutoModelForSeq2SeqLM.from_pretrained(folder),
        onnxport_runner.load(path, max_new_tokens=60),
    )
    for prompt in (*PROMPTS, "long " * 60):
        wanted = model.generate(**ids_of(prompt), max_new_tokens=60)[0, 1:]
        answer = predict(prompt)
        assert answer["tokens"] == wanted.tolist()
        assert answer["text"] == tiny.tokenizer().decode(wanted, skip_special_tokens=True)
    beams = {"num_beams": 3, "no_repeat_ngram_size": 2, "max_new_tokens": 20}
    wanted = model.generate(**ids_of(PROMPTS[0]), **beams)[0, 1:].tolist()
    assert predict.adjusted(**beams)(PROMPTS[0])["tokens"] == wanted
    # Only a config can set this one.
    step = replace(predict._pipeline.inference, encoder_no_repeat_ngram_size=1, max_new_tokens=20)
    echo = predict(PROMPTS[0])["text"].replace("\ufffd", "") + "abc"
    wanted = model.generate(**ids_of(echo), encoder_no_repeat_ngram_size=1, max_new_tokens=20)
    assert (
        predict._pipeline.calling(step)(echo, predict._network)["tokens"] == wanted[0, 1:].tolist()
    )
    with pytest.raises(BadModel, match="encoder"):
        onnxport_runner.load(path / "decoder.onnx")


def test_a_set_is_verified_again_and_a_wrong_part_is_named(t5):
    folder, path = t5
    assert onnxport.verify(path, "transformers", model=str(folder)).answers.checked
    decoder = onnx.load(shutil.copytree(path, Path("changed")) / "decoder.onnx")
    weight = next(tensor for tensor in decoder.graph.initializer if len(tensor.dims) == 2)
    weight.raw_data = (onnx.numpy_helper.to_array(weight) * np.float32(1.01)).tobytes()
    onnx.save(decoder, "changed/decoder.onnx")
    with pytest.raises(VerificationError, match="part decoder"):
        onnxport.verify("changed", "transformers", model=str(folder))


def test_whisper_picks_its_language_and_makes_the_cross_attention_once():
    special = {"lang_to_id": {"<|en|>": 250, "<|de|>": 251}, "task_to_id": {"transcribe": 252}}
    special |= {"no_timestamps_token_id": 259, "is_multilingual": True, "task": "transcribe"}
    model = saved("ForSpeechSeq2Seq", "whisper", **special, max_new_tokens=40)
    exported("whisper", "parts")
    assert json.loads(Path("parts/parts.json").read_text())["parts"] == ["encoder", "decoder"]
    nodes = {
        part: " ".join(n.name for n in onnx.load(f"parts/{part}.onnx").graph.node)
        for part in ("encoder", "decoder")
    }
    assert "encoder_attn/k_proj" in nodes["encoder"] and "embed_tokens" not in nodes["encoder"]
    assert "encoder_attn/k_proj" not in nodes["decoder"]

    sound, predict = np.sin(np.arange(30_000) ** 1.3 / 50) / 2, onnxport_runner.load("parts")
    soundfile.write("sound.wav", sound, 16000, "FLOAT")
    extractor = transformers.AutoFeatureExtractor.from_pretrained("whisper")
    features = extractor(sound, sampling_rate=16000, return_tensors="pt")
    wanted = model.generate(**features, return_dict_in_generate=True).sequences[0, 4:].tolist()
    assert predict("sound.wav")["tokens"] == wanted
    with pytest.raises(BadFile, match=r"3\.8 s.* 3 s"):
        predict(np.tile(sound, 2))
    for wrong in (np.stack([sound, sound]), (sound * 32767).astype(np.int16)):
        with pytest.raises(BadFile, match="-1 to 1"):
            predict(wrong)


def test_an_image_is_read_as_generate_reads_it():
    model = saved("ForImageTextToText", "vision-encoder-decoder", max_new_tokens=30)
    exported("vision-encoder-decoder", "parts")
    image = Image.fromarray(skimage.data.text()).convert("RGB")
    pixels = transformers.ViTImageProcessorPil(size=tiny.SIDE)(image, return_tensors="pt")
    with torch.no_grad():
        assert (
            onnxport_runner.load("parts")(image)["tokens"]
            == model.generate(**pixels)[0, 1:].tolist()
        )


def test_a_mixture_of_experts_multiplies_by_its_weights_where_they_lie():
    model = saved("ForCausalLM", "mixtral")
    path = exported("mixtral").path
    graph = onnx.load(path).graph
    assert max(len(tensor.dims) for tensor in graph.initializer) == 2
    given = ids_of(PROMPTS[0])
    wanted = model.generate(**given, max_new_tokens=20)[0, given.input_ids.shape[1] :]
    assert onnxport_runner.load(path, max_new_tokens=20)(PROMPTS[0])["tokens"] == wanted.tolist()
