"""Turns calls into launches of the kernels in csrc/cuda/recurrence."""

from typing import Any

import torch
from torch import Tensor

from lswm_kernels.recurrence.backends import trial
from lswm_kernels.recurrence.backends.contract import (
    SAVED_FIELDS,
    Backward,
    Forward,
    Gradients,
    allows_tf32,
)
from lswm_kernels.recurrence.backends.contract import Sizes as CallSizes
from lswm_kernels.recurrence.backends.cuda import inputs, kernels, plan
from lswm_kernels.recurrence.backends.cuda.arguments import (
    BackwardCall,
    ForwardCall,
    GradientsCall,
    Matrices,
    Sequence,
    Sizes,
    Strides,
    Workspace,
    control_words,
    reversal_of,
    sequence,
)
from lswm_kernels.recurrence.backends.cuda.layouts import TF32, GridLayout, Precision
from lswm_kernels.recurrence.backends.tape import Tape
from lswm_kernels.runtime import ceil_div, cuda, devices, self_test
from lswm_kernels.runtime.devices import GpuLimits

_EMPTY_WORD = -1  # `kEmptyWord` in ptx.cuh
_PARKED_WORDS = 24  # `kPhaseWords` and `kStepWords` in carried.cuh


def unsupported(device: torch.device, dtype: torch.dtype, width: int) -> str | None:
    if reason := cuda.unavailable(device):
        return reason
    if dtype not in cuda.ELEMENTS:
        return f"it takes float32, bfloat16 and float16, not {dtype}"
    precision = _precision(dtype)
    limits = _share(device, precision, width)
    if not _holds(limits, device, precision, width):
        condition = "" if limits.cooperative else "without cooperative launches, "
        return (
            f"{condition}{limits.multiprocessors} SMs hold the weights of {precision} heads up to "
            f"width {plan.widest(limits, precision)}, not {width}; "
            'use more heads, or backend="triton"'
        )
    return None


def concurrent_rows(device: torch.device, dtype: torch.dtype, heads: int, width: int) -> int:
    precision = _precision(dtype)
    limits = _share(device, precision, width)
    return plan.concurrent_rows(
        limits, precision, heads, width, _clusters(limits, device, precision, width)
    )


def plans(call: Forward | Backward) -> dict[str, plan.Plan]:
    (rows, steps, heads, width), like = call.sizes, call.operand
    if steps > plan.MOST_STEPS:
        raise ValueError(
            f"the CUDA kernels take up to {plan.MOST_STEPS:,} steps a call, not {steps:,}; "
            "pass the state from one call to the next"
        )
    precision = _precision(like.dtype)
    limits = _share(like.device, precision, width)
    clusters = _clusters(limits, like.device, precision, width)
    return plan.ranked_plans(limits, precision, rows, heads, width, clusters)


def _precision(dtype: torch.dtype) -> Precision:
    return TF32 if allows_tf32(dtype) else dtype


def _share(device: torch.device, precision: Precision, width: int) -> GpuLimits:
    return devices.share_of(device, lambda limits: _holds(limits, device, precision, width))


def _holds(limits: GpuLimits, device: torch.device, precision: Precision, width: int) -> bool:
    return (
        width <= plan.widest(limits, precision) or _clusters(limits, device, precision, width) > 0
    )


def _clusters(limits: GpuLimits, device: torch.device, precision: Precision, width: int) -> int:
    """How many of this head's clusters run at once within `limits`; 0 if it takes none."""
    blocks = plan.cluster_size(limits, precision, width)
    if blocks == 1:
        return 0
    return min(cuda.resident_clusters(blocks, device), limits.multiprocessors // blocks)


def forward(call: Forward, chosen: plan.Plan | None = None) -> Tensor:
    chosen, sizes, kernel = _prepared(call, chosen)
    if inputs.are_needed(call):
        inputs.require(call, call.x)
        x = sequence(swept := inputs.prepare(call), swept.stride(2))
    else:
        x = _in_whole_words(call.x, sizes.width)
    arguments = ForwardCall(
        sizes,
        _packed(call.weight, chosen, sizes, transposed=False),
        call.bias,
        call.output_gain,
        call.state,
        control=control_words(call.control),
        x=x,
        y=sequence(call.y, sizes.width),
        saved=sequence(call.saved, SAVED_FIELDS * sizes.width),
        last_state=torch.empty_like(call.state),
    )
    _launch(kernel, chosen, arguments)
    return arguments.last_state


def backward(call: Backward, chosen: plan.Plan | None = None) -> Gradients:
    chosen, sizes, kernel = _prepared(call, chosen)
    rows, steps, heads, width, *_ = sizes
    swept = None
    if call.dx is not None and inputs.are_needed(call):
        inputs.require(call, call.dx)
        swept = inputs.empty_swept(call)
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
        output_gain=call.output_gain,
        first_state=call.state,
        last_gradient=call.dstate,
        control=control_words(call.control),
        saved=sequence(call.saved, SAVED_FIELDS * width),
        dy=_in_whole_words(call.dy, width),
        dx=sequence(call.dx, width) if swept is None else sequence(swept, swept.stride(2)),
        tape=_first_plane(planes, steps),
        plane_stride=0 if planes is None else planes.stride(0) * planes.itemsize,
        first_gradient=torch.empty_like(call.dstate),
    )
    _launch(kernel, chosen, arguments, call.clip_limit)
    if swept is not None:
        inputs.finish(call, swept)
    if planes is None:
        return Gradients(arguments.first_gradient)
    sums = _fused_gradients(call, arguments) if tape is None else tape.gradients(call)
    return Gradients(arguments.first_gradient, *sums)


def _launch(
    kernel: cuda.Kernel, chosen: plan.Plan, arguments: ForwardCall | BackwardCall, *more: float
) -> None:
    """A wave of jobs at a time. The rings are emptied on the device, so a graph replays that."""
    device, rings = arguments.first_state.device, arguments.workspace.rings
    for first in range(0, chosen.jobs, chosen.teams):
        if rings is not None:
            rings.fill_(_EMPTY_WORD)
        blocks = min(chosen.teams, chosen.jobs - first) * chosen.layout.blocks
        wave = arguments._replace(sizes=arguments.sizes._replace(first_job=first))
        cuda.launch(kernel, device, blocks, wave, *more)


def _prepared(
    call: Forward | Backward, chosen: plan.Plan | None
) -> tuple[plan.Plan, Sizes, cuda.Kernel]:
    """The plan, which by default is the estimate's, and its sweep's kernel, which is tested."""
    chosen, device = chosen or next(iter(plans(call).values())), call.operand.device
    layout, weight_dtype = chosen.layout, call.weight.dtype
    kernel = kernels.sweep(
        layout,
        devices.limits_of(device),
        backward=isinstance(call, Backward),
        controlled=call.control is not None,
        clipped=isinstance(call, Backward) and call.grad_clip is not None,
        reverses=call.reversed_heads > 0,
    )
    fused = isinstance(call, Backward) and kernels.fuses_gradients(layout)
    corners = ceil_div(call.sizes.width, kernels.CORNER) if fused else None  # of gradients.cu
    self_test.require(
        device,
        (kernel, weight_dtype, corners),
        cuda.compiler.version,
        lambda: _trial(chosen, kernel, weight_dtype, corners, device),
    )
    shares = chosen.rows_per_turn, chosen.turns, 0, *chosen.ring(call.sizes.steps)
    return chosen, Sizes(*call.sizes, *shares, reversal_of(call)), kernel


def _trial(
    chosen: plan.Plan,
    kernel: cuda.Kernel,
    weight: torch.dtype,
    corners: int | None,
    device: torch.device,
) -> self_test.Trial:
    """Each head has a job with every seat and turn taken, and a job with a single row."""
    layout, options = chosen.layout, dict(kernel.defines)
    heads, turns = 1 + (layout.width <= 512), 1 + layout.takes_turns
    teams = min(2, chosen.teams) if layout.cooperative else 2 * heads
    small = plan.Plan(layout, layout.seats, turns, jobs=2 * heads, teams=teams)
    steps = 5 if layout.cooperative else 6  # once round the rings of operands or prefetched steps
    width = min(layout.width, corners * kernels.CORNER if corners else layout.width) - 1
    form = trial.Form(
        bool(options["BACKWARD"]),
        layout.dtype,
        weight,
        controlled=bool(options["CONTROLLED"]),
        clipped=bool(options["CLIPPED"]),
        tf32=layout.precision == TF32,
        gains=True,
        reverses=bool(options["REVERSES"]),
    )
    sizes = CallSizes(small.rows_per_job + 1, steps, heads, width)
    sweep: Any = backward if form.backward else forward
    return trial.trial(form, sizes, device, lambda call: sweep(call, small))


def _packed(weight: Tensor, chosen: plan.Plan, sizes: Sizes, *, transposed: bool) -> Workspace:
    """The tiles are made anew for each sweep, because optimisers change the weights."""
    layout, heads, width = chosen.layout, sizes.heads, sizes.width
    tile_bytes = heads * layout.tiles * layout.blocks * layout.threads * kernels.TILE_BYTES
    parked = chosen.blocks * chosen.turns * layout.threads * layout.features * _PARKED_WORDS
    rings = None
    if isinstance(layout, GridLayout):
        buffers = chosen.teams * sizes.ring_buffers
        rings = weight.new_empty(buffers, layout.buffer_words, dtype=torch.int32)
    workspace = Workspace(
        tiles=weight.new_empty(tile_bytes, dtype=torch.uint8),
        scales=weight.new_empty(heads, layout.scales, dtype=torch.float32)
        if layout.scales
        else None,
        rings=rings,
        parked=weight.new_empty(parked, dtype=torch.int32) if layout.takes_turns else None,
    )
    matrices = Matrices(weight, width, *((1, width) if transposed else (width, 1)))
    blocks = heads * layout.pack_shape[0]
    cuda.launch(kernels.pack(layout, weight.dtype), weight.device, blocks, matrices, workspace)
    return workspace


def _fused_gradients(call: Backward, sweep: BackwardCall) -> tuple[Tensor, ...]:
    rows, steps, heads, width, *_ = sweep.sizes
    limits = _share(call.saved.device, call.saved.dtype, width)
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


def _in_whole_words(tensor: Tensor | None, width: int) -> Sequence:
    """x or dy, copied if a pair of features could straddle what the kernel fetches at once."""
    if tensor is None:
        return Sequence()
    size, (row_stride, step_stride, _) = tensor.itemsize, tensor.stride()
    if size == 4 or not (tensor.data_ptr() // size | row_stride | step_stride | width) & 1:
        return sequence(tensor, width)
    by_head = tensor.unflatten(2, (-1, width))
    padded = tensor.new_zeros(*by_head.shape[:3], width + width % 2)
    padded[..., :width] = by_head
    return sequence(padded, padded.stride(2))


def _first_plane(planes: Tensor | None, steps: int) -> Sequence:
    if planes is None:
        return Sequence()
    _, head, step, _ = (stride * planes.itemsize for stride in planes.stride())
    return Sequence(planes, Strides(row=steps * step, step=step, head=head))
