"""The cost of `gradlint.trace()` on a small GPT, and how it grows at ten times the size.

Usage: python benchmarks/trace_cost.py [depth]

`depth` times unrolled recurrences of 5,000 and 50,000 nodes instead.
"""

import contextlib
import resource
import subprocess
import sys
import time

import torch
from torch import nn

import gradlint

RECURRENCES = {"LSTMCell": 15, "separate ops": 6}
"""The nodes of one time step."""


def gpt(layers, width):
    block = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True, norm_first=True)
    blocks = nn.TransformerEncoder(block, layers, enable_nested_tensor=False)
    return nn.Sequential(nn.Embedding(1000, width), blocks, nn.Linear(width, 1000))


def measure(layers, width, steps, how):
    """Prints CPU seconds, peak memory in MB, and nodes."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, tokens = gpt(layers, width), torch.randint(1000, (4, 128))

    def step():
        model.zero_grad()
        nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()

    step()
    with gradlint.trace():  # Imports the tracer.
        pass
    started = time.process_time()
    context = contextlib.nullcontext() if how == "plain" else gradlint.trace(quick=how == "quick")
    with context as report:
        for _ in range(steps):
            step()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(time.process_time() - started, peak, report.summary["nodes"] if report else 0)


def measure_recurrence(kind, nodes):
    """Prints CPU seconds and nodes, for a graph whose tensors are too small to cost anything."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    cell, layer = nn.LSTMCell(4, 32), nn.Linear(32, 32)

    def step(nodes):
        h = c = torch.zeros(8, 32)
        for x in torch.randn(nodes // RECURRENCES[kind], 8, 4):
            h, c = cell(x, (h, c)) if kind == "LSTMCell" else (0.5 * layer(h).tanh() + 0.5 * h, c)
        h.square().sum().backward()

    with gradlint.trace():  # Imports the tracer.
        step(30)
    started = time.process_time()
    with gradlint.trace() as report:
        step(nodes)
    print(time.process_time() - started, report.summary["verified"])


def growth_with_depth():
    for kind in RECURRENCES:
        (short, few), (long, many) = (run(kind, nodes) for nodes in (5_000, 50_000))
        print(
            f"{kind}: {many:.0f} verified nodes take {long / short:.1f}x the time of {few:.0f}, "
            f"and {1e3 * long / many:.2f} ms each"
        )


def run(*arguments):
    """In a process of its own, since peak memory cannot be reset."""
    command = [sys.executable, __file__, *map(str, arguments)]
    return [float(word) for word in subprocess.check_output(command, text=True).split()]


def main():
    step_time, step_memory, _ = run(6, 256, 5, "plain")
    step_time /= 5
    costs = {how: run(6, 256, 1, how) for how in ("full", "quick")}
    for how, (seconds, memory, _) in costs.items():
        print(
            f"{how}: {seconds / step_time:.1f} plain steps, {memory / step_memory:.1f}x the memory"
        )
    (few_time, few_memory, _), (many_time, many_memory, _) = (
        run(6, 256, n, "full") for n in (3, 30)
    )
    print(f"each later step: {(many_time - few_time) / 27 / step_time:.2f} plain steps")
    print(f"ten times the steps: {many_memory / few_memory:.2f}x the memory")
    (small, _, few), (large, _, many) = (run(layers, 32, 1, "full") for layers in (4, 40))
    print(f"{many / few:.1f}x the nodes: {large / small:.1f}x the time")


if __name__ == "__main__":
    if sys.argv[1:] == ["depth"]:
        growth_with_depth()
    elif len(sys.argv) == 3:
        measure_recurrence(sys.argv[1], int(sys.argv[2]))
    elif sys.argv[1:]:
        measure(*map(int, sys.argv[1:4]), sys.argv[4])
    else:
        main()
