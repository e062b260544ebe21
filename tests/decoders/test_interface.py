"""Every decoder equals its layer's forward, however requests come, pause, move and go."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from lswm_kernels import LSWM, ConvDecoder, H3Conv, LongConv
from lswm_kernels._core.tensors import relative_error
from tests.decoders.serving import KINDS, LIMITS, OwnKernel, Server, forward, trained

each_kind = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)


def snapshot(decoder):
    return copy.deepcopy(decoder.state_dict())


@each_kind
@pytest.mark.parametrize("dtype", LIMITS, ids=str)
def test_requests_come_and_go(make, dtype):
    Server(make().to(dtype)).serve_at_random(3)


@each_kind
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_the_torch_form(make, dtype):
    Server(make(backend="torch").to(dtype)).serve_at_random(1, longest=70)


LAYERS = {
    "one cell": lambda: LSWM(16),
    "heads": lambda: LSWM(7, 51, 3, heads=3, dropout=0.5),
    "published": lambda: LSWM(9, 9, 2, init="published", residual=False, input_limit=None),
    "long memory": lambda: LSWM(70, init="long_memory", output_gain=3.0, batch_first=False),
    "channels": lambda: LongConv(6, 40, channels=3, dropout=0.5, kernel_dropout=0.5),
    "regularised": lambda: LongConv(20, 70, squash=0.02, smooth="frequency"),
    "implicit": lambda: LongConv(6, 300, kernel="implicit"),
    "head_dim": lambda: H3Conv(6, 65, head_dim=3, smooth="time"),
    "no taps": lambda: OwnKernel(3, 0),
    "one tap": lambda: OwnKernel(3, 1, skip=False),
    "a lap of taps": lambda: OwnKernel(4, 33, filters=2),
    "long": lambda: OwnKernel(18, 600, filters=3, skip=False),
}


@pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)
def test_every_option(make):
    layer = trained(make())
    Server(layer, slots=7).serve_at_random(3, longest=150 if isinstance(layer, LSWM) else 1500)
    assert all(module.training for module in layer.modules())


@pytest.mark.parametrize("rate", [0.5, 2.0])
def test_another_sampling_rate(rate):
    Server(KINDS["h3"](), rate=rate).serve_at_random(2)


def test_steps_alone_go_round_the_ring():
    server = Server(OwnKernel(5, 400), slots=1)
    server.step(count=1100)
    server.check()


@each_kind
def test_nan_stays_in_its_slot_until_a_reset(make):
    server = Server(make())
    server.decoder.prefill(torch.full((1, 300, 10), torch.nan), slots=[1])
    server.step(count=70)
    server.seen[1] = []
    server.reset([1])
    server.step(count=140)
    server.check()


@each_kind
def test_it_keeps_the_weights_that_it_was_made_with(make):
    server = Server(layer := make())
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    server.serve_at_random(1)
    assert not list(server.decoder.parameters())


@each_kind
def test_the_state_changes_in_place_and_can_be_restored(make):
    server = Server(layer := make())
    addresses = [tensor.data_ptr() for tensor in server.decoder.buffers()]
    server.serve_at_random(2)
    assert addresses == [tensor.data_ptr() for tensor in server.decoder.buffers()]
    torch.save(server.decoder.state_dict(), file := io.BytesIO())
    server.decoder = server.run_step = layer.decoder(3)
    server.decoder.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    server.serve_at_random(1, seed=1)


def test_a_state_is_refused_by_another_kernel():
    with pytest.raises(ValueError, match="another kernel"):
        KINDS["h3"]().decoder(2).load_state_dict(KINDS["h3"]().decoder(2).state_dict())


@each_kind
def test_any_grad_mode(make):
    with torch.inference_mode():
        server = Server(make())
        server.serve_at_random(1)
    server.serve_at_random(1)
    x = torch.randn(3, 2, 10, requires_grad=True)
    assert not server.decoder(x[:, 0]).requires_grad
    assert not server.decoder.prefill(x).requires_grad


@each_kind
def test_autocast_and_casts(make):
    layer, x = make(), torch.randn(1, 40, 10)
    expected = forward(layer, x[0])
    with torch.autocast("cpu", torch.bfloat16):
        decoder = layer.decoder(1)
        y = [decoder.prefill(x[:, :30])[0], *(decoder(x[:, t].bfloat16()) for t in range(30, 35))]
    decoder.type(torch.bfloat16)
    y += [decoder(x[:, t].bfloat16()) for t in range(35, 40)]
    assert {each.dtype for each in y} == {torch.bfloat16}
    assert relative_error(torch.cat(y), expected) < 2e-2
    assert torch.bfloat16 not in {tensor.dtype for tensor in decoder.state_dict().values()}


@each_kind
def test_ways_to_name_slots(make):
    layer, x = make(), torch.randn(1, 5, 10)
    decoder = layer.decoder(3)
    for slots in (1, [1], range(1, 2), torch.tensor([1]), torch.tensor([False, True, False])):
        assert relative_error(decoder.prefill(x, slots=slots)[0], forward(layer, x[0])) < 1e-5
        decoder.reset(slots)
    decoder.reset([])
    assert decoder.prefill(x[:0], slots=[]).shape[:2] == (0, 5)
    assert decoder.prefill(x[:, :0], slots=[2]).shape[:2] == (1, 0)
    strided = torch.randn(10, 3).T
    y = decoder(strided, [True, False, True])
    assert relative_error(y[2:], forward(layer, strided[2:])) < 1e-5


X = torch.ones(2, 4, 10)
MISTAKES = [
    (lambda d: d(X[:, 0]), ValueError, r"x_t must have shape \[3, 10\]"),
    (lambda d: d(torch.ones(3, 10).double()), TypeError, "x_t must have dtype"),
    (lambda d: d(torch.ones(3, 10, device="meta")), ValueError, "the decoder's device"),
    (lambda d: d(torch.ones(3, 10), torch.ones(3)), TypeError, "active must have dtype"),
    (lambda d: d(torch.ones(3, 10), [True]), ValueError, "active must have shape"),
    (lambda d: d.prefill(X), ValueError, r"x must have shape \[3, L, 10\]"),
    (lambda d: d.prefill(X, slots=[1, 1]), ValueError, "must all be different"),
    (lambda d: d.prefill(X, slots=[0, 3]), ValueError, "between 0 and 2, got 3"),
    (lambda d: d.prefill(X, [1, 5], [0, 1]), ValueError, "lengths must be between"),
    (lambda d: d.reset([0, -1]), ValueError, "between 0 and 2, got -1"),
    (lambda d: d.reset([0.5]), TypeError, "slots must have dtype"),
    (lambda d: d.reset("all"), TypeError, "slots must be slot numbers"),
    (lambda d: d.reorder([1, 0]), ValueError, r"rows must have shape \[3\]"),
    (lambda d: d.reorder([1, 0, 7]), ValueError, "between 0 and 2, got 7"),
    (lambda d: d.reorder([True, False, True]), TypeError, "rows must have dtype"),
]


@each_kind
def test_a_mistake_is_named_and_changes_nothing(make):
    decoder = make().decoder(3)
    decoder.prefill(torch.randn(3, 40, 10))
    before = snapshot(decoder)
    for mistake, error, message in MISTAKES:
        with pytest.raises(error, match=message):
            mistake(decoder)
    torch.testing.assert_close(decoder.state_dict(), before, rtol=0, atol=0)
    with pytest.raises(ValueError, match="slots must be at least 1"):
        make().decoder(0)


@pytest.mark.parametrize("kind", ["lswm", "longconv", "h3"])
def test_a_bidirectional_layer_refuses(kind):
    with pytest.raises(RuntimeError, match="bidirectional"):
        KINDS[kind](bidirectional=True).decoder(2)


def test_a_kernel_must_fit_the_channels():
    with pytest.raises(ValueError, match="G divides"):
        ConvDecoder(torch.ones(2, 5), torch.ones(3), slots=1)


def test_reorder_copies_only_what_has_changed_and_is_filled():
    decoder = OwnKernel(2, 1000).decoder(3)
    decoder.ring.copy_(torch.arange(3.0)[:, None, None])
    decoder.prefill(torch.randn(3, 70, 2))
    decoder.reorder([0, 0, 2])
    assert torch.equal(decoder.ring[1, :, :128], decoder.ring[0, :, :128])
    assert (decoder.ring[1, :, 128:] == 1).all()


class Adapted(nn.Module):
    def __init__(self, base, activation):
        super().__init__()
        self.base = base
        self.extra = nn.Sequential(
            nn.Dropout(0.5), nn.Linear(base.in_features, base.out_features), activation
        )

    def forward(self, x):
        return self.base(x) + self.extra(x)


def test_adapters_are_merged_unless_they_are_not_linear():
    layer = KINDS["h3"]()
    layer.qkv = Adapted(layer.qkv, nn.Identity())
    Server(layer).serve_at_random(1)
    layer.output = Adapted(layer.output, nn.Tanh())
    with pytest.raises(ValueError, match="this Adapted is not"):
        layer.decoder(1)


@pytest.mark.parametrize("kind", ["lswm", "longconv"])
def test_pruned_weights_are_up_to_date(kind):
    layer, x = KINDS[kind](), torch.randn(1, 9, 10)
    for module in layer.modules():
        for name, _ in list(module.named_parameters(recurse=False)):
            prune.random_unstructured(module, name, 0.3)
            getattr(module, f"{name}_orig").detach().mul_(1.2)  # as an optimiser's step would
    decoder = layer.decoder(1)
    y = torch.cat([decoder(x_t) for x_t in x.unbind(1)])
    assert relative_error(y, forward(layer, x[0])) < 1e-5


def test_an_offloaded_layer_refuses():
    layer = pytest.importorskip("accelerate").cpu_offload(KINDS["h3"](), torch.device("cpu"))
    with pytest.raises(RuntimeError, match="offloaded"):
        layer.decoder(1)
