"""What a traced step asks of a device: reads that wait for it, ops, and queries of its free memory.

These are counts, so a CPU gives them too, whatever its load. The plain step's own are taken off.

Usage: python benchmarks/device_traffic.py
"""

import contextlib
from collections import Counter
from unittest import mock

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

import gradlint
from gradlint.runtime.record import memory_budget
from gradlint.runtime.reporting.counting import NodeCounter

WAITING = frozenset(
    f"aten::{name}"
    for name in "_local_scalar_dense equal nonzero masked_select _unique2 unique_dim".split()
)
"""`item`, `float`, `bool` and `is_nonzero` end in the first, and boolean indexing in `nonzero`."""


@contextlib.contextmanager
def counted():
    """The profiler counts the ops, since the tracer sets dispatch modes aside."""
    counts = Counter()

    def counting(owner, name, column):
        original = getattr(owner, name)

        def count(*args, **kwargs):
            counts[column] += 1
            return original(*args, **kwargs)

        return mock.patch.object(owner, name, count)

    with (
        counting(torch.Tensor, "tolist", "reads"),
        counting(torch.Tensor, "numpy", "reads"),
        counting(memory_budget, "free_and_total", "queries"),
        counting(NodeCounter, "count", "calls"),
        profile(activities=[ProfilerActivity.CPU]) as profiler,
    ):
        yield counts
    for event in profiler.events():
        counts["ops"] += event.name.startswith("aten::") and not _is_inside_an_op(event)
        counts["reads"] += event.name in WAITING


def _is_inside_an_op(event):
    parent = event.cpu_parent
    return parent is not None and (parent.name.startswith("aten::") or _is_inside_an_op(parent))


def transformer(layers=4, width=128):
    block = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True, norm_first=True)
    blocks = nn.TransformerEncoder(block, layers, enable_nested_tensor=False)
    model = nn.Sequential(nn.Embedding(100, width), blocks, nn.Linear(width, 100), nn.Flatten(0, 1))
    return model, torch.randint(100, (4, 64)), torch.randint(100, (256,))


def convnet(layers=8, width=16):
    def block(channels):
        return (
            nn.Conv2d(channels, width, 3, padding=1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(),
        )

    blocks = [layer for channels in [3] + [width] * (layers - 1) for layer in block(channels)]
    model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))
    return model, torch.randn(8, 3, 32, 32), torch.randint(10, (8,))


def perceptron(layers=8):
    """Small, and no two layers are alike, so every call is the first of its kind."""
    blocks = [layer for n in range(8, 8 + layers) for layer in (nn.Linear(n, n + 1), nn.Tanh())]
    return nn.Sequential(*blocks), torch.randn(16, 8), torch.randint(8, (16,))


def measure(build, *, is_mixed=False):
    """The summary, and the tracer's counts for the first step and for a later one."""
    torch.manual_seed(0)
    model, inputs, labels = build()
    optimiser = torch.optim.AdamW(model.parameters())

    def step():
        optimiser.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=is_mixed):
            loss = nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()

    def counted_step():
        with counted() as counts:
            step()
        return counts

    step()
    plain = counted_step()
    with gradlint.trace() as report:
        first, later = counted_step(), counted_step()
    return report.summary, first - plain, later - plain


def main():
    columns = ("reads", "ops", "queries")
    for build, is_mixed in (
        (transformer, False),
        (transformer, True),
        (convnet, False),
        (perceptron, False),
    ):
        summary, first, later = measure(build, is_mixed=is_mixed)
        name = build.__name__ + " in bfloat16" * is_mixed
        print(f"{name}: {first['calls']} calls, {summary['verified']} of {summary['nodes']} nodes")
        print("  first step, per call:", *(f"{first[c] / first['calls']:.2f} {c}" for c in columns))
        print("  a later step, in all:", *(f"{later[c]} {c}" for c in columns))


if __name__ == "__main__":
    main()
