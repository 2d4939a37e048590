"""Whatever the tested code does costs one Function, and never the run."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from gradlint.core.processes import is_alive

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses signals and /proc")

NOISE = """
import os, sys
print("noise"); os.write(2, b"noise")
assert sys.stdin.read() == "" and len(sys.argv) == 1
"""
DAEMON = """
import subprocess, sys
sleeper = "import time; time.sleep(600)"
child = subprocess.Popen([sys.executable, "-c", sleeper], start_new_session=True)
subprocess.run(f"echo {child.pid} > daemon.pid", shell=True)  # What Python writes is undone.
"""
POOL = """
from concurrent.futures import ThreadPoolExecutor
pool = ThreadPoolExecutor(1)
pool.submit(int).result()
"""
REPLACED = "import json, sys\nsys.modules[__name__] = json\n"
HANG = "import os, time; os.system(f'echo {os.getpid()} > hung.pid'); time.sleep(600)"


def is_gone(pid_file):
    try:
        return not is_alive(psutil.Process(int(pid_file.read_text())))
    except psutil.NoSuchProcess:
        return True


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture(scope="module")
def unruly(shared_project):
    function = shared_project.function
    shared_project.write(
        {
            "pkg/__init__.py": "import os; os.system('printf pkg, >> imports')",
            "pkg/calls.py": "import ctypes, os\nos.system('printf calls >> imports')\n"
            + function("Crashes", first="ctypes.string_at(0)")
            + function("Exits", first="os._exit(7)")
            + function("Grows", first="kept = [torch.ones(2**24) for _ in range(32)]")
            + function("Hangs", first=HANG)
            + function("Right"),
            "pkg/import_crashes.py": "import os; os.abort()\n" + function("F"),
            "pkg/import_exits.py": "raise SystemExit(4)\n" + function("F"),
            "pkg/import_hangs.py": "while True: pass\n" + function("F"),
            "pkg/import_is_invalid.py": function("F") + "def (",
            "pkg/import_is_replaced.py": REPLACED + function("F"),
            "pkg/__main__.py": function("F"),
            "pkg/noisy.py": NOISE + function("F", first="print('noise')"),
            "pkg/spawns.py": DAEMON + function("F"),
            "pkg/switches_off.py": function("F") + "torch.set_grad_enabled(False)",
            "pkg/threaded.py": POOL + function("F", first="pool.submit(int).result()"),
        }
    )
    limits = ["--timeout", "8", "--import-timeout", "4", "--max-memory", "0.5", "--jobs", "2"]
    process = shared_project.start("pkg", *limits, stdin=subprocess.PIPE)
    return shared_project.finish(process, "typed")


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("calls.Crashes", "it was killed by SIGSEGV at pkg/calls.py:8"),
        ("calls.Exits", "it exited with status 7"),
        ("calls.Grows", "it took more than 0.5 GiB of memory"),
        ("calls.Hangs", "it took more than 8 s (`--timeout`) at pkg/calls.py:41"),
        ("import_crashes.F", "importing `pkg.import_crashes` was killed by SIGABRT"),
        ("import_exits.F", "importing `pkg.import_exits` raised SystemExit: 4"),
        ("import_hangs.F", "importing `pkg.import_hangs` took more than 4 s"),
        ("import_is_invalid.*", "raised SyntaxError"),
        ("import_is_replaced.F", "the name `pkg.import_is_replaced` is taken by"),
        ("__main__.F", "is a program"),
    ],
)
def test_a_mishap_costs_one_function(unruly, name, reason):
    assert unruly.verdicts[f"pkg.{name}"] == "skipped"
    assert reason in unruly.reason(f"pkg.{name}")


def test_the_others_are_verified(unruly):
    verified = {name for name, verdict in unruly.verdicts.items() if verdict == "verified"}
    modules = ("noisy", "spawns", "switches_off", "threaded")
    assert verified == {"pkg.calls.Right", *(f"pkg.{module}.F" for module in modules)}
    assert (unruly.status, unruly.findings) == (0, [])
    assert unruly.stderr.endswith("but 10 of 15 Functions went unchecked.\n")


def test_the_codes_output_is_dropped(unruly):
    assert unruly.stdout == "" and "noise" not in unruly.stderr


def test_each_module_is_imported_once(shared_project, unruly):
    assert (shared_project.folder / "imports").read_text() == "pkg,calls"


def test_no_process_is_left(shared_project, unruly):
    assert all(is_gone(shared_project.folder / name) for name in ("daemon.pid", "hung.pid"))


@pytest.fixture
def stuck(project):
    function, marker = project.function, project.folder / "hung.pid"
    project.write({"a.py": function("Wrong", 2), "b.py": function("F", first=HANG)})
    project.write({"c.py": function("F")})
    process = project.start(".", "--jobs", "1", "--timeout", "300", start_new_session=True)
    wait_until(lambda: marker.exists() and marker.read_text())
    yield process, psutil.Process(process.pid).children(recursive=True)
    process.terminate()


def test_ctrl_c_reports_what_is_done(project, stuck):
    process, workers = stuck
    os.killpg(process.pid, signal.SIGINT)
    run = project.finish(process)
    assert run.verdicts == {"a.Wrong": "failed", "b.F": "skipped", "c.F": "skipped"}
    assert run.reason("b.F") == run.reason("c.F") == "the run was interrupted"
    assert (run.status, run.summary["incomplete"]) == (1, "the run was interrupted")
    assert workers and not any(map(is_alive, workers))


def test_workers_do_not_outlive_a_command_that_is_killed(stuck):
    process, workers = stuck
    process.kill()
    process.communicate()
    wait_until(lambda: not any(map(is_alive, workers)))


def test_a_system_without_fork_gets_the_same_verdicts(project):
    crashes = project.function("Crashes", first="__import__('os').abort()")
    project.write({"ops.py": crashes + project.function("Wrong", 2)})
    program = "import gradlint.discover.hosts as h, gradlint.cli as c; h.CAN_FORK = False; c.main()"
    run = project.test("ops.py", "--timeout", "60", program=("-c", program))
    assert run.verdicts == {"ops.Crashes": "skipped", "ops.Wrong": "failed"}
    assert "SIGABRT" in run.reason("ops.Crashes")


def test_a_crash_on_a_variant_is_told_from_one_on_the_example(project):
    first = "x.data_ptr(); x.numel() == 12 or __import__('os').abort()"
    project.write(
        {
            "ops.py": project.function("Fixed", first=first),
            "examples.py": "import torch\nmake = lambda: (torch.randn(4, 3, requires_grad=True),)",
            "gradlint.toml": '[functions."ops.Fixed"]\nexample = "examples.py:make"',
        }
    )
    run = project.test("ops.py", "--timeout", "60")
    assert run.verdicts == {"ops.Fixed": "inconclusive"}
    assert run.reason("ops.Fixed").startswith(
        "on a variant of its inputs, it was killed by SIGABRT"
    )


def test_a_terminal_gets_a_progress_bar(project):
    project.write({"ops.py": project.function("F")})
    ours, theirs = os.openpty()
    process, shown = project.start("ops.py", stderr=theirs), b""
    os.close(theirs)
    with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
        while chunk := terminal.read(4096):
            shown += chunk
    project.finish(process)
    assert b"0/1 Functions" in shown and b"\r\x1b[KFunction " in shown
