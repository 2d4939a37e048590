"""Many processes, and processes that die."""

import json
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

RANKS = """
import hashlib, os, torch, torch.distributed as dist
from torch import nn

class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos() * (2 if dist.get_rank() == FAULTY else 1)

class Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        total = x.clone()
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx, grad):
        return grad

def train(rank=None):
    if rank is not None:
        os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    model = WRAP
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        optimiser.zero_grad()
        Summed.apply(Sine.apply(model(torch.randn(3, 4) + dist.get_rank()))).sum().backward()
        optimiser.step()
    result = model(torch.ones(1, 4)).tolist()
    if dist.get_rank() == 0:
        print(result)
    dist.destroy_process_group()

def sharded(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    mesh = init_device_mesh("cpu", (2,))
    fully_shard(model[2], mesh=mesh)
    return fully_shard(model, mesh=mesh)

if __name__ == "__main__":
    START
"""
DDP = "nn.parallel.DistributedDataParallel(model)"
SPAWN = "torch.multiprocessing.spawn(train, nprocs=2); print('launcher goes on')"


def script(wrap, start="train()", faulty=1):
    return RANKS.replace("WRAP", wrap).replace("START", start).replace("FAULTY", str(faulty))


@pytest.fixture
def loopback(monkeypatch):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", port)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    options = ("--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", port)
    return ("-m", "torch.distributed.run", *options, "train.py")


def survivors(folder):
    processes = psutil.process_iter(["cwd", "status"])
    return [p for p in processes if p.info["cwd"] == str(folder) and p.info["status"] != "zombie"]


@pytest.mark.parametrize("wrap", [DDP, "sharded(model)"], ids=["DDP", "FSDP"])
def test_a_fault_on_one_rank_is_named_and_the_run_is_unchanged(wrap, loopback, run_trace, tmp_path):
    run = run_trace(script(wrap), "--steps", "all", target=loopback)
    assert [(f["subject"], f["evidence"]["ranks"]) for f in run.failing] == [("Sine", [1])]
    assert (run.summary["ranks"], run.summary["program_status"]) == ([0, 1], 0)
    assert all("communicates" in each["reason"] for each in run.summary["reasons"]), run.summary
    plain = subprocess.run(
        [sys.executable, *loopback], cwd=tmp_path, capture_output=True, text=True
    )
    assert run.stdout == plain.stdout != ""


def test_stopping_ends_a_launcher_with_its_ranks(loopback, run_trace, tmp_path):
    run = run_trace(script(DDP, SPAWN, faulty=None), "--steps", "2")
    assert (run.status, run.stdout, run.summary["ranks"]) == (0, "", [0, 1])
    assert survivors(tmp_path) == []


DYING = """
import ctypes, pathlib, time, torch

class Wrong(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.sin())
    backward = staticmethod(lambda ctx, grad: grad)

class Fragile(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        if x.dtype == torch.float64:
            pathlib.Path("replaying").touch()
            {death}
        return x.clone()

    backward = staticmethod(lambda ctx, grad: grad)

if __name__ == "__main__":
    batches = iter(torch.utils.data.DataLoader(torch.randn(64, 3), num_workers=1))
    Wrong.apply(next(batches).requires_grad_()).sum().backward()
    Fragile.apply(next(batches).requires_grad_()).sum().backward()
"""
CALLING_LINE = 21


def assert_reported(findings, words):
    assert [(f["code"], f["subject"]) for f in findings] == [
        ("GL501", "Wrong"),
        ("GL515", "Fragile"),
    ]
    assert words in findings[1]["message"]
    assert findings[1]["line"] == CALLING_LINE


@pytest.mark.parametrize(
    ("death", "words"), [("ctypes.string_at(0)", "SIGSEGV"), ("time.sleep(600)", "hung")]
)
def test_a_replay_that_crashes_or_hangs_is_named(death, words, run_trace, tmp_path):
    run = run_trace(DYING.format(death=death), "--replay-timeout", "1")
    assert run.status == 1
    assert_reported(run.findings, words)
    assert survivors(tmp_path) == []


def test_a_replay_that_loops_in_torch_is_skipped_and_the_program_goes_on(run_trace):
    run = run_trace(DYING.format(death="while True: x + 1"), "--replay-timeout", "0.5")
    assert (run.summary["skipped"], run.summary["program_status"]) == (1, 0)


def test_ctrl_c_still_gives_a_report(tmp_path):
    (tmp_path / "train.py").write_text(DYING.format(death="time.sleep(600)"))
    command = ["trace", "--output-format", "json", "-o", "report.json", "train.py"]
    gradlint = subprocess.Popen(
        [sys.executable, "-m", "gradlint", *command], cwd=tmp_path, start_new_session=True
    )
    while not (tmp_path / "replaying").exists() and gradlint.poll() is None:
        time.sleep(0.05)
    gradlint.send_signal(signal.SIGINT)
    assert gradlint.wait(timeout=60) == 1
    assert_reported(json.loads((tmp_path / "report.json").read_text())["findings"], "interrupted")
    assert survivors(tmp_path) == []
