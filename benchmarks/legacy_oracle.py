"""Checks the translation of 0.x configs and checkpoints against the real 0.x stack.

    python benchmarks/legacy_oracle.py PYTHON_OF_THE_0_X_ENVIRONMENT

That environment needs torch, setuptools 79 and, with `--no-deps --no-build-isolation`, mmcv 1.7.0,
mmaction2 0.24.1, mmdet 2.28.2 and mmocr 0.6.3. There each model is built from a config that its
package ships, saved and run. Here it is exported, and the file is compared with those outputs.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import torch

CASES = {
    "mmaction/recognition/tsn/tsn_r50_1x1x3_100e_kinetics400_rgb": (1, 3, 3, 32, 32),
    "mmaction/recognition/tsm/tsm_r50_1x1x8_50e_kinetics400_rgb": (1, 8, 3, 32, 32),
    "mmaction/recognition/i3d/i3d_r50_32x2x1_100e_kinetics400_rgb": (1, 1, 3, 8, 32, 32),
    "mmaction/recognition/slowfast/slowfast_r50_4x16x1_256e_kinetics400_rgb": (1, 1, 3, 16, 32, 32),
    "mmaction/recognition/tsn/tsn_r50_320p_1x1x3_110e_kinetics400_flow": (1, 3, 10, 32, 32),
    "mmaction/recognition_audio/resnet/tsn_r18_64x1x1_100e_kinetics400_audio_feature": (
        1,
        1,
        1,
        32,
        80,
    ),
    "mmaction/localization/bsn/bsn_tem_400x100_1x16_20e_activitynet_feature": (1, 400, 100),
    "mmocr/kie/sdmgr/sdmgr_novisual_60e_wildreceipt": (5, 5, 5),
    "mmocr/textdet/dbnet/dbnet_r18_fpnc_1200e_icdar2015": (1, 3, 32, 32),
    "mmocr/textdet/fcenet/fcenet_r50_fpn_1500e_icdar2015": (1, 3, 64, 64),
    "mmocr/textdet/textsnake/textsnake_r50_fpn_unet_1200e_ctw1500": (1, 3, 64, 64),
    "mmocr/textrecog/crnn/crnn_academic_dataset": (1, 1, 32, 64),
}


def old_outputs(case: str, model: torch.nn.Module, x: torch.Tensor) -> tuple[list, torch.Tensor]:
    """The inputs, and the part of the output that the exported file has first."""
    if "audio" in case:
        return [x], model.cls_head(model.extract_feat(x[0]))
    if "recognition" in case:
        return [x], model.forward_dummy(x)[0]
    if "localization" in case:
        return [x], model._forward(x)
    if "kie" in case:
        texts = torch.tensor([[3, 91, 1], [7, -1, -1], [-1, -1, -1], [5, 5, 9], [60, 2, -1]]).int()
        return [x, texts], model.bbox_head([x], [texts], None)[0].softmax(-1)
    if "crnn" in case:  # the blank moves from the front to the back
        return [x], model.decoder(model.backbone(x), None, None, None, False).softmax(-1).roll(
            -1, -1
        )
    maps = model.bbox_head(model.extract_feat(x))
    return [x], maps[:, 0] if "dbnet" in case else maps[0][0] if "fcenet" in case else maps


@torch.no_grad()
def record(folder: Path) -> None:
    for name in (
        "lanms",
        "mmcv._ext",
        "imgaug",
        "imgaug.augmenters",
    ):  # compiled, or not for NumPy 2
        sys.modules[name] = MagicMock(__spec__=MagicMock())
    import mmaction.models
    import mmcv
    import mmocr.models

    for index, (case, shape) in enumerate(CASES.items()):
        package, _, rest = case.partition("/")
        path = Path(sys.modules[package].__path__[0], ".mim/configs", f"{rest}.py")
        settings = mmcv.Config.fromfile(str(path)).model
        build = (
            mmaction.models.build_model if package == "mmaction" else mmocr.models.build_detector
        )
        if "pretrained" in settings.get("backbone", {}):
            settings.backbone.pretrained = None
        torch.manual_seed(0)
        model = build(settings)
        torch.nn.Module.train(model, False)
        for module in model.modules():
            if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
                module.running_mean.normal_(0, 0.1)
                module.weight.uniform_(0.8, 1.2)
        torch.save({"state_dict": model.state_dict()}, folder / f"{index}.pth")
        inputs, output = old_outputs(case, model, torch.randn(shape))
        np.savez(folder / f"{index}.npz", *inputs, output=output, config=str(path))


def compare(folder: Path) -> None:
    import onnxruntime

    import onnxport

    for index, (case, shape) in enumerate(CASES.items()):
        saved, plugin = np.load(folder / f"{index}.npz"), case.partition("/")[0]
        fixed = {"shape": list(shape)} if plugin == "mmaction" else {}
        if "text" in case:
            fixed = {"size": list(shape[2:]), "static": True}
        files = {"config": str(saved["config"]), "weights": folder / f"{index}.pth"}
        result = onnxport.run(plugin, output=folder / "model.onnx", **files, **fixed)
        feed = {info.name: saved[f"arr_{n}"] for n, info in enumerate(result.inputs)}
        got, wanted = onnxruntime.InferenceSession(result.path).run(None, feed)[0], saved["output"]
        error = np.abs(got - wanted).max() / np.abs(wanted).max()
        print(f"{case}: {error:.0e} of the output's size", flush=True)
        assert error < 1e-4


if __name__ == "__main__":
    if sys.argv[1] == "--record":
        record(Path(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory() as work:
            subprocess.run([sys.argv[1], __file__, "--record", work], check=True)
            compare(Path(work))
