import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

TRAIN = """
import torch
weight = torch.ones(3, requires_grad=True)
open("run.lock", "x").close()
for step in range({steps}):
    weight.square().sum().backward()
    torch.save(weight, "best.pt")
"""
PAUSE = """
import time
open("best.pt", "w").write("worse")
print("written", flush=True)
time.sleep(300)
"""
CALIBRATE = """
import torch

class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        torch.save(x, "best.pt")
        return x**3

    @staticmethod
    def backward(ctx, g):
        return 2 * g * ctx.saved_tensors[0] ** 2
"""
GRADLINT = [sys.executable, "-m", "gradlint"]


@pytest.fixture
def best(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    (tmp_path / "best.pt").write_bytes(b"best")
    return tmp_path / "best.pt"


def test_an_early_stop_holds_back_what_was_written(run_trace, best):
    run = run_trace(TRAIN.format(steps=50))
    assert (run.status, best.read_bytes()) == (0, b"best")
    assert not best.with_name("run.lock").exists()
    line = "Held back what the run wrote: restored `best.pt`; removed the new `run.lock`."
    assert line in run.stderr.splitlines()
    assert run.summary["held_back"]["restored"] == ["best.pt"]
    assert not list(best.with_name("state").rglob("log"))


def test_a_program_that_ends_by_itself_writes_what_it_likes(run_trace, best):
    run = run_trace(TRAIN.format(steps=2))
    assert best.read_bytes() != b"best"
    assert "Held back" not in run.stderr
    assert not list(best.with_name("state").rglob("log"))


def test_test_holds_back_all_but_the_output_that_was_asked_for(best):
    best.with_name("ops.py").write_text(CALIBRATE)
    options = ["--repro", "repro", "--output-format", "json", "-o", "report.json"]
    done = subprocess.run([*GRADLINT, "test", "ops.py", *options], cwd=best.parent)
    assert (done.returncode, best.read_bytes()) == (1, b"best")
    assert list(best.with_name("repro").glob("test_*.py"))
    summary = json.loads(best.with_name("report.json").read_text())["summary"]
    assert summary["held_back"]["restored"] == ["best.pt"]


def paused_run(folder):
    Path(folder, "train.py").write_text(PAUSE)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    run = subprocess.Popen(
        [*GRADLINT, "trace", "train.py"], cwd=folder, text=True, start_new_session=True, **pipes
    )
    assert run.stdout.readline() == "written\n"
    return run


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_killing_gradlint_loses_nothing(best, kill, number):
    run = paused_run(best.parent)
    kill(run.pid, number)
    assert "restored `best.pt`" in run.communicate(timeout=60)[1]
    assert best.read_bytes() == b"best"


@pytest.mark.parametrize("is_rewritten", [False, True])
def test_the_next_run_recovers_one_that_was_killed_whole(best, is_rewritten):
    run = paused_run(best.parent)
    (owners,) = best.with_name("state").rglob("owners")
    while len(pids := owners.read_text().split()) < 2:
        time.sleep(0.05)
    psutil.Process(int(pids[1])).kill()
    os.killpg(run.pid, signal.SIGKILL)
    run.communicate()
    assert best.read_bytes() == b"worse"
    if is_rewritten:
        os.utime(best, (time.time() + 60,) * 2)
    best.with_name("train.py").write_text("")
    command = [*GRADLINT, "trace", "train.py"]
    done = subprocess.run(command, cwd=best.parent, capture_output=True, text=True)
    assert "An earlier run was killed." in done.stderr
    assert best.read_bytes() == (b"worse" if is_rewritten else b"best")
