"""`ConvStream` against one call of `fft_conv`."""

import pytest
import torch

from lswm_kernels import ConvStream, fft_conv
from lswm_kernels._core.tensors import relative_error
from lswm_kernels.conv import stream as tiling


def in_pieces(stream, u, sizes):
    """A size of None is one `step`."""
    outputs, position = [], 0
    for size in sizes:
        if size is None:
            y_t, stream = stream.step(u[..., position])
            outputs.append(y_t[..., None])
        else:
            y, stream = stream.prefill(u[..., position : position + size])
            outputs.append(y)
        position += outputs[-1].shape[2]
    return torch.cat(outputs, 2), stream


@pytest.mark.parametrize("taps", [0, 1, 3, 33, 100])
@pytest.mark.parametrize(("filters", "skips"), [(6, 6), (2, 6), (2, 2), (1, None)])
def test_pieces_give_the_whole_and_its_gradients(taps, filters, skips):
    u, kernel, skip = (
        torch.randn(shape, dtype=torch.float64, requires_grad=True)
        for shape in ((2, 6, 260), (filters, taps), (skips or 0,))
    )
    operands, sizes = (
        [kernel, skip][: 1 + bool(skips)],
        [None, 0, 4, *[None] * 140, 75, *[None] * 40],
    )
    y, expected = in_pieces(ConvStream(*operands), u, sizes)[0], fft_conv(u, *operands)
    dy, leaves = torch.randn_like(u), [u, *operands]
    results = ([each, *torch.autograd.grad(each, leaves, dy)] for each in (y, expected))
    assert max(map(relative_error, *results)) < 1e-12


def test_on_each_backend_in_16_bits(backend):
    u, kernel = torch.randn(2, 3, 100).bfloat16(), torch.randn(3, 64)
    stream = ConvStream(kernel.to(backend.device), backend=backend.name)
    y, _ = in_pieces(stream, u.to(backend.device), [30, *[None] * 40, 30])
    exact = fft_conv(u.double(), kernel.double(), backend="reference")
    assert y.dtype == torch.bfloat16
    assert relative_error(y.cpu(), exact) < 1.1 * relative_error(exact.bfloat16(), exact)


def test_lengths_select_and_storage(tmp_path):
    kernel, u, rest = torch.randn(3, 50), torch.randn(2, 3, 60), torch.randn(3, 3, 40)
    u[0, :, 20:] = torch.nan
    y, stream = ConvStream(kernel).prefill(u, [20, 60])
    assert y[0, :, :20].all() and not y[0, :, 20:].any()
    original = kernel.clone()
    kernel.zero_()
    torch.save(stream.select([1, 0, 0]), tmp_path / "stream.pt")
    y, _ = in_pieces(torch.load(tmp_path / "stream.pt"), rest, [None] * 40)
    for row, prompt in enumerate([u[1], u[0, :, :20], u[0, :, :20]]):
        expected = fft_conv(torch.cat([prompt, rest[row]], 1)[None], original)[0, :, -40:]
        assert relative_error(y[row], expected) < 2e-6


def test_work_is_logarithmic_and_memory_is_bounded(monkeypatch, tmp_path):
    taps, points, stored = 16 * tiling.CHUNK, [], []
    _, stream = ConvStream(torch.ones(1, taps)).prefill(torch.zeros(1, 1, 0))

    def counted(u, *args, **options):
        points.append(u.shape[-1])
        return fft_conv(u, *args, **options)

    monkeypatch.setattr(tiling, "fft_conv", counted)
    for _ in range(3):
        _, stream = in_pieces(stream, torch.ones(1, 1, taps), [None] * taps)
        torch.save(stream, tmp_path / "stream.pt")
        stored.append((tmp_path / "stream.pt").stat().st_size)
    # Half a point a step for each of the four tile sizes below the kernel's, and one for that size.
    assert sum(points) == 3 * 3 * taps
    assert len(set(stored)) == 1


def test_bad_input_is_named():
    with pytest.raises(ValueError, match=r"kernel must have shape \[G, K\]"):
        ConvStream(torch.ones(8))
    stream = ConvStream(torch.ones(2, 8))
    with pytest.raises(ValueError, match="G divides u's 3 channels"):
        stream.step(torch.ones(1, 3))
    with pytest.raises(TypeError, match="u must have dtype"):
        stream.prefill(torch.ones(1, 4, 5).double())
    _, stream = stream.step(torch.ones(1, 4))
    with pytest.raises(ValueError, match=r"u_t must have shape \[1, 4\], got \[2, 4\]"):
        stream.step(torch.ones(2, 4))
