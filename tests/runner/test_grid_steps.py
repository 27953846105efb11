"""The steps for volumes, each against the transform of MONAI that it stands for."""

import nibabel
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from onnxport_monai.framework import import_monai
from onnxport_runner import Data
from onnxport_runner.network import Network, Tensor
from onnxport_runner.vocabulary import parse_step

import_monai()

from monai import inferers, transforms  # noqa: E402
from monai.data import MetaTensor  # noqa: E402

SIZES = st.tuples(*[st.integers(2, 14)] * 3)
SPACINGS = st.tuples(*[st.sampled_from([0.5, 0.78, 1.0, 1.5, 2.37])] * 3)


def both(size, affine=None, channels=2):
    values = np.random.default_rng(0).normal(size=(channels, *size)).astype(np.float32)
    affine = np.eye(len(size) + 1) if affine is None else affine
    return Data(None, values[None], affine=affine), MetaTensor(values.copy(), affine=affine)


def apply(data, kind, **settings):
    parse_step({"kind": kind, **settings}, 1).apply(data)
    return data.values[0]


@given(
    SIZES,
    SPACINGS,
    SPACINGS,
    st.tuples(*[st.sampled_from([0, 7, 90, 180, -100])] * 3),
    st.sampled_from([0, 0, 0.2]),
    st.sampled_from(["RAS", "LPS", "SAR"]),
)
def test_orienting_and_resampling_there_and_back(size, old, new, angles, shear, directions):
    axes = Rotation.from_euler("xyz", angles, degrees=True).as_matrix() @ np.diag(old)
    axes[0] += shear * axes[1]
    data, tensor = both(size, nibabel.affines.from_matvec(axes, [3, -20, 7]))
    own = transforms.Compose([transforms.Orientation(directions), transforms.Spacing(new)])
    wanted = own(tensor)
    apply(data, "orient", directions=directions)
    np.testing.assert_allclose(apply(data, "resample", spacing=list(new)), wanted, atol=1e-5)
    np.testing.assert_allclose(apply(data, "restore"), own.inverse(wanted), atol=1e-5)


@given(SIZES, SIZES, st.sampled_from(["linear", "corners", "area", "nearest", "nearest_centre"]))
def test_resizing_there_and_back(old, new, method):
    data, tensor = both(old)
    mode = {"corners": "trilinear", "linear": "trilinear", "nearest_centre": "nearest-exact"}
    own = transforms.Resize(
        new, mode=mode.get(method, method), align_corners=method == "corners" or None
    )
    wanted = own(tensor)
    settings = (
        {"filter": "linear", "align_corners": True} if method == "corners" else {"filter": method}
    )
    np.testing.assert_allclose(
        apply(data, "resize_grid", size=list(new), **settings), wanted, atol=1e-5
    )
    np.testing.assert_allclose(apply(data, "restore"), own.inverse(wanted), atol=1e-5)


@given(
    SIZES,
    st.tuples(*[st.integers(3, 8)] * 3),
    st.sampled_from([0, 0.25, 0.625]),
    st.sampled_from(["constant", "gaussian"]),
    st.sampled_from([("constant", "constant"), ("edge", "replicate")]),
)
def test_a_sliding_window(size, window, overlap, blend, padding):
    def net(batch):
        return batch.cumsum(2).cumsum(4)[:, :1]

    data, tensor = both(size)
    tensors = [Tensor("x", "float32", ["batch", 2, *window])]
    step = {"size": list(window), "overlap": [overlap], "blend": blend, "padding": padding[0]}
    network = Network(tensors, tensors, lambda feed: [net(feed[0])])
    parse_step({"kind": "sliding_window", "pad_value": 2, **step}, 1).infer(data, network)
    fill = 2 if padding[0] == "constant" else 0
    own = inferers.SlidingWindowInferer(
        window, 4, overlap, blend, padding_mode=padding[1], cval=fill
    )
    np.testing.assert_allclose(data.values, own(tensor.as_tensor()[None], net), atol=1e-4)


@pytest.mark.parametrize(
    ("step", "own"),
    [
        (
            {"kind": "scale_range", "from_low": -1, "from_high": 0.5, "to_low": -1, "clip": True},
            transforms.ScaleIntensityRange(-1, 0.5, -1, 1, clip=True),
        ),
        (
            {"kind": "scale_extremes", "per_channel": True},
            transforms.ScaleIntensity(channel_wise=True),
        ),
        (
            {"kind": "scale_percentiles", "lower": 5, "upper": 99.5},
            transforms.ScaleIntensityRangePercentiles(5, 99.5, 0, 1),
        ),
        ({"kind": "standardize"}, transforms.NormalizeIntensity()),
        (
            {"kind": "standardize", "nonzero": True, "per_channel": True},
            transforms.NormalizeIntensity(nonzero=True, channel_wise=True),
        ),
        (
            {"kind": "crop_foreground", "margin": 1, "multiple": [4]},
            transforms.CropForeground(margin=1, k_divisible=4, allow_smaller=False),
        ),
        ({"kind": "argmax"}, transforms.AsDiscrete(argmax=True)),
    ],
    ids=lambda value: value["kind"] if isinstance(value, dict) else "",
)
def test_a_step_on_values(step, own):
    data, tensor = both((9, 12, 7))
    data.values[:, :, :3] = tensor[:, :3] = 0
    np.testing.assert_allclose(apply(data, **step), own(tensor), atol=1e-5)


def test_keeping_the_largest_parts():
    labels = np.random.default_rng(0).choice(3, (1, 12, 12, 12), p=[0.5, 0.25, 0.25])
    wanted = transforms.KeepLargestConnectedComponent(connectivity=1)(torch.tensor(labels))
    assert (wanted != labels).any()
    np.testing.assert_array_equal(
        apply(Data(None, labels[None]), "keep_largest", connectivity=1), wanted
    )


@pytest.mark.parametrize("axes", [(), (1,), (2,), (1, 2)], ids=str)
@pytest.mark.parametrize("origin", [0, 7])
@pytest.mark.parametrize("sform_scale", [1, 2])
def test_the_affine_is_monai_s(axes, origin, sform_scale):
    qform = nibabel.affines.from_matvec(np.diag([1.5, 2, 3]), [origin, 0, 0])
    volume = nibabel.Nifti1Image(np.ones((4, 5, 6, *axes), np.int16), qform)
    volume.set_qform(qform, 1)
    volume.header.set_sform(qform @ np.diag([-sform_scale, 1, 1, 1]), 1)
    nibabel.Nifti1Image(volume.dataobj, None, volume.header).to_filename("a.nii")
    data = Data("a.nii")
    apply(data, "decode_grid", channels=int(np.prod(axes)))
    np.testing.assert_allclose(data.affine, transforms.LoadImage()("a.nii").meta["original_affine"])
