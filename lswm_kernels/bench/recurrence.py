"""Ways to run a recurrence on one input: ours, and the rivals'."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lswm_kernels import LSWM, lswm
from lswm_kernels.accuracy import relative_error
from lswm_kernels.bench.measure import Case, Method
from lswm_kernels.recurrence import backends, reference

# Checking a whole long sequence against a float64 loop would take longer than the benchmark.
_CHECKED_WORK = 2**32  # multiply-adds per matrix
_MOST_CHECKED_STEPS = 64
# A baseline is timed over this many steps at most, and its time is scaled to the rest.
_LOOP_STEPS = {"cpu": 1024, "cuda": 128}
_RNN_STEPS = 2**14  # cuDNN takes no longer rows


class Shape(NamedTuple):
    dtype: torch.dtype
    rows: int
    steps: int
    heads: int
    width: int  # of one head

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.heads} × {self.width}, B = {self.rows}, T = {self.steps}, {dtype}"


@dataclass(frozen=True)
class Inputs:
    x: Tensor
    weight: Tensor  # [H, 6, d, d]
    bias: Tensor
    dy: Tensor | None  # None for the forward alone

    @classmethod
    def of(cls, x: Tensor, layer: LSWM, backward: bool = True) -> "Inputs":
        cell, width = layer.cells[0], layer.hidden_size // layer.heads
        weight, bias = cell.weight.detach().view(-1, 6, width, width), cell.bias.detach()
        dy = torch.randn_like(x) if backward else None
        return cls(x, weight.to(x), bias.view(-1, 6, width).to(x), dy)

    @classmethod
    def random(cls, shape: Shape, device: torch.device, backward: bool = True) -> "Inputs":
        features = shape.heads * shape.width
        x = torch.randn(shape.rows, shape.steps, features, device=device, dtype=shape.dtype)
        return cls.of(
            x, LSWM(features, heads=shape.heads, init="published", device=device), backward
        )

    @property
    def shape(self) -> Shape:
        (rows, steps, _), (heads, _, width) = self.x.shape, self.bias.shape
        return Shape(self.x.dtype, rows, steps, heads, width)

    def first(self, steps: int) -> "Inputs":
        dy = None if self.dy is None else self.dy[:, :steps].contiguous()
        return replace(self, x=self.x[:, :steps].contiguous(), dy=dy)

    def results(self, function: Callable[..., Tensor]) -> list[Tensor]:
        """y, and then any gradients."""
        leaves = [tensor.detach().requires_grad_() for tensor in (self.x, self.weight, self.bias)]
        return _results(lambda: function(*leaves), leaves, self.dy)

    def error(self, function: Callable[..., Tensor]) -> float:
        """The worst of y and the gradients against float64, over the first steps."""
        work = len(self.x) * self.weight.numel() // 6
        short = self.first(max(2, min(_CHECKED_WORK // work, _MOST_CHECKED_STEPS)))
        dy = None if short.dy is None else short.dy.double()
        exact = Inputs(short.x.double(), short.weight.double(), short.bias.double(), dy)
        return worst(short.results(function), exact.results(with_options(backend="reference")))

    @property
    def limit(self) -> float:
        return max(1e-4, 4 * torch.finfo(self.x.dtype).eps)


def beside_rivals(inputs: Inputs, compiled: bool, backend: str | None = None) -> Case:
    """`compiled` adds the baselines that torch.compile must build first."""
    shape, device = inputs.shape, inputs.x.device
    methods: dict[str, Callable[[], Method]] = {"lswm": partial(ours, inputs, backend=backend)}
    for name in ("cuda", "triton") if inputs.x.is_cuda else ():
        if backends.load(name).unsupported(device, shape.dtype, shape.width) is None:
            methods[f"lswm, {name}"] = partial(ours, inputs, backend=name)
    methods["reference loop"] = loop = partial(reference_loop, inputs, _LOOP_STEPS[device.type])
    if inputs.x.is_cuda:
        methods["loop under a CUDA graph"] = lambda: under_cuda_graph(loop())
    methods["nn.LSTM"] = partial(torch_rnn, nn.LSTM, inputs)
    methods["nn.GRU"] = partial(torch_rnn, nn.GRU, inputs)
    if compiled:
        methods["loop, step compiled"] = partial(loop, compiled=True)
    if compiled and inputs.x.is_cuda:
        methods["compiled loop under a CUDA graph"] = lambda: under_cuda_graph(loop(compiled=True))
    if inputs.x.is_cuda:
        methods["FlashRNN LSTM"] = partial(flashrnn_lstm, inputs)
    return Case(f"{shape}{', forward' if inputs.dy is None else ''}", methods, shape.steps)


def _results(
    forward: Callable[[], Tensor], leaves: list[Tensor], dy: Tensor | None
) -> list[Tensor]:
    with torch.set_grad_enabled(dy is not None):
        y = forward()
    return [y.detach(), *(() if dy is None else torch.autograd.grad(y, leaves, dy))]


def worst(results: list[Tensor], expected: list[Tensor]) -> float:
    return max(map(relative_error, results, expected))


def with_options(**options: Any) -> Callable[..., Tensor]:
    return lambda *inputs: lswm(*inputs, **options)[0]


def chosen_backend(inputs: Inputs, backend: str | None) -> str:
    return backends.choose(backend, inputs.x.device, inputs.x.dtype, inputs.shape.width)


def ours(inputs: Inputs, **options: Any) -> Method:
    function, name = with_options(**options), chosen_backend(inputs, options.get("backend"))
    return Method(lambda: inputs.results(function), inputs.error(function), inputs.limit, note=name)


def reference_loop(inputs: Inputs, steps: int, compiled: bool = False) -> Method:
    """Over the first `steps` steps: its time is in proportion to them."""
    short = inputs.first(steps)
    function = _compiled_loop() if compiled else with_options(backend="reference")
    share = short.x.shape[1] / inputs.x.shape[1]
    note = f"timed over {steps} steps" if share < 1 else ""
    return Method(lambda: short.results(function), short.error(function), share=share, note=note)


def _compiled_loop() -> Callable[..., Tensor]:
    torch.compiler.reset()
    step = torch.compile(reference.step, fullgraph=True, dynamic=False)

    def loop(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        # Like every later state, the first needs gradients: one compilation then serves all steps.
        first = [x.new_full(x[:, 0].shape, value) for value in reference.DEFAULT_STATE]
        state, outputs = tuple(field.requires_grad_() for field in first), []
        weights, biases = weight.unbind(1), bias.unbind(1)
        for x_t in x.unbind(1):
            state = step(x_t.contiguous(), state, weights, biases)
            outputs.append(state[0])
        return torch.stack(outputs, 1)

    return loop


def under_cuda_graph(method: Method) -> Method:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        method.run()
    with torch.cuda.graph(graph, stream=stream):
        method.run()
    # The graph reads the inputs that `method` keeps alive.
    return replace(method, run=lambda keep=method: graph.replay())  # type: ignore[misc]


def torch_rnn(kind: type[nn.LSTM | nn.GRU], inputs: Inputs) -> Method:
    """At the full width, and on a GPU in fp16 where we have bf16, since cuDNN is faster so."""
    short, dtype = inputs.first(_RNN_STEPS), inputs.x.dtype
    if inputs.x.is_cuda and dtype == torch.bfloat16:
        dtype = torch.float16
    x = short.x.transpose(0, 1).contiguous().to(dtype).detach().requires_grad_()
    dy = None if short.dy is None else short.dy.transpose(0, 1).contiguous().to(dtype)
    rnn = kind(x.shape[2], x.shape[2], device=x.device, dtype=dtype)
    run = partial(_results, lambda: rnn(x)[0], [x, *rnn.parameters()], dy)
    return Method(run, share=len(x) / inputs.shape.steps, note=str(dtype).removeprefix("torch."))


def flashrnn_lstm(inputs: Inputs) -> Method:
    from flashrnn import flashrnn

    _, rows, steps, heads, width = inputs.shape
    randn = partial(torch.randn, device=inputs.x.device, dtype=torch.bfloat16)
    x, bias = randn(rows, steps, 4, heads, width), randn(4, heads, width)
    leaves = [t.requires_grad_() for t in (x, randn(4, heads, width, width) / width**0.5, bias)]
    dy = None if inputs.dy is None else randn(rows, steps, heads, width)

    def forward() -> Tensor:
        states, _ = flashrnn(*leaves, function="lstm", backend="cuda_fused")
        return states[0]

    return Method(partial(_results, forward, leaves, dy), note="bf16, without its input projection")
