"""Ways to run a recurrence on one input: ours, and the rivals'."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence

from lswm_kernels import LSWM, lswm
from lswm_kernels._core.tensors import relative_error
from lswm_kernels.bench.measure import Case, Method
from lswm_kernels.recurrence import backends, reference
from lswm_kernels.recurrence.reference import scaled_input
from lswm_kernels.runtime import cpu, structs

# Checking a whole long sequence against a float64 loop would take longer than the benchmark.
_CHECKED_WORK = 2**32  # multiply-adds per matrix
_MOST_CHECKED_STEPS = 64
# A baseline is timed over this many steps at most, and its time is scaled to the rest.
_LOOP_STEPS = 128
_RNN_STEPS = 2**14  # cuDNN takes no longer rows
_LAYER = "LSWM, the whole layer"
_PEAK_WORK = 2**31  # multiply-adds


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
        """The arguments with which `lswm` does the work of the first cell of `layer`."""
        with torch.no_grad():
            x, weight, bias, scale = layer.cells[0].operands(x)
            x = x if scale is None else scaled_input(x, scale, weight.shape[-1])
        shape = (layer.heads, 6, weight.shape[-1])
        weight, bias = weight.detach().view(*shape, -1).to(x), bias.detach().view(shape).to(x)
        return cls(x, weight, bias, torch.randn_like(x) if backward else None)

    @classmethod
    def random(cls, shape: Shape, device: torch.device, backward: bool = True) -> "Inputs":
        dtype, rows, steps, heads, width = shape
        x = torch.randn(rows, steps, heads * width, device=device, dtype=dtype)
        layer = LSWM(heads * width, heads=heads, init="published", device=device, dtype=dtype)
        return cls.of(x, layer, backward)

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
        short, exact = self._exact_start
        return worst(short.results(function), exact)

    @cached_property
    def _exact_start(self) -> tuple["Inputs", list[Tensor]]:
        short = self.checked_start()
        return short, short.double().results(with_options(backend="reference"))

    def checked_start(self) -> "Inputs":
        """As many of the first steps as are compared with float64."""
        work = len(self.x) * self.weight.numel() // 6
        return self.first(max(2, min(_CHECKED_WORK // work, _MOST_CHECKED_STEPS)))

    def double(self) -> "Inputs":
        dy = None if self.dy is None else self.dy.double()
        return Inputs(self.x.double(), self.weight.double(), self.bias.double(), dy)

    @property
    def multiply_adds(self) -> int:
        """Of the matrix products. The backward has two for each one of the forward's."""
        return self.weight.numel() * self.x.shape[:2].numel() * (1 if self.dy is None else 3)

    @property
    def limit(self) -> float:
        return max(1e-4, 4 * torch.finfo(self.x.dtype).eps)


Builders = dict[str, Callable[[], Method]]


def beside_rivals(inputs: Inputs, backend: str | None = None) -> Case:
    """With the rivals that are ready at once."""
    shape, device = inputs.shape, inputs.x.device
    methods: Builders = {"lswm": partial(ours, inputs, backend=backend)}
    if inputs.x.is_cuda:
        for name in ("cuda", "triton"):
            if backends.BACKENDS[name].unsupported(device, shape.dtype, shape.width) is None:
                methods[f"lswm, {name}"] = partial(ours, inputs, backend=name)
    methods[_LAYER] = partial(whole_layer, inputs, backend)
    count = len(methods)
    methods["nn.LSTM"] = partial(torch_rnn, nn.LSTM, inputs)
    methods["nn.GRU"] = partial(torch_rnn, nn.GRU, inputs)
    methods["reference loop"] = partial(reference_loop, inputs)
    if inputs.x.is_cuda:
        methods["loop under a CUDA graph"] = lambda: under_cuda_graph(reference_loop(inputs))
    else:
        methods["FMA peak"] = partial(fma_peak, inputs)
    return Case(case_name(shape, inputs.dy is not None), methods, shape.steps, ours=count)


def both_ways(inputs: Inputs) -> Case:
    """The default bidirectional layer on rows of half to all of the steps, as models use it."""
    rows, steps, features = inputs.x.shape
    lengths = torch.linspace(steps, (steps + 1) // 2, rows).long()
    assert inputs.dy is not None
    inputs = replace(inputs, dy=inputs.dy.repeat(1, 1, 2))

    def lstm() -> Method:
        dtype = _rnn_dtype(inputs.x)
        x, dy = (pack_padded_sequence(t.to(dtype), lengths, True) for t in (inputs.x, inputs.dy))  # type: ignore[union-attr]
        rnn = nn.LSTM(features, features, bidirectional=True, device=x.data.device, dtype=dtype)
        leaves = [x.data.requires_grad_(), *rnn.parameters()]
        return Method(partial(_results, lambda: rnn(x)[0].data, leaves, dy.data), note="packed")

    methods: Builders = {_LAYER: partial(whole_layer, inputs, None, lengths), "nn.LSTM": lstm}
    return Case(f"{inputs.shape}, both ways with lengths", methods, steps)


def with_tf32(inputs: Inputs) -> Case:
    """fp32 with TF32 allowed on both sides. `nn.LSTM` has that by default."""

    def allowed(build: Callable[[], Method]) -> Method:
        method = _tf32_allowed()(build)()
        limit = 4 * torch.finfo(torch.float16).eps
        return replace(method, run=_tf32_allowed()(method.run), limit=limit)

    builders = {
        _LAYER: partial(whole_layer, inputs, None),
        "nn.LSTM": partial(torch_rnn, nn.LSTM, inputs),
    }
    methods: Builders = {name: partial(allowed, build) for name, build in builders.items()}
    return Case(f"{inputs.shape}, with TF32", methods, inputs.shape.steps)


@contextmanager
def _tf32_allowed() -> Iterator[None]:
    precision, cudnn = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
    torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.allow_tf32 = True
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = cudnn
        torch.set_float32_matmul_precision(precision)


def case_name(shape: Shape, backward: bool) -> str:
    return f"{shape}{'' if backward else ', forward'}"


def rivals_to_build(inputs: Inputs, compiled: bool) -> Builders:
    """Each may take minutes to build. `compiled` adds those of torch.compile."""
    methods: Builders = {}
    if compiled:
        methods["loop, step compiled"] = loop = partial(reference_loop, inputs, compiled=True)
        if inputs.x.is_cuda:
            methods["compiled loop under a CUDA graph"] = lambda: under_cuda_graph(loop())
    if inputs.x.is_cuda:
        methods["FlashRNN LSTM"] = partial(flashrnn_lstm, inputs)
    return methods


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


def reference_loop(inputs: Inputs, compiled: bool = False) -> Method:
    short = inputs.first(_LOOP_STEPS)
    function = _compiled_loop() if compiled else with_options(backend="reference")
    share = short.shape.steps / inputs.shape.steps
    note = f"timed over {_LOOP_STEPS} steps" if share < 1 else ""
    return Method(lambda: short.results(function), inputs.error(function), share=share, note=note)


class FmaPeak(NamedTuple):
    """LswmFmaPeak in csrc/cpu/bench/fma_peak.cpp."""

    multiply_adds: int
    element_size: int
    threads: int


def fma_peak(inputs: Inputs) -> Method:
    """The case's multiply-adds alone, in registers and on all threads: nothing can be faster."""
    if reason := cpu.unavailable():
        raise ImportError(reason)
    element_size = backends.operand_dtype("cpu", inputs.x.device, inputs.x.dtype).itemsize
    arguments = structs.pack(FmaPeak(_PEAK_WORK, element_size, torch.get_num_threads()))
    run = partial(cpu.call, "lswm_fma_peak", arguments, threaded=True)
    return Method(run, share=_PEAK_WORK / inputs.multiply_adds, note="its ratio is our share of it")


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
    """At the full width."""
    short, dtype = inputs.first(_RNN_STEPS), _rnn_dtype(inputs.x)
    x = short.x.transpose(0, 1).contiguous().to(dtype).detach().requires_grad_()
    dy = None if short.dy is None else short.dy.transpose(0, 1).contiguous().to(dtype)
    rnn = kind(x.shape[2], x.shape[2], device=x.device, dtype=dtype)
    run = partial(_results, lambda: rnn(x)[0], [x, *rnn.parameters()], dy)
    return Method(run, share=len(x) / inputs.shape.steps, note=str(dtype).removeprefix("torch."))


def _rnn_dtype(x: Tensor) -> torch.dtype:
    """On a GPU, fp16 where we have bf16, since cuDNN is faster so."""
    return torch.float16 if x.is_cuda and x.dtype == torch.bfloat16 else x.dtype


def whole_layer(inputs: Inputs, backend: str | None, lengths: Tensor | None = None) -> Method:
    """A default `LSWM`, which adds its own work to the recurrence's. With `lengths`, both ways."""
    options: dict[str, Any] = {"heads": inputs.shape.heads, "bidirectional": lengths is not None}
    layer = LSWM(inputs.x.shape[2], backend=backend, **options).to(inputs.x)
    exact, short = copy.deepcopy(layer).double(), inputs.checked_start()
    exact.backend = "reference"

    def runner(layer: LSWM, inputs: Inputs) -> Callable[[], list[Tensor]]:
        x = inputs.x.detach().requires_grad_()
        own = None if lengths is None else lengths.clamp(max=x.shape[1])
        leaves = [x, *layer.parameters()]
        return partial(_results, lambda: layer(x, None, own)[0], leaves, inputs.dy)

    error = worst(runner(layer, short)(), runner(exact, short.double())())
    return Method(runner(layer, inputs), error, inputs.limit)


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
