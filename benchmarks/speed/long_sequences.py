"""One long row, forward + backward: `parallel` and `recompute` beside our own sequential kernel."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from benchmarks.experiments.training import Recipe, train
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
# The last is the headline's.
_LENGTHS = {"smoke": [2**9], "cpu": [2**12, 2**14, 2**16], "cuda": [2**n for n in range(10, 21, 2)]}


def cases(device: torch.device, smoke: bool) -> Iterator[Case]:
    on_gpu, width = device.type == "cuda", 16 if smoke else 128
    dtype = torch.bfloat16 if on_gpu else torch.float32
    lengths = _LENGTHS["smoke" if smoke else device.type]
    text = Text(None, _CONTEXT)
    model = _trained(text, width, 2 if smoke else 300, device)

    def reading(steps: int, layer: LSWM, dtype: torch.dtype = dtype) -> run.Inputs:
        tokens = text.training[torch.arange(steps) % len(text.training)].long().to(device)
        x = model.embedding(tokens[None]).detach().to(dtype)
        return run.Inputs.of(x, copy.deepcopy(layer).to(device, dtype))

    longest, trained = lengths[-1], model.body.lswm
    label = f"lswm training in parallel, B = 1, T = {longest:,}"
    for steps in reversed(lengths):
        yield replace(
            _case(f"text model, T = {steps:,}", reading(steps, trained), list(_OPTIONS)),
            curve=("text model, B = 1, against T", steps),
            headline=Headline(label, "parallel", ("sequential",)) if steps == longest else None,
        )

    remembering = reading(longest, LSWM(width, init="long_memory"))
    yield _case(f"long-memory init, T = {longest:,}", remembering, ["sequential", "parallel"])
    chaotic = reading(longest, LSWM(width, init="published"))
    yield _unchecked(
        f"chaotic weights, T = {longest:,}", replace(chaotic, weight=4 * chaotic.weight)
    )
    if on_gpu and not smoke:
        inputs = reading(2**22, trained, torch.float32)
        yield _case("text model, T = 4,194,304, float32", inputs, ["parallel + recompute"])


def _trained(text: Text, width: int, steps: int, device: torch.device) -> ByteModel:
    model, generator = ByteModel("lswm", width, 1, _CONTEXT).to(device), torch.Generator()
    windows = (text.training_windows(16, generator) for _ in range(steps))
    train(model, ((rows[:, :-1], rows[:, 1:]) for rows in windows), Recipe(steps, lr=4e-3))
    return model


def _case(name: str, inputs: run.Inputs, methods: list[str]) -> Case:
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

    return Case(name, {label: partial(checked, label) for label in methods}, inputs.x.shape[1])


def _unchecked(name: str, inputs: run.Inputs) -> Case:
    """No two ways of rounding agree for long on such weights, so there is nothing to check."""

    def method(label: str) -> Method:
        function = run.with_options(**_OPTIONS[label])
        return Method(lambda: inputs.results(function), note=_with_note(inputs, _OPTIONS[label])[1])

    methods = {label: partial(method, label) for label in ("sequential", "parallel")}
    return Case(name, methods, inputs.shape.steps)


def _with_note(inputs: run.Inputs, options: dict[str, Any]) -> tuple[list[torch.Tensor], str]:
    with parallel_reports() as reports:
        results = inputs.results(run.with_options(**options))
    if not reports:
        return results, ""
    outcome = "converged" if all(report.converged for report in reports) else "gave up"
    return results, f"{outcome} in {max(report.sweeps for report in reports)} sweeps"
