"""An exported detector on YOLO's annotations: `eval`, and the gate on mAP."""

import json
from pathlib import Path

import pytest
from PIL import Image

import onnxport
import onnxport_runner
import yolo
from helpers import with_step_changed


def test_the_boxes_of_a_file_score_fully_and_those_of_a_wrong_one_do_not(cli):
    options = {"weights": yolo.save(yolo.narrow(), Path("best.pt")), "static": True}
    onnxport.run("ultralytics", output="right.onnx", **options)
    detector = onnxport_runner.load("right.onnx")
    for image in yolo.write_pictures(Path("set"), 8).iterdir():
        width, height = Image.open(image).size
        lines = [
            f"{found['index']} {(x1 + x2) / 2 / width} {(y1 + y2) / 2 / height} "
            f"{(x2 - x1) / width} {(y2 - y1) / height}"
            for found in detector(image)["boxes"]
            for x1, y1, x2, y2 in [found["box"]]
        ]
        Path(f"set/labels/{image.stem}.txt").write_text("\n".join(lines))
    with_step_changed("right.onnx", "normalize", std=[64]).rename("wrong.onnx")
    code, out, _ = cli("eval right.onnx wrong.onnx --data set --json --report report.html")
    right, wrong = json.loads(out)["files"]
    assert code == 0 and right["metrics"]["mAP50-95"] == pytest.approx(1, abs=0.02)
    assert wrong["differences"]["mAP50-95"] < -0.3 and wrong["classes"]
    assert "<img" in Path("report.html").read_text()

    result = onnxport.run("ultralytics", precision="fp16", data="set", max_drop=0.1, **options)
    score = result.approximation.trials[-1].scores[0]
    assert (score.output, score.measure, score.raw_files) == ("the labelled data", "mAP50-95", 4)
