"""The speed of `gradlint check`: a cold start, growth with the tree, and time beside ruff.

Usage: python benchmarks/check_speed.py [TREE]    (by default, the installed torch)
"""

import importlib.util
import os
import sys
import tempfile
from pathlib import Path

from timing import best_times, model_source

CHECK = [sys.executable, "-m", "gradlint", "check"]
RUFF = [str(Path(sys.executable).with_name("ruff")), "check", "--no-cache", "--isolated", "-q"]


def cold_start(folder):
    commands = {"import libcst": [sys.executable, "-c", "import libcst"]}
    for name, functions in (("with Functions", 5), ("without", 0)):
        path = folder / f"model_{functions}.py"
        path.write_text(model_source(800, functions))
        commands[name] = [*CHECK, str(path)]
    times = best_times(commands, repeats=9)
    _, yardstick = times.pop("import libcst")
    for name, (_, wall) in times.items():
        print(f"cold, 800 lines {name}: {wall:.2f} s, {wall / yardstick:.2f}x `import libcst`")


def growth(folder):
    commands = {}
    for files in (1000, 10_000):
        (tree := folder / str(files)).mkdir()
        for number in range(files):
            (tree / f"m{number}.py").write_text(model_source(300, 2 * (number % 20 == 0)))
        commands[files] = [*CHECK, str(tree)]
    (small, _), (large, _) = best_times(commands, repeats=2).values()
    print(f"ten times the files: {large / small:.1f}x the CPU time")


def beside_ruff(tree):
    commands = {"gradlint": [*CHECK, tree], "ruff": [*RUFF, "--statistics", tree]}
    for cores in one_core_then_all():
        (cpu, wall), (ruff_cpu, ruff_wall) = best_times(commands, repeats=3).values()
        print(
            f"{tree} on {cores}: {cpu:.1f} s of CPU, {cpu / ruff_cpu:.2f}x ruff's; "
            f"{wall:.1f} s of wall time, {wall / ruff_wall:.2f}x ruff's"
        )


def one_core_then_all():
    """Sets the affinity that the commands inherit, where the system has one."""
    if hasattr(os, "sched_setaffinity") and len(cores := os.sched_getaffinity(0)) > 1:
        os.sched_setaffinity(0, {min(cores)})
        yield "one core"
        os.sched_setaffinity(0, cores)
    yield "all cores"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        cold_start(Path(scratch))
        growth(Path(scratch))
    beside_ruff(
        sys.argv[1] if sys.argv[1:] else str(Path(importlib.util.find_spec("torch").origin).parent)
    )
