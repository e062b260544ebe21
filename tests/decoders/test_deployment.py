"""A step is one graph for the compiler and the exporter, and still changes the state in place."""

import io

import pytest
import torch
from torch import nn

from tests.decoders.serving import KINDS, Server

ACTIVE = [True, False, True]
EXAMPLE = torch.zeros(3, 10), torch.zeros(3, dtype=torch.bool)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)]
)
def test_compile(kind, compiler):
    torch.compiler.reset()
    server = Server(KINDS[kind]())
    server.run_step = torch.compile(server.decoder, fullgraph=True, backend=compiler)
    server.step()
    server.step(ACTIVE)
    with torch.compiler.set_stance("fail_on_recompile"):
        server.serve_at_random(2)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", KINDS)
def test_the_compiler_copies_no_state(kind):
    from torch._dynamo.utils import ReinplaceCounters

    torch.compiler.reset()
    ReinplaceCounters.clear()
    with torch._inductor.utils.fresh_cache():
        torch.compile(KINDS[kind]().decoder(3), fullgraph=True)(*EXAMPLE)
    assert ReinplaceCounters.get_total_missed() == 0


class Holder(nn.Module):
    def __init__(self, decoder):
        super().__init__()
        self.decoder = decoder

    def forward(self, x_t, active):
        return self.decoder(x_t, active)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", ["plain", pytest.param("strict", marks=pytest.mark.exhaustive)])
def test_export(kind, form):
    server = Server(KINDS[kind]())
    server.prefill({0: 50, 1: 3})
    program = torch.export.export(Holder(server.decoder), EXAMPLE, strict=form == "strict")
    if form == "strict":
        program = program.run_decompositions()
    torch.export.save(program, file := io.BytesIO())
    server.run_step = loaded = torch.export.load(file).module()
    server.step(ACTIVE, count=40)
    server.step([True] * 3, count=40)
    with pytest.raises((TypeError, RuntimeError), match=r"dtype|float64"):
        loaded(EXAMPLE[0].double(), EXAMPLE[1])
    # The program's state goes back to the decoder, which can then take new requests.
    state = {name.removeprefix("decoder."): x for name, x in loaded.state_dict().items()}
    server.decoder.load_state_dict(state, strict=False)
    server.run_step = server.decoder
    server.serve_at_random(1)
