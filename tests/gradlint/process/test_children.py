"""No result is lost with a process that replaces itself, changes its environment or hangs up."""

import json
import os
import signal
import subprocess
import sys
import venv

import psutil
import pytest

from gradlint.core.marks import STARTUP
from gradlint.process.shell import traced_command

WRONG = """
import os, subprocess, sys, torch

class First(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.sin())
    backward = staticmethod(lambda ctx, grad: grad)

class Second(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.exp())
    backward = staticmethod(lambda ctx, grad: grad)

def step(function):
    function.apply(torch.linspace(1, 2, 3, requires_grad=True)).sum().backward()
"""


def test_findings_and_steps_survive_exec(run_trace):
    source = """
if len(sys.argv) == 1:
    step(First)
    os.execve(sys.executable, [sys.executable, "train.py", "again"], {"PYTHONPATH": "src"})
while True:
    print("step")
    step(Second)
"""
    run = run_trace(WRONG + source, "--steps", "3")
    assert [finding["subject"] for finding in run.failing] == ["First", "Second"]
    assert (run.stdout, run.summary["steps"]) == ("step\n" * 2, 3)
    assert run.summary["untraced_processes"] == []


# Importing torch in each child would take a minute, so it only shows that it is ready to.
PROBE = """
import sys
is_armed = any(type(each).__module__.startswith("gradlint") for each in sys.meta_path)
print(sys.argv[1], is_armed, any(entry.endswith("/src") for entry in sys.path))
"""
WAYS = """
import asyncio, multiprocessing, os, pickle, subprocess, sys
python, own = sys.executable, {"PYTHONPATH": "src"}

def probe(name):
    return [python, "probe.py", name]

def work():
    sys.argv[1:] = ["multiprocessing"]
    exec(open("probe.py").read())

async def wait():
    await (await asyncio.create_subprocess_exec(*probe("asyncio"), env=own)).wait()

if __name__ == "__main__":
    subprocess.run(probe("replaced"), env=own)
    subprocess.run(probe("merged"), env=os.environ | own, close_fds=False)
    subprocess.run(probe("bytes"), env={b"PYTHONPATH": b"src"})
    subprocess.run(f"cd . && PYTHONPATH=src {python} probe.py shell", shell=True)
    subprocess.run(["env", "-i", "PYTHONPATH=src", *probe("env")])
    os.system(f"export PYTHONPATH='src'; {python} probe.py export")
    os.waitpid(os.posix_spawn(python, probe("posix_spawn"), own), 0)
    os.spawnve(os.P_WAIT, python, probe("spawnve"), own)
    asyncio.run(wait())
    try:
        os.execv("absent", ["absent"])
    except FileNotFoundError as error:
        assert error.__traceback__.tb_next is None
    os.environ.clear()
    os.environ.update(own)
    subprocess.run(probe("inherited"))
    pickle.loads(pickle.dumps(os.system))(f"{python} probe.py system")
    sys.path.append(os.path.abspath("src"))
    worker = multiprocessing.get_context("spawn").Process(target=work)
    worker.start()
    worker.join()
    assert own == dict(os.environ) == {"PYTHONPATH": "src"}
    os.execv(python, probe("execv"))
"""


def test_children_keep_their_own_path_and_the_tracer(run_trace, tmp_path):
    (tmp_path / "probe.py").write_text(PROBE)
    run = run_trace(WAYS)
    lines = run.stdout.splitlines()
    assert len(lines) == 13, run.stderr
    assert [line for line in lines if not line.endswith("True True")] == []


@pytest.mark.parametrize(
    "command",
    ["echo PYTHONPATH=a", "echo 'x; PYTHONPATH=a'", "cat <<E\nPYTHONPATH=a\nE", "MYPYTHONPATH=a b"],
)
def test_text_that_only_looks_like_a_setting_stays(command):
    assert traced_command(command) == command
    assert STARTUP in traced_command("A=1 PYTHONPATH=a python")


def test_children_that_cannot_be_traced_are_named(run_trace, tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    # Loading torch's library is what gives a process away, and is quicker than importing it.
    (tmp_path / "child.py").write_text(
        "import mmap, sys, time\n"
        "file = open(sys.argv[1], 'rb')\n"
        "library = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)\n"
        "time.sleep(2)"
    )
    source = """
        import glob, os, subprocess, sys, torch
        torch.ones(3, requires_grad=True).exp().sum().backward()
        os.symlink(glob.glob(torch.__path__[0] + "/lib/libtorch_python.*")[0], "lib")
        python = sys.executable
        starts = [python], [python, "-I"], [python, "-E"], [python, "-S"], ["other/bin/python3"]
        children = [subprocess.Popen([*start, "child.py", "lib"]) for start in starts]
        subprocess.run([python, "-I", "-c", "import time; time.sleep(1)"])
        for child in children:
            child.wait()
        """
    run = run_trace(source)
    assert (run.status, len(run.summary["untraced_processes"])) == (3, 4)
    assert "-I child.py lib`" in run.stderr and "was not traced" in run.stderr


def test_a_hangup_ends_even_a_deaf_program_and_gives_a_report(tmp_path):
    source = """
import signal, time
signal.signal(signal.SIGHUP, signal.SIG_IGN)
step(First)
print(os.getpid())
time.sleep(600)
"""
    (tmp_path / "train.py").write_text(WRONG + source)
    command = ["trace", "--output-format", "json", "-o", "report.json", "train.py"]
    terminal, stderr = os.openpty()
    with subprocess.Popen(
        [sys.executable, "-m", "gradlint", *command],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=stderr,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # Even under nohup.
    ) as gradlint:
        program = int(gradlint.stdout.readline())
        os.close(terminal)
        os.close(stderr)
        gradlint.send_signal(signal.SIGHUP)
        assert gradlint.wait(timeout=60) == 1
    assert json.loads((tmp_path / "report.json").read_text())["findings"][0]["subject"] == "First"
    assert not psutil.pid_exists(program)
