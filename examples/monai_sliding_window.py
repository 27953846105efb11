"""Trains a small 3D UNet, exports it as a bundle, and segments a whole volume with the ONNX file.

python examples/monai_sliding_window.py FOLDER
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from monai.data import create_test_image_3d
from monai.inferers import sliding_window_inference
from monai.losses import DiceCELoss
from monai.networks.nets import UNet

import onnxport

PATCH = [32, 32, 32]
NETWORK = {
    "spatial_dims": 3,
    "in_channels": 1,
    "out_channels": 2,
    "channels": [8, 16, 16],
    "strides": [2, 2],
    "num_res_units": 1,
    "norm": "batch",
}


def volume(size: list[int], seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Bright balls in noise, and their mask."""
    arrays = create_test_image_3d(
        *size,
        num_objs=8,
        rad_max=9,
        noise_max=0.3,
        num_seg_classes=1,
        random_state=np.random.RandomState(seed),
    )
    image, mask = (torch.as_tensor(array, dtype=torch.float32)[None, None] for array in arrays)
    return image, mask


def train() -> UNet:
    torch.manual_seed(0)
    network = UNet(**NETWORK)
    optimizer = torch.optim.Adam(network.parameters(), lr=0.02)
    loss = DiceCELoss(to_onehot_y=True, softmax=True)
    for step in range(100):
        image, mask = volume(PATCH, step)
        optimizer.zero_grad()
        loss(network(image), mask).backward()
        optimizer.step()
    return network.eval()


def save_bundle(network: UNet, folder: Path) -> None:
    image = {"num_channels": 1, "spatial_shape": PATCH, "dtype": "float32", "value_range": [0, 1]}
    pred = {"format": "segmentation", "channel_def": {"0": "background", "1": "ball"}}
    configs = {
        "metadata": {
            "network_data_format": {"inputs": {"image": image}, "outputs": {"pred": pred}}
        },
        "inference": {
            "network_def": {"_target_": "UNet", **NETWORK},
            "inferer": {"_target_": "SlidingWindowInferer", "roi_size": PATCH, "overlap": 0.25},
        },
    }
    for part in ("configs", "models"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    for name, config in configs.items():
        (folder / "configs" / f"{name}.json").write_text(json.dumps(config, indent=2))
    torch.save(network.state_dict(), folder / "models" / "model.pt")


def main(folder: Path) -> None:
    network = train()
    save_bundle(network, folder / "bundle")
    result = onnxport.run("monai", bundle=folder / "bundle", output=folder / "unet.onnx")

    # From here on, only the ONNX file and its metadata are needed.
    session = onnxruntime.InferenceSession(result.path)
    metadata = session.get_modelmeta().custom_metadata_map
    window = {
        "roi_size": json.loads(metadata["patch_size"]),
        "overlap": float(metadata["patch_overlap"]),
    }

    def predictor(patches: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(session.run(None, {"image": patches.numpy()})[0])

    image, truth = volume([70, 60, 50], seed=1000)
    with torch.no_grad():
        from_file, from_torch = (
            sliding_window_inference(image, sw_batch_size=5, predictor=each, **window).argmax(1)
            for each in (predictor, network)
        )
    dice = 2 * (from_file * truth[0]).sum() / (from_file.sum() + truth.sum())
    print(f"Voxels that differ from PyTorch's: {int((from_file != from_torch).sum())}")
    print(f"Dice with the true mask: {dice:.3f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
