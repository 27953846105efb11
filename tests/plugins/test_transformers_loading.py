"""The model that is exported is the user's: its own classes, all its weights, and its processor."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import skimage.data
import tiny_transformers as tiny
import torch
import transformers
from PIL import Image
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense

import onnxport
import onnxport_runner
from onnxport import InputError, VerificationError
from onnxport_transformers import Options, build_model, heads, sentences
from transformers_folders import TEXTS, edit, exported, saved

CLASSIFIER = "ForSequenceClassification"
OWN_BODY = {"AutoModel": "classes.OwnBody"}
PHOTO = skimage.data.coffee()[:333]
OWN_CODE = """
    import sentence_transformers.sentence_transformer.modules as modules
    import torch
    import transformers

    class OwnConfig(transformers.BertConfig):
        pass

    class Own(transformers.BertForSequenceClassification):
        def __init__(self, config):
            super().__init__(config)
            self.dropout = torch.nn.Softplus()

    class BertModel(transformers.BertPreTrainedModel):
        pass

    class BertConfig(transformers.BertConfig):
        pass

    class OwnBody(transformers.BertModel):
        config_class = OwnConfig

    class OwnTokenizer(transformers.PreTrainedTokenizerFast):
        pass

    class OwnImages(transformers.ViTImageProcessorPil):
        def rescale(self, image, scale, **keywords):
            return (image * scale) ** 2

    class OwnSounds(transformers.Wav2Vec2FeatureExtractor):
        def __call__(self, sound, **keywords):
            return super().__call__(sound[:160_000], **keywords)

    class Cube(torch.nn.Module):
        def forward(self, values):
            return values**3

    class OwnPooling(modules.Pooling):
        pass
    """


def built(folder, **options):
    return build_model(Options(model=str(folder), **options), None)


def kinds(model):
    return [step["kind"] for step in model.steps]


@pytest.fixture
def with_code(write, monkeypatch):
    """Saves a model into the folder `own`, beside classes that no file names yet."""
    cache = str(Path("modules").absolute())
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", cache)
    # transformers remembers trusted classes, and would build them in later tests.
    for auto in (transformers.AutoModel, transformers.AutoModelForSequenceClassification):
        monkeypatch.setattr(auto._model_mapping, "_extra_content", {})

    def save(auto_class, model_type, **settings):
        folder = saved(auto_class, model_type, **settings).rename("own")
        write("own/classes.py", OWN_CODE)
        return folder

    return save


def test_a_head_of_its_own_is_refused_and_then_exported_on_trust(with_code):
    named = {"architectures": ["Own"], "auto_map": {f"AutoModel{CLASSIFIER}": "classes.Own"}}
    edit(with_code(CLASSIFIER, "bert") / "config.json", **named)
    with pytest.raises(InputError, match=r"(?s)for Own.*--trust-remote-code"):
        exported("own")
    (stock,) = transformers.pipeline("text-classification", "own")(TEXTS[0])
    (wanted,) = transformers.pipeline("text-classification", "own", trust_remote_code=True)(
        TEXTS[0]
    )
    score = exported("own", trust_remote_code=True)(TEXTS[0])["score"]
    assert score == pytest.approx(wanted["score"], abs=1e-5) != stock["score"]


@pytest.mark.parametrize(
    ("model", "file", "auto_map", "is_followed"),
    [
        (("", "bert"), "config", OWN_BODY, True),
        (("", "bert"), "config", {"AutoConfig": "classes.OwnConfig", **OWN_BODY}, True),
        (("", "bert"), "tokenizer_config", {"AutoTokenizer": [None, "classes.OwnTokenizer"]}, None),
        ((CLASSIFIER, "bert"), "tokenizer_config", ["classes.OwnTokenizer", None], None),
        (("", "vit"), "preprocessor_config", {"AutoImageProcessor": "classes.OwnImages"}, False),
        (
            ("ForCTC", "wav2vec2"),
            "preprocessor_config",
            {"AutoFeatureExtractor": "classes.OwnSounds"},
            False,
        ),
    ],
)
def test_no_stock_class_stands_in_for_its_own(with_code, model, file, auto_map, is_followed):
    edit(with_code(*model) / f"{file}.json", auto_map=auto_map)
    with pytest.raises(InputError, match=r"(?s)for Own.*--trust-remote-code"):
        built("own")
    steps = kinds(built("own", trust_remote_code=True))
    assert is_followed in (None, "missing" not in steps)


@pytest.mark.parametrize(
    "auto_map",
    [
        {"AutoModel": "someone/code--classes.BertModel"},
        {"AutoModel": "classes.BertModel", "AutoConfig": "someone/code--classes.BertConfig"},
        {"AutoConfig": "classes.BertConfig"},
    ],
)
def test_own_code_under_a_stock_name_is_refused(with_code, auto_map):
    edit(with_code("", "bert") / "config.json", auto_map=auto_map)
    with pytest.raises(InputError, match=r"(?s)own for Bert.*--trust-remote-code"):
        built("own")


def test_own_code_that_is_named_for_another_auto_class_is_refused(with_code):
    name = f"Bert{CLASSIFIER}"
    edit(with_code(CLASSIFIER, "bert") / "config.json", auto_map={"AutoModel": f"classes.{name}"})
    with pytest.raises(InputError, match=f"classes.{name}"):
        built("own", task="text-classification", trust_remote_code=True)


def test_a_pipeline_of_its_own_is_a_missing_step():
    own = {"text-classification": {"impl": "pipe.Mine", "pt": [f"AutoModel{CLASSIFIER}"]}}
    edit(saved(CLASSIFIER, "bert") / "config.json", custom_pipelines=own)
    onnxport.run("transformers", model="bert")
    with pytest.raises(onnxport_runner.BadModel, match=r"pipe\.Mine"):
        onnxport_runner.load("model.onnx")(TEXTS[0])


def test_the_answers_are_checked_though_the_config_asks_for_flash_attention():
    edit(saved(CLASSIFIER, "bert") / "config.json", attn_implementation="flash_attention_2")
    exported("bert")


def test_entities_are_not_sought_past_the_tokenizer_s_limit():
    edit(saved("ForTokenClassification", "bert") / "tokenizer_config.json", model_max_length=32)
    with pytest.raises(onnxport_runner.BadFile, match="32"):
        exported("bert")("Long one. " * 8)


def test_a_model_that_transformers_has_taken_in_needs_no_trust():
    named = {
        "AutoConfig": "someone/code--configuration.NomicBertConfig",
        "AutoModel": "someone/code--modeling.NomicBertModel",
        "AutoModelForMaskedLM": "someone/code--modeling.NomicBertForPreTraining",
    }
    edit(saved("", "nomic_bert") / "config.json", auto_map=named)
    assert type(built("nomic_bert").module.model.transformers_model).__name__ == "NomicBertModel"


@pytest.mark.parametrize(
    ("file", "named", "options"),
    [
        ("config", {"architectures": ["Mine"]}, {}),
        ("config", {"architectures": ["Mine"]}, {"task": "text-classification"}),
        ("config", {"architectures": ["Mine"]}, {"task": "sentence-embedding"}),
        ("tokenizer_config", {"tokenizer_class": "Mine"}, {}),
    ],
)
def test_a_class_without_its_code_is_refused(file, named, options):
    edit(saved(CLASSIFIER, "bert") / f"{file}.json", **named)
    with pytest.raises(InputError, match="class Mine"):
        built("bert", trust_remote_code=True, **options)


def test_a_dense_layer_keeps_its_own_activation(with_code):
    model = SentenceTransformer(str(with_code("", "bert")))
    model.append(Dense(tiny.WIDTH, 8, activation_function=torch.nn.Identity()))
    model.save("own")
    edit("own/2_Dense/config.json", activation_function="classes.Cube")
    with pytest.raises(InputError, match=r"(?s)classes\.Cube.*--trust-remote-code"):
        exported("own")
    own = exported("own", trust_remote_code=True)(TEXTS[0])["embedding"]
    np.testing.assert_allclose(own, model.encode(TEXTS[0]) ** 3, atol=1e-5)


def test_a_reranker_keeps_its_own_activation(with_code):
    CrossEncoder(str(with_code(CLASSIFIER, "bert"))).save("own")
    edit("own/config_sentence_transformers.json", activation_fn="classes.Cube")
    with pytest.raises(InputError, match=r"(?s)classes\.Cube.*--trust-remote-code"):
        built("own")
    assert type(built("own", trust_remote_code=True).module.activation).__name__ == "Cube"


def test_a_module_of_its_own_needs_trust(with_code):
    SentenceTransformer(str(with_code("", "bert"))).save("own")
    body, pooling = json.loads(Path("own/modules.json").read_text())
    own = [body, pooling | {"type": "classes.OwnPooling"}]
    Path("own/modules.json").write_text(json.dumps(own))
    with pytest.raises(InputError, match="--trust-remote-code"):
        built("own")
    assert type(built("own", trust_remote_code=True).module.model[1]).__name__ == "OwnPooling"


def add_weights(folder, *keys):
    path = folder / "model.safetensors"
    added = {key: torch.ones(2) for key in keys}
    safetensors.torch.save_file(safetensors.torch.load(path.read_bytes()) | added, path)
    return folder


@pytest.mark.parametrize(
    ("auto_class", "model_type", "task"),
    [
        (CLASSIFIER, "bert", None),
        ("", "bert", None),
        ("ForMaskedLM", "roberta", "sentence-embedding"),
        ("ForImageClassification", "vit", "image-feature-extraction"),
        ("ForCausalLM", "llama", None),
    ],
)
def test_a_layer_more_than_the_config_has_is_refused(auto_class, model_type, task):
    edit(saved(auto_class, model_type) / "config.json", num_hidden_layers=1)
    with pytest.raises(InputError, match=r"\d+: \S*layers?\.1\."):
        built(model_type, task=task)


@pytest.mark.parametrize("module", ["projection", "classifier.dense", "bert.pooler.norm"])
def test_weights_of_no_known_head_are_refused_until_they_are_ignored(module):
    add_weights(saved(CLASSIFIER, "bert"), f"{module}.weight")
    with pytest.raises(InputError, match=f"--ignore-weights '{module}.\\*'"):
        built("bert")
    built("bert", ignore_weights=[f"{module}.*"])


def test_pretraining_heads_a_pooler_and_old_buffers_may_be_left_over():
    unused = ["cls.predictions.bias", "cls.seq_relationship.weight", "bert.pooler.dense.weight"]
    built(add_weights(saved("ForTokenClassification", "bert"), *unused))
    built(add_weights(saved("ForCausalLM", "gpt2"), "transformer.h.0.attn.masked_bias"))
    built(saved("ForSeq2SeqLM", "t5"), task="sentence-embedding")


def test_an_adapter_is_not_left_out(write, monkeypatch):
    monkeypatch.setattr("transformers.utils.is_peft_available", lambda: False)
    write(saved(CLASSIFIER, "bert") / "adapter_config.json", '{"peft_type": "LORA"}')
    with pytest.raises(InputError, match="peft"):
        built("bert")


@pytest.mark.parametrize("side", ["Vision", "Text"])
def test_one_half_of_clip_keeps_its_projection(side):
    config = tiny.config_of(f"clip_{side.lower()}_model", projection_dim=8)
    model = getattr(transformers, f"CLIP{side}ModelWithProjection")(config).eval()
    pictures = transformers.CLIPImageProcessorPil(size=tiny.SIDE, crop_size=tiny.SIDE)
    processor, raw = (pictures, PHOTO) if side == "Vision" else (tiny.tokenizer(), TEXTS[0])
    model.save_pretrained("clip"), processor.save_pretrained("clip")
    with torch.no_grad():
        (wanted,) = model(**processor(raw, return_tensors="pt"))[0]
    assert wanted.shape == (8,)
    np.testing.assert_allclose(exported("clip")(raw)["embedding"], wanted, atol=1e-4)


def test_the_features_of_a_map_are_its_mean():
    answer = exported(saved("", "poolformer"), task="image-feature-extraction")(PHOTO)
    processor = transformers.AutoImageProcessor.from_pretrained("poolformer", backend="pil")
    theirs = transformers.pipeline(
        "image-feature-extraction", "poolformer", image_processor=processor
    )
    wanted = np.mean(theirs(Image.fromarray(PHOTO))[0], (1, 2))
    np.testing.assert_allclose(answer["embedding"], wanted, atol=1e-4)


def test_a_wrong_head_of_ours_is_caught(monkeypatch):
    def last_token(self, pixel_values):
        return self.model(pixel_values).last_hidden_state[:, -1]

    monkeypatch.setattr(heads.ImageEncoder, "forward", last_token)
    with pytest.raises(VerificationError, match="own answer"):
        exported(saved("", "vit"))


@pytest.mark.parametrize(
    ("auto_class", "wrapper"), [(CLASSIFIER, heads.Outputs), ("", sentences.Embedding)]
)
def test_a_change_that_we_make_to_the_model_is_caught(monkeypatch, auto_class, wrapper):
    wrap = wrapper.__init__

    def with_a_layer_less(self, model, *others):
        wrap(self, model, *others)
        next(m for m in model.modules() if isinstance(m, torch.nn.ModuleList)).pop(0)

    monkeypatch.setattr(wrapper, "__init__", with_a_layer_less)
    with pytest.raises(VerificationError, match="own answer"):
        exported(saved(auto_class, "bert"))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Perceiver", {"size": 64, "crop_size": 73}),
        ("CLIP", {"do_resize": False, "crop_size": 64}),
        ("CLIP", {"size": {"shortest_edge": 64, "longest_edge": 90}, "crop_size": 64}),
        ("CLIP", {"size": 64, "crop_size": 64, "do_rescale": False}),
        ("PoolFormer", {"size": 64, "crop_size": 64}),
    ],
)
def test_an_image_of_any_shape_is_prepared_as_by_the_processor(name, settings):
    processor = getattr(transformers, f"{name}ImageProcessorPil")(**settings)
    processor.save_pretrained(saved("ForImageClassification", "vit"))
    model = built("vit")
    pixels = model.context.inputs.inputs["pixel_values"].pixels
    for image in (PHOTO, PHOTO[:41, :30], PHOTO[:59], PHOTO[:, :70], PHOTO[:64, :65]):
        own = onnxport.apply_steps(model.steps[: kinds(model).index("run")], image)
        wanted = processor(image, return_tensors="np")["pixel_values"].transpose(0, 2, 3, 1)
        np.testing.assert_allclose((own - pixels.mean) / pixels.std, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        (("", "vit"), {"resample": 5}),
        (
            ("", "vit"),
            {"size": {"max_height": 64, "max_width": 64}, "do_pad": True, "pad_size": 64},
        ),
        (("ForSpeechSeq2Seq", "whisper"), {"padding_side": "left"}),
        (("ForSpeechSeq2Seq", "whisper"), {"padding_value": 0.5}),
        (("ForSpeechSeq2Seq", "whisper"), {"dither": 1e-4}),
    ],
)
def test_a_setting_that_no_step_follows_is_a_missing_step(model, settings):
    folder = saved(*model)
    assert "missing" not in kinds(built(folder))
    edit(folder / "preprocessor_config.json", **settings)
    assert kinds(built(folder))[1] == "missing"
