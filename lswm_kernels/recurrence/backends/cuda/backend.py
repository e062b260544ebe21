"""Turns calls into launches of the kernels in csrc/cuda/recurrence."""

import torch
from torch import Tensor

from lswm_kernels.recurrence.backends.cuda import kernels, plan
from lswm_kernels.recurrence.backends.cuda.arguments import (
    BackwardCall,
    ForwardCall,
    GradientsCall,
    Matrices,
    Sequence,
    Sizes,
    Strides,
    Workspace,
)
from lswm_kernels.recurrence.backends.saved import FIELDS, saved_size, saved_state  # noqa: F401
from lswm_kernels.recurrence.backends.tape import Tape
from lswm_kernels.recurrence.call import Backward, Forward, Gradients
from lswm_kernels.runtime import cuda, devices
from lswm_kernels.runtime.counts import ceil_div
from lswm_kernels.runtime.devices import GpuLimits

_COUNTER_WORDS = 32  # `kCounterStride` in grid/barrier.cuh
_PARKED_WORDS = 24  # `kPhaseWords` and `kStepWords` in carried.cuh


def unsupported(device: torch.device, dtype: torch.dtype, width: int) -> str | None:
    if reason := cuda.unavailable(device):
        return reason
    if dtype not in cuda.ELEMENTS:
        return f"it takes float32, bfloat16 and float16, not {dtype}"
    widest = plan.widest(devices.limits_of(device), dtype)
    if width > widest:
        return (
            f"this GPU holds the weights of {dtype} heads up to width {widest}, not {width}; "
            'use more heads, or backend="triton"'
        )
    return None


def concurrent_rows(device: torch.device, dtype: torch.dtype, heads: int, width: int) -> int:
    return plan.concurrent_rows(devices.limits_of(device), dtype, heads, width)


def operand_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype


def forward(call: Forward) -> Tensor:
    device = call.x.device
    limits = devices.limits_of(device)
    options = {"backward": False, "controlled": call.control is not None}
    chosen, sizes = _plan(call, call.x, limits, options)
    arguments = ForwardCall(
        sizes,
        _packed(call.weight, chosen, sizes, transposed=False),
        call.bias,
        call.state,
        control=_control_words(call.control),
        x=_in_whole_words(call.x, sizes.width),
        y=_sequence(call.y, sizes.width),
        saved=_sequence(call.saved, FIELDS * sizes.width),
        last_state=torch.empty_like(call.state),
    )
    cuda.launch(kernels.sweep(chosen.layout, limits, **options), device, chosen.blocks, arguments)
    return arguments.last_state


def backward(call: Backward) -> Gradients:
    device = call.saved.device
    limits = devices.limits_of(device)
    controlled, clipped = call.control is not None, call.grad_clip is not None
    options = {"backward": True, "controlled": controlled, "clipped": clipped}
    chosen, sizes = _plan(call, call.saved, limits, options)
    rows, steps, heads, width, *_ = sizes
    planes = tape = None  # [plane, head, row and step, feature]
    if call.parameter_gradients and kernels.fuses_gradients(chosen.layout):
        # A step's six deltas lie together, at offsets that the kernel knows when it is compiled.
        size, count = chosen.layout.width, rows * steps
        strides = size, count * 6 * size, 6 * size, 1
        planes = call.saved.new_empty_strided((6, heads, count, size), strides)
    elif call.parameter_gradients:
        tape = Tape(call.saved, heads, width + -width % 8)  # the fastest GEMMs load in eights
        planes = tape.planes
    arguments = BackwardCall(
        sizes,
        _packed(call.weight, chosen, sizes, transposed=True),
        first_state=call.state,
        last_gradient=call.dstate,
        control=_control_words(call.control),
        saved=_sequence(call.saved, FIELDS * width),
        dy=_in_whole_words(call.dy, width),
        dx=_sequence(call.dx, width),
        tape=_first_plane(planes, steps),
        plane_stride=0 if planes is None else planes.stride(0) * planes.itemsize,
        first_gradient=torch.empty_like(call.dstate),
    )
    kernel = kernels.sweep(chosen.layout, limits, **options)
    cuda.launch(kernel, device, chosen.blocks, arguments, call.clip_limit)
    if planes is None:
        return Gradients(arguments.first_gradient)
    sums = _fused_gradients(call, arguments, limits) if tape is None else tape.gradients(call)
    return Gradients(arguments.first_gradient, *sums)


def _plan(
    call: Forward | Backward, like: Tensor, limits: GpuLimits, options: dict[str, bool]
) -> tuple[plan.Plan, Sizes]:
    rows, steps, heads, width = call.sizes
    if steps > plan.MOST_STEPS:
        raise ValueError(
            f"the CUDA kernels take up to {plan.MOST_STEPS:,} steps a call, not {steps:,}; "
            "pass the state from one call to the next"
        )
    large, clusters = plan.large_cluster(limits, like.dtype, width), 0
    # The question costs a compile, so it is asked only where the answer can matter.
    if large and heads * ceil_div(rows, large.seats) * large.blocks <= limits.multiprocessors:
        clusters = cuda.resident_clusters(kernels.sweep(large, limits, **options), like.device)
        clusters = min(clusters, limits.multiprocessors // large.blocks)  # each on its own SMs
    chosen = plan.plan(limits, like.dtype, rows, heads, width, clusters)
    return chosen, Sizes(rows, steps, heads, width, chosen.rows_per_turn, chosen.turns, chosen.jobs)


def _packed(weight: Tensor, chosen: plan.Plan, sizes: Sizes, *, transposed: bool) -> Workspace:
    """The tiles are made anew for each sweep, because optimisers change the weights."""
    layout, heads, width = chosen.layout, sizes.heads, sizes.width
    tile_bytes = heads * layout.tiles * layout.blocks * layout.threads * kernels.TILE_BYTES
    extra_bytes = layout.extra_bytes(heads, chosen.teams * chosen.turns)
    counters = chosen.jobs * _COUNTER_WORDS
    parked = chosen.blocks * chosen.turns * layout.threads * layout.features * _PARKED_WORDS
    allocate = weight.new_zeros if layout.cooperative else weight.new_empty  # for empty seats
    workspace = Workspace(
        tiles=weight.new_empty(tile_bytes, dtype=torch.uint8),
        extra=allocate(extra_bytes, dtype=torch.uint8) if extra_bytes else None,
        counters=weight.new_zeros(counters, dtype=torch.int32) if layout.cooperative else None,
        parked=weight.new_empty(parked, dtype=torch.int32) if layout.takes_turns else None,
    )
    matrices = Matrices(weight, width, *((1, width) if transposed else (width, 1)))
    blocks = heads * layout.pack_shape[0]
    cuda.launch(kernels.pack(layout, weight.dtype), weight.device, blocks, matrices, workspace)
    return workspace


def _fused_gradients(call: Backward, sweep: BackwardCall, limits: GpuLimits) -> tuple[Tensor, ...]:
    rows, steps, heads, width, *_ = sweep.sizes
    corners = ceil_div(width, kernels.CORNER)
    # Enough pieces to fill the GPU, but each so long that its sums are small beside its input.
    longest = ceil_div(rows * steps, 4 * kernels.STAGE)
    pieces = max(1, min(limits.multiprocessors // (heads * corners**2), longest))
    arguments = GradientsCall(
        *(rows, steps, heads, width, pieces),
        *(sweep.first_state, sweep.control, sweep.saved, sweep.tape, sweep.plane_stride),
        dweight=call.state.new_empty(pieces, *call.weight.shape),
        dbias=call.state.new_empty(pieces, *call.bias.shape),
    )
    kernel = kernels.gradients(corners)
    cuda.launch(kernel, call.saved.device, pieces * heads * corners**2, arguments)
    return arguments.dweight.sum(0), arguments.dbias.sum(0)


def _sequence(tensor: Tensor | None, head_stride: int) -> Sequence:
    if tensor is None:
        return Sequence()
    size, strides = tensor.itemsize, tensor.stride()
    return Sequence(tensor, Strides(strides[0] * size, strides[1] * size, head_stride * size))


def _control_words(control: Tensor | None) -> Sequence:
    return _sequence(None if control is None else control.int().contiguous(), 0)


def _in_whole_words(tensor: Tensor | None, width: int) -> Sequence:
    """x or dy, copied if a pair of features could straddle what the kernel fetches at once."""
    if tensor is None:
        return Sequence()
    size, (row_stride, step_stride, _) = tensor.itemsize, tensor.stride()
    if size == 4 or not (tensor.data_ptr() // size | row_stride | step_stride | width) & 1:
        return _sequence(tensor, width)
    by_head = tensor.unflatten(2, (-1, width))
    padded = tensor.new_zeros(*by_head.shape[:3], width + width % 2)
    padded[..., :width] = by_head
    return _sequence(padded, padded.stride(2))


def _first_plane(planes: Tensor | None, steps: int) -> Sequence:
    if planes is None:
        return Sequence()
    _, head, step, _ = (stride * planes.itemsize for stride in planes.stride())
    return Sequence(planes, Strides(row=steps * step, step=step, head=head))
