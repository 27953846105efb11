"""Whisper on sounds of any length, held to `generate()`. The tiny model's window is 3 s."""

import json
import shutil
import tracemalloc
from dataclasses import replace
from pathlib import Path

import jiwer
import numpy as np
import pytest
import soundfile
import tiny_transformers as tiny
import torch
import transformers
from onnxport._runner.predictor import load as load_as_the_core
from scipy.signal import resample_poly
from transformers_census import SETTINGS

import onnxport
import onnxport_runner
from lookup_models import evaluated
from onnxport.answers.distance import Differs
from onnxport.answers.generated import write_sound
from onnxport.answers.tokens import GenerationCheck
from onnxport.evaluating.tasks.transcription import as_spoken
from onnxport_runner.cli import main as predict_command
from onnxport_transformers import whisper
from transformers_folders import edit

ZERO = 260
SPECIAL = {
    "lang_to_id": {"<|en|>": 250, "<|de|>": 251},
    "task_to_id": {"transcribe": 252},
    "task": "transcribe",
    "is_multilingual": True,
    "no_timestamps_token_id": ZERO - 1,
    "max_initial_timestamp_index": 20,
    "eos_token_id": 249,
    "max_new_tokens": 12,
    "_from_model_config": False,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    settings = SETTINGS["whisper"] | {"encoder_layers": 1, "decoder_layers": 1}
    folder = tmp_path_factory.mktemp("whisper")
    tiny.save(folder, "ForSpeechSeq2Seq", "whisper", **settings, vocab_size=ZERO + 151)
    edit(folder / "generation_config.json", **SPECIAL)
    answers = onnxport.run("transformers", model=str(folder), output=folder / "parts").answers
    assert answers.checked == 3 and not answers.caveats
    write_sound(folder / "long.wav", 9.37, 22050)
    return folder


@pytest.fixture(scope="module")
def framework(folder):
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(folder)
    sound = resample_poly(soundfile.read(folder / "long.wav", dtype="float32")[0], 16000, 22050)
    return model, transformers.AutoFeatureExtractor.from_pretrained(folder), sound


@pytest.mark.parametrize(
    ("samples", "settings"),
    [(None, {}), (None, {"num_beams": 2}), (48_170, {}), (20_000, {"max_new_tokens": 5})],
)
def test_segments_are_generate_s(folder, framework, samples, settings):
    model, extractor, sound = framework
    sound = sound[:samples]
    whole = {"truncation": False, "padding": "longest"} if len(sound) > 48_000 else {}
    features = extractor(sound, sampling_rate=16000, return_tensors="pt", **whole)
    wanted = model.generate(**features, return_timestamps=True, return_segments=True, **settings)
    predict = onnxport_runner.load(folder / "parts", timestamps=True, threads=1, **settings)
    pieces = list(stream := predict.generate(sound if samples else folder / "long.wav"))
    answer = stream.answer()
    assert answer["tokens"] == wanted["sequences"][0].tolist()
    for end in ("start", "end"):
        times = [float(segment[end]) for segment in wanted["segments"][0]]
        assert [segment[end] for segment in answer["segments"]] == pytest.approx(times)
    assert "".join(pieces) == answer["text"] and (samples or len(pieces) > 1)


def test_the_command_prints_times_and_tells_of_a_cut(folder, capsys):
    shutil.copy(folder / "long.wav", ".")
    words = [str(folder / "parts"), "long.wav"]
    assert predict_command([*words, "--timestamps", "--max-new-tokens", "2"]) == 0
    out, err = capsys.readouterr()
    assert "long.wav: [00:03.00 --> " in out and "unfinished" in err
    assert predict_command(words) == 0 and capsys.readouterr().out.count("\n") == 1
    encoder = onnxport_runner.load(folder / "parts/encoder.onnx")
    assert "first window" in encoder("long.wav")["notes"][0]


def test_a_long_sound_is_never_held(folder):
    soundfile.write("long.flac", np.zeros(8000 * 400, np.int16), 8000)
    steps = onnxport_runner.load(folder / "parts")._pipeline
    tracemalloc.start()
    try:
        spectrogram = steps.prepare(Path("long.flac")).spectrogram
        window_at = spectrogram.reader()
        assert (
            sum(window_at(n).size for n in range(0, 40_000, 300)) and spectrogram.frames == 40_000
        )
        # At the model's rate, the sound alone has 26 MB.
        assert tracemalloc.get_traced_memory()[1] < 15e6
    finally:
        tracemalloc.stop()


def test_the_check_refuses_wrong_timestamps(folder, framework):
    model, extractor, sound = framework
    with torch.no_grad():
        reference = whisper.transcript(model, extractor, tiny.tokenizer(), sound[:60_000])
    predict = load_as_the_core(folder / "parts", threads=1)

    def check(**settings):
        steps = predict._pipeline
        steps = steps.calling(replace(steps.inference, **settings))
        generation = GenerationCheck(steps, predict._network, 1e-6)
        return generation.run_alone(steps.prepare(sound[:60_000]), reference)

    assert check() == 0
    with pytest.raises(Differs):
        check(latest_start=0)


def test_eval_scores_the_folder_of_parts_and_pytorch_alike(cli, folder):
    said = onnxport_runner.load(folder / "parts", threads=1)(folder / "long.wav")["text"]
    truth = f"{said} and more"
    Path("val.jsonl").write_text(json.dumps({"file": f"{folder}/long.wav", "text": truth}))
    found = evaluated(
        cli, f"{folder}/parts --data val.jsonl --plugin transformers --model {folder}"
    )
    wanted = jiwer.cer(as_spoken(truth), as_spoken(said))
    assert found["metric"] == "word_error" and 0 < wanted < 1
    assert [f["metrics"]["character_error"] for f in found["files"]] == pytest.approx([wanted] * 2)
