"""A file with state, through `initial_state` and `stream`."""

import json

import numpy as np
import onnx
import pytest
import soundfile
import torch
from torch import nn

import onnxport
import onnxport_runner
from helpers import Lambda, export, record
from onnxport import Axis, Input, Pixels
from onnxport_runner import BadFile, BadModel, cli


class Echo(nn.Module):
    def __init__(self):
        super().__init__()
        self.last = torch.full((1, 1), 0.5)

    def forward(self, x):
        y = x + self.last
        self.last = y[:, -1:] / 2
        return y


def echoed(chunks):
    model = Echo()
    return [model(torch.as_tensor(chunk, dtype=torch.float32)).numpy() for chunk in chunks]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("echo") / "echo.onnx"
    onnxport.export(Echo(), {"x": Input([Axis("batch", 2), 160])}, path)
    return path


def test_streams_share_nothing_and_can_be_reset(file):
    predictor, chunks = onnxport_runner.load(file), np.random.default_rng(0).random((3, 4, 160))
    # The first call finds one row where later ones find a batch, so it has a phase of its own.
    initial = {name: array.tolist() for name, array in predictor.initial_state().items()}
    assert initial == {"state.last": [[0.5]], "state.phase": [0]}
    one, other = predictor.stream(), predictor.stream()
    for _ in range(2):
        for chunk, wanted in zip(chunks, echoed(chunks), strict=True):
            other.run(x=chunk * 9)
            outputs = one.run(chunk)
            assert list(outputs) == ["output"]
            np.testing.assert_allclose(outputs["output"], wanted, atol=1e-6)
        one.reset()


def test_a_bad_call_says_why_and_leaves_the_state(file):
    with pytest.raises(onnxport_runner.BadModel, match="no effect"):
        onnxport_runner.load(file, thread=1)
    stream, chunk = onnxport_runner.load(file).stream(), np.ones((2, 160))
    stream(chunk)
    for arrays, says in [
        ([chunk[:1]], "began with batch=2.*reset"),
        ([chunk[:, :9]], r"\[2, 9\], and the model takes \[batch, 160\]"),
        ([chunk, chunk], "takes x"),
        (["noise"], "array of float32"),
    ]:
        with pytest.raises(BadFile, match=says):
            stream.run(*arrays)
    np.testing.assert_allclose(stream(chunk)["output"], echoed([chunk, chunk])[1])


def test_a_sound_is_fed_in_chunks_from_a_file_or_an_array(file):
    predictor, samples = onnxport_runner.load(file), np.sin(np.arange(400) / 9)
    soundfile.write("tone.wav", samples, 8000, "FLOAT")
    wanted = echoed(np.pad(samples, (0, 80)).reshape(3, 1, 160))
    for source in ("tone.wav", samples):
        found = [outputs["output"] for outputs in predictor.stream().sound(source, rate=8000)]
        np.testing.assert_allclose(found, wanted, atol=1e-6)
    assert len(list(predictor.stream().sound("tone.wav", rate=16000))) == 5
    for source, options, says in [
        ("tone.wav", {}, "rate=16000"),
        ("none.wav", {"rate": 8000}, "cannot be read"),
        (samples, {"chunk": 100}, "160"),
    ]:
        with pytest.raises(BadFile, match=says):
            predictor.stream().sound(source, **options)


def test_a_free_length_needs_a_chunk_and_pads_nothing():
    export(Echo(), Input([1, Axis("samples", 160)]))
    stream = onnxport_runner.load("model.onnx").stream()
    with pytest.raises(BadFile, match="chunk=N"):
        stream.sound(np.zeros(250))
    assert [o["output"].size for o in stream.sound(np.zeros(250), chunk=100)] == [100, 100, 50]


def test_frames_go_through_the_steps():
    class Motion(nn.Module):
        before = 0.0

        def forward(self, frame):
            change, self.before = frame.mean((2, 3)) - self.before, frame.mean((2, 3))
            return change

    export(Motion(), Input([Axis("batch"), 3, 8, 8], range=(0, 255), pixels=Pixels()))
    predictor, frame = onnxport_runner.load("model.onnx"), np.full((8, 8, 3), 7, np.uint8)
    for answer, changes in [(predictor, [7, 7]), (predictor.stream(), [7, 0])]:
        assert [answer(frame)["outputs"]["output"].max() for _ in changes] == changes


def test_the_command_points_to_the_stream(file, capsys):
    assert cli.main([str(file), "tone.wav"]) == 2
    assert "stream()" in capsys.readouterr().err


def test_a_sound_model_is_not_told_to_give_pixels():
    export(Lambda(torch.tanh), Input([1, Axis("samples", 160)]))
    with pytest.raises(BadModel, match="run it in ONNX Runtime") as caught:
        onnxport_runner.load("model.onnx")
    assert "pixels" not in str(caught.value) and "current" not in str(caught.value)


@pytest.mark.parametrize(
    "change", [{"input": "other"}, {"data": "AA"}, {"shape": [10**12]}, {"shape": [-1]}]
)
def test_a_damaged_state_is_reported(file, change):
    proto, changed = onnx.load(file), record(file)
    changed["state"][0] |= change
    proto.metadata_props[-1].value = json.dumps(changed)
    onnx.save(proto, "damaged.onnx")
    with pytest.raises(BadModel, match="damaged"):
        onnxport_runner.load("damaged.onnx")
