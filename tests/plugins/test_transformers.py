"""Each task that calls its model once. The runner's answers are held to transformers' own."""

import json
import shutil
import subprocess
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import skimage.data
import soundfile
import tiny_transformers as tiny
import torch
import transformers
from onnxport._runner.pipeline import Pipeline
from PIL import Image
from scipy.signal import resample_poly
from sentence_transformers import CrossEncoder, SentenceTransformer, SparseEncoder
from sentence_transformers.sentence_transformer.modules import Dense
from transformers_census import BACKBONE, STAGES

import onnxport
import onnxport_runner
from helpers import interface, prepared_by, quick_output, record
from onnxport import InputError, VerificationError
from onnxport.answers.boxes import share_unmatched
from onnxport.testing import check_plugin
from onnxport_runner.cli import main as predict_command
from transformers_folders import TEXTS, edit, exported, saved

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """A folder, and the file that was made of it."""
    folder = tiny.save(tmp_path_factory.mktemp("roberta"), "ForSequenceClassification", "roberta")
    path = tmp_path_factory.mktemp("file") / "model.onnx"
    onnxport.run("transformers", model=str(folder), output=path)
    return folder, path


@pytest.fixture
def photo():
    Image.fromarray(skimage.data.coffee()[:333]).save("photo.png")
    return "photo.png"


def test_a_trained_model_embeds_as_sentence_transformers_does(cli):
    assert cli(f"run --plugin transformers --model {MINILM} -o minilm.onnx")[0] == 0
    commit = Path(huggingface_hub.hf_hub_download(MINILM, "config.json")).parent.name
    assert record("minilm.onnx")["weights"]["revision"] == commit
    texts = [*TEXTS, "far too long " * 200]
    command = [sys.executable, "-X", "importtime", "-m", "onnxport_runner", "minilm.onnx", "--json"]
    command += [f"--text={text}" for text in texts]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}
    assert "onnxruntime" in imported and not imported & {"torch", "transformers"}
    own = [json.loads(line)["embedding"] for line in done.stdout.splitlines()]
    np.testing.assert_allclose(own, SentenceTransformer(MINILM).encode(texts), atol=1e-5)


def test_texts_and_pairs_are_classified_as_by_the_pipeline(classifier):
    folder, path = classifier
    theirs, predict = (
        transformers.pipeline("text-classification", str(folder)),
        onnxport_runner.load(path),
    )
    for given in (*TEXTS, *({"text": "a question?", "text_pair": b} for b in ("an answer", ""))):
        (wanted,), answer = theirs([given]), predict(given)
        assert (answer["label"], answer["score"]) == (
            wanted["label"],
            pytest.approx(wanted["score"], abs=1e-5),
        )


def test_the_limit_is_the_model_s_true_one(classifier, capsys):
    """RoBERTa has two positions fewer than its config says."""
    folder, path = classifier
    longest = "a" * (tiny.POSITIONS - 4)
    assert predict_command([str(path), "--text", longest, "--text", longest + "a"]) == 1
    out, err = capsys.readouterr()
    assert out.startswith("text 1: ") and "127" in err and "126" in err
    with pytest.raises((IndexError, RuntimeError)):
        transformers.pipeline("text-classification", str(folder))(longest + "a")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_of_texts_as_windows_saves_it_gives_the_same_answers(classifier, capsys, encoding):
    Path("clean.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    Path("windows.txt").write_bytes("\r\n".join([*TEXTS, "", ""]).encode(encoding))
    assert predict_command([str(classifier[1]), "clean.txt", "windows.txt"]) == 0
    answers = [line.partition(": ")[2] for line in capsys.readouterr().out.splitlines()]
    assert len(answers) == 6 and answers[:3] == answers[3:]


def test_a_file_of_other_weights_is_not_verified(classifier):
    folder, path = classifier
    assert onnxport.verify(path, "transformers", model=str(folder)).answers.checked
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    model.classifier.out_proj.bias.data[0] += 0.01
    model.save_pretrained(shutil.copytree(folder, "other"))
    with pytest.raises(VerificationError, match="logits"):
        onnxport.verify(path, "transformers", model="other")


def test_a_file_with_another_tokenizer_is_not_verified(classifier):
    folder, path = classifier
    shutil.copytree(folder, "other")
    described = json.loads(Path("other/tokenizer.json").read_text())
    Path("other/tokenizer.json").write_text(
        json.dumps(described | {"normalizer": {"type": "Lowercase"}})
    )
    with pytest.raises(VerificationError, match="token ids are others"):
        onnxport.verify(path, "transformers", model="other")


def test_a_reranker_is_checked_on_pairs_and_keeps_its_activation(write):
    declared = {"sentence_transformers": {"activation_fn": "torch.nn.modules.linear.Identity"}}
    folder = saved("ForSequenceClassification", "bert", id2label={0: "score"}, **declared)
    pairs = [(f"question {n * 7919}?", "an answer, " * (n % 5 + 1)) for n in range(24)]
    write("pairs.jsonl", "\n".join(map(json.dumps, pairs)))
    predict = exported(folder, samples="pairs.jsonl")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    wanted = model(**tiny.tokenizer()(*pairs[3], return_tensors="pt")).logits.item()
    assert predict(pairs[3])["score"] == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize("activation", [torch.nn.Identity(), torch.nn.Tanh()])
def test_a_saved_cross_encoder_scores_as_it_predicts(activation):
    folder = saved("ForSequenceClassification", "bert", id2label={0: "score"})
    CrossEncoder(str(folder), activation_fn=activation, max_length=40).save("reranker")
    pair = ("a question?", "an answer, " * 9)
    (wanted,) = CrossEncoder("reranker").predict([pair])
    assert exported("reranker")(pair)["score"] == pytest.approx(wanted, abs=1e-5)


def test_a_long_text_is_cut_on_the_tokenizer_s_side():
    tiny.tokenizer(truncation_side="left").save_pretrained(saved("", "bert"))
    text = " ".join(map(str, range(500, 600)))
    own = exported("bert", task="sentence-embedding")(text)["embedding"]
    np.testing.assert_allclose(own, SentenceTransformer("bert").encode(text), atol=1e-5)


def test_the_settings_of_a_sentence_model_are_followed():
    prompts = {"query": "query: ", "topic": "topic: ", "document": "passage: "}
    prompt = {"prompts": prompts, "default_prompt_name": "query"}
    model = SentenceTransformer(str(saved("", "bert")), truncate_dim=16, **prompt)
    model[1].include_prompt = False
    model.save("own")
    edit("own/tokenizer_config.json", split_special_tokens=True)
    edit("own/sentence_bert_config.json", processing_kwargs={"text": {"max_length": 50}})
    texts, predict = [*TEXTS, "a <pad> b </s>"], exported("own")
    own = [predict(text)["embedding"] for text in texts]
    np.testing.assert_allclose(own, SentenceTransformer("own").encode(texts), atol=1e-5)
    # The pooling skips as many tokens as the default prompt has, which suits only one other.
    topic = predict.adjusted(prompt_name="topic")("x")["embedding"]
    np.testing.assert_allclose(topic, model.encode("x", prompt_name="topic"), atol=1e-5)
    for name in ("document", ""):
        with pytest.raises(onnxport_runner.BadModel, match=f"file with --prompt-name '{name}'"):
            predict.adjusted(prompt_name=name)


def test_short_samples_do_not_hide_where_a_text_is_cut(write):
    exported(saved("", "bert"), task="sentence-embedding")
    tiny.tokenizer(truncation_side="left").save_pretrained("bert")
    write("short.txt", "\n".join(f"line {n}" for n in range(90)))
    with pytest.raises(VerificationError, match=r"generated long\.txt"):
        onnxport.verify("model.onnx", "transformers", model="bert", samples="short.txt")


def test_a_narrowed_axis_leaves_the_generated_texts_that_fit():
    exported(saved("", "bert"), dynamic=["tokens,1..50"])


def test_a_sparse_encoder_is_not_made_a_dense_one():
    SparseEncoder(str(saved("ForMaskedLM", "bert"))).save("splade")
    with pytest.raises(InputError, match="SparseEncoder"):
        exported("splade")


def test_the_weights_of_a_module_count_as_the_model_s():
    model = SentenceTransformer(str(saved("", "bert")))
    model.append(Dense(tiny.WIDTH, 8))
    digests = set()
    for bias in (0.0, 1.0):
        model[2].linear.bias.data[:] = bias
        model.save("dense")
        exported("dense")
        digests.add(record("model.onnx")["weights"]["sha256"])
    assert len(digests) == 2


@pytest.mark.parametrize(
    ("config", "options", "words"),
    [
        ({}, {"task": "token-classification"}, "text-classification(?s:.*)--task"),
        ({}, {"max_new_tokens": 5}, "--max-new-tokens.*text-classification"),
        ({"vocab_size": 100}, {}, r"\[260, 32\].*\[100, 32\]"),
        ({"num_hidden_layers": 3}, {}, r"layer\.2\.(?s:.*)config"),
    ],
)
def test_what_does_not_fit_the_weights_is_refused(config, options, words):
    edit(saved("ForSequenceClassification", "bert") / "config.json", **config)
    with pytest.raises(InputError, match=words):
        exported("bert", **options)


def test_a_classifier_without_a_padding_token_takes_one_text_at_a_time():
    predict = exported(saved("ForSequenceClassification", "gpt2", pad_token_id=None))
    (wanted,) = transformers.pipeline("text-classification", "gpt2")(TEXTS[0])
    assert predict(TEXTS[0])["score"] == pytest.approx(wanted["score"], abs=1e-5)
    assert interface("model.onnx")["input_ids"] == [1, "tokens"]


@pytest.mark.parametrize(
    ("auto_class", "model_type", "config", "processing"),
    [
        ("ForImageClassification", "vit", {"num_channels": 1}, {"image_mean": 0.5, "image_std": 1}),
        ("ForImageClassification", "deit", {}, {"do_resize": False, "do_convert_rgb": True}),
        ("ForObjectDetection", "yolos", {}, {}),
    ],
)
def test_other_processors_and_images_are_followed(auto_class, model_type, config, processing):
    edit(saved(auto_class, model_type, **config) / "preprocessor_config.json", **processing)
    Path("photos").mkdir()
    coffee = Image.fromarray(skimage.data.coffee()[:333, :401])
    coffee.convert("P").save("photos/palette.png", transparency=3)
    # transformers cuts 16 bits off at 255, and an image that is all white shows no fault.
    Image.fromarray(np.asarray(coffee.convert("L"), np.uint16) * 2).save("photos/deep.png")
    result = onnxport.run("transformers", model=model_type, samples="photos", output="model.onnx")
    assert result.answers.checked == 2


@pytest.mark.parametrize(
    "options", [{"report": "bert/config.json"}, {"output": "bert/model.safetensors"}]
)
def test_no_file_of_the_model_is_overwritten(options):
    before = {path: path.read_bytes() for path in saved("", "bert").iterdir()}
    with pytest.raises(InputError, match=next(iter(options.values()))):
        onnxport.run("transformers", model="bert", task="sentence-embedding", **options)
    assert {path: path.read_bytes() for path in before} == before


def test_texts_serve_int8(write):
    write("texts.txt", "\n".join(f"line {n * 7919} " + "of words " * (n % 4) for n in range(40)))
    options = {"samples": "texts.txt", "precision": "int8", "output": "model.onnx"}
    result = onnxport.run("transformers", model=str(saved("", "bert")), **options)
    assert result.status == "approximation"
    own = onnxport_runner.load("model.onnx")(TEXTS[0])["embedding"]
    wanted = SentenceTransformer("bert").encode(TEXTS[0])
    assert own @ wanted > 0.99 * np.linalg.norm(own) * np.linalg.norm(wanted)


@pytest.mark.parametrize("labels", [tiny.LABELS, ["O", "B-PER", "I-PER", "E-PER", "S-WORK-OF-ART"]])
def test_entities_are_those_of_the_pipeline(labels):
    predict = exported(saved("ForTokenClassification", "bert", id2label=dict(enumerate(labels))))
    theirs = transformers.pipeline("token-classification", "bert", aggregation_strategy="simple")
    own = [(e["label"], e["start"], e["end"]) for e in predict(TEXTS[2])["entities"]]
    assert own and own == [(e["entity_group"], e["start"], e["end"]) for e in theirs(TEXTS[2])]


def test_images_are_classified_as_by_the_pipeline(photo):
    answer = exported(saved("ForImageClassification", "convnext"))(photo)
    processor = transformers.AutoImageProcessor.from_pretrained("convnext", backend="pil")
    wanted, *_ = transformers.pipeline(
        "image-classification", "convnext", image_processor=processor
    )(photo)
    assert (answer["label"], answer["score"]) == (
        wanted["label"],
        pytest.approx(wanted["score"], abs=1e-5),
    )


def test_an_image_s_features_are_the_pooled_output(photo):
    answer = exported(saved("", "dinov2"))(photo)
    inputs = transformers.AutoImageProcessor.from_pretrained("dinov2", backend="pil")(
        Image.open(photo), return_tensors="pt"
    )
    with torch.no_grad():
        wanted = transformers.AutoModel.from_pretrained("dinov2")(**inputs).pooler_output[0]
    np.testing.assert_allclose(answer["embedding"], wanted, atol=1e-4)


@pytest.mark.parametrize(
    ("auto_class", "model_type", "task"),
    [
        ("ForImageClassification", "vit", "image-feature-extraction"),
        ("ForMaskedLM", "bert", "sentence-embedding"),
    ],
)
def test_a_checkpoint_without_a_pooler_gives_embeddings(auto_class, model_type, task):
    exported(saved(auto_class, model_type), task=task)


def test_boxes_are_those_of_the_pipeline(photo):
    model = transformers.AutoModelForObjectDetection.from_pretrained(
        saved("ForObjectDetection", "detr")
    )
    model.class_labels_classifier.bias.data[1] = 4  # Untrained, it finds nothing.
    model.save_pretrained("detr")
    predict = exported("detr")
    assert interface("model.onnx")["pixel_values"] == ["batch", 3, "height", "width"]
    processor = transformers.AutoImageProcessor.from_pretrained("detr", backend="pil")
    theirs = transformers.pipeline("object-detection", "detr", image_processor=processor)
    wanted, own = sorted(theirs(photo), key=lambda box: -box["score"]), predict(photo)["boxes"]
    assert own and [box["label"] for box in own] == [box["label"] for box in wanted]
    corners = [list(box["box"].values()) for box in wanted]
    np.testing.assert_allclose([box["box"] for box in own], corners, atol=1)


@torch.no_grad()
@pytest.mark.parametrize(
    ("model_type", "most"), [("conditional_detr", 100), ("deformable_detr", 100), ("rt_detr", 60)]
)
def test_no_more_boxes_are_kept_than_by_the_processor(photo, model_type, most):
    settings = BACKBONE | {"num_queries": 60, "encoder_layers": 1}
    if model_type == "deformable_detr":
        settings["num_feature_levels"] = 1
    if model_type == "rt_detr":
        backbone = {"model_type": "rt_detr_resnet", "out_indices": [2, 3, 4], **STAGES}
        settings |= {"backbone_config": backbone, "encoder_in_channels": [16, 24, 32]}
        settings |= {"encoder_hidden_dim": 32, "decoder_in_channels": [32] * 3}
    folder = saved("ForObjectDetection", model_type, **settings)
    model = transformers.AutoModelForObjectDetection.from_pretrained(folder)
    for name, weight in model.named_parameters():
        if "class_" in name and name.endswith("bias"):
            weight.fill_(2)
    model.save_pretrained(folder)
    with prepared_by("transformers", model=str(folder)) as ready:
        network, steps = replace(ready.network, infer=ready.run), ready.steps.pipeline
        own, wanted = steps(photo, network)["boxes"], ready.infer_with_framework(Path(photo))
        unlimited = Pipeline([*steps.steps[:-1], replace(steps.steps[-1], max_boxes=None)])
        assert len(unlimited(photo, network)["boxes"]) > len(own) == most
    assert not share_unmatched(own, wanted.answer["boxes"])


def test_speech_in_stereo_at_another_rate_is_heard_as_by_the_pipeline():
    predict = exported(saved("ForCTC", "wav2vec2"))
    channels = np.random.default_rng(0).normal(0, 0.1, (44100, 2)).astype(np.float32)
    soundfile.write("stereo.wav", channels, 44100, "FLOAT")
    mono = resample_poly(channels.mean(1), 160, 441)
    wanted = transformers.pipeline("automatic-speech-recognition", "wav2vec2")(mono)["text"]
    assert wanted and predict("stereo.wav")["text"] == wanted
    soundfile.write("click.wav", mono[:100], 16000)
    with pytest.raises(onnxport_runner.BadFile, match="time from 400"):
        predict("click.wav")


def test_an_ngram_decoder_is_said_to_be_left_out(capsys):
    folder = saved("ForCTC", "wav2vec2", num_hidden_layers=1)
    edit(folder / "preprocessor_config.json", processor_class="Wav2Vec2ProcessorWithLM")
    result = onnxport.run("transformers", model=str(folder), output="model.onnx")
    assert result.answers.checked and "n-gram decoder is left out" in " ".join(result.notices)
    assert "n-gram" in record("model.onnx")["answers"]["caveats"][0]
    soundfile.write("noise.wav", np.random.default_rng(0).normal(0, 0.1, 8000), 16000)
    assert predict_command(["model.onnx", "noise.wav"]) == 0
    assert "Note: The file leaves out the n-gram decoder" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--model ./no/such/folder", "no/such/folder"),
        ("--model .", "config.json"),
        ("--model bert/config.json", "bert/config.json"),
        ("--model bert --revision v1", "--revision"),
        ("--model bert --task object-detection", "object-detection"),
        ("--model bert --task text-classification", "--task"),
        ("--model bert --random-weights", "save_pretrained"),
        ("--model bare", "--processor"),
        ("--model cut", "of cut"),
        ("--model bert --samples long.txt --task sentence-embedding --static", "long.txt:1"),
    ],
)
def test_bad_input_names_its_cause(cli, write, flags, words):
    folder = saved("", "bert")
    shutil.copytree(folder, "bare", ignore=shutil.ignore_patterns("token*"))
    weights = shutil.copytree(folder, Path("cut")) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:9000])
    write("long.txt", "word " * 100)
    code, _, err = cli(f"run --plugin transformers {flags} -o model.onnx")
    assert code == 2 and words in err and "Traceback" not in err
    assert not Path("model.onnx").exists()


def test_code_that_comes_with_a_model_runs_only_by_flag(cli, write, monkeypatch):
    config = saved("ForSequenceClassification", "bert") / "config.json"
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForSequenceClassification": "own.Own"}
    changed = {"model_type": "own", "architectures": ["Own"], "auto_map": classes}
    config.write_text(json.dumps(json.loads(config.read_text()) | changed))
    write(
        "bert/own.py",
        """
        import transformers
        open("ran", "w").close()
        class OwnConfig(transformers.BertConfig):
            model_type = "own"
        class Own(transformers.BertForSequenceClassification):
            config_class = OwnConfig
        """,
    )
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(Path("modules").absolute())
    )
    code, _, err = cli("run --plugin transformers --model bert")
    assert code == 2 and "--trust-remote-code" in err and not Path("ran").exists()
    assert cli("run --plugin transformers --model bert --trust-remote-code")[0] == 0


@pytest.mark.parametrize(
    ("status", "error", "words"),
    [
        (403, "GatedRepo", "gated"),
        (404, "RevisionNotFound", "revision v2"),
        (401, "RepoNotFound", "private"),
    ],
)
def test_what_the_hub_says_is_explained(monkeypatch, status, error, words):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(status)
            self.send_header("X-Error-Code", error)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", url)
        with pytest.raises(InputError, match=words):
            onnxport.run("transformers", model="someone/a-model", revision="v2")
        server.shutdown()


def test_without_the_network_a_model_that_is_not_cached_is_explained(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="HF_HUB_OFFLINE"):
        onnxport.run("transformers", model="someone/a-model")


def test_the_plugin_keeps_the_rules_and_its_help_is_quick():
    assert check_plugin("transformers", model=str(saved("ForSeq2SeqLM", "bart"))).verified
    assert "--revision" in quick_output("run --plugin transformers --help")
