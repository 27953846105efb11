"""Complex arithmetic and Fourier transforms. Many calls share each export, to save time."""

import pytest
import torch
import torch.nn.functional as F
from torch import fft, nn

from helpers import Lambda, assert_matches, export, operators, run_file
from onnxport import Axis, Input
from onnxport.building.inputs.describe import plan_for
from onnxport.exporting.rewrites.standard import StandardRewrites

pytestmark = pytest.mark.filterwarnings("ignore:The length of signal is shorter")

BATCH = Axis("batch", 2)
FREE = plan_for(Input((BATCH, Axis("h", 6), Axis("w", 10))))
WINDOW = torch.hann_window(8)


def assigned(z, w):
    z = z.clone()
    z[:, :2] = w[:, 2:4]
    z[z.real > 1] = 2j
    z.imag = w.real
    z[0] *= w[0]
    return z


def spectrogram(z, **options):
    return torch.stft(z.real.flatten(1), 8, 3, return_complex=True, **options)


ARITHMETIC = {
    "operators": lambda z, w: (2 - z * w + 1j) / w - 3 / z + z / (1 + 2j) + z.real * w,
    "powers": lambda z, w: z**3 + z**0.3 + (z * 0) ** 1.5 + 2**z + z.sqrt() + z.rsqrt(),
    "logarithms": lambda z, w: z.exp() + z.log() + z.log10() + (z * 1e-6).expm1() * 1e6,
    "circular": lambda z, w: z.sin() + z.cos() + z.tan() + z.sinh() + z.cosh() + z.tanh(),
    "polar": lambda z, w: torch.polar(z.abs(), w.angle()) + z.sgn(),
    "far from one": lambda z, w: (z * 1e25).abs() / 1e25 + (w * 1e-25).abs() * 1e25,
    "products": lambda z, w: torch.baddbmm(z @ w.mH, z, w.mT, beta=2j, alpha=0.5),
    "einsum": lambda z, w: torch.einsum("bij,bij->bj", z, w) + torch.linalg.vecdot(z, w, dim=1),
    "layers": lambda z, w: F.conv1d(F.dropout(z, training=False), w, w[:, 0, 0], padding=2),
    "norms": lambda z, w: F.normalize(z, dim=2) * z.std() + torch.linalg.norm(w),
    "layout": lambda z, w: F.pad(torch.cat([z, w.real], 1).flip(2), (1, 2)).view(3, -1).sum(0),
    "choice": lambda z, w: torch.where(z.real > 0, z, 0).lerp(w, 0.3).to(torch.complex128),
    "assignment": assigned,
    "shifts": lambda z, w: fft.ifftshift(z[..., :7], 2) + fft.fftshift(w[..., :7]) * fft.fftfreq(7),
    "stft": lambda z, w: spectrogram(z, win_length=5, window=torch.blackman_window(5)),
    "istft": lambda z, w: torch.istft(spectrogram(z, window=WINDOW) * 1j, 8, 3, window=WINDOW),
    "padded istft": lambda z, w: torch.istft(z, 10, 4, 10, torch.ones(10), False, True, length=50),
}


def assert_real_form_is_right(call, opset=17):
    x = torch.randn(2, 3, 6, 10, 2)

    def run():
        result = call(*map(torch.view_as_complex, x))
        return torch.view_as_real(result.resolve_conj()) if result.is_complex() else result

    rewrites = StandardRewrites(FREE, opset, traced=True)
    with rewrites.active():
        actual = run()
    assert not any("failed" in text for text in rewrites.used)
    torch.testing.assert_close(actual, run(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ARITHMETIC)
def test_the_real_form_gives_the_result_of_torch(name):
    assert_real_form_is_right(ARITHMETIC[name])


def test_a_complex_system_is_solved_as_a_real_one():
    def solved(z, w):
        matrix = z[..., :6] + 8 * torch.eye(6)
        vectors = torch.linalg.solve(matrix, w[..., 0])[..., None]
        return torch.linalg.solve(matrix, w[0, :, :6]) + torch.linalg.inv(matrix) + vectors

    assert_real_form_is_right(solved)


@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"])
def test_each_transform_takes_its_options(name):
    def each(z, w):
        x = z.real if name in ("rfft", "ihfft") else z
        one, two, many = (getattr(fft, name + suffix) for suffix in ("", "2", "n"))
        results = [
            *(one(x), one(x, 7, 1, "ortho"), one(x, n=1100, norm="forward")),
            *(two(x), two(x, s=(9, 4)), many(x), many(x, s=(5, -1), dim=(2, 0), norm="ortho")),
        ]
        return torch.cat([result.flatten() for result in results])

    assert_real_form_is_right(each, opset=11)
    assert_real_form_is_right(each, opset=17)


class Spectral(nn.Module):
    """The layers of a speech enhancer, a Fourier neural operator and a rotary embedding."""

    def __init__(self):
        super().__init__()
        self.mask = nn.Conv1d(33, 33, 1)
        self.modes = nn.Parameter(torch.randn(4, 4, 3, dtype=torch.complex64))
        self.turns = torch.polar(torch.ones(2), torch.randn(2))

    def forward(self, x):
        length, window = x.shape[-1], torch.hann_window(64)
        frames = torch.stft(x[:, 0], 64, 16, window=window, return_complex=True)
        frames = frames * self.mask(frames.abs()).sigmoid()
        enhanced = torch.istft(frames, 64, 16, window=window, length=length)
        spectrum = fft.rfft2(x)
        kept = torch.zeros(x.shape[0], 4, length // 2 + 1, dtype=torch.complex64)
        kept[..., :3] = (spectrum[:, None, :, :3] * self.modes).sum(2)
        pairs = torch.view_as_complex(
            x.transpose(1, 2).reshape(x.shape[0], length, 2, 2).contiguous()
        )
        return enhanced, fft.irfft2(kept, x.shape[1:]), torch.view_as_real(pairs * self.turns)


@pytest.mark.parametrize(("exporter", "opset"), [("torchscript", 11), ("dynamo", 18)])
def test_spectral_layers_take_any_length(exporter, opset):
    model, inputs = Spectral(), Input((BATCH, 4, Axis("time", 80, min=40, max=300)))
    export(model, inputs, exporter=exporter, opset=opset, optimize=False, verify=False)
    assert ("DFT" in operators("model.onnx")) == (opset >= 17)
    for batch, length in ((1, 41), (3, 128), (2, 299)):
        assert_matches("model.onnx", model, torch.randn(batch, 4, length))


def test_all_of_the_arithmetic_has_operators_in_torchscript():
    def each(x):
        z, w = torch.complex(x[0], x[1]), torch.complex(x[2], x[3])
        results = [call(z, w) for call in ARITHMETIC.values()]
        return [torch.view_as_real(r) if r.is_complex() else r for r in results]

    model, x = Lambda(each), torch.randn(4, 3, 6, 10)
    export(model, Input(x.shape), exporter="torchscript", optimize=False, verify=False)
    assert_matches("model.onnx", model, x)


def test_a_conjugated_output_becomes_pairs_of_reals():
    model = Lambda(lambda x: fft.ifft(x).conj())
    assert export(model, Input((BATCH, Axis("time", 9, max=50)))).exporter == "torchscript"
    x = torch.randn(3, 22)
    (pairs,) = run_file("model.onnx", x)
    torch.testing.assert_close(torch.view_as_complex(torch.from_numpy(pairs)), model(x))
