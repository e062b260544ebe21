"""Checkpoints record Squash's threshold, since the same weights give other taps at another one."""

import math
import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lswm_kernels.conv.layers.kernels import Kernel
from lswm_kernels.conv.layers.options import ConvOptions

SQUASH_OF_RELEASE_0_1 = 0.001  # its default, which its checkpoints do not record


class StoresSquash(nn.Module):
    """A layer whose `state_dict` holds `options.squash`, as `_extra_state`."""

    options: ConvOptions
    squash_given = True  # the user chose it; the default is for layers that release 0.1 pickled
    _version = 2  # of the state_dict

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.options.squash, dtype=torch.float64, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        squash, own = float(state), self.options.squash
        if math.isclose(squash, own, rel_tol=torch.finfo(state.dtype).eps):
            return
        if self.squash_given:
            message = f"the checkpoint ran with squash={squash}, which replaces this layer's {own}"
            warnings.warn(message, stacklevel=2)
        options = replace(self.options, squash=squash)
        for module in self.modules():
            if isinstance(module, (StoresSquash, Kernel)):
                module.options = options

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *others: Any
    ) -> None:
        key = f"{prefix}_extra_state"
        if key not in state_dict and any(name.startswith(f"{prefix}conv.") for name in state_dict):
            state_dict[key] = self.get_extra_state()
            # torch keeps the version beside a state_dict, but a plain dict of tensors has lost it.
            if not self.squash_given and metadata.get("version", 1) == 1:
                state_dict[key].fill_(SQUASH_OF_RELEASE_0_1)
                if "version" not in metadata:
                    warnings.warn(
                        "the checkpoint records no squash, so it is taken to be from release 0.1, "
                        f"at {SQUASH_OF_RELEASE_0_1}. If not, give the layer a squash.",
                        stacklevel=2,
                    )
        super()._load_from_state_dict(state_dict, prefix, metadata, *others)
