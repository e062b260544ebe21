"""Generation with `LongConv`: the mean cost of a step, over a sequence as long as the kernel."""

import copy
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import gelu, glu

from benchmarks.speed import Planned
from lswm_kernels import LongConv, fft_conv
from lswm_kernels._core.tensors import relative_error
from lswm_kernels.bench.measure import Case, Headline, Method

_ERROR_LIMIT = 1e-5
_RIVALS = "dot product a step", "recomputing the prefix"
# rows, width, lengths
_ON_CPU = [(1, 256, (1024, 8192)), (8, 256, (8192,))]
_ON_GPU = [(1, 768, (1024, 10_240)), (64, 768, (1024, 10_240))]


def cases(device: torch.device, smoke: bool) -> Iterator[Planned]:
    shapes = [(2, 8, (40, 80))] if smoke else _ON_GPU if device.type == "cuda" else _ON_CPU
    for rows, width, lengths in shapes:
        for length in lengths:
            title = f"width {width}, B = {rows}"
            name, curve = f"{title}, L = {length}", (f"{title}, against L", length)
            headline = Headline(f"LongConv generation, {name}", "step", _RIVALS)
            is_headline = (rows, length) == (shapes[-1][0], lengths[-1])
            prepare = partial(_case, name, rows, width, length, device)
            yield Planned(name, prepare, curve, headline if is_headline else None)


def _case(name: str, rows: int, width: int, length: int, device: torch.device) -> Case:
    layer = LongConv(width, length, device=device).requires_grad_(False)
    x = torch.randn(length, rows, width, device=device)  # time first, as steps arrive
    # The first row is enough to show that a method is right.
    exact = copy.deepcopy(layer).double()(x[None, :, 0].double())[0]
    methods = {
        "step": partial(_steps, layer, x, exact),
        _RIVALS[0]: partial(_sampled, _dot_product, 64, layer, x, exact),
        _RIVALS[1]: partial(_sampled, _prefix, 4, layer, x, exact),
    }
    return Case(name, methods, length)


def _steps(layer: LongConv, x: Tensor, exact: Tensor) -> Method:
    _, start = layer.prefill(x[:0].transpose(0, 1))  # off the clock, like the rivals' set-up

    @torch.inference_mode()
    def run(keep: Callable[[Tensor], object] = lambda y_t: None) -> None:
        cache = start
        for x_t in x:
            y_t, cache = layer.step(x_t, cache)
            keep(y_t)

    outputs: list[Tensor] = []
    run(lambda y_t: outputs.append(y_t[0]))
    return Method(run, relative_error(torch.stack(outputs), exact), _ERROR_LIMIT)


def _sampled(
    method: Callable[[Tensor, Tensor], Callable[[int], Tensor]],
    samples: int,
    layer: LongConv,
    x: Tensor,
    exact: Tensor,
) -> Method:
    """A rival whose steps do not depend on each other, timed at evenly spaced ones.

    Its history and kernel are ready-made, and the rest of the layer sees one position only.
    """
    length = len(x)
    positions = [(2 * index + 1) * length // (2 * samples) for index in range(samples)]
    kernel, _ = layer.conv.taps()
    convolve_at = method(x, torch.cat([kernel[:, :1] + layer.conv.skip[:, None], kernel[:, 1:]], 1))

    @torch.inference_mode()
    def run() -> list[Tensor]:
        return [glu(layer.output(gelu(convolve_at(t)))) for t in positions]

    error = relative_error(torch.stack(run())[:, 0], exact[positions])
    return Method(run, error, _ERROR_LIMIT, samples / length, f"timed at {samples} positions")


def _dot_product(x: Tensor, kernel: Tensor) -> Callable[[int], Tensor]:
    history, backwards = x.permute(2, 1, 0).contiguous(), kernel.flip(1)[:, None]
    if x.shape[1] == 1:  # a single row is about twice as fast on the left
        return lambda t: torch.bmm(history[..., : t + 1], backwards[..., -t - 1 :].mT)[..., 0].T
    return lambda t: torch.bmm(backwards[..., -t - 1 :], history[..., : t + 1].mT)[:, 0].T


def _prefix(x: Tensor, kernel: Tensor) -> Callable[[int], Tensor]:
    history = x.permute(1, 2, 0).contiguous()
    return lambda t: fft_conv(history[..., : t + 1], kernel)[..., -1]
