"""The training loop of `lswm-kernels train`.

Nothing in a step depends on how many steps will follow, so a run that stops anywhere and goes on
equals an unbroken one. In place of a learning rate that decays to zero at a known end, the result
is a running average of the weights (Shamir and Zhang, arXiv 1212.1824).
"""

import copy
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from lswm_kernels import parameter_groups
from lswm_kernels._core.lengths import upload
from lswm_kernels.cli import interrupts
from lswm_kernels.cli.models import VOCABULARY, ByteModel, bits_in_stretches, bits_per_byte
from lswm_kernels.cli.text import Text
from lswm_kernels.models import LanguageModel

_WARM_UP_STEPS = 20
_STEPS_AT_PEAK = 500  # after these the rate falls as 1/√step
_AVERAGE_POWER = 12  # step t counts in proportion to t¹², so the last tenth has three quarters

Loss = Callable[[Tensor], Tensor]  # of some windows


@dataclass(frozen=True)
class Recipe:
    model: str = "lswm"  # or several mixers with commas, which the layers take in turn
    width: int = 128
    layers: int = 1
    context: int = 128
    batch_size: int = 32
    steps: int = 500
    lr: float | None = None
    bf16: bool = False
    seed: int = 0
    split_context: bool = False
    blocks: bool = True  # False in runs that began before there was a `LanguageModel`

    @property
    def mixers(self) -> list[str]:
        return self.model.split(",")

    def new_model(self, backend: str | None = None) -> LanguageModel | ByteModel:
        if not self.blocks:
            return ByteModel(self.model, self.width, self.layers, self.context, backend=backend)
        mixers = [*itertools.islice(itertools.cycle(self.mixers), self.layers)]
        return LanguageModel(VOCABULARY, self.width, mixers, self.context, backend=backend)

    def lr_at(self, step: int) -> float:
        """For the first step, `step` is 1."""
        peak = self.lr or self._default_lr()
        return peak * min(step / _WARM_UP_STEPS, 1, math.sqrt(_STEPS_AT_PEAK / step))

    def _default_lr(self) -> float:
        if "lswm" in self.mixers:
            # A wider cell turns chaotic at a lower rate: width 256 does at 0.007.
            return min(1e-2, 0.5 / self.width)
        return 1e-2 * min(1, 128 / self.width) ** 1.5


class Run:
    """A model in training. `average` is the one to evaluate, and `step` counts the steps taken."""

    def __init__(
        self, recipe: Recipe, text: Text, device: torch.device, backend: str | None = None
    ) -> None:
        self.recipe, self.text, self.device, self.step = recipe, text, device, 0
        torch.manual_seed(recipe.seed)
        self.model = recipe.new_model(backend).to(device)
        self.average = copy.deepcopy(self.model).requires_grad_(False).eval()
        self.optimizer = torch.optim.AdamW(parameter_groups(self.model, 1.0), fused=True)
        self._rank = 0  # among the processes that draw batches of their own
        self._loss: Loss = partial(bits_per_byte, self.model)
        if not dist.is_initialized() or dist.get_world_size() == 1:
            return
        if recipe.split_context:
            mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
            self._loss = partial(bits_in_stretches, self.model, mesh=mesh)
        else:
            self._rank = dist.get_rank()
            self._loss = partial(bits_per_byte, nn.parallel.DistributedDataParallel(self.model))

    def steps(self) -> Iterator[Tensor]:
        """Trains up to the recipe's last step, and yields each step's loss in bits per byte."""
        while self.step < self.recipe.steps:
            loss = self._backpropagate()
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            with interrupts.postponed():  # so that what Ctrl-C saves is a whole step
                self._update()
            yield loss

    def _backpropagate(self) -> Tensor:
        # Each batch has its own seed, so no generator's state needs to be stored.
        seeds = np.random.SeedSequence([self.recipe.seed, self._rank, self.step])
        generator = torch.Generator().manual_seed(int(seeds.generate_state(1)[0]))
        windows = upload(self.text.training_windows(self.recipe.batch_size, generator), self.device)
        self.model.zero_grad()
        return backpropagate(self._loss, windows, self.recipe.bf16)

    @torch.no_grad()
    def _update(self) -> None:
        self.step += 1
        for group in self.optimizer.param_groups:
            group["lr"] = self.recipe.lr_at(self.step)
        self.optimizer.step()
        share = (1 + _AVERAGE_POWER) / (self.step + _AVERAGE_POWER)
        for mean, latest in zip(self.average.parameters(), self.model.parameters(), strict=True):
            mean.lerp_(latest, share)

    def check_finite(self, *values: Tensor) -> None:
        """Of the weights and `values`. It waits for a GPU."""
        if not nn.utils.get_total_norm([*self.model.parameters(), *values]).isfinite():
            raise FloatingPointError(f"training diverged by step {self.step}; lower --lr")

    def state_dict(self) -> dict[str, Any]:
        """Adam's moments go by their parameter's name, since its place in a list may change."""
        moments = {name: self.optimizer.state.get(p) for name, p in self.model.named_parameters()}
        return {
            "step": self.step,
            "model": self.model.state_dict(),
            "average": self.average.state_dict(),
            "moments": {name: state for name, state in moments.items() if state},
        }

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        self.step = stored["step"]
        self.model.load_state_dict(stored["model"])
        self.average.load_state_dict(stored["average"])
        for name, state in stored["moments"].items():
            on_device = {key: value.to(self.device) for key, value in state.items()}
            self.optimizer.state[self.model.get_parameter(name)] = on_device


def backpropagate(loss_of: Loss, windows: Tensor, bf16: bool) -> Tensor:
    with torch.autocast(windows.device.type, torch.bfloat16, enabled=bf16):
        loss = loss_of(windows)
    loss.backward()
    return loss.detach()
