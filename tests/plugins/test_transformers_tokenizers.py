"""What a tokenizer's Python class does is followed by the steps, or makes them missing."""

import json
from pathlib import Path

import numpy as np
import pytest
import tiny_transformers as tiny
import transformers
from sentence_transformers import SentenceTransformer

import onnxport
import onnxport_runner
from onnxport import VerificationError
from onnxport_runner import BadFile
from onnxport_runner.cli import main as predict_command
from onnxport_runner.data import Data
from onnxport_runner.vocabulary import parse_step
from onnxport_transformers import texts
from onnxport_transformers.tokenizer_steps import detokenize_step, tokenize_step

LONG = " ".join(map(str, range(1000)))


def exported(folder, **options):
    result = onnxport.run("transformers", model=str(folder), output="model.onnx", **options)
    assert result.verified and result.answers.checked and not result.verification.caveats
    return onnxport_runner.load("model.onnx")


def decoded(tokenizer, tokens):
    parse_step(detokenize_step(tokenizer), 1).apply(data := Data(None, np.array([tokens])))
    return data.answer["text"]


def test_a_rotary_model_is_cut_where_it_was_saved_to_and_a_wrong_limit_fails(monkeypatch, capsys):
    folder = tiny.save(Path("nomic"), "", "nomic_bert", max_position_embeddings=1100)
    tiny.tokenizer(
        model_input_names=["input_ids", "token_type_ids", "attention_mask"]
    ).save_pretrained(folder)
    SentenceTransformer("nomic").save("saved")
    config = Path("saved/sentence_bert_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_seq_length": 1300}))
    predict = exported("saved")
    for text, is_cut in ((LONG, True), (LONG[:1200], False)):
        answer = predict(text)
        np.testing.assert_allclose(
            answer["embedding"], SentenceTransformer("saved").encode(text), atol=1e-5
        )
        assert answer["truncated"] is is_cut and ("notes" in answer) is is_cut
    capsys.readouterr()
    assert predict_command(["model.onnx", "--text", LONG, "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["truncated"] is True and "1300 tokens" in err

    monkeypatch.setattr(texts, "_has_position_table", lambda model: True)
    with pytest.raises(VerificationError, match=r"1100.*1118"):
        exported("saved")


@pytest.fixture
def code_llama():
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", *map(chr, range(33, 127))]
    pieces += [f"<0x{byte:02X}>" for byte in range(256)]
    tokenizer = transformers.CodeLlamaTokenizer({piece: n for n, piece in enumerate(pieces)}, [])
    folder = tiny.save(Path("llama"), "ForCausalLM", "llama", vocab_size=len(tokenizer))
    tokenizer.save_pretrained(folder)
    return folder


def test_a_gap_is_filled_as_code_llama_fills_it(code_llama):
    predict, model = (
        exported(code_llama),
        transformers.AutoModelForCausalLM.from_pretrained("llama"),
    )
    for prompt in ("def f(<FILL_ME>):\n  pass", " x = 1", "<FILL_ME> end", "start <FILL_ME>"):
        given = transformers.AutoTokenizer.from_pretrained("llama")(prompt, return_tensors="pt")
        wanted = model.generate(**given, max_new_tokens=20)[0, given.input_ids.shape[1] :]
        assert predict.adjusted(max_new_tokens=20)(prompt)["tokens"] == wanted.tolist()
    with pytest.raises(BadFile, match="<FILL_ME>"):
        predict("a<FILL_ME>b<FILL_ME>c")


def test_steps_that_miss_a_special_token_s_meaning_fail(code_llama, monkeypatch):
    monkeypatch.setattr(texts, "tokenize_step", lambda own, fills_gaps: tokenize_step(own, False))
    with pytest.raises(VerificationError, match=r"generated special\.txt"):
        exported(code_llama)


@pytest.mark.parametrize("tidies", [False, True])
def test_spaces_are_cleaned_up_as_the_tokenizer_says(tidies):
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "it", "'", "s"]
    vocabulary = {piece: n for n, piece in enumerate(pieces)}
    tokenizer = transformers.BertTokenizer(vocabulary, clean_up_tokenization_spaces=tidies)
    wanted = "it's" if tidies else "it ' s"
    assert decoded(tokenizer, [5, 6, 7]) == tokenizer.decode([5, 6, 7]) == wanted


def test_whisper_s_timestamps_are_dropped():
    tokenizer = transformers.WhisperTokenizer(tiny.tokenizer().get_vocab(), [])
    tokenizer.add_tokens(["<|0.00|>", "<|1.24|>"])
    tokens = tokenizer.encode("<|0.00|> Hello<|1.24|>")
    assert decoded(tokenizer, tokens) == tokenizer.decode(tokens, True) == " Hello"


def missing_steps(tokenizer):
    steps = tokenize_step(tokenizer, fills_gaps=True), detokenize_step(tokenizer)
    return [step["name"] for step in steps if step["kind"] == "missing"]


def test_logic_that_no_probe_would_meet_makes_a_step_missing():
    class WhisperTokenizer(transformers.TokenizersBackend):
        def _encode_plus(self, text, **settings):
            return super()._encode_plus(text.replace("colour", "color"), **settings)

        def decode(self, *tokens, **settings):
            return super().decode(*tokens, **settings).replace("color", "colour")

    own = WhisperTokenizer(tokenizer_object=tiny.tokenizer().backend_tokenizer)
    assert missing_steps(own) == ["WhisperTokenizer._encode_plus", "WhisperTokenizer.decode"]


def test_of_transformers_own_tokenizers_only_those_with_other_logic_are_missing():
    ordinary = """Bert DistilBert Roberta XLMRoberta MPNet Albert DebertaV2 GPT2 GPTNeoX T5 Llama
        CodeLlama CodeGen Qwen2 Gemma Whisper MBart Nllb Pegasus Luke"""
    needed = {"MPNet": [{"[UNK]": 0}], "Pegasus": [[("<pad>", 0.0), ("<unk>", 0.0)]]}
    for name in ordinary.split():
        pieces = needed.get(name, [])
        assert missing_steps(getattr(transformers, f"{name}Tokenizer")(*pieces)) == [], name
    assert missing_steps(transformers.CLIPTokenizer()) == ["CLIPTokenizer.decode"]
    with_entities = transformers.LukeTokenizer(task="entity_classification")
    assert missing_steps(with_entities) == ["LukeTokenizer.__call__"]
