import subprocess
import sys

import pytest

HEALTHY = """
import sys, torch
weight = torch.ones(3, requires_grad=True)
weight.exp().sum().backward()
"""


def test_the_program_keeps_its_arguments_and_its_stdout(run_trace):
    arguments = ("--steps", "9", "-m", "--help")
    run = run_trace(HEALTHY + "print(__name__, *sys.argv)", target=("train.py", *arguments))
    assert run.stdout == "__main__ train.py --steps 9 -m --help\n"
    assert (run.status, run.summary["verified"], run.summary["program_status"]) == (0, 2, 0)


def test_a_module_is_run_as_python_would(run_trace):
    run = run_trace(HEALTHY + "print(*sys.argv[1:])", target=("-m", "train", "--select", "x"))
    assert (run.status, run.stdout) == (0, "--select x\n")


@pytest.mark.parametrize(
    ("source", "program_status", "words"),
    [(HEALTHY + "sys.exit(7)", 7, "exited with status 7"), ("print(1)", 0, "ran no backward")],
)
def test_a_run_that_vouches_for_nothing_exits_with_3(source, program_status, words, run_trace):
    run = run_trace(source)
    assert (run.status, run.summary["program_status"]) == (3, program_status)
    assert words in run.stderr


def test_stopping_flushes_output_and_runs_no_handler(run_trace):
    run = run_trace(
        """
        import atexit, torch
        atexit.register(print, "exit hook")
        log = open(1, "w", closefd=False)
        weight = torch.ones(3, requires_grad=True)
        try:
            for step in range(100):
                log.write(str(step))
                weight.exp().sum().backward()
        finally:
            print("handler")
        """,
        "--steps",
        "2",
    )
    assert (run.status, run.stdout) == (0, "01")
    assert (run.summary["nodes"], run.summary["repeated"]) == (2, 2)
    assert "Stopped the program after 2 backward passes" in run.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "name a script"),
        (["missing.py"], "no such script: missing.py"),
        (["--steps", "0", "-m", "this"], "neither a positive number"),
        (["--select", "GL999", "-m", "this"], "unknown rule"),
        (["--output-format", "json", "-m", "this"], "needs --output-file"),
    ],
)
def test_bad_usage_is_named(arguments, words, tmp_path):
    command = [sys.executable, "-m", "gradlint", "trace", *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert words in done.stderr


def test_without_torch_one_line_says_what_to_install():
    code = "import sys; sys.modules['torch'] = None; from gradlint.cli import main; main()"
    command = [sys.executable, "-c", code, "trace", "-m", "this"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "pip install torch" in done.stderr


def test_an_average_updated_after_the_last_backward_is_no_alarm(run_trace):
    run = run_trace(
        """
        import torch
        student, teacher, x = torch.nn.Linear(3, 3), torch.nn.Linear(3, 3), torch.randn(2, 3)
        (student(x) - teacher(x).detach()).square().sum().backward()
        for slow, fast in zip(teacher.parameters(), student.parameters()):
            slow.data.mul_(0.9).add_(fast.data, alpha=0.1)
        """
    )
    assert (run.status, run.failing) == (0, [])


SEALED = """
import torch
class Sealed(torch.autograd.Function):  # gradlint: no-replay
    forward = staticmethod(lambda ctx, x: 2 * x)
    @staticmethod
    def backward(ctx, grad):
        return 2 * grad
weight = torch.ones(3, requires_grad=True)
Sealed.apply(weight).exp().sum().backward()
"""


@pytest.mark.parametrize(
    ("source", "options", "status", "words"),
    [
        (SEALED, [], 0, "but the custom Function `train.Sealed` went undecided."),
        (SEALED, ["--require-verified"], 3, "is not met: train.Sealed went undecided."),
        (SEALED + "(0 * weight).sqrt().sum().backward()", ["--require-verified"], 1, "not met"),
        (HEALTHY, ["--require-verified"], 0, "2 verified. Found no problems."),
        (HEALTHY, ["--only", "*", "--only", "head"], 0, "matched nothing with `head`."),
    ],
    ids=["undecided", "required", "failing", "healthy", "unmatched"],
)
def test_the_last_line_says_what_was_not_checked(source, options, status, words, run_trace):
    run = run_trace(source, *options)
    assert run.status == status
    assert words in run.stderr.splitlines()[-1]
    assert run.summary["unmatched_only"] == ["head"] * ("head" in options)


def test_steps_that_went_unchecked_and_a_misplaced_option_are_named(run_trace):
    source = "import torch\nfor _ in range(3): torch.ones(1, requires_grad=True).sin().backward()"
    target = ("train.py", "--require-verified", "--steps", "5")
    run = run_trace(source, "--start-step", "3", target=target)
    assert "2 came before `--start-step` and went unchecked" in run.stderr
    assert [line for line in run.stderr.splitlines() if line.startswith("warning")] == [
        "warning: `--require-verified` went to the program; gradlint's options go before it"
    ]
