"""Generated shapes, strides and options, against the float64 reference."""

import copy

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lswm_kernels import LSWM
from lswm_kernels._core.tensors import relative_error
from tests.recurrence.problems import random_problem

seeded = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


@st.composite
def strided(draw, tensor):
    """The same values, with their axes in any order in memory, and gaps and an offset."""
    order = draw(st.permutations(range(tensor.dim())))
    gaps = [draw(st.integers(1, 2)) for _ in order]
    room = tensor.new_empty([1 + tensor.shape[axis] * gaps[axis] for axis in order])
    room = room.permute([order.index(axis) for axis in range(tensor.dim())])
    return room[tuple(slice(1, None, gap) for gap in gaps)].copy_(tensor)


@st.composite
def masks(draw, rows, steps):
    lengths = draw(st.none() | st.lists(st.integers(0, steps), min_size=rows, max_size=rows))
    resets = draw(st.none() | strided(torch.rand(rows, steps) < 0.2))
    return {"lengths": None if lengths is None else torch.tensor(lengths), "resets": resets}


@st.composite
def problems(draw, widths, most_rows, most_steps):
    torch.manual_seed(draw(st.integers(0, 2**16)))
    rows, steps = draw(st.integers(1, most_rows)), draw(st.integers(1, most_steps))
    p = random_problem(rows, steps, draw(widths), heads=draw(st.integers(1, 3)), scale=1.5)
    tensors = {name: draw(strided(getattr(p, name))) for name in ("x", "weight", "bias", "dy")}
    tensors["state"] = tuple(draw(strided(field)) for field in p.state)
    p = p.but(**tensors, **draw(masks(rows, steps)), grad_clip=draw(st.sampled_from([None, 0.5])))
    return p.but(**draw(st.sampled_from([{}, {"state": None}, {"dstate": None}, {"dy": None}])))


def test_lswm(backend):
    # On a GPU each width and set of options is one more kernel to compile.
    widths = st.integers(1, 130) if backend.name == "cpu" else st.just(24)
    sizes = (5, 6) if backend.emulated else (20, 20)

    @settings(seeded, max_examples=4 if backend.emulated else 50)
    @given(problems(widths, *sizes), st.booleans(), st.sampled_from([False, None, True]))
    def check(problem, recompute, parallel):
        problem.check(backend, recompute=recompute, parallel=parallel)

    check()


@pytest.mark.parametrize("training", [True, False])
@settings(seeded, max_examples=30)
@given(data=st.data())
def test_a_layer(training, data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 2**16)))
    heads, rows, steps = (draw(st.integers(1, most)) for most in (3, 7, 30))
    layer = LSWM(
        draw(st.integers(1, 6)),
        heads * draw(st.sampled_from([1, 2, 17, 70])),
        draw(st.integers(1, 2)),
        heads=heads,
        bidirectional=draw(st.booleans()),
        init=draw(st.sampled_from(["balanced", "published"])),
        input_limit=draw(st.sampled_from([0.3, 1.0])),
        recompute=draw(st.booleans()),
        dtype=torch.float64,
    )
    reference = copy.deepcopy(layer)
    reference.backend = "reference"
    x = draw(strided(2 * torch.randn(rows, steps, layer.input_size, dtype=torch.float64)))
    state, given_masks = (
        draw(st.sampled_from([None, reference(x)[1].detach()])),
        draw(masks(rows, steps)),
    )

    def results(model):
        leaves = [x.requires_grad_(), *model.parameters()]
        with torch.set_grad_enabled(training):
            y, final = model(x, state, **given_masks)
        if not training:
            return y, *final
        return y, *final, *torch.autograd.grad(y.square().sum() + final.c.sum(), leaves)

    assert max(map(relative_error, results(layer), results(reference))) < 1e-9
