"""Train a byte-level language model on the fused kernels."""

import argparse
import dataclasses
import functools
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

from lswm_kernels.cli import interrupts, options
from lswm_kernels.cli.models import TEMPERATURE, bits_per_byte, mean_bits_per_byte
from lswm_kernels.cli.run_file import Destination, RunFile
from lswm_kernels.cli.text import Text
from lswm_kernels.cli.training import Recipe, Run, backpropagate
from lswm_kernels.conv import backends as conv_backends
from lswm_kernels.models import MIXERS
from lswm_kernels.recurrence import backends as recurrence_backends
from lswm_kernels.runtime.devices import synchronize

_PROMPT_BYTES, _SAMPLE_BYTES = 32, 200
_TIMED_BYTES = 256  # the reference needs far more memory than the kernels
_STEPS_BETWEEN_READS = 10  # reading a value waits for a GPU
_BYTES_PER_PARAMETER = 20  # itself, its gradient, its average and Adam's two moments
_FIXED_IN_A_STORED_RUN = ("model", "width", "layers", "context", "seed")
_EPILOG = """Each text's last tenth is for validation. The learning rate rises for 20 steps, and
after 500 falls as one over the step's square root. The model that is evaluated and sampled is a
running average of the weights. A resumed run takes its options from the file, and only reads it.
You may change --steps, --lr, --batch-size, --bf16, --split-context, --device and --backend,
and give --text again if the text has moved."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """A recipe's options default to None, so that a stored run can fill in those not given."""
    parser.epilog = _EPILOG
    add = options.adder(parser)
    add(
        "--text",
        action="extend",
        nargs="+",
        type=Path,
        metavar="FILE",
        help="any files (default: Python's reference manual)",
    )
    add(
        "--model",
        type=mixers,
        metavar="NAMES",
        help=f"{', '.join(MIXERS)}, or several with commas, which the layers take in turn "
        f"(default: {Recipe.model})",
    )
    for flag, default, meaning in [
        ("--steps", Recipe.steps, "optimiser steps in all"),
        ("--batch-size", Recipe.batch_size, "rows in each process's batch"),
        ("--context", Recipe.context, "bytes in a row"),
        ("--width", Recipe.width, "features"),
        ("--layers", "one for each name", "blocks"),
    ]:
        add(flag, type=options.count, metavar="N", help=f"{meaning} (default: {default})")
    add("--lr", type=options.rate, help="peak learning rate (default: 0.01, less when wide)")
    options.add_device(parser)
    add("--backend", help="(default: the fastest)")
    add("--bf16", action=argparse.BooleanOptionalAction, help="train under bfloat16 autocast")
    add(
        "--split-context",
        action=argparse.BooleanOptionalAction,
        help="under torchrun, give each process a stretch of the same rows, not rows of its own",
    )
    add("--seed", type=options.seed, help=f"(default: {Recipe.seed})")
    add_file = functools.partial(add, action=options.Single, type=Path, metavar="FILE")
    add_file("--save", help="store the run as it goes, and on Ctrl-C")
    add("--force", action="store_true", help="let --save replace a file that is not being resumed")
    add("--save-every", type=options.rate, default=60, metavar="SECONDS", help="(default: 60)")
    add_file("--resume", help="go on with a stored run, up to --steps")


def mixers(text: str) -> str:
    names = [name.strip() for name in text.split(",")]
    if not set(names) <= set(MIXERS):
        raise argparse.ArgumentTypeError(
            f"each name must be one of {', '.join(MIXERS)}, got {text}"
        )
    return ",".join(names)


def run(arguments: argparse.Namespace) -> int:
    stored = RunFile(arguments.resume) if arguments.resume else None
    recipe = _recipe(arguments, stored)
    text = Text(arguments.text or (stored.text_paths if stored else None), recipe.context)
    if stored:
        stored.check_text(text)
    destination = _destination(arguments, text) if arguments.save else None
    device = options.device(arguments.device)
    backend = _backend(recipe, arguments.backend, device)
    _check_memory(recipe, device)

    with _processes(device) as (rank, processes):
        training = Run(recipe, text, device, arguments.backend)
        if stored:
            stored.restore(training)
        if rank > 0:
            for _ in training.steps():
                pass
            return 0
        size = sum(parameter.numel() for parameter in training.model.parameters())
        print(f"text: {text.name}, {text.size:,} bytes")
        print(f"model: {recipe.model}, {size:,} parameters")
        print(f"backend: {backend} on {device.type}, processes: {processes}", flush=True)
        with interrupts.raised():
            steps_per_second = _fit(training, destination, arguments.save_every)

    if steps_per_second:
        tokens = recipe.batch_size * recipe.context * (1 if recipe.split_context else processes)
        print(f"tokens per second: {steps_per_second * tokens:,.0f}")
    _report(training, arguments.backend)
    return 0


def _recipe(arguments: argparse.Namespace, stored: RunFile | None) -> Recipe:
    values = {field.name: vars(arguments).get(field.name) for field in dataclasses.fields(Recipe)}
    given = {name: value for name, value in values.items() if value is not None}
    if stored is None:
        named = len(given.get("model", Recipe.model).split(","))
        if given.setdefault("layers", named) < named:
            raise ValueError(f"--model names {named} layers, but --layers is {given['layers']}")
        return Recipe(**given)
    recipe = dataclasses.replace(stored.recipe, **given)
    for name in _FIXED_IN_A_STORED_RUN:
        if (then := getattr(stored.recipe, name)) != (now := getattr(recipe, name)):
            raise ValueError(f"{stored.path} was trained with --{name} {then}, not {now}")
    if recipe.split_context and not recipe.blocks:
        raise ValueError(f"{stored.path} began before release 0.3, and cannot split its context")
    if recipe.steps < stored.step:
        raise ValueError(f"{stored.path} is at step {stored.step}, past --steps {recipe.steps}")
    return recipe


def _destination(arguments: argparse.Namespace, text: Text) -> Destination:
    def is_saved_to(path: Path | None) -> bool:
        return path is not None and arguments.save.exists() and arguments.save.samefile(path)

    if any(map(is_saved_to, text.paths)):
        raise ValueError(f"--save would overwrite the text, {arguments.save}")
    return Destination(arguments.save, may_replace=arguments.force or is_saved_to(arguments.resume))


def _backend(recipe: Recipe, name: str | None, device: torch.device) -> str:
    dtype = torch.bfloat16 if recipe.bf16 and device.type == "cuda" else torch.float32
    chosen = [
        recurrence_backends.choose(name, device, dtype, recipe.width)
        if mixer == "lswm"
        else conv_backends.choose(name, device, dtype, recipe.context)
        for mixer in recipe.mixers
    ]
    return " and ".join(dict.fromkeys(chosen))


def _check_memory(recipe: Recipe, device: torch.device) -> None:
    """Linux grants more memory than it has, and then kills the process without a word."""
    if sys.platform != "linux" or device.type != "cpu":
        return
    turn = len(recipe.mixers)
    with torch.device("meta"):
        one, two = (
            sum(
                p.numel()
                for p in dataclasses.replace(recipe, layers=layers).new_model().parameters()
            )
            for layers in (turn, 2 * turn)
        )
    needed = _BYTES_PER_PARAMETER * (one + (two - one) * (recipe.layers / turn - 1))
    needed *= int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # torchrun's processes here
    present = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > present:
        raise MemoryError(
            f"this model needs {needed / 2**30:,.0f} GiB to train, and the machine has "
            f"{present / 2**30:,.0f}; lower --width or --layers"
        )


@contextmanager
def _processes(device: torch.device) -> Iterator[tuple[int, int]]:
    """This process's rank, and how many there are: several under torchrun."""
    if not dist.is_torchelastic_launched():
        yield 0, 1
        return
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield dist.get_rank(), dist.get_world_size()
    finally:
        dist.destroy_process_group()


def _fit(training: Run, destination: Destination | None, seconds_between_saves: float) -> float:
    """Trains, and returns the steps per second. Whatever ends it, the last whole step is saved."""
    first, last = training.step, training.recipe.steps
    start = saved_at = time.perf_counter()
    untimed = first
    try:
        with tqdm(training.steps(), "training", last, unit="step", initial=first) as losses:
            for loss in losses:
                if training.step in (first + 1, last) or training.step % _STEPS_BETWEEN_READS == 0:
                    training.check_finite(loss)
                    losses.set_postfix(bits_per_byte=f"{loss.item():.3f}", refresh=False)
                if training.step == first + 1 < last:  # kernels compile in the first step
                    start, untimed = time.perf_counter(), training.step
                if destination and time.perf_counter() - saved_at >= seconds_between_saves:
                    destination.save(training)
                    saved_at = time.perf_counter()
        return (last - untimed) / (time.perf_counter() - start)
    except FloatingPointError:
        destination = None  # keep the last good file
        raise
    finally:
        if destination:
            destination.save(training)
            print(f"saved: {destination.path}, at step {training.step}")


def _report(training: Run, backend: str | None) -> None:
    recipe, text, model = training.recipe, training.text, training.average
    validation = text.validation_windows().to(training.device)
    bits = mean_bits_per_byte(model, validation, recipe.batch_size)
    training.check_finite(torch.tensor(bits))

    windows = text.training_windows(recipe.batch_size, torch.Generator()).to(training.device)
    windows = windows[:, : _TIMED_BYTES + 1]
    ours, reference = (_gradient_seconds(recipe, name, windows) for name in (backend, "reference"))
    print(f"speed-up over the reference: {reference / ours:.1f}x (whole model, forward + backward)")

    torch.manual_seed(recipe.seed)
    sample = model.decoder(1).sample(validation[:1, :_PROMPT_BYTES], _SAMPLE_BYTES, TEMPERATURE)
    print(f"sample: {bytes(sample[0].tolist()).decode(errors='replace')!r}")
    print(f"validation bits per byte: {bits:.3f}")


def _gradient_seconds(recipe: Recipe, backend: str | None, windows: Tensor) -> float:
    model = recipe.new_model(backend).to(windows.device)
    torch.set_flush_denormal(True)  # or they would slow the reference
    times = []
    for _ in range(3):
        start = time.perf_counter()
        backpropagate(functools.partial(bits_per_byte, model), windows, recipe.bf16)
        synchronize(windows.device)
        times.append(time.perf_counter() - start)
    torch.set_flush_denormal(False)
    return min(times)
