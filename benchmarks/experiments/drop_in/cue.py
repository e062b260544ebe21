"""Recalling a cue under PPO (Schulman et al., arXiv 1707.06347).

An episode shows one of four cues, waits, and asks for it; the right action then earns 1. Episodes
end inside a rollout, so the state is reset there. As in most PPO code, every weight is redrawn as
orthogonal and every bias is zeroed, whatever the layer had chosen.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Categorical

from benchmarks.experiments.rivals import Layer, map_state
from benchmarks.experiments.settings import Measurements, Settings
from benchmarks.experiments.training import data_generator

CUES = 4
WAIT, ASK, OBSERVATIONS = CUES, CUES + 1, CUES + 2
SHORTEST_WAIT, LONGEST_WAIT = 3, 10
WIDTH, ENVIRONMENTS, ROLLOUT_STEPS = 64, 32, 32
EPOCHS, LR, MAX_NORM, CLIP, ENTROPY_BONUS = 4, 2e-3, 0.5, 0.2, 0.01
DISCOUNT, GAE_LAMBDA = 0.99, 0.95


class Environments:
    """A batch of episodes. One that ends starts again at once."""

    def __init__(self, generator: torch.Generator) -> None:
        self.generator = generator
        self.time = torch.zeros(ENVIRONMENTS, dtype=torch.long)
        self.cue, self.ask_at = self._draw()

    def _draw(self) -> tuple[Tensor, Tensor]:
        cue = torch.randint(CUES, self.time.shape, generator=self.generator)
        wait = torch.randint(SHORTEST_WAIT, LONGEST_WAIT + 1, cue.shape, generator=self.generator)
        return cue, wait + 1

    def observe(self) -> tuple[Tensor, Tensor]:
        """The observations, and whether each is the first of its episode."""
        first = self.time == 0
        return self.cue.where(first, torch.where(self.time == self.ask_at, ASK, WAIT)), first

    def act(self, actions: Tensor) -> Tensor:
        """Returns the rewards."""
        ended = self.time == self.ask_at
        rewards = (ended & (actions == self.cue)).float()
        cue, ask_at = self._draw()
        self.cue, self.ask_at = cue.where(ended, self.cue), ask_at.where(ended, self.ask_at)
        self.time = (self.time + 1).masked_fill(ended, 0)
        return rewards


class Agent(nn.Module):
    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(OBSERVATIONS, WIDTH), nn.ReLU())
        self.rnn = layer(WIDTH, WIDTH, batch_first=True)
        self.actor, self.critic = nn.Linear(WIDTH, CUES), nn.Linear(WIDTH, 1)
        gains = {"encoder": 2**0.5, "rnn": 1.0, "actor": 0.01, "critic": 1.0}
        for name, parameter in self.named_parameters():
            if "bias" in name:
                nn.init.zeros_(parameter)
            else:
                nn.init.orthogonal_(parameter, gains[name.split(".")[0]])

    def forward(self, seen: Tensor, first: Tensor, state: Any) -> tuple[Categorical, Tensor, Any]:
        """The policy and the values for observations [B, T], and the state after them."""
        device = self.actor.weight.device
        x = self.encoder(nn.functional.one_hot(seen.to(device), OBSERVATIONS).float())
        if isinstance(self.rnn, nn.RNNBase):
            y, state = _step_with_resets(self.rnn, x, state, first.to(device))
        else:
            y, state = self.rnn(x, state, resets=first.to(device))
        return Categorical(logits=self.actor(y).cpu()), self.critic(y)[..., 0].cpu(), state


def _step_with_resets(rnn: nn.RNNBase, x: Tensor, state: Any, resets: Tensor) -> tuple[Tensor, Any]:
    outputs = []
    for x_t, reset in zip(x.split(1, 1), resets.split(1, 1), strict=True):
        if state is not None:
            state = map_state(partial(torch.masked_fill, mask=reset, value=0), state)
        y, state = rnn(x_t, state)
        outputs.append(y)
    return torch.cat(outputs, 1), state


class Rollout(NamedTuple):
    """Each is [environments, steps]."""

    seen: Tensor
    first: Tensor
    actions: Tensor
    log_chances: Tensor
    values: Tensor
    rewards: Tensor


@torch.no_grad()
def _play(agent: Agent, environments: Environments, state: Any, steps: int) -> tuple[Rollout, Any]:
    moves = []
    for _ in range(steps):
        seen, first = (field[:, None] for field in environments.observe())
        policy, values, state = agent(seen, first, state)
        actions = policy.sample()
        rewards = environments.act(actions[:, 0])[:, None]
        moves.append((seen, first, actions, policy.log_prob(actions), values, rewards))
    return Rollout(*(torch.cat(field, 1) for field in zip(*moves, strict=True))), state


def advantages_of(rollout: Rollout, value_after: Tensor) -> Tensor:
    """Generalised advantage estimation (Schulman et al., arXiv 1506.02438)."""
    next_values = torch.cat([rollout.values[:, 1:], value_after], 1)
    discounts = DISCOUNT * (rollout.seen != ASK)
    advantages = rollout.rewards + discounts * next_values - rollout.values
    for t in reversed(range(advantages.shape[1] - 1)):
        advantages[:, t] += GAE_LAMBDA * discounts[:, t] * advantages[:, t + 1]
    return advantages


def _loss(agent: Agent, rollout: Rollout, state: Any, advantages: Tensor) -> Tensor:
    policy, values, _ = agent(rollout.seen, rollout.first, state)
    ratio = (policy.log_prob(rollout.actions) - rollout.log_chances).exp()
    scaled = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    gain = torch.minimum(ratio * scaled, ratio.clamp(1 - CLIP, 1 + CLIP) * scaled)
    value_error = (values - rollout.values - advantages).square()
    return (0.25 * value_error - gain - ENTROPY_BONUS * policy.entropy()).mean()


def run(settings: Settings, layer: Layer) -> Measurements:
    agent, environments = Agent(layer).to(settings.device), Environments(data_generator())
    optimizer = torch.optim.Adam(agent.parameters(), LR, eps=1e-5)
    state, rewards = None, []
    for _ in range(settings.budget(250, 1)):
        rollout, after = _play(agent, environments, state, ROLLOUT_STEPS)
        with torch.no_grad():
            _, value_after, _ = agent(*(field[:, None] for field in environments.observe()), after)
        advantages = advantages_of(rollout, value_after)
        for _ in range(EPOCHS):
            optimizer.zero_grad()
            _loss(agent, rollout, state, advantages).backward()
            nn.utils.clip_grad_norm_(agent.parameters(), MAX_NORM)
            optimizer.step()
        state = after
        rewards.append(_reward_per_episode(rollout))
    test, _ = _play(agent, Environments(data_generator("test")), None, settings.size(256, 16))
    return {"reward": _reward_per_episode(test), "by_update": rewards}


def _reward_per_episode(rollout: Rollout) -> float:
    return (rollout.rewards.sum() / (rollout.seen == ASK).sum()).item()
