"""One long row, forward + backward: `parallel` and `recompute` beside our own sequential kernel."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from benchmarks.experiments.training import Recipe, train
from benchmarks.speed import Planned
from lswm_kernels import LSWM, parallel_reports
from lswm_kernels.bench import recurrence as run
from lswm_kernels.bench.measure import Case, Headline, Method
from lswm_kernels.cli.models import ByteModel
from lswm_kernels.cli.text import Text

_CONTEXT = 128
_OPTIONS: dict[str, dict[str, Any]] = {
    "sequential": {},
    "parallel": {"parallel": None},
    "recompute": {"recompute": True},
    "parallel + recompute": {"parallel": None, "recompute": True},
}
_LENGTHS = {"smoke": [2**9], "cpu": [2**12, 2**14, 2**16], "cuda": [2**n for n in range(10, 21, 2)]}


def cases(device: torch.device, smoke: bool) -> Iterator[Planned]:
    on_gpu, width = device.type == "cuda", 16 if smoke else 128
    dtype = torch.bfloat16 if on_gpu else torch.float32
    lengths = _LENGTHS["smoke" if smoke else device.type]
    longest = lengths[-1]

    @cache
    def text_and_model() -> tuple[Text, ByteModel]:
        text = Text(None, _CONTEXT)
        return text, _trained(text, width, 2 if smoke else 300, device)

    def reading(steps: int, init: str | None = None, dtype: torch.dtype = dtype) -> run.Inputs:
        """With the text model's weights, or else with those of an `init`."""
        text, model = text_and_model()
        layer = LSWM(width, init=init) if init else copy.deepcopy(model.body.lswm)
        tokens = text.training[torch.arange(steps) % len(text.training)].long().to(device)
        x = model.embedding(tokens[None]).detach().to(dtype)
        return run.Inputs.of(x, layer.to(device, dtype))

    label = f"lswm with parallel, B = 1, T up to {longest:,}"
    headline = Headline(label, "parallel", ("sequential",))
    for steps in reversed(lengths):
        yield Planned(
            f"text model, T = {steps:,}",
            lambda steps=steps: _checked(reading(steps), list(_OPTIONS)),
            curve=("text model, B = 1, against T", steps),
            headline=headline if steps == longest or not on_gpu else None,
        )
    yield Planned(
        f"long-memory init, T = {longest:,}",
        lambda: _checked(reading(longest, "long_memory"), ["sequential", "parallel"]),
    )
    yield Planned(
        f"chaotic weights, T = {longest:,}", lambda: _chaotic(reading(longest, "published"))
    )
    if on_gpu and not smoke:
        yield Planned(
            "text model, T = 4,194,304, float32",
            lambda: _checked(reading(2**22, dtype=torch.float32), ["parallel + recompute"]),
        )


def _trained(text: Text, width: int, steps: int, device: torch.device) -> ByteModel:
    model, generator = ByteModel("lswm", width, 1, _CONTEXT).to(device), torch.Generator()
    windows = (text.training_windows(16, generator) for _ in range(steps))
    train(model, ((rows[:, :-1], rows[:, 1:]) for rows in windows), Recipe(steps, lr=4e-3))
    return model


def _checked(inputs: run.Inputs, labels: list[str]) -> Case:
    @cache
    def sequential() -> list[torch.Tensor]:
        return inputs.results(run.with_options(recompute=True))

    def checked(label: str) -> Method:
        """Against float64 over the first steps, and the sequential kernel over the whole."""
        method = run.ours(inputs, **_OPTIONS[label])
        if label == "sequential":
            return method
        results, note = _with_note(inputs, _OPTIONS[label])
        error = max(method.error, run.worst(results, sequential()))
        return replace(method, error=error, note=note)

    return _case(inputs, checked, labels)


def _chaotic(inputs: run.Inputs) -> Case:
    """No two ways of rounding agree for long on such weights, so there is nothing to check."""
    inputs = replace(inputs, weight=4 * inputs.weight)

    def method(label: str) -> Method:
        function = run.with_options(**_OPTIONS[label])
        return Method(lambda: inputs.results(function), note=_with_note(inputs, _OPTIONS[label])[1])

    return _case(inputs, method, ["sequential", "parallel"])


def _case(inputs: run.Inputs, method: Callable[[str], Method], labels: list[str]) -> Case:
    methods = {label: partial(method, label) for label in labels}
    return Case(str(inputs.shape), methods, inputs.shape.steps, ours=len(methods))


def _with_note(inputs: run.Inputs, options: dict[str, Any]) -> tuple[list[torch.Tensor], str]:
    with parallel_reports() as reports:
        results = inputs.results(run.with_options(**options))
    if not reports:
        return results, ""
    outcome = "converged" if all(report.converged for report in reports) else "gave up"
    return results, f"{outcome} in {max(report.sweeps for report in reports)} sweeps"
