"""No call mixes the host's tensors with a GPU's, or waits for the GPU unless it is listed here."""

import copy

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence

from lswm_kernels import LSWM, ConvStream, H3Conv, LongConv, LSWMEncoder, fft_conv, lswm
from lswm_kernels._core import lengths as lengths_module
from lswm_kernels._core.tensors import relative_error
from lswm_kernels.cli import main
from lswm_kernels.cli.text import Text
from lswm_kernels.cli.training import Recipe, Run
from lswm_kernels.models import MIXERS
from lswm_kernels.recurrence.backends import cuda as cuda_backend
from lswm_kernels.runtime import devices
from tests.harness.first_use import new_machine  # noqa: F401
from tests.harness.pretend import GPU, HOST, MixedDevices, pretend_gpu

pytestmark = pytest.mark.emulated

# The waits that are allowed. Each test names those that its calls may make.
LENGTHS_ON_GPU = "_core/lengths.py: _check_range"  # a bad length is an error before any kernel runs
RESETS_ON_GPU = "conv/functional.py: run"  # the host sorts the documents for "torch" and long rows
# Each of the two compares its chunks' states, and the host then chooses how to go on.
PARALLEL = "recurrence/schedules/parallel.py: _trial", "recurrence/schedules/parallel.py: _attempt"
# A kernel's self-test copies its inputs and reads its results, and tuning reads the clock.
FIRST_USE = "runtime/devices.py: synchronize", "runtime/self_test.py: find_fault"
FIRST_USE += "recurrence/backends/trial.py: _moved", "conv/backends/cuda/trial.py: on_device"

B, T, D = 3, 8, 16
LENGTHS = [8, 5, 0]
RESETS = torch.arange(T) % torch.tensor([[3], [5], [8]]) == 0


def check(prepare, *waits):
    """`prepare(device)` returns a call. It may wait only at `waits`, and must match the CPU."""
    torch.manual_seed(0)
    expected = prepare(HOST)()
    with pretend_gpu() as pretence:
        torch.manual_seed(0)
        call = prepare(GPU)
        pretence.waits.clear()
        results = call()
        assert set(pretence.waits) <= set(waits)
        assert {result.device for result in results} == {GPU}
    for result, on_cpu in zip(results, expected, strict=True):
        assert relative_error(result, on_cpu) < (1e-4 if result.dtype == torch.float32 else 3e-2)


def randn(device, *shape):
    return (torch.randn(shape) / 4).to(device).requires_grad_()


def with_gradients(y, *leaves):
    return [y, *torch.autograd.grad(y, leaves, y.detach())]


def as_given(values, form, device):
    """A list, a tensor on the host, or one on the call's device."""
    tensor = torch.as_tensor(values)
    return {"list": tensor.tolist(), "host": tensor, "device": tensor.to(device)}[form]


def recurrence(form="list", backend=None, **options):
    def prepare(device):
        leaves = randn(device, B, T, D), randn(device, 6, D, D), randn(device, 6, D)
        given = {"lengths": as_given(LENGTHS, form, device), "resets": RESETS.to(device)}
        given["backend"] = backend if device == GPU else None
        return lambda: with_gradients(lswm(*leaves, **given, **options)[0], *leaves)

    return prepare


@pytest.mark.parametrize("backend", ["cuda", "triton", "torch", "reference"])
@pytest.mark.parametrize("form", ["list", "host", "device"])
def test_lswm(backend, form):
    check(recurrence(form, backend, grad_clip=1.0), *[LENGTHS_ON_GPU] * (form == "device"))


def test_lswm_with_recompute():
    check(recurrence(recompute=True))


def test_lswm_in_parallel():
    def prepare(device):
        leaves = randn(device, 1, 300, D), randn(device, 6, D, D), randn(device, 6, D)
        return lambda: with_gradients(lswm(*leaves, parallel=True)[0], *leaves)

    check(prepare, *PARALLEL)


def convolution(form, backend=None):
    def prepare(device):
        shapes = dict.fromkeys(["u", "pre_gate", "post_gate"], (B, D, T))
        shapes |= {"kernel": (4, T), "reverse_kernel": (4, 3), "skip": (D,)}
        leaves = {name: randn(device, *shape) for name, shape in shapes.items()}
        options = {"circular": form == "circular", "backend": backend if device == GPU else None}
        if form in ("host", "device"):
            options["resets"] = as_given(RESETS, form, device)
        return lambda: with_gradients(fft_conv(**leaves, **options), *leaves.values())

    return prepare


@pytest.mark.parametrize("backend", ["cuda", "torch"])
@pytest.mark.parametrize("form", ["causal", "circular", "host", "device"])
def test_fft_conv(backend, form):
    check(convolution(form, backend), *[RESETS_ON_GPU] * (form == "device" and backend == "torch"))


@pytest.mark.usefixtures("new_machine")
def test_only_the_first_call_tests_and_tunes(monkeypatch):
    def prepare(device):
        calls = recurrence()(device), convolution("causal")(device)
        return lambda: [result for call in calls for result in call()]

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setattr(devices, "seconds", lambda *_: 1.0)
    check(prepare, *FIRST_USE)
    check(prepare)


LAYERS = {
    "LSWM": lambda: LSWM(D, D, 2),
    "LSWM both ways": lambda: LSWM(D, D, 2, bidirectional=True),
    "LongConv": lambda: LongConv(D, T, channels=2, squash=1e-3, smooth="time"),
    "implicit LongConv": lambda: LongConv(D, T, kernel="implicit"),
    "LongConv both ways": lambda: LongConv(D, T, bidirectional=True, smooth="frequency"),
    "butterfly": lambda: LongConv(D, T, bidirectional=True, butterfly=True),
    "H3Conv": lambda: H3Conv(D, T, head_dim=2),
}
CAUSAL = ["LongConv", "implicit LongConv", "H3Conv"]


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("option", ["plain", "lengths", "resets", "autocast"])
def test_layers(name, option):
    def prepare(device):
        layer, x, recurrent = LAYERS[name]().to(device), randn(device, B, T, D), "LSWM" in name
        options = {
            "lengths": LENGTHS,
            "resets": RESETS if name == "butterfly" else RESETS.to(device),
        }
        options = {key: value for key, value in options.items() if key == option}

        def call():
            with torch.autocast(device.type, torch.bfloat16, enabled=option == "autocast"):
                y = layer(x, **options)
            y, *gradients = with_gradients(y[0] if recurrent else y, x, *layer.parameters())
            return [y, torch.cat([gradient.flatten() for gradient in gradients]).to(y.dtype)]

        return call

    check(prepare)


def test_the_encoder():
    def prepare(device):
        encoder, tokens = LSWMEncoder(5, D).to(device), torch.randint(5, (B, T)).to(device)
        return lambda: with_gradients(encoder(tokens, LENGTHS), encoder.embedding.weight)

    check(prepare)


def test_packed_and_unbatched_input():
    def prepare(device):
        layer, x = LSWM(D).to(device), randn(device, B, T, D)
        packed = pack_padded_sequence(x.detach(), [3, 8, 5], True, enforce_sorted=False)
        state = layer.initial_state(B)
        return lambda: [layer(packed, state)[0].data, layer(x[0], lengths=5)[0]]

    check(prepare)


@pytest.mark.parametrize("form", ["list", "device"])
def test_steps_of_a_recurrence(form):
    def prepare(device):
        rows, finished = (as_given(x, form, device) for x in ([2, 0, 0], [False, True, False]))
        layer, x = LSWM(D, D, 2).to(device), randn(device, B, T, D)

        @torch.no_grad()
        def call():
            y, state = layer(x[:, :1], layer.initial_state(B))
            state = state.select(rows).reset(finished)
            return [y, layer(x[:, 1:2], state)[0]]

        return call

    check(prepare)


@pytest.mark.parametrize("name", [*CAUSAL, "ConvStream"])
def test_steps_of_a_convolution(name):
    """Enough steps to reach the tiles that go through an FFT."""

    def prepare(device):
        x = randn(device, B, T, D)
        layer = LAYERS[name]().to(device) if name in LAYERS else None
        stream = ConvStream(randn(device, D, 100))

        @torch.no_grad()
        def call():
            y, cache = layer.prefill(x, LENGTHS) if layer else stream.prefill(x.mT, LENGTHS)
            cache = cache.select([2, 0, 0])
            for t in range(70):
                y_t, cache = layer.step(x[:, t % T], cache) if layer else cache.step(x[:, t % T])
            return [y, y_t]

        return call

    check(prepare)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_built_on_the_gpu_and_loaded_from_the_host(name):
    stored = LAYERS[name]().state_dict()
    with pretend_gpu():
        with torch.device(GPU):
            layer = LAYERS[name]()
        layer.reset_parameters()
        layer.load_state_dict(stored)
        assert {x.device for x in (*layer.parameters(), *layer.buffers())} == {GPU}
        copy.deepcopy(layer)(randn(GPU, B, T, D))


@pytest.mark.parametrize("model", MIXERS)
def test_a_step_of_train(model):
    def prepare(device):
        run = Run(Recipe(model, D, context=T, batch_size=B, steps=2), Text(None, T), device)
        return lambda: list(run.steps())

    check(prepare)


@pytest.mark.parametrize("model", MIXERS)
def test_train_saves_resumes_and_samples(model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("lswm_kernels.cli.train._SAMPLE_BYTES", 3)
    text, file = tmp_path / "text", str(tmp_path / "run.pt")
    text.write_bytes(bytes(range(200)))
    sizes = [f"--width={D}", f"--context={T}", f"--batch-size={B}", f"--text={text}"]
    with pretend_gpu():
        assert (
            main(["train", f"--model={model}", *sizes, "--bf16", "--steps=1", "--save", file]) == 0
        )
        assert main(["train", "--resume", file, "--steps=2"]) == 0
        assert main(["sample", file, "--length=3"]) == 0
    assert capsys.readouterr().out.count("backend: cuda on cuda") == 2


# Planted mistakes, which show that the tests above can fail.


def test_a_tensor_that_stays_on_the_host_is_found(monkeypatch):
    monkeypatch.setattr(lengths_module, "upload", lambda tensor, device: tensor)
    with pytest.raises(MixedDevices, match="on the CPU and on the GPU"):
        check(recurrence())


def test_a_blocking_copy_is_found(monkeypatch):
    monkeypatch.setattr(lengths_module, "upload", lambda tensor, device: tensor.to(device))
    with pytest.raises(AssertionError, match=r"lengths\.py: checked_lengths"):
        check(recurrence())


def test_a_wait_within_a_custom_op_is_found():
    with pytest.raises(AssertionError, match=LENGTHS_ON_GPU):
        check(recurrence("device"))


def test_a_host_pointer_in_the_backward_kernel_is_found(monkeypatch):
    def on_host(self, *arguments):
        self.planes = torch.empty(11, 1, B * T, D)

    monkeypatch.setattr(cuda_backend.Tape, "__init__", on_host)
    with pytest.raises(MixedDevices, match="lswm_backward got a pointer to the host"):
        check(recurrence())


MIX_UPS = [
    lambda x: x + torch.ones(3),
    lambda x: x * torch.arange(len(x), dtype=x.dtype),
    lambda x: x.new_ones(3, device="cpu") * x,
    lambda x: torch.stack([x[0], torch.tensor(1.0)]),
    lambda x: torch.zeros(()).add_(x[0]),
    lambda x: torch.ones(3)[x.long()],
    lambda x: x.index_select(0, torch.tensor([0])),
    lambda x: x.normal_(generator=torch.Generator()),
    lambda x: x.numpy(),
]
WAITS = [
    lambda x: x[0].item(),
    lambda x: bool(x.any()),
    lambda x: x.tolist(),
    lambda x: x.cpu(),
    lambda x: x[x > 0],
    lambda x: x[[0, 1]],
    lambda x: x.nonzero(),
    lambda x: x.unique(),
    lambda x: torch.equal(x, x),
    lambda x: x.new_tensor([1.0]),
    lambda x: torch.tensor(1.0, device=x.device),
    lambda x: x.copy_(torch.ones(3)),
    lambda x: torch.ones(3).to(x.device, non_blocking=True),
]


@pytest.mark.parametrize("mistake", MIX_UPS)
def test_each_kind_of_mix_up_is_found(mistake):
    with pretend_gpu(), pytest.raises(MixedDevices):
        mistake(torch.ones(3, device="cuda"))


@pytest.mark.parametrize("mistake", WAITS)
def test_each_kind_of_wait_is_found(mistake):
    with pretend_gpu() as pretence:
        x = torch.ones(3, device="cuda") * torch.tensor(2.0)
        x[0] = x[1:].sum() + 1
        assert not pretence.waits
        mistake(x)
    assert pretence.waits
