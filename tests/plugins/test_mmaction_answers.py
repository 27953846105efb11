"""From a video file to the label that `inference_recognizer` gives."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest

import onnxport
import onnxport_runner
from helpers import metadata
from lookup_models import evaluated
from onnxport import VerificationError
from onnxport.answers.generated import write_video
from openmmlab import save_checkpoint

CROPS = {"TSNHead": "TenCrop", "TSMHead": "ThreeCrop", "I3DHead": "ThreeCrop"}
BACKBONES = {
    "TSNHead": {"type": "ResNet"},
    "TSMHead": {"type": "ResNetTSM", "num_segments": 2, "is_shift": False},
    "I3DHead": {"type": "ResNet3dSlowOnly", "base_channels": 4},
}


def write_config(head, average="prob", classes=7):
    is_3d, layout = head == "I3DHead", "NCTHW" if head == "I3DHead" else "NCHW"
    segments = {"num_segments": 2} if head == "TSMHead" else {}
    model = {
        "type": "Recognizer3D" if is_3d else "Recognizer2D",
        "backbone": {"depth": 18, "pretrained": None, "num_stages": 1, **BACKBONES[head]},
        "cls_head": {"type": head, "num_classes": classes, "average_clips": average, **segments},
        "data_preprocessor": {"type": "ActionDataPreprocessor", "format_shape": layout},
    }
    model["backbone"] |= {"out_indices": (0,), "dilations": (1,)}
    for name in ("spatial_strides", "temporal_strides", "inflate") if is_3d else ("strides",):
        model["backbone"][name] = (1,)
    model["cls_head"]["in_channels"] = 4 if is_3d else 64
    model["data_preprocessor"] |= {"mean": [120, 110, 100], "std": [50, 60, 70]}
    pipeline = [
        {"type": "DecordInit"},
        {"type": "SampleFrames", "clip_len": 4 if is_3d else 1, "num_clips": 2, "test_mode": True},
        {"type": "DecordDecode"},
        {"type": "Resize", "scale": (-1, 32)},
        {"type": CROPS[head], "crop_size": 32},
        {"type": "FormatShape", "input_format": layout},
        {"type": "PackActionInputs"},
    ]
    Path("config.py").write_text(f"model = {model!r}\ntest_pipeline = {pipeline!r}")


def run(head, average="prob", **options):
    write_config(head, average)
    Path("videos").mkdir(exist_ok=True)
    write_video(Path("videos/wide.mp4"))
    write_video(Path("videos/tall.avi"), 90, 50, 3)
    return onnxport.run(
        "mmaction",
        config="config.py",
        random_weights=True,
        samples="videos",
        static=not options.get("average_clips"),
        **options,
    )


@pytest.mark.parametrize(
    ("head", "average", "options"),
    [
        ("TSNHead", "prob", {"softmax": True}),
        ("TSMHead", "prob", {"input_format": "uint8-nhwc"}),
        ("TSMHead", "score", {"average_clips": True, "with_preprocessing": True}),
        ("I3DHead", "prob", {}),
        ("I3DHead", "score", {"shape": [2, 3, 6, 24, 24]}),
    ],
    ids=str,
)
def test_the_label_is_the_framework_s(head, average, options):
    assert run(head, average, **options).answers.checked == 2
    assert len(onnxport_runner.load("tmp.onnx")("videos/wide.mp4")["top"]) == 5
    facts = metadata("tmp.onnx")
    assert facts["config_average_clips"] == average
    if "shape" in options:
        assert json.loads(facts["sampling"])["clip_len"] == 6


def test_a_wrong_way_to_average_is_caught(monkeypatch):
    from onnxport_mmaction.workarounds import import_framework

    import_framework()
    from onnxport_mmaction import steps

    monkeypatch.setattr(steps, "_averaging", lambda *_: ["softmax", "average_rows"])
    with pytest.raises(VerificationError, match="average_rows"):
        run("TSNHead")


def test_labels_with_ids_go_to_those_columns_and_videos_serve_the_gate(write):
    Path("videos").mkdir()
    for number in range(2):
        write_video(Path(f"videos/{number}.mp4"), 40, 60 + 8 * number, 9)
    result = run("I3DHead", labels=write("map.txt", "1: bend\n3: crouch\n"), precision="fp16")
    assert json.loads(metadata("tmp.onnx")["labels"]) == ["0", "bend", "2", "crouch", "4", "5", "6"]
    score = result.approximation.trials[-1].scores[0]
    assert (score.output, score.measure, score.raw_files) == ("the answers", "top1", 3)


def test_other_colours_than_decord_s_fail_the_check(monkeypatch):
    """OpenCV is made to err in the runner and in the reference alike, as 4.12 does."""
    convert = cv2.cvtColor
    monkeypatch.setattr(cv2, "cvtColor", lambda *given: cv2.add(convert(*given), (9, 0, 0, 0)))
    with pytest.raises(VerificationError, match="decord"):
        run("I3DHead")


def test_a_frame_that_decord_took_for_another_is_corrected():
    from decord import VideoReader

    from onnxport_mmaction.decoders import correct_frames

    write_video(Path("a.mp4"))
    right, wrong = VideoReader("a.mp4").get_batch([20, 24]).asnumpy()
    result = {"frame_inds": [20], "imgs": [wrong]}
    assert "wrong frames" in correct_frames(result, Path("a.mp4"))[0]
    np.testing.assert_allclose(result["imgs"][0].astype(int), right, atol=3)


def test_eval_gives_the_accuracy_of_mmaction_on_videos_and_on_raw_frames(cli):
    from onnxport_mmaction.workarounds import import_framework

    import_framework()
    from mmaction.apis import inference_recognizer
    from mmaction.evaluation import AccMetric
    from mmaction.registry import MODELS
    from mmengine import Config, DefaultScope
    from mmengine.dataset import Compose

    write_config("TSNHead", classes=20)
    model = save_checkpoint(MODELS, "config.py", "mmaction")
    metric, videos, folders = AccMetric("top_k_accuracy"), [], []
    Path("videos_val").mkdir()
    for number, rank in enumerate([0, 0, 3, 4, 5, 19]):
        write_video(video := Path(f"videos_val/clip {number}.mp4"), 40 + 8 * number, 64, 12)
        with DefaultScope.overwrite_default_scope("mmaction"):
            steps = Compose(Config.fromfile("config.py").test_pipeline)
            sample = inference_recognizer(model, str(video), steps)
        label = int(sample.pred_score.argsort(descending=True)[rank])
        metric.process([], [sample.set_gt_label(label).to_dict()])
        Path(f"rawframes/{number}").mkdir(parents=True)
        frames = cv2.VideoCapture(str(video))
        for frame in range(1, 13):
            cv2.imwrite(f"rawframes/{number}/img_{frame}.png", frames.read()[1])
        videos.append(f"{video.name} {label}")
        folders.append(f"{number} 12 {label}")
    wanted = metric.compute_metrics(metric.results)
    assert 0 < wanted["top1"] < wanted["top5"] < 1
    for lines in (videos, folders):
        Path("val_list.txt").write_text("\n".join(lines))
        line = "--data val_list.txt --plugin mmaction config.py --weights epoch_1.pth"
        found = evaluated(cli, line)["files"][0]["metrics"]
        assert (found["accuracy"], found["top5_accuracy"]) == (wanted["top1"], wanted["top5"])
