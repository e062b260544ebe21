"""How a decoder takes its weights from a layer, and the layout that its kernels read them in."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from lswm_kernels._core.compat import has_forward_hooks, tensors_of
from lswm_kernels._core.tensors import is_plain, relative_error, widened, without_autocast

PANEL = 16  # outputs side by side; kPanel in csrc/common/decoder.h
_PROBE = 256.0  # a power of two that lifts a weight clear of its bias, and that fp16 can hold


@contextmanager
def reading(layer: nn.Module | None = None) -> Iterator[None]:
    """Turns dropout off in `layer`, and makes tensors that can later be changed in any mode."""
    modes = {} if layer is None else {module: module.training for module in layer.modules()}
    if any(map(has_forward_hooks, modes)) and any(x.is_meta for x in tensors_of(modes)):
        raise RuntimeError("a decoder copies the layer's weights, and this layer's are offloaded")
    try:
        for module in modes:
            module.training = False
        with torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def copied(tensor: Any) -> Tensor:
    """A contiguous copy, which is whole even if FSDP2 has sharded `tensor`."""
    whole = tensor.full_tensor() if hasattr(tensor, "device_mesh") else tensor
    return whole.detach().clone(memory_format=torch.contiguous_format)


def frozen(module: nn.Module) -> Any:
    """A copy for inference, with plain tensors in place of DTensors."""
    with reading():
        whole = {
            id(x): nn.Parameter(copied(x)) if isinstance(x, nn.Parameter) else copied(x)
            for x in (*module.parameters(), *module.buffers())
            if hasattr(x, "device_mesh")
        }
        return copy.deepcopy(module, whole).requires_grad_(False).eval()


def weight_and_bias(module: Any, inputs: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Of a linear layer, with whatever pruning, quantisation or adapter it has been given."""
    ours = type(module) is nn.Linear or type(module).__module__.startswith("lswm_kernels.")
    weight = module.weight if ours and not has_forward_hooks(module) else None
    if weight is not None and (is_plain(weight) or hasattr(weight, "device_mesh")):
        bias = like.new_zeros(module.out_features) if module.bias is None else module.bias
        return copied(weight), copied(bias)
    # The answers to 0 and to each unit vector give the map, and one more input tests it.
    probes = pad(_PROBE * torch.eye(inputs, dtype=like.dtype, device=like.device), (0, 0, 1, 0))
    test = torch.arange(inputs, device=like.device).cos().to(like.dtype)[None]
    with without_autocast(like):
        answers = widened(module(probes))
        weight, bias = ((answers[1:] - answers[0]).T / _PROBE).to(like), answers[0].to(like)
        limit = max(2e-3, 4 * torch.finfo(like.dtype).eps)  # which allows for TF32
        if not like.is_meta and relative_error(linear(test, weight, bias), module(test)) > limit:
            raise ValueError(
                f"a decoder needs projections that are linear, and this {type(module).__name__} is "
                "not; call the layer itself, whose cache or state takes any module"
            )
    return copied(weight), copied(bias)


def as_panels(weight: Tensor) -> Tensor:
    """[..., outputs, inputs] -> [..., panels, inputs, PANEL], with zeros after the last output.

    The layout is the same for every device, so an exported decoder can move between them.
    """
    return (
        pad(weight, (0, 0, 0, -weight.shape[-2] % PANEL)).unflatten(-2, (-1, PANEL)).mT.contiguous()
    )
