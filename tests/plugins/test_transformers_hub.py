"""`--layout hub`: the real clients load the folder, and answer as PyTorch does.

A test exports its model once and then asks every client, since each worker would repeat a fixture.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import tiny_transformers as tiny
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import onnxport
import onnxport_runner
from hub_clients import python_clients, transformers_js
from onnxport_runner.decoder import Decoder
from onnxport_runner.session import open_file
from onnxport_transformers.hub_folder import _public
from transformers_folders import TEXTS, edit, saved

CLOSE = {"atol": 2e-5, "rtol": 0}
NEW_TOKENS = 12
VOCABULARY = tiny.tokenizer().get_vocab()
LETTERS = [number for token, number in VOCABULARY.items() if token.isascii() and token.isalpha()]
APPROXIMATIONS = {"int4": "q4"}
"""The other precisions that generation is tried at, with their names in transformers.js."""


def exported(model, output="hub", **options):
    result = onnxport.run("transformers", model=str(model), layout="hub", output=output, **options)
    assert result.answers.checked
    return result


def files_in(folder):
    paths = Path(folder).rglob("*")
    return sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file())


def test_embeddings_and_scores_of_pairs(cli, tmp_path):
    body = modules.Transformer(str(saved("", "bert", intermediate_size=64)), max_seq_length=48)
    pooled = SentenceTransformer(modules=[body, modules.Pooling(tiny.WIDTH)], device="cpu")
    model = SentenceTransformer(modules=[*pooled, modules.Dense(tiny.WIDTH, 8)], device="cpu")
    model.save("embedder", safe_serialization=False, create_model_card=False)
    edit("embedder/config.json", _name_or_path=str(tmp_path), trained_on=f"{tmp_path}/texts.csv")
    # As older releases saved it: the cut is not the tokenizer's own limit.
    edit("embedder/tokenizer_config.json", model_max_length=tiny.POSITIONS)
    edit("embedder/sentence_bert_config.json", max_seq_length=48)
    scorer = tiny.save(Path("scorer"), "ForSequenceClassification", "bert", id2label={0: "fits"})
    reranker = CrossEncoder(str(scorer), device="cpu", activation_fn=torch.nn.Tanh())
    reranker.save("reranker", create_model_card=False)
    texts, pairs = [*TEXTS, "It is cut. " * 9], [TEXTS[:2], TEXTS[1:]]
    whole, mean = model.encode(texts), pooled.encode(texts, normalize_embeddings=True)

    notices = " ".join(exported(tmp_path / "embedder").notices)
    assert "leaves out the model's Dense" in notices and "trained_on is left out" in notices
    assert [path for path in files_in("hub") if not path.endswith(".json")] == [
        "2_Dense/model.safetensors",
        "onnx/model.onnx",
    ]
    assert not any(bytes(tmp_path) in Path("hub", path).read_bytes() for path in files_in("hub"))
    exported("reranker", "pairs")

    found = python_clients(embedder="hub", texts=texts, reranker="pairs", pairs=pairs)
    np.testing.assert_allclose(found["encode"], whole, **CLOSE)
    np.testing.assert_allclose(found["fastembed whole"], whole, **CLOSE)
    np.testing.assert_allclose(found["fastembed mean"], mean, **CLOSE)
    np.testing.assert_allclose(found["predict"], reranker.predict(pairs), **CLOSE)
    # transformers.js cuts a text's last special token off with the rest, so it gets no long one.
    call = {"task": "feature-extraction", "folder": "hub", "input": TEXTS}
    (in_js,) = transformers_js(call | {"pooling": "mean", "normalize": True})
    np.testing.assert_allclose(in_js, mean[: len(TEXTS)], **CLOSE)
    np.testing.assert_allclose(
        onnxport_runner.load("hub")(texts[-1])["embedding"], whole[-1], **CLOSE
    )

    assert cli("verify hub --plugin transformers --model embedder --layout hub")[0] == 0


def test_configs_lose_what_is_private_and_keep_the_models_own_text():
    own = {
        "id2label": {"0": "/m/09x0r/"},
        "eos_token": "/a/b",
        "added_tokens_decoder": {"5": {"content": "/a/b"}},
        "paper": "https://example.org/a",
    }
    private = {
        "text_tokenizer": "/home/ada/tokenizer",
        "labels_csv": "/home/ada/labels.csv",
        "auth_token": "abc",
        "AWS_SECRET_ACCESS_KEY": "abc",
        "data": "s3://bucket/texts",
        "store": "https://ada:abc@example.org/a",
    }
    nested = {"audio_tokenizer_config": {"_name_or_path": "/home/ada/codec", "size": 3}}
    found = _public(own | private | nested, "config.json")
    assert found == own | {"audio_tokenizer_config": {"size": 3}}


def test_classes_from_a_file_with_its_weights_beside_it(monkeypatch):
    monkeypatch.setattr("onnxport.graph.packing.SINGLE_FILE_LIMIT", 1000)
    folder = saved("ForSequenceClassification", "distilbert", hidden_dim=64)
    exported(folder)
    assert files_in("hub/onnx") == ["model.onnx", "model.onnx_data"]
    # By this, transformers.js knows what to download from a hub.
    settings = json.loads(Path("hub/config.json").read_text())["transformers.js_config"]
    assert settings == {"dtype": "fp32", "use_external_data_format": {"model.onnx": 1}}

    wanted = transformers.pipeline("text-classification", str(folder), device="cpu")(TEXTS)
    (found,) = transformers_js({"task": "text-classification", "folder": "hub", "input": TEXTS})
    assert found == [each | {"score": pytest.approx(each["score"], abs=2e-5)} for each in wanted]


def generated(folder, auto_class, prompts):
    """Return the text that `generate()` makes of each prompt alone."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = auto_class.from_pretrained(folder)
    texts = []
    for prompt in prompts:
        (tokens,) = model.generate(torch.tensor([prompt]), max_new_tokens=NEW_TOKENS)
        new = tokens[0 if model.config.is_encoder_decoder else len(prompt) :]
        texts.append(tokenizer.decode(new, skip_special_tokens=True))
    assert len(set(texts)) == len(texts)
    return texts


def only_letters(folder):
    """Keep a random model from ending its text, and from bytes that are no whole character."""
    banned = [[number] for number in VOCABULARY.values() if number not in LETTERS]
    edit(folder / "generation_config.json", bad_words_ids=banned, eos_token_id=None)
    return folder


def continued(path, prompt):
    """Return the likeliest letters after a prompt, by the runner's calls of the file."""
    decoder, tokens = Decoder(open_file(path, [], 1, 1).network, rows=1), [prompt]
    for _ in range(NEW_TOKENS):
        new = np.array(tokens[-1:])
        (scores,) = decoder.step(new, np.ones_like(new))
        tokens.append([max(LETTERS, key=scores.__getitem__)])
    return [token for (token,) in tokens[1:]]


def test_generation_and_chat():
    folder = only_letters(saved("ForCausalLM", "llama", intermediate_size=64))
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}{% endfor %}"
    tokenizer.save_pretrained(folder)
    chat = [{"role": "user", "content": "Hello"}]
    prompts = [tokenizer.encode(text, add_special_tokens=False) for text in TEXTS]
    prompts.append(tokenizer.apply_chat_template(chat)["input_ids"])
    result = exported(folder)
    assert result.inputs[1].shape == ["batch_size", "past + tokens"]
    assert [repair for repair in result.repairs if "fused" in repair] == ["fused norms"]
    wanted = {"fp32": generated(folder, transformers.AutoModelForCausalLM, prompts)}
    for precision, dtype in APPROXIMATIONS.items():
        # Rounding changes a random model's text, so the client is held to what the file gives here.
        path = exported(folder, precision=precision, max_perplexity=100, trials=1).path
        wanted[dtype] = [tokenizer.decode(continued(path, prompt)) for prompt in prompts]

    calls = []
    for dtype in wanted:
        call = {"task": "text-generation", "folder": "hub", "dtype": dtype}
        call |= {"max_new_tokens": NEW_TOKENS, "add_special_tokens": False}
        # The texts are one batch, which is padded on the left.
        calls += [call | {"input": TEXTS, "return_full_text": False}, call | {"input": chat}]
    answers = transformers_js(*calls)
    found = zip(answers[::2], answers[1::2], wanted.values(), strict=True)
    for batch, (conversation,), (*texts, reply) in found:
        assert [answer["generated_text"] for (answer,) in batch] == texts
        assert conversation["generated_text"][-1] == {"role": "assistant", "content": reply}


def test_an_encoder_and_a_decoder():
    folder = only_letters(saved("ForSeq2SeqLM", "t5", d_ff=64, tie_word_embeddings=False))
    prompts = tiny.tokenizer()(TEXTS)["input_ids"]
    wanted = generated(folder, transformers.AutoModelForSeq2SeqLM, prompts)
    exported(folder)
    assert files_in("hub/onnx") == ["decoder_model_merged.onnx", "encoder_model.onnx"]
    call = {"task": "text2text-generation", "folder": "hub", "max_new_tokens": NEW_TOKENS}
    (found,) = transformers_js(call | {"input": TEXTS})
    assert [answer["generated_text"] for answer in found] == wanted
    predict = onnxport_runner.load("hub", max_new_tokens=NEW_TOKENS)
    assert [answer["text"] for answer in predict.many(TEXTS)] == wanted


def test_a_model_that_no_client_could_call_is_refused(cli):
    saved("ForCausalLM", "mamba")
    code, _, err = cli("run --plugin transformers --model mamba --layout hub -o hub")
    assert code == 2 and "Drop --layout" in err and not Path("hub").exists()


def test_the_models_own_folder_is_not_written_into(cli):
    before = files_in(saved("ForSequenceClassification", "distilbert", hidden_dim=64))
    code, _, err = cli("run --plugin transformers --model distilbert --layout hub -o distilbert")
    assert code == 2 and "which this run also uses" in err and files_in("distilbert") == before


def test_the_folder_names_the_prompt_that_the_file_takes():
    body = modules.Transformer(str(saved("", "bert")))
    settings = {"prompts": {"query": "q: ", "document": "d: "}, "default_prompt_name": "document"}
    model = SentenceTransformer(modules=[body, modules.Pooling(tiny.WIDTH)], **settings)
    model.save("embedder", create_model_card=False)
    options = {"model": "embedder", "layout": "hub", "output": "hub"}
    onnxport.run("transformers", **options, prompt_name="query", verify=False)
    config = json.loads(Path("hub/config_sentence_transformers.json").read_text())
    assert config["default_prompt_name"] == "query"
    with pytest.raises(onnxport.InputError, match="another model"):
        onnxport.run("transformers", **options, precision="fp16")
