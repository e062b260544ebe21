"""Generation: the mean cost of a step, and what it costs to change a batch of requests.

A convolution's steps are timed over a sequence as long as its kernel.
"""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, glu

from benchmarks.speed import Planned
from lswm_kernels import LSWM, Decoder, H3Conv, LongConv, fft_conv
from lswm_kernels._core.tensors import relative_error
from lswm_kernels.bench.measure import Case, Headline, Method
from lswm_kernels.runtime import devices

_ERROR_LIMIT = 1e-5
_RIVALS = "dot product a step", "recomputing the prefix"
_LSWM_STEPS = 256
_SHAPES: dict[str, Any] = {
    # LongConv: rows, width, lengths. LSWM: rows, width, layers. H3Conv: rows, width, length.
    "cpu": (
        [(1, 256, (64, 1024, 8192)), (8, 256, (8192,))],
        [(1, 128, 1), (1, 128, 4), (1, 512, 1), (16, 128, 1), (16, 512, 1)],
        (16, 256, 2048),
    ),
    "cuda": (
        [(1, 768, (1024, 10_240)), (64, 768, (1024, 10_240))],
        [(1, 128, 4), (1, 1024, 4), (64, 1024, 4)],
        (16, 768, 8192),
    ),
    "smoke": ([(2, 8, (40, 80))], [(2, 8, 2)], (3, 8, 80)),
}


def cases(device: torch.device, smoke: bool) -> Iterator[Planned]:
    convolutions, stacks, batch = _SHAPES["smoke" if smoke else device.type]
    on_gpu = device.type == "cuda"
    for rows, width, lengths in convolutions:
        for length in lengths:
            title = f"LongConv, width {width}, B = {rows}"
            name, curve = f"{title}, L = {length}", (f"{title}, against L", length)
            headline = Headline(
                f"Generation with {name if on_gpu else 'LongConv'}", "decoder", _RIVALS
            )
            is_headline = not on_gpu or (rows, length) == (convolutions[-1][0], lengths[-1])
            prepare = partial(_long_conv, rows, width, length, device)
            yield Planned(name, prepare, curve, headline if is_headline else None)
    for rows, width, layers in stacks:
        name = f"LSWM, width {width}, B = {rows}, {layers} layer{'s' * (layers > 1)}"
        against_cell = (
            None if on_gpu else Headline("Generation with LSWM", "decoder", ("nn.LSTMCell",))
        )
        yield Planned(name, partial(_lswm, rows, width, layers, device), None, against_cell)
    title = "H3Conv, width {1}, B = {0}, L = {2}".format(*batch)
    yield Planned(f"{title}: a request joins", partial(_joining, *batch, device))
    yield Planned(f"{title}: a beam moves", partial(_moving, *batch, device))


def _long_conv(rows: int, width: int, length: int, device: torch.device) -> Case:
    layer = LongConv(width, length, device=device).requires_grad_(False)
    x = torch.randn(length, rows, width, device=device)  # time first, as steps arrive
    # The first row is enough to show that a method is right.
    exact = _in_float64(layer, x[:, 0])
    _, start = layer.prefill(x[:0].transpose(0, 1))  # off the clock, like the rivals' set-up
    ours = _decoders(layer, x, exact) | {"cache": partial(_carried, layer.step, start, x, exact)}
    rivals = {
        _RIVALS[0]: partial(_sampled, _dot_product, min(64, length), layer, x, exact),
        _RIVALS[1]: partial(_sampled, _prefix, 4, layer, x, exact),
    }
    return Case("", ours | rivals, length, ours=len(ours))


def _lswm(rows: int, width: int, layers: int, device: torch.device) -> Case:
    layer = LSWM(width, num_layers=layers, device=device).requires_grad_(False)
    cells = [nn.LSTMCell(width, width, device=device) for _ in range(layers)]
    x = torch.randn(_LSWM_STEPS, rows, width, device=device)
    exact, zeros = _in_float64(layer, x[:, 0]), torch.zeros_like(x[0])

    def lstm_step(h: Tensor, states: list[Any]) -> tuple[Tensor, list[Any]]:
        after = []
        for cell, state in zip(cells, states, strict=True):
            after.append(cell(h, state))
            h = after[-1][0]
        return h, after

    ours = _decoders(layer, x, exact) | {
        "state": partial(_carried, layer, None, x[:, :, None], exact)
    }
    lstm = partial(_carried, lstm_step, [(zeros, zeros)] * layers, x, None)
    return Case("", ours | {"nn.LSTMCell": lstm}, _LSWM_STEPS, ours=len(ours))


def _in_float64(layer: nn.Module, x: Tensor) -> Tensor:
    """The outputs for one row, x [L, D]."""
    wide = copy.deepcopy(layer).double()
    if isinstance(wide, LSWM):
        wide.backend = "reference"
        return wide(x.double())[0]
    return wide(x[None].double())[0]


def _decoders(layer: Any, x: Tensor, exact: Tensor) -> dict[str, Callable[[], Method]]:
    methods: dict[str, Callable[[], Method]] = {"decoder": partial(_decoded, layer, x, None, exact)}
    if (rows := x.shape[1]) > 1:
        active = torch.arange(rows, device=x.device) < rows - 1
        methods["decoder, one slot paused"] = partial(_decoded, layer, x, active, exact)
    return methods


def _decoded(layer: Any, x: Tensor, active: Tensor | None, exact: Tensor) -> Method:
    """All slots are in step, so their largest tiles fall together: the worst case for one step."""
    decoder, inputs = layer.decoder(x.shape[1]), x.unbind()

    @torch.inference_mode()
    def run() -> None:
        decoder.reset()
        for x_t in inputs:
            decoder(x_t, active)

    def each_step() -> list[float]:
        decoder.reset()
        return [devices.seconds(partial(decoder, x_t, active), 1, x.device) for x_t in inputs]

    error = relative_error(torch.stack([decoder(x_t, active)[0] for x_t in inputs]), exact)
    # The least of three times for each position leaves out the machine's own pauses.
    slowest = max(map(min, each_step(), each_step(), each_step()))
    note = f"slowest step {slowest * 1e6:,.0f} µs; {_bytes_a_slot(decoder):,} bytes a slot"
    return Method(run, error, _ERROR_LIMIT, note=note)


def _bytes_a_slot(decoder: Decoder) -> int:
    state = [x for name, x in decoder.state_dict().items() if not name.endswith("signature")]
    return sum(x.nbytes for x in state) // decoder.slots


def _carried(step: Callable[..., Any], start: Any, x: Tensor, exact: Tensor | None) -> Method:
    """For a `step` that takes an input and a state, and returns an output and the next state."""
    inputs = x.unbind()

    @torch.inference_mode()
    def run(keep: Callable[[Tensor], object] = lambda y_t: None) -> None:
        state = start
        for x_t in inputs:
            y_t, state = step(x_t, state)
            keep(y_t)

    if exact is None:
        return Method(run)
    outputs: list[Tensor] = []
    run(lambda y_t: outputs.append(y_t[0].flatten()))
    return Method(run, relative_error(torch.stack(outputs), exact), _ERROR_LIMIT)


def _running(rows: int, width: int, length: int, device: torch.device) -> tuple[Any, ...]:
    """A layer, prompts that are not of a round length, and a decoder that has taken them."""
    layer = H3Conv(width, length, device=device).requires_grad_(False)
    prompts, decoder = (
        torch.randn(rows, length // 2 - 24, width, device=device),
        layer.decoder(rows),
    )
    decoder.prefill(prompts)
    return layer, prompts, decoder


def _joining(rows: int, width: int, length: int, device: torch.device) -> Case:
    layer, prompts, decoder = _running(rows, width, length, device)
    prompt = prompts[:1]
    exact = _in_float64(layer, prompt[0])

    def join(decoder: Decoder) -> Tensor:
        decoder.reset([0])
        return decoder.prefill(prompt, slots=[0])

    def checked(run: Callable[[], Tensor]) -> Method:
        return Method(run, relative_error(run()[0], exact), _ERROR_LIMIT)

    runs = {
        "beside the others": partial(join, decoder),
        "in a decoder of its own": partial(join, layer.decoder(1)),
        "in a cache of its own": lambda: layer.prefill(prompt)[0],
        "forward alone": lambda: layer(prompt),
    }
    return Case("", {name: partial(checked, run) for name, run in runs.items()}, ours=len(runs))


def _moving(rows: int, width: int, length: int, device: torch.device) -> Case:
    """One slot takes another's request, as in a step of beam search."""
    layer, prompts, decoder = _running(rows, width, length, device)
    order, (_, cache) = [1, *range(1, rows)], layer.prefill(prompts)
    x_t = torch.randn_like(prompts[:, 0])
    exact = _in_float64(layer, torch.cat([prompts[1], x_t[:1]]))[-1]

    def checked(move: Callable[..., Any], step: Callable[[Any], Tensor]) -> Method:
        error = relative_error(step(move(order))[0], exact)
        return Method(partial(move, order), error, _ERROR_LIMIT)

    methods = {
        "reorder": partial(checked, decoder.reorder, lambda _: decoder(x_t)),
        "select": partial(checked, cache.select, lambda moved: layer.step(x_t, moved)[0]),
    }
    return Case("", methods, ours=len(methods))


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
