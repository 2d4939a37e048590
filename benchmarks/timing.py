"""What the benchmarks share: timing a command, and a file with Functions in it."""

import resource
import subprocess
import time

LAYER = """

class Block{n}(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.inner = nn.Linear(width, 4 * width)
        self.outer = nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.outer(self.inner(x).relu())
"""
FUNCTION = """

class Gate{n}(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, z, gain):
        ctx.save_for_backward(x, z)
        ctx.gain = gain
        return gain * x * torch.sigmoid(z)

    @staticmethod
    def backward(ctx, grad):
        x, z = ctx.saved_tensors
        gate = torch.sigmoid(z)
        return ctx.gain * grad * gate, ctx.gain * grad * x * gate * (1 - gate), None
"""


def model_source(lines, functions):
    """A module of about this many lines."""
    source = "import torch\nfrom torch import nn\n"
    source += "".join(FUNCTION.format(n=n) for n in range(functions))
    layers = (lines - source.count("\n")) // LAYER.count("\n")
    return source + "".join(LAYER.format(n=n) for n in range(layers))


def best_times(commands, repeats):
    """The least CPU and wall seconds of each command. They take turns, so noise hits all alike."""
    best = {name: (float("inf"), float("inf")) for name in commands}
    for _ in range(repeats):
        for name, command in commands.items():
            used = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            started = time.perf_counter()
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            wall = time.perf_counter() - started
            if done.returncode not in (0, 1):
                raise SystemExit(f"{name} failed: {done.stderr}")
            cpu = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used
            best[name] = (min(best[name][0], cpu), min(best[name][1], wall))
    return best
