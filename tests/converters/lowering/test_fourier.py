import pytest
import torch
from torch import fft, nn
from torch.export import Dim

from tests.converters.layers.runner import Case, Fn, case_tests
from tests.converters.lowering.lowered import lower, ops

rng = torch.Generator().manual_seed(0)
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def rnd(*shape):
    return torch.randn(shape, generator=rng)


def every_norm(x):
    found = []
    for norm in (None, "ortho", "forward"):
        z = fft.rfftn(x, norm=norm)
        found += [torch.view_as_real(z), fft.irfftn(z * z, x.shape, norm=norm), fft.ifft2(z, norm=norm).imag]
    return found


def other_sizes(x):
    z = fft.fft(x, 9, 0)
    return fft.irfft(z, 6, 0), fft.irfft(z, 21), fft.hfft(z), fft.ihfft(x).imag, fft.fftshift(z).real


def arithmetic(x):
    z = fft.rfft(x)
    a, b = z.chunk(2)
    mixed = torch.cat([a * b.conj(), a / (b + 2j)]) - torch.polar(z.abs(), z.angle() / 2) + x[:, :1]
    masked = torch.where(z.abs() > 2, z**2, torch.exp(1j * z.angle()))
    return fft.irfft(mixed + masked), z.angle(), z.conj().imag, (z @ z.T).mean(0).abs()


def with_numbers(x):
    z = fft.rfft(x)
    found = (1 - z, (1 + 2j) - z, torch.rsub(z, 2, alpha=3), z.masked_fill(z.abs() > 2, 0), z.sgn())
    return [torch.view_as_real(result) for result in found]


def round_trip(x, **options):
    options["window"] = torch.hann_window(options.get("win_length", 16), device=x.device) + 0.1
    length = options.pop("length", None)
    z = torch.stft(x, 16, return_complex=True, **options)
    return z.abs(), torch.istft(z * z.abs().sigmoid(), 16, length=length, **options)


class Spectral(nn.Module):
    """A layer of a Fourier neural operator."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.complex(rnd(3, 3, 4), rnd(3, 3, 4)))

    def forward(self, x):
        z = fft.rfft(x)
        out = torch.zeros(z.shape, dtype=z.dtype, device=x.device)
        out[..., :4] = torch.einsum("bix,iox->box", z[..., :4], self.weight)
        return fft.irfft(out, x.shape[-1])


BOTH = [{0: Dim("batch", max=8), 1: Dim("length", min=32, max=400)}]
CASES = {
    "every_norm": Case(every_norm, (rnd(3, 4, 5),), tolerance=CLOSE),
    "other_sizes": Case(other_sizes, (rnd(6, 8),), tolerance=CLOSE),
    "arithmetic": Case(arithmetic, (rnd(4, 8),), tolerance=CLOSE),
    "with_numbers": Case(with_numbers, (rnd(4, 8),), tolerance=CLOSE),
    "longest": Case(lambda x: fft.rfft(x).abs(), (rnd(1024),), tolerance=CLOSE),
    "complex_weight": Case(Spectral(), (rnd(2, 3, 12),), tolerance=CLOSE),
    "stft": Case(
        lambda x: round_trip(x, hop_length=5, win_length=11, normalized=True, length=62),
        (rnd(64),),
        tolerance=CLOSE,
    ),
    "padded_stft": Case(lambda x: round_trip(x, center=False, length=70), (rnd(2, 64),), tolerance=CLOSE),
    "dynamic_stft": Case(round_trip, (rnd(2, 64),), [{0: Dim.AUTO, 1: Dim.AUTO}], ((rnd(3, 51),),), CLOSE),
    "dynamic_points": Case(
        lambda x: (fft.fftn(x, dim=(1, 2)).real, fft.irfft(fft.rfft(x, dim=1, norm="ortho"), x.shape[1], 1)),
        (rnd(2, 40, 4),),
        BOTH,
        ((rnd(3, 33, 4),), (rnd(2, 400, 4),)),
        CLOSE,
    ),
}
test_network, test_engine = case_tests(CASES)


def lowered(fn, size=16, **how):
    return lower(torch.export.export(Fn(fn), (rnd(2, size),)), **how)


def test_only_the_parts_that_are_read_are_computed_and_the_matrices_come_from_the_recipe():
    found = lowered(lambda x: fft.rfft(x).real + 1)
    assert ops(found.gm) == ["matmul.default", "add.Tensor"]
    assert found.recipe is not None


@pytest.mark.parametrize(
    ("fn", "how"),
    [
        (lambda x: fft.rfft(x).abs(), {"size": 1025}),
        (lambda x: fft.rfft(x) * 2, {}),
        (lambda x: fft.rfft(x).tan().abs(), {}),
        (lambda x: fft.rfft(x.double()).abs(), {}),
        (lambda x: fft.rfft(x).abs(), {"forced": ["aten._fft_r2c"]}),
        (lambda x: fft.rfft(x).abs(), {"edition": 1}),
    ],
    ids=["too_long", "complex_result", "no_rule", "float64", "forced", "first_edition"],
)
def test_the_transform_stays(fn, how):
    assert "_fft_r2c.default" in ops(lowered(fn, **how).gm)
