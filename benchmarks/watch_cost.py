"""The time of a step under `--watch`, over a plain one: a small GPT, and a PPO update."""

import statistics
import time
from unittest import mock

import torch
from torch import nn

import gradlint

ROUNDS = 15


def gpt():
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True, norm_first=True)
    model = nn.Sequential(
        nn.Embedding(65, 128),
        nn.TransformerEncoder(layer, 4, enable_nested_tensor=False),
        nn.Linear(128, 65),
    )
    tokens = torch.randint(65, (4, 64))
    return model, lambda: nn.functional.cross_entropy(model(tokens).mT, tokens), 13


def ppo():
    def head(outputs):
        return nn.Sequential(
            nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
        )

    actor, critic = model = nn.ModuleList([head(2), head(1)])
    states, actions = torch.randn(128, 4), torch.randint(2, (128,))
    advantages, returns, old = torch.randn(3, 128)

    def loss():
        policy = torch.distributions.Categorical(logits=actor(states))
        ratio = (policy.log_prob(actions) - old).exp()
        clipped = torch.max(-advantages * ratio, -advantages * ratio.clamp(0.8, 1.2)).mean()
        value = (critic(states).view(-1) - returns).square().mean()
        return clipped + 0.5 * value - 0.01 * policy.entropy().mean()

    return model, loss, 200


def ratio_of(build):
    model, loss, steps = build()
    optimiser = torch.optim.Adam(model.parameters(), 1e-4)

    def seconds(count):
        started = time.process_time()
        for _ in range(count):
            optimiser.zero_grad()
            loss().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimiser.step()
        return time.process_time() - started

    ratios = []
    for _ in range(ROUNDS):
        # As late in a long run, when the layers' sizes are not sampled at every step.
        late = mock.patch("gradlint.runtime.training.watching._ALL_SAMPLED", 0)
        with late, gradlint.trace(watch=True, time_budget=0):
            seconds(3)
            watched = seconds(steps)
        ratios.append(watched / seconds(steps))
    return statistics.median(ratios)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for build in (gpt, ppo):
        print(f"{build.__name__}: {ratio_of(build):.2f} plain steps")
