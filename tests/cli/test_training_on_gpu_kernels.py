"""`train`'s own loop on real text, through the GPU kernels, follows the reference's losses."""

import contextlib

import pytest
import torch

from lswm_kernels.cli.text import Text
from lswm_kernels.cli.training import Recipe, Run
from tests.harness.first_use import launched, miscompiled, new_machine, restart, timed  # noqa: F401
from tests.harness.gpu import emulate

CASES = [("lswm", "cuda"), ("lswm", "triton"), ("longconv", "cuda"), ("h3", "cuda")]


def losses(model, backend, device):
    # The rate is still warming up, and this one moves the loss by a bit within four steps.
    recipe = Recipe(model, width=32, layers=2, context=8, batch_size=2, steps=4, lr=0.2)
    run = Run(recipe, Text(None, recipe.context), torch.device(device), backend)
    return torch.stack([*run.steps()]).cpu()


@pytest.mark.parametrize(
    ("model", "backend", "device"),
    [
        *(pytest.param(*case, "cpu", marks=pytest.mark.emulated) for case in CASES),
        *(pytest.param(*case, "cuda", marks=pytest.mark.gpu(case[1])) for case in CASES),
    ],
)
def test_the_losses_are_the_references(model, backend, device):
    expected = losses(model, "reference", "cpu")
    with emulate() if device == "cpu" else contextlib.nullcontext() as gpu:
        found = losses(model, backend, device)
    assert gpu is None or len(gpu.launches) >= 4 * 2 * 2  # steps, layers and directions
    assert expected[0] - expected[-1] > 0.3  # so the later losses depend on the gradients
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=0)


@pytest.mark.emulated
@pytest.mark.usefixtures("new_machine")
@pytest.mark.parametrize(
    ("model", "winner", "faults", "serving"),
    [
        ("lswm", "lswm:cuda:cluster1x2", (), {"cuda"}),
        ("lswm", "lswm:triton:resident32x8", (), {"triton"}),
        ("lswm", "lswm:cuda:cluster1x2", ("cuda:lswm_forward", "cuda:lswm_backward"), {"triton"}),
        ("longconv", "fft_conv:cuda:fft128", (), {"cuda"}),
        ("longconv", "fft_conv:cuda:fft128", ("cuda:conv_spectrum", "cuda:conv_direct"), set()),
    ],
)
def test_with_the_self_test_and_a_tuned_plan(
    monkeypatch, capsys, recwarn, model, winner, faults, serving
):
    expected, edit = losses(model, "reference", "cpu"), miscompiled(*faults)
    with emulate(edit=edit), timed(winner), torch.backends.cudnn.flags(benchmark=True):
        torch.testing.assert_close(losses(model, None, "cpu"), expected, rtol=1e-4, atol=0)
    restart()
    monkeypatch.setenv("LSWM_KERNELS_PRINT_PLANS", "1")
    with emulate(edit=edit) as gpu:
        torch.testing.assert_close(losses(model, None, "cpu"), expected, rtol=1e-4, atol=0)
    assert {name.partition(":")[0] for name in launched(gpu)} == serving
    assert any("self-test" in str(warning.message) for warning in recwarn) == bool(faults)
    assert (f"{winner} (measured)" in capsys.readouterr().err) == (not faults)
