"""Serves requests that come and go, with one compiled step for all of them.

Each request joins a free slot when it arrives, and leaves when it has its tokens. A slow reader
pauses its own slot and no other. At the end, every reply is checked against the whole model.
"""

import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from lswm_kernels import LSWM, H3Conv, LongConv

VOCABULARY, WIDTH, SLOTS = 50, 32, 4


class Model(nn.Module):
    """Residual blocks around `mixers`, which are layers or their decoders."""

    def __init__(self, embedding: nn.Module, mixers: list[nn.Module], head: nn.Module) -> None:
        super().__init__()
        self.embedding, self.mixers, self.head = embedding, nn.ModuleList(mixers), head

    def logits(self, tokens: Tensor, mix: Callable[[nn.Module, Tensor], Tensor]) -> Tensor:
        x = self.embedding(tokens)
        for mixer in self.mixers:
            x = x + mix(mixer, nn.functional.rms_norm(x, [WIDTH]))
        return self.head(x)


@dataclass
class Request:
    prompt: list[int]
    wanted: int
    reply: list[int] = field(default_factory=list)


@torch.no_grad()
def serve(model: Model, arrivals: list[Request]) -> None:
    served = Model(model.embedding, [layer.decoder(SLOTS) for layer in model.mixers], model.head)

    # On a GPU, leave `backend` out, and add mode="reduce-overhead" for a CUDA graph.
    @torch.compile(fullgraph=True, backend="aot_eager")
    def step(tokens: Tensor, active: Tensor) -> Tensor:
        return served.logits(tokens, lambda decoder, x: decoder(x, active)).argmax(-1)

    def join(slot: int, request: Request) -> None:
        for decoder in served.mixers:
            decoder.reset(slot)
        prompt = torch.tensor([request.prompt])
        logits = served.logits(prompt, lambda decoder, x: decoder.prefill(x, slots=[slot]))
        request.reply.append(logits[0, -1].argmax().item())

    waiting, running = deque(arrivals), {}
    while waiting or running:
        free = [slot for slot in range(SLOTS) if slot not in running]
        if waiting and free:
            running[free[0]] = waiting.popleft()
            join(free[0], running[free[0]])
        ready = [slot for slot in running if random.random() < 0.9]  # the others' readers are slow
        tokens = [running[slot].reply[-1] if slot in ready else 0 for slot in range(SLOTS)]
        active = [slot in ready for slot in range(SLOTS)]
        chosen = step(torch.tensor(tokens), torch.tensor(active)).tolist()
        for slot in ready:
            running[slot].reply.append(chosen[slot])
            if len(running[slot].reply) >= running[slot].wanted:
                del running[slot]


def whole(layer: nn.Module, x: Tensor) -> Tensor:
    return layer(x)[0] if isinstance(layer, LSWM) else layer(x)


torch.manual_seed(0)
random.seed(0)
layers = [LSWM(WIDTH), LongConv(WIDTH, 64), H3Conv(WIDTH, 64)]
model = Model(nn.Embedding(VOCABULARY, WIDTH), layers, nn.Linear(WIDTH, VOCABULARY))
requests = [
    Request(random.choices(range(VOCABULARY), k=random.randint(1, 90)), random.randint(2, 60))
    for _ in range(10)
]
serve(model, requests)

for request in requests:
    alone = model.logits(torch.tensor([request.prompt + request.reply[:-1]]), whole)
    assert alone[0, len(request.prompt) - 1 :].argmax(-1).tolist() == request.reply
print(f"served {len(requests)} requests in {SLOTS} slots, each as the model would alone")
