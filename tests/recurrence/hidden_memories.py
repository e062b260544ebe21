"""Generated problems in which one channel remembers what the others have long forgotten.

Each is built to slip past a careless comparison of two runs. A reset near the start lets the trial
of `parallel` succeed, so that only the comparisons at the chunks' boundaries stand in the way.
"""

import random

import torch

from tests.recurrence.problems import random_problem

F, I, Q, K, V, O = range(6)  # noqa: E741
WIDTH = 8


def sign(p, draw, tiny):
    """The sign of q, k or v holds one bit. Where the input is near 0, the value is tiny."""
    field = draw.choice([Q, K, V])
    p.bias[[Q, K, V], 0] = 0.5
    p.bias[field, 0], p.weight[field, 0, 0] = 0, draw.uniform(1.5, 3)
    p.x[..., 0] = 1
    steps = p.x.shape[1]
    for start in range(draw.randrange(100), steps, draw.randrange(30, 200)):
        p.x[:, start : start + draw.randrange(1, 5), 0] = tiny ** draw.uniform(0, 0.25)
    p.x[:, draw.randrange(40, steps // 2), 0] = -2


def magnified(p, draw, tiny):
    """A slow channel of c is tiny throughout, and a large weight makes it matter."""
    p.bias[F, 0], p.bias[K, 0], p.bias[Q, 0] = 10 ** draw.uniform(0.5, 3.5), tiny**0.5, 0.5
    p.weight[V, 0, 1], p.bias[V, 0] = tiny**0.5, tiny**0.5
    p.weight[O, 1, 0] = 0.1 / tiny


def slow(p, draw, tiny):
    """One channel of ordinary size forgets slowly, or never."""
    p.bias[F, 0], p.bias[[Q, K], 0], p.weight[V, 0, 1] = 10 ** draw.uniform(1, 4), 0.3, 1
    p.bias[V, 0] = draw.choice([0.01, 0.3])


def latch(p, draw, tiny):
    """A large c opens its own input gate. Its two resting values are only a third apart."""
    p.weight[I, 0, 0], p.bias[I, 0], p.bias[[Q, K, V], 0] = (
        4.75,
        -2.375,
        torch.tensor([0.0, 1, 1]).to(p.bias),
    )
    start = draw.randrange(40, p.x.shape[1] // 2)
    p.x[..., 0], p.x[:, start : start + 10, 0] = 0, 1


def gated(p, draw, tiny):
    """The input holds a forget gate open for some stretches, so the memory comes and goes."""
    p.weight[F, 0, 0], p.bias[[Q, K], 0], p.bias[V, 0], p.weight[V, 0, 1] = 300, 0.3, 0.05, 1
    steps = p.x.shape[1]
    p.x[..., 0] = -2
    for _ in range(3):
        start = draw.randrange(steps)
        p.x[:, start : start + draw.randrange(steps // 4), 0] = 2


KINDS = [sign, magnified, slow, latch, gated]


def problem(seed, steps, dtype):
    """Chunks begin at round fractions of `steps`, so resets and the rows' ends gather there."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    rows = draw.choice([1, 1, 2])
    p = random_problem(rows, steps, WIDTH, scale=0.7).but(state=None)
    p.bias[F] -= 2
    p.weight[:, 0], p.weight[:, :, 0], p.bias[:, 0] = 0, 0, 0
    tiny = 10 ** -draw.uniform(1, 3.5 if dtype == torch.float16 else 12)
    KINDS[seed % len(KINDS)](p, draw, tiny)

    def near_a_boundary():
        chunks = draw.choice([2, 4, 8])
        return steps // chunks * draw.randrange(1, chunks) + draw.choice([-1, 0, 1, 15, 16, 17, 40])

    resets = torch.rand(rows, steps) < draw.choice([0, 0, 0.001, 0.02])
    resets[:, [10, steps - 10]] = True
    for _ in range(draw.randrange(3)):
        resets[draw.randrange(rows), near_a_boundary()] = True
    lengths = torch.tensor([draw.choice([steps, steps, near_a_boundary()]) for _ in range(rows)])
    return p.but(resets=resets, lengths=lengths).to(dtype)
