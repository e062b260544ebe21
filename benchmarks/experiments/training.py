"""The one training loop, and evaluation.

A batch is (inputs, targets). A model maps inputs to logits with one more axis than the targets.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from tqdm import tqdm

from lswm_kernels import parameter_groups

Batch = tuple[Tensor, Tensor]

PADDING = -100  # a target that does not count


@dataclass(frozen=True)
class Recipe:
    """AdamW, with a short warm-up and a linear decay to zero over the budget's last `decay`."""

    budget: int
    lr: float
    unit: Literal["step", "token"] = "step"
    kernel_lr: float = 1e-3
    embedding_lr: float | None = None  # None: `lr`
    betas: tuple[float, float] = (0.9, 0.999)
    weight_decay: float = 0.0
    warm_up_steps: int = 20
    decay: float = 0.5
    max_norm: float = 1.0


def plain_adam(steps: int, lr: float) -> Recipe:
    """One constant rate for every parameter, and no clipping."""
    return Recipe(steps, lr, warm_up_steps=1, decay=0, max_norm=math.inf)


class Score(NamedTuple):
    loss: float  # nats for each target
    accuracy: float


class Step(NamedTuple):
    loss: float
    accuracy: float
    tokens: int  # these three count from the start of training
    seconds: float
    cpu_seconds: float
    gradient_norm: float = 0.0  # before clipping


def train(
    model: nn.Module,
    batches: Iterable[Batch],
    recipe: Recipe,
    after_step: Callable[[Step], object] = lambda step: None,
) -> list[Step]:
    """Trains until the budget is spent or the batches end. `after_step` is off the clock."""
    optimizer = _optimizer(model, recipe)
    peaks = [group["lr"] for group in optimizer.param_groups]
    history: list[Step] = []
    spent, tokens, seconds, cpu_seconds = 0, 0, 0.0, 0.0
    with tqdm(total=recipe.budget, unit=recipe.unit, leave=False, disable=None) as progress:
        for inputs, targets in batches:
            start, cpu_start = time.perf_counter(), time.process_time()
            rising = (len(history) + 1) / recipe.warm_up_steps
            falling = (1 - spent / recipe.budget) / recipe.decay if recipe.decay else 1
            for group, peak in zip(optimizer.param_groups, peaks, strict=True):
                group["lr"] = peak * min(rising, 1, falling)
            loss, accuracy = _score(model.train(), inputs, targets)
            optimizer.zero_grad()
            loss.backward()
            # A gradient that overflows is a result: its step is skipped and the run goes on.
            norm = nn.utils.clip_grad_norm_(model.parameters(), recipe.max_norm)
            if norm.isfinite():
                optimizer.step()
            score = Score(loss.item(), accuracy.item())  # waits for a GPU
            seconds += time.perf_counter() - start
            cpu_seconds += time.process_time() - cpu_start

            batch_tokens = inputs.shape[0] * inputs.shape[1]
            cost = batch_tokens if recipe.unit == "token" else 1
            spent, tokens = spent + cost, tokens + batch_tokens
            history.append(Step(*score, tokens, seconds, cpu_seconds, norm.item()))
            after_step(history[-1])
            progress.set_postfix(score._asdict(), refresh=False)
            progress.update(cost)
            if spent >= recipe.budget:
                break
    return history


def _optimizer(model: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    ordinary, kernels = parameter_groups(model, recipe.kernel_lr)
    tables = dict.fromkeys(m.weight for m in model.modules() if isinstance(m, nn.Embedding))
    ordinary["params"] = [parameter for parameter in ordinary["params"] if parameter not in tables]
    embeddings = {"params": list(tables), "lr": recipe.embedding_lr or recipe.lr}
    groups = [ordinary, kernels, embeddings]
    return torch.optim.AdamW(
        groups, recipe.lr, recipe.betas, weight_decay=recipe.weight_decay, fused=True
    )


@torch.no_grad()
def evaluate(model: nn.Module, batches: Iterable[Batch]) -> Score:
    model.eval()
    scores = [(*_score(model, x, y), int((y != PADDING).sum())) for x, y in batches]
    total = sum(count for _, _, count in scores)
    return Score(
        sum(loss.item() * count for loss, _, count in scores) / total,
        sum(round(accuracy.item() * count) for _, accuracy, count in scores) / total,
    )


def _score(model: nn.Module, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    device = next(model.parameters()).device
    logits, targets = model(inputs.to(device)).flatten(0, -2), targets.to(device).flatten()
    accuracy = (logits.argmax(1) == targets).sum() / (targets != PADDING).sum()
    return nn.functional.cross_entropy(logits, targets, ignore_index=PADDING), accuracy


def in_batches(inputs: Tensor, targets: Tensor, size: int) -> Iterator[Batch]:
    return zip(inputs.split(size), targets.split(size), strict=True)


def shuffled_epochs(inputs: Tensor, targets: Tensor, size: int) -> Iterator[Batch]:
    """Endless batches of a fixed data set."""
    generator = data_generator()
    while True:
        for rows in torch.randperm(len(inputs), generator=generator).split(size):
            yield inputs[rows], targets[rows]


def data_generator(
    split: Literal["training", "validation", "test"] = "training",
) -> torch.Generator:
    """Training data follows the run's seed, whatever the model draws. Held-out data is fixed."""
    stream = {"validation": 0, "test": 1, "training": 2 + torch.initial_seed()}[split]
    return torch.Generator().manual_seed((1_000_000 + stream) % 2**32)


def parameter_count(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())
