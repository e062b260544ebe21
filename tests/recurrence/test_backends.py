"""One suite over every fused backend, against the float64 reference."""

import pytest
import torch

from lswm_kernels import lswm
from lswm_kernels._core.tensors import relative_error
from lswm_kernels.recurrence import backends
from tests.recurrence import rounding
from tests.recurrence.problems import (
    GPU_DTYPES,
    OUTPUTS,
    assert_same_bits,
    assert_within,
    errors,
    long_memory_problem,
    random_problem,
)

# Most tests share one width, since Triton compiles anew for each width.
WIDTH = 24
each_dtype = pytest.mark.parametrize("dtype", GPU_DTYPES, ids=str)


def skip_unless_supported(backend, width, dtype=torch.float32):
    if reason := backends.BACKENDS[backend.name].unsupported(
        torch.device(backend.device), dtype, width
    ):
        pytest.skip(reason)


@each_dtype
def test_matches_float64(backend, dtype):
    random_problem(3, 9, WIDTH, heads=2, dtype=dtype).check(backend)


@each_dtype
def test_default_state_at_the_headline_width(backend, dtype):
    random_problem(2, 5, 128, dtype=dtype).but(state=None).check(backend)


@each_dtype
def test_long_memory_weights(backend, dtype):
    long_memory_problem(2, 96 if backend.emulated else 1024, dtype).check(backend)


@pytest.mark.exhaustive
@each_dtype
def test_long_memory_weights_at_full_length(backend, dtype):
    """With -s, prints the figures of docs/precision.md."""
    problem = long_memory_problem(2, 1024, dtype)
    exact = problem.exact()
    for label, results in [
        (backend.name, problem.check(backend)),
        ("rounding alone", rounding.solve(problem)),
    ]:
        found = errors(results, exact)
        print(f"\n{dtype} {label}: y {found['y']:.1e}, dweight {found['dweight']:.1e}", end=" ")


@pytest.mark.parametrize("dtype", GPU_DTYPES[1:], ids=str)
def test_state_keeps_what_16_bits_would_lose(backend, dtype):
    """c decays by 2⁻¹³ a step, which is less than half a unit in the last place of either dtype."""
    problem = random_problem(1, 16, WIDTH, dtype=dtype)
    problem.weight.zero_(), problem.bias.zero_()
    problem.bias[0] = 2**12
    results, exact = problem.but(dy=None).solve(backend), problem.but(dy=None).exact()
    assert relative_error(results["c"], exact["c"]) < 1e-5
    assert relative_error(problem.state[1], exact["c"]) > 1e-3


@pytest.mark.parametrize("width", [1, 127, 129, 256, 512, 2048])
def test_widths(backend, width):
    if backend.emulated and width not in (1, 129):
        pytest.skip("the backend's own tests reach these paths with a smaller device")
    skip_unless_supported(backend, width)
    random_problem(2, 3, width).check(backend)


def test_weight_gradient_is_the_sum_of_the_rows(backend):
    problem = random_problem(33, 3, WIDTH).but(state=None, dstate=None)
    whole = problem.check(backend)
    parts = [
        problem.but(x=problem.x[rows], dy=problem.dy[rows]).solve(backend)
        for rows in (slice(32), slice(32, None))
    ]
    assert relative_error(whole["dweight"], sum(part["dweight"] for part in parts)) < 1e-5


def test_one_step(backend):
    random_problem(1, 1, WIDTH).check(backend)


def test_65536_steps(native):
    problem = random_problem(1, 65_536, 8, scale=1.0)
    results = problem.solve(native)
    # These weights forget, so the end of the sequence can be checked alone.
    end = problem.but(x=problem.x[:, -600:], dy=problem.dy[:, -600:]).exact()
    assert relative_error(results["y"][:, -100:], end["y"][:, -100:]) < 1e-5
    assert relative_error(results["dx"][:, -100:], end["dx"][:, -100:]) < 1e-4
    assert results["dweight"].isfinite().all()


def test_a_sequence_in_two_calls(backend):
    def in_two_calls(x, weight, bias, state, **options):
        first, state = lswm(x[:, :1], weight, bias, state, **options)
        rest, state = lswm(x[:, 1:], weight, bias, state, **options)
        return torch.cat([first, rest], 1), state

    random_problem(2, 4, WIDTH).check(backend, function=in_two_calls)


@pytest.mark.parametrize("absent", ["dy", "dstate"])
def test_loss_on_one_output_alone(backend, absent):
    random_problem(2, 4, WIDTH).but(**{absent: None}).check(backend)


@each_dtype
def test_lengths_with_nan_padding(backend, dtype):
    problem = random_problem(4, 4, WIDTH, dtype=dtype).but(lengths=torch.tensor([0, 1, 3, 2]))
    padding = torch.arange(4) >= problem.lengths[:, None]
    problem.x[padding] = problem.dy[padding] = torch.nan
    results = problem.check(backend)
    assert not results["y"][padding].any() and not results["dx"][padding].any()
    assert torch.equal(results["c"][0], problem.state[1][0])
    assert torch.equal(results["dc"][0], problem.dstate[1][0])


def test_padding_adds_nothing_to_the_weights_gradients(native):
    """As rows join, the backward lays its tape out anew, so padding meets earlier steps' values."""
    lengths = torch.tensor([300, 3, 200, 10, 40, 120])
    random_problem(6, 300, WIDTH, scale=1.0).but(lengths=lengths).check(native)


@each_dtype
def test_resets(backend, dtype):
    resets = torch.tensor([[1, 0, 0, 1, 0], [0, 1, 1, 0, 0], [0, 0, 0, 0, 1], [0, 0, 0, 1, 0]])
    problem = random_problem(4, 5, WIDTH, dtype=dtype)
    problem.but(resets=resets.bool(), lengths=torch.tensor([5, 5, 5, 3])).check(backend)


def test_a_reset_clears_nan(backend):
    problem = random_problem(1, 4, WIDTH).but(resets=torch.tensor([[False, False, True, False]]))
    clean = problem.solve(backend)
    problem.x[0, 0, 0] = torch.nan
    results = problem.solve(backend)
    assert results["y"][:, 1].isnan().all()
    assert torch.equal(results["y"][:, 2:], clean["y"][:, 2:])
    assert torch.equal(results["dx"][:, 2:], clean["dx"][:, 2:])


@each_dtype
def test_grad_clip(backend, dtype):
    problem = random_problem(3, 6, WIDTH, dtype=dtype).but(lengths=torch.tensor([6, 4, 0]))
    results = problem.but(grad_clip=0.05).check(backend)
    assert results["dc"][:2].abs().max() == pytest.approx(0.05)
    assert relative_error(results["dweight"], problem.exact()["dweight"]) > 0.1


def test_grad_clip_does_not_hide_nan(backend):
    problem = random_problem(1, 3, WIDTH).but(grad_clip=1.0)
    problem.dy[0, -1, 0] = torch.nan
    assert problem.solve(backend)["dx"][0, 0].isnan().all()


@pytest.mark.parametrize("scale", [1e-20, 1e12])
def test_gradients_of_any_scale(backend, scale):
    problem = random_problem(2, 4, WIDTH)
    problem.but(dy=problem.dy * scale, dstate=None).check(backend)


@pytest.mark.parametrize("reach", [1.0, 1e-5], ids=["saturating", "faint"])
def test_c_beyond_the_range_of_float16(backend, reach):
    """A long memory's c reaches millions. Through faint weights of Wo, its size still matters."""
    narrow = random_problem(3, 6, WIDTH, dtype=torch.float16).but(dstate=None)
    narrow.state[1][:, 0] = torch.tensor([1e6, -3e6, 2e5])
    narrow.weight[5, :, 0] *= reach
    narrow.bias[0, 0] = 3e4

    def under_autocast(x, *arguments, **options):
        with torch.autocast(x.device.type, torch.float16):
            return lswm(x, *arguments, **options)

    results, exact = narrow.to(torch.float32).solve(backend, under_autocast), narrow.exact()
    assert results["c"].abs().max() > 2e6
    assert_within(results, exact, dict.fromkeys(exact, 4 * torch.finfo(torch.float16).eps))


def test_large_inputs(backend):
    """Of one sign. Where large terms cancel, even the fp32 reference can be off by 1e-3."""
    problem = random_problem(2, 3, WIDTH, scale=1.0)
    problem = problem.but(x=problem.x.abs() * 300, weight=problem.weight.abs())
    problem.but(state=tuple(field.abs() for field in problem.state)).check(backend)


def misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view_as(tensor).copy_(tensor)


LAYOUTS = {
    "transposed": lambda a: a.transpose(0, 1).contiguous().transpose(0, 1),
    "last axis transposed": lambda a: a.mT.contiguous().mT,
    "sliced": lambda a: torch.cat([a, a, a[..., :1]], -1)[..., : a.shape[-1]],
    "misaligned": misaligned,
}


@pytest.mark.parametrize("dtype", GPU_DTYPES[:2], ids=str)
def test_layouts(backend, dtype):
    problem = random_problem(2, 3, WIDTH, dtype=dtype).to(dtype, backend.device)
    expected = problem.solve(backend)
    for layout in LAYOUTS.values():
        tensors = {name: layout(getattr(problem, name)) for name in ("x", "weight", "bias", "dy")}
        states = {name: tuple(map(layout, getattr(problem, name))) for name in ("state", "dstate")}
        assert_same_bits(problem.but(**tensors, **states).solve(backend), expected)


def test_expanded_tensors(backend):
    problem = random_problem(3, 4, WIDTH).to(torch.float32, backend.device)
    x, dy = problem.x[:1].expand(3, -1, -1), problem.dy[0, 0, 0].expand(3, 4, WIDTH)
    resets = torch.tensor([False, False, True, False], device=backend.device).expand(3, 4)
    problem.but(x=x, dy=dy, resets=resets).check(backend)


@pytest.mark.large_gpu_memory
@pytest.mark.parametrize("strides", [(2**30 + 8, WIDTH, 1), (WIDTH, 2**30 + 8, 1)], ids=str)
def test_offsets_past_32_bits(backend, strides):
    """Each stride fits in 32 bits and twice it does not. The storage stays untouched."""
    problem = random_problem(3, 3, WIDTH).to(torch.float32, backend.device)
    storage = torch.empty(2**31 + 1024, device=backend.device)
    x, dy = (storage.as_strided((3, 3, WIDTH), strides, offset) for offset in (0, 512))
    far = problem.but(x=x.copy_(problem.x), dy=dy.copy_(problem.dy))
    assert_same_bits(far.solve(backend), problem.solve(backend))


@pytest.mark.parametrize("wanted", ["x", "weight", "bias", "state"])
def test_only_some_inputs_need_gradients(backend, wanted):
    problem = random_problem(2, 3, WIDTH).but(dstate=None)
    p = problem.to(torch.float32, backend.device)
    leaf = (p.state[1] if wanted == "state" else getattr(p, wanted)).requires_grad_()
    y, _ = lswm(p.x, p.weight, p.bias, p.state, backend=backend.name)
    (gradient,) = torch.autograd.grad(y, leaf, p.dy)
    assert relative_error(gradient, problem.exact()[f"d{wanted}".replace("state", "c")]) < 1e-4


@pytest.mark.parametrize("steps", [1, 5])
def test_inference(backend, steps):
    problem = random_problem(2, steps, WIDTH)
    p, exact = problem.to(torch.float32, backend.device), problem.exact()
    with torch.inference_mode():
        y, state = lswm(p.x, p.weight, p.bias, p.state, backend=backend.name)
    exact = {name: exact[name] for name in OUTPUTS}
    assert_within(dict(zip(OUTPUTS, (y, *state), strict=True)), exact, problem.limits(exact))


@pytest.mark.parametrize("dtype", GPU_DTYPES[1:], ids=str)
def test_autocast_with_fp32_parameters(backend, dtype):
    def under_autocast(x, *arguments, **options):
        with torch.autocast(x.device.type, dtype):
            return lswm(x, *arguments, **options)

    narrow = random_problem(3, 6, WIDTH, dtype=dtype)
    results = narrow.to(torch.float32).solve(backend, function=under_autocast)
    assert results["y"].dtype == dtype
    assert results["dweight"].dtype == results["c"].dtype == torch.float32
    exact = narrow.exact()
    assert_within(results, exact, narrow.limits(exact))


def test_same_bits_every_time(backend):
    problem = random_problem(*((3, 3, WIDTH) if backend.emulated else (33, 50, 128)))
    first = problem.solve(backend)
    for _ in range(2 if backend.emulated else 20):
        assert_same_bits(problem.solve(backend), first)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_one_bad_row_spoils_no_other(backend, poison):
    problem = random_problem(3, 3, WIDTH, heads=2)
    clean = problem.solve(backend)
    problem.x[1, 0, 0] = problem.dy[1, 2, 0] = poison
    results = problem.solve(backend)
    assert not results["y"][1].isfinite().all()
    for name in ("y", "dx"):
        assert torch.equal(results[name][::2], clean[name][::2])
        assert torch.equal(results[name][1, :, WIDTH:], clean[name][1, :, WIDTH:])


def test_inputs_are_left_alone(backend):
    problem = random_problem(2, 3, WIDTH).to(torch.float32, backend.device)
    inputs = [problem.x, problem.weight, problem.bias, problem.dy, *problem.state, *problem.dstate]
    before = [tensor.clone() for tensor in inputs]
    problem.solve(backend)
    assert all(map(torch.equal, inputs, before))
