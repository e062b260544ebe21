"""Checkpoints of HazyResearch/safari's layers, under this package's parameter names."""

from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lswm_kernels._core.checks import check_tensor
from lswm_kernels.conv.layers.options import convolution_names

Layer = TypeVar("Layer", bound=nn.Module)


def long_conv_weights(state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    _check_entries(state_dict, ["D", "kernel.kernel"], linears=["output_linear.0"])
    check_tensor("D", state_dict["D"], ("channels", "d_model"))
    names = convolution_names(len(state_dict["D"]))
    return {
        **{f"{name}.skip": skip for name, skip in zip(names, state_dict["D"], strict=False)},
        **_kernels(state_dict, "kernel.kernel", names),
        # With transposed=True the linear layer may be a Conv1d of width 1.
        "output.weight": state_dict["output_linear.0.weight"].flatten(1),
        "output.bias": state_dict["output_linear.0.bias"],
    }


def h3_conv_weights(state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    projections = ["q_proj", "k_proj", "v_proj"]
    convolutions = ["k_D", "k_kernel.kernel", "D", "kernel.kernel"]
    _check_entries(state_dict, convolutions, linears=[*projections, "output_linear"])
    weights = {
        "key_conv.skip": state_dict["k_D"],
        **_kernels(state_dict, "k_kernel.kernel", ["key_conv"]),
        "conv.skip": state_dict["D"],
        **_kernels(state_dict, "kernel.kernel", ["conv"]),
    }
    for part in ("weight", "bias"):
        weights[f"qkv.{part}"] = torch.cat([state_dict[f"{name}.{part}"] for name in projections])
        weights[f"output.{part}"] = state_dict[f"output_linear.{part}"]
    return weights


def load(
    layer_type: type[Layer], weights: dict[str, Tensor], squash: float, **options: Any
) -> Layer:
    """A layer with a copy of `weights`, on their device and in their dtype unless `options` say."""
    if squash is None:
        raise TypeError("squash must be the `lam` that safari trained with (0 for none), got None")
    kernel = weights["conv.kernel.weight"]
    device = options.pop("device", None) or kernel.device
    options.setdefault("dtype", kernel.dtype)
    bidirectional = "conv.reverse_kernel.weight" in weights
    layer = layer_type(
        *kernel.shape, bidirectional=bidirectional, squash=squash, device="meta", **options
    )
    layer.to_empty(device=device).load_state_dict(weights)
    return layer


def _kernels(state_dict: Mapping[str, Tensor], key: str, convs: list[str]) -> dict[str, Tensor]:
    """safari stacks each channel's kernel, and then their reverse kernels if there are any."""
    check_tensor(key, state_dict[key], ("kernels", "d_model", "max_len"))
    kernels, channels = state_dict[key].unbind(), len(convs)
    if len(kernels) not in (channels, 2 * channels):
        raise ValueError(
            f"{key} must hold {channels} kernels, or {2 * channels} if bidirectional, "
            f"got {len(kernels)}"
        )
    names = [f"{conv}.{side}.weight" for side in ("kernel", "reverse_kernel") for conv in convs]
    return dict(zip(names, kernels, strict=False))


def _check_entries(state_dict: Mapping[str, Tensor], keys: list[str], linears: list[str]) -> None:
    if not isinstance(state_dict, Mapping):
        raise TypeError(
            "state_dict must be a mapping of names to tensors, such as torch.load returns, "
            f"got {type(state_dict).__name__}"
        )
    expected = {*keys, *(f"{name}.{part}" for name in linears for part in ("weight", "bias"))}
    if state_dict.keys() != expected:
        raise ValueError(
            "state_dict must be that of one safari layer of this kind, with no prefix on its keys; "
            f"missing {sorted(expected - state_dict.keys())}, "
            f"unexpected {sorted(state_dict.keys() - expected, key=str)}"
        )
    for key, value in state_dict.items():
        if not isinstance(value, Tensor):
            raise TypeError(
                f'state_dict["{key}"] must be a tensor, got {type(value).__name__}; '
                "torch.as_tensor converts an array"
            )
