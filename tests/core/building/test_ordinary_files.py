"""Files as people have them give the clean file's result, and hostile ones a short refusal."""

import io
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from helpers import NET_LINE, Net, assert_matches, export, interface
from onnxport import Axis, Input, InputError
from onnxport._support.arrays import ArrayStore
from onnxport.building.inputs.describe import plan_for
from onnxport.building.inputs.samples import read_samples


def rezipped(path, change=lambda data: data, method=zipfile.ZIP_STORED):
    with (
        zipfile.ZipFile(io.BytesIO(Path(path).read_bytes())) as old,
        zipfile.ZipFile(path, "w", method) as new,
    ):
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name.endswith(".pkl") else old.read(name))


def replacing(old, new):
    def change(data):
        assert old in data
        return data.replace(old, new)

    return change


def with_numpy_package(name):
    return replacing(b"numpy.core." if np.__version__.startswith("1.") else b"numpy._core.", name)


@pytest.mark.parametrize(
    "how",
    [
        {"change": replacing(b"X\3\0\0\0cpu", b"X\6\0\0\0cuda:1")},
        {"change": with_numpy_package(b"numpy.core.")},
        {"change": with_numpy_package(b"numpy._core.")},
        {"method": zipfile.ZIP_DEFLATED},
    ],
    ids=["saved on CUDA", "under NumPy 1", "under NumPy 2", "compressed"],
)
def test_checkpoints_from_elsewhere(cli, net, how):
    torch.save({"model": net.state_dict(), "best": np.float64(0.9), "log": np.ones(2)}, "best.pt")
    rezipped("best.pt", **how)
    assert cli(NET_LINE)[0] == 0
    assert_matches("model.onnx", net, torch.randn(2, 3, 32, 32))


@pytest.mark.parametrize("shape", ["1,3,8,8", "[1, 3, 8, 8]", "1X3X8X8"])
def test_paths_with_spaces_and_other_scripts(cli, net, shape):
    (folder := Path("мои 模型 (v2)")).mkdir()
    code, weights = (
        Path("net.py").rename(folder / "my net.PY"),
        Path("best.pt").rename(folder / "é.PT"),
    )
    line = ["--model", f"{code}:Net", "--weights", weights, "--input", f"x:{shape}"]
    assert cli("run --plugin generic", *line, "-o", folder / "出力.ONNX")[0] == 0
    assert interface(folder / "出力.ONNX")["x"] == ["batch", 3, 8, 8]


def test_arrays_as_people_save_them():
    values = np.arange(12.0).reshape(3, 4)
    Path("samples").mkdir()
    with Path("samples/A.NPY").open("wb") as stream:
        np.save(stream, values)
    np.save("samples/b.npy", np.asfortranarray(values[None].astype(">f4")))
    np.savez_compressed("samples/c.npz", anything=values.astype(np.int16))
    found = read_samples(
        Path("samples"), plan_for(Input((Axis("batch"), 3, 4))), ArrayStore(Path())
    )
    assert [(s.feed[0].dtype, s.feed[0].tolist()) for s in found] == [
        (np.float32, [values.tolist()])
    ] * 3


def test_an_array_cannot_claim_more_than_it_holds_or_run_code():
    with Path("huge.npy").open("wb") as stream:
        np.lib.format.write_array_header_1_0(
            stream, {"descr": "<f4", "fortran_order": False, "shape": (10**13,)}
        )
    with pytest.raises(InputError, match="cut short"):
        export(Net(), samples="huge.npy")
    np.save("objects.npy", np.array([{}]))
    with pytest.raises(InputError, match="allow_pickle"):
        export(Net(), samples="objects.npy")


@pytest.mark.parametrize("more", ["--input y:1x3x99999x99999", "--dynamic 2=h,999999999.."])
def test_an_input_past_the_limit_is_refused_before_it_is_drawn(cli, net, more):
    code, _, err = cli(f"{NET_LINE} {more}")
    assert code == 2 and "the limit is" in err
