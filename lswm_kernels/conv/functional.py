"""`fft_conv`: argument checks, autocast, and the call into the reference or the fused op."""

from typing import Any

import torch
from torch import Tensor

from lswm_kernels._core.checks import check_choice, check_tensor
from lswm_kernels._core.compat import constant_when_traced, exporting, exporting_to_onnx
from lswm_kernels._core.dispatch import REFERENCE
from lswm_kernels._core.tensors import AUTOCAST_DTYPES, any_is_sharded, autocast_dtype, widened
from lswm_kernels.conv import backends, ops, reference
from lswm_kernels.conv.backends import cuda, documents
from lswm_kernels.conv.backends.contract import Call
from lswm_kernels.conv.integrations import onnx

_ACTIVATIONS = tuple(reference.ACTIVATIONS)


def fft_conv(
    u: Tensor,
    kernel: Tensor,
    skip: Tensor | None = None,
    *,
    pre_gate: Tensor | None = None,
    post_gate: Tensor | None = None,
    reverse_kernel: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
    resets: Tensor | None = None,
    circular: bool = False,
    channel_major: bool = False,
    backend: str | None = None,
) -> Tensor:
    """Convolves each channel of `u` with a kernel of any length. With z = u · pre_gate,

        a[t] = Σ kernel[j] z[t−j] + Σ reverse_kernel[j] z[t+1+j] + skip · z[t] + bias
        y[t] = post_gate[t] · activation(a[t])

    Args:
        u: [B, H, L] in fp32, bf16, fp16 or fp64, with any strides.
        kernel: [G, K] for any K, where G divides H: channel h uses row h // (H / G). It is in u's
            dtype, or in fp32 beside 16-bit u.
        skip: [H] or [G], with a dtype as for `kernel`.
        pre_gate: Multiplies u before the convolution. It has u's shape and dtype.
        post_gate: Multiplies the result. It has u's shape and dtype.
        reverse_kernel: [G, R] for any R, with a dtype as for `kernel`. It reads later positions.
        bias: [H], with a dtype as for `kernel`.
        activation: "silu", "gelu" (the exact one, as in `nn.GELU()`), or None.
        resets: [B, L] booleans, true where a document starts. Each document's result is what it
            would be alone. On a GPU, rows above 16,384 with more than 16 taps have
            the host read them; keep those on the CPU, or each call waits.
        circular: z wraps around, rather than being zero outside 0..L−1.
        channel_major: Lay y out in memory as [H, B, L], so that a linear layer can read `y.mT`
            without a copy. Otherwise y is contiguous.
        backend: "cuda", "cpu", "torch" or "reference". None picks the fastest that can run.

    Returns:
        y, with u's shape and dtype, or autocast's dtype. The arithmetic is fp32 (fp64 for fp64 u)
        throughout, and y is rounded once.
    """
    check_tensor("u", u, ("B", "H", "L"))
    check_choice("activation", activation, _ACTIVATIONS)
    check_choice("circular", circular, (False, True))
    check_choice("channel_major", channel_major, (False, True))
    check_choice("backend", backend, backends.CHOICES)
    cast = autocast_dtype(u)
    check_taps(u, kernel, skip, reverse_kernel, mixed=cast is not None, bias=bias)
    for name, gate in (("pre_gate", pre_gate), ("post_gate", post_gate)):
        if gate is not None:
            check_tensor(name, gate, u.shape, AUTOCAST_DTYPES if cast else (u.dtype,), u.device)
    if resets is not None:
        check_resets(resets, u.shape[0], u.shape[2])
        if circular:
            raise ValueError("resets cannot be combined with circular=True")

    if cast:
        u = u.to(cast)
        pre_gate, post_gate = (x if x is None else x.to(cast) for x in (pre_gate, post_gate))
    call = Call(
        u,
        kernel,
        skip,
        pre_gate,
        post_gate,
        reverse_kernel,
        bool(circular),
        resets,
        bias,
        activation,
    )
    return run(call, backend, bool(channel_major))


def run(call: Call, backend: str | None, channel_major: bool) -> Tensor:
    """Takes a checked call to the reference or to the op."""
    if any_is_sharded(call):
        from lswm_kernels.conv.integrations.sharding import run_locally

        return run_locally(call, backend, channel_major)
    to_onnx = exporting_to_onnx()
    op = ops.convolution
    if call.resets is not None and not call.u.is_meta:
        # An exported program may run with any length, so its backend finds out who reads them.
        if exporting() and backend != REFERENCE:
            op = ops.packed_convolution
        elif not _device_reads_resets(call, backend):
            documents.refuse_capture_of_resets(call.u.device)
            # Moved once, so that the backward does not have to wait again.
            op, call = ops.packed_convolution, call._replace(resets=call.resets.cpu())
    if backend != REFERENCE and not to_onnx:
        return op(*call[:7], backend, call.resets, channel_major, call.bias, call.activation)
    wide: Any = [widened(x) if isinstance(x, Tensor) and x is not call.resets else x for x in call]
    formula = onnx.convolution if to_onnx else reference.convolution
    y = formula(*wide).to(call.u.dtype)
    if to_onnx:  # ONNX has no layouts
        return y
    return y.transpose(0, 1).contiguous().transpose(0, 1) if channel_major else y.contiguous()


def _device_reads_resets(call: Call, backend: str | None) -> bool:
    u, resets = call.u, call.resets
    return (
        resets is not None
        and not resets.is_cpu
        and resets.device == u.device
        and backend in (None, "cuda")
        and _has_cuda_kernels(u.device, u.dtype)
        and cuda.finds_documents(u.shape[0], u.shape[2], call.kernel.shape[1] + call.lookahead)
    )


@constant_when_traced
def _has_cuda_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    return cuda.unsupported(device, dtype, 1) is None


def check_taps(
    u: Tensor,
    kernel: Tensor,
    skip: Tensor | None,
    reverse_kernel: Tensor | None,
    mixed: bool,
    bias: Tensor | None = None,
) -> None:
    """`mixed` allows what autocast does: fp32 and both 16-bit dtypes together."""
    dtype, device, channels = u.dtype, u.device, u.shape[1]
    own_dtypes = (dtype, torch.float32) if dtype.itemsize == 2 else (dtype,)
    dtypes = AUTOCAST_DTYPES if mixed else own_dtypes
    check_tensor("kernel", kernel, ("G", "K"), dtypes, device)
    filters = kernel.shape[0]
    if filters != channels and (filters == 0 or channels % filters):
        raise ValueError(
            f"kernel must have shape [G, K], where G divides u's {channels} channels, "
            f"got {list(kernel.shape)}"
        )
    if reverse_kernel is not None:
        check_tensor("reverse_kernel", reverse_kernel, (filters, "R"), dtypes, device)
    if skip is not None:
        shared = isinstance(skip, Tensor) and skip.shape == (filters,)
        check_tensor("skip", skip, (filters if shared else channels,), dtypes, device)
    if bias is not None:
        check_tensor("bias", bias, (channels,), dtypes, device)


def check_resets(resets: Tensor, batch: int, length: int) -> None:
    check_tensor("resets", resets, (batch, length), (torch.bool,))
