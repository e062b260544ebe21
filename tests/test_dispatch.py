"""What both operators do when a faster backend cannot run, or a derivative does not exist."""

import warnings
from types import SimpleNamespace

import pytest
import torch

from lswm_kernels import LSWM, LongConv
from lswm_kernels._core import dispatch
from lswm_kernels.runtime.devices import MissingSoftware


@pytest.mark.parametrize(("reason", "count"), [("too wide", 0), (MissingSoftware("no NVRTC"), 1)])
def test_a_slower_backend_warns_once_if_the_user_can_mend_the_cause(reason, count):
    answers = {"cpu": reason, "torch": None}
    modules = {n: SimpleNamespace(unsupported=lambda *_, n=n: answers[n]) for n in answers}
    registry = dispatch.Registry("op", modules, on_gpu=())
    dispatch._warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert registry.choose(None, torch.device("cpu"), torch.float32, 1) == "torch"
    assert [reason in str(warning.message) for warning in caught] == [True] * count


@pytest.mark.parametrize("form", ["compiled", "exported"])
@pytest.mark.parametrize("build", [lambda: LSWM(4), lambda: LongConv(4, 3)], ids=["lswm", "conv"])
def test_forward_mode_is_never_silently_zero(build, form):
    layer, x = build().requires_grad_(False), torch.randn(2, 3, 4)
    model = torch.export.export(layer, (x,)).module() if form == "exported" else layer

    def derivative(x):
        return torch.func.jvp(model, (x,), (x,))

    torch.compiler.reset()
    run = torch.compile(derivative, backend="aot_eager") if form == "compiled" else derivative
    with pytest.raises(NotImplementedError, match='backend="reference"'):
        run(x)
