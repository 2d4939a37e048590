"""Replays must not reach the program's threads, hooks and state, nor be reached by them."""

import contextlib
import gc
import logging
import os
import random
import re
import sys
import threading
import traceback
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import gradlint
from gradlint.runtime.record import cudnn, ownership
from gradlint.runtime.replay import relocation


def leaf(*shape):
    return torch.randn(*shape, requires_grad=True)


def is_all_verified(report):
    return not report.findings and report.summary["verified"] == report.summary["nodes"] > 0


@contextlib.contextmanager
def bystander():
    """A thread that, whenever it is asked, says what it sees of the process."""
    asked, told, seen = threading.Semaphore(0), threading.Semaphore(0), []

    def look():
        while asked.acquire() and not done:
            print("heard")
            states = (torch.get_rng_state().tolist(), random.getstate(), torch.get_default_dtype())
            seen.append(hash(str(states)))
            told.release()

    def ask():
        asked.release()
        told.acquire()

    done, thread = False, threading.Thread(target=look)
    thread.start()
    try:
        yield ask, seen
    finally:
        done = True
        asked.release()
        thread.join()


DRAWS = {
    "dropout": lambda x: F.dropout(torch.ones_like(x)),
    "like": torch.randn_like,
    "factory": lambda x: torch.rand(x.shape),
    "integers": lambda x: torch.randint(1, 5, x.shape) + torch.randperm(len(x)),
    "bernoulli": lambda x: torch.bernoulli(torch.full_like(x, 0.5)),
}


@pytest.mark.parametrize("name", DRAWS)
def test_another_thread_sees_nothing_of_a_replay(name, capsys):
    class Noisy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.noise = DRAWS[name](x)
            print("replayed")
            Noisy.ask()
            return x * ctx.noise

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.noise

    with bystander() as (ask, seen), gradlint.trace() as report:
        Noisy.ask = out_of_reach(ask)
        loss = F.dropout(Noisy.apply(leaf(8))).sum()
        ask()
        loss.backward()
    assert is_all_verified(report), report.summary["reasons"]
    assert len(seen) > 5
    assert len(set(seen[1:])) == 1
    printed = capsys.readouterr().out
    assert (printed.count("heard"), printed.count("replayed")) == (len(seen), 1)


def out_of_reach(ask):
    """Calls `ask`, and holds it where the search for a Function's state does not look."""
    return iter(lambda: ask() or True, None).__next__


@pytest.mark.parametrize("draw", [lambda: random.random(), lambda: torch.manual_seed(1) and 2.0])
def test_a_call_that_needs_process_wide_state_is_skipped_beside_a_thread(draw, function):
    with bystander(), gradlint.trace() as report:
        function(lambda x: x * 0 * draw() + x, lambda g, x: g)(leaf(3)).sum().backward()
    (reason,) = report.summary["reasons"]
    assert (reason["status"], "another running thread" in reason["reason"]) == ("skipped", True)


def test_backward_passes_on_several_threads_are_each_traced(function):
    square, wrong = (function(torch.square, lambda g, x, n=n: n * g * x) for n in (2, 3))
    barrier = threading.Barrier(3)

    def train(call):
        loss = call(leaf(4).sin()).sum()
        loss.register_hook(lambda _: (barrier.wait(20) and None) or None)
        loss.backward()

    with gradlint.trace() as report, ThreadPoolExecutor(3) as pool:
        list(pool.map(train, [square, square, wrong]))
    assert (report.summary["steps"], report.summary["skipped"]) == (3, 0)
    assert [finding.code for finding in report.findings] == ["GL501"]


def test_a_hook_that_writes_on_another_thread_is_named():
    def in_thread(*args, **kwargs):
        """As the engine does for a GPU, with the caller's modes."""
        modes = torch.overrides._get_current_function_mode_stack()

        def run():
            with contextlib.ExitStack() as stack:
                for mode in set(modes) - {*torch.overrides._get_current_function_mode_stack()}:
                    stack.enter_context(mode)
                return engine.run_backward(*args, **kwargs)

        is_replay = not torch.autograd.is_multithreading_enabled()
        return run() if is_replay else pool.submit(run).result()

    engine = torch.autograd.Variable._execution_engine
    with ThreadPoolExecutor(1) as pool, pytest.MonkeyPatch.context() as patch:
        stand_in = types.SimpleNamespace(run_backward=in_thread)
        patch.setattr(torch.autograd.Variable, "_execution_engine", stand_in)
        with gradlint.trace() as report:
            left, right = leaf(3).sin(), leaf(3).sin()
            right.register_hook(lambda grad: grad.mul_(0.1))
            (left + right).cos().sum().backward()
    assert [finding.code for finding in report.failing()] == ["GL508"]


def test_hooks_modes_and_handlers_count_what_they_do_untraced(function, caplog):
    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            events.append(str(func))
            return func(*args, **(kwargs or {}))

    def run(context):
        events.clear()
        caplog.clear()
        double = function(lambda x: 2 * x, lambda g, x: logging.warning("ran") or 2 * g)
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda t: events.append(0) or t, lambda t: t
        )
        with context as report, hooks, Counting():
            double(leaf(3).tanh()).sum().backward()
        return (
            report,
            [e for e in events if not re.search("detach|copy|empty", str(e))],
            len(caplog.records),
        )

    events = []
    report, *traced = run(gradlint.trace())
    assert traced == list(run(contextlib.nullcontext())[1:])
    assert is_all_verified(report)


def test_compressed_activations_and_inference_mode_raise_no_alarm(function):
    sine = function(torch.sin, lambda g, x: g * x.cos())
    compress = (lambda t: t.detach().bfloat16(), lambda t: t.float())
    with gradlint.trace() as report:
        with torch.autograd.graph.saved_tensors_hooks(*compress):
            sine(leaf(40).exp()).square().sum().backward()
        loss = (x := leaf(4)).sin().sum()
        with torch.inference_mode():
            torch.autograd.grad(loss, x)
    assert is_all_verified(report)


STATE = """
import random
import re, numpy, torch, other

PYTHON, NUMPY, TABLE = random.Random(0), numpy.random.default_rng(0), numpy.zeros(2)

class Meter:
    __slots__ = ("peak",)
    calls = 0

    def update(self, x):
        global LAST
        Meter.calls += 1
        self.peak = LAST = float(x.max())

METER = Meter()

class Jitter(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.gain = 1 + PYTHON.random() + NUMPY.random()
        METER.update(x)
        other.count += 1
        TABLE[0] += 1
        return x * ctx.gain

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.gain

Jitter.apply(torch.ones(3, requires_grad=True)).sum().backward()
state = (PYTHON.random(), NUMPY.random(), METER.peak, Meter.calls, LAST, other.count, TABLE[0])
"""


def test_a_functions_own_generators_and_state_do_not_drift(monkeypatch, tmp_path):
    def run():
        monkeypatch.setitem(sys.modules, "other", types.ModuleType("other"))
        sys.modules["other"].count, namespace = 0, {"__name__": "program"}
        exec(compile(STATE, str(tmp_path / "program.py"), "exec"), namespace)
        return namespace["state"]

    with gradlint.trace() as report:
        traced = run()
    assert traced == run()
    assert is_all_verified(report)


def test_no_script_builtin_and_no_tensor_outlives_a_block():
    def tensors():
        gc.collect()
        return sum(type(each) in (torch.Tensor, nn.Parameter) for each in gc.get_objects())

    table, count = dict(torch.jit._builtins._get_builtin_table()), tensors()
    with gradlint.trace() as report:
        nn.Linear(3, 3)(torch.ones(3)).sum().backward()
    assert is_all_verified(report)
    assert (torch.jit._builtins._get_builtin_table(), tensors()) == (table, count)


def test_a_graph_that_lives_on_keeps_no_record_for_each_step():
    layer, total = nn.Linear(3, 3), 0
    with gradlint.trace():
        for _ in range(10):
            loss = layer(torch.ones(3)).tanh().sum()
            loss.backward()
            total += loss
    owners = filter(None, map(ownership.owner_of, ownership.walk([total.grad_fn])))
    assert len({owner.call for owner in owners if "add" not in owner.call.callee.name}) == 3


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_a_cudnn_rnn_with_dropout_is_not_replayed(dropout, monkeypatch, trace_call):
    monkeypatch.setattr(cudnn, "_has_state", False)
    rnn = nn.GRU(3, 3, 2, dropout=dropout)
    monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda tensor: True)
    summary = trace_call(lambda x: rnn(x)[0], torch.randn(2, 1, 3)).summary
    assert ["cuDNN" in each["reason"] for each in summary["reasons"]] == [True] * bool(dropout)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_cudnn_rnn_with_dropout_trains_as_it_does_untraced():
    def losses(context):
        torch.manual_seed(0)
        rnn, found = nn.GRU(4, 4, 2, dropout=0.5).cuda(), []
        with context:
            for _ in range(3):
                loss = F.dropout(rnn(torch.ones(5, 2, 4, device="cuda"))[0]).sum()
                loss.backward()
                found.append(loss.item())
        return found

    assert losses(gradlint.trace()) == losses(contextlib.nullcontext())


def test_a_captured_step_is_skipped_without_reading_a_value(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    monkeypatch.setattr(torch.Tensor, "tolist", None)
    with gradlint.trace() as report:
        leaf(3).sin().sum().backward()
    assert (report.summary["steps"], report.summary["skipped"]) == (1, 2)
    assert "CUDA graph" in report.summary["reasons"][0]["reason"]


def test_a_call_moves_off_a_device_without_float64(monkeypatch, function, trace_call):
    """The CPU stands in for such a device, so this shows the move and nothing about MPS."""
    monkeypatch.setattr(relocation, "has_float64", lambda device: False)
    x = torch.randn(4, 3)
    assert is_all_verified(trace_call(lambda x: x.t().expand(2, 3, 4).exp().to("cpu"), x))
    assert trace_call(function(torch.sin, lambda g, x: g), x).summary["failed"] == 1
    once = iter([torch.sin])
    (reason,) = trace_call(function(lambda x: next(once)(x), lambda g, x: g), x).summary["reasons"]
    assert "`cpu` has no float64" in reason["reason"]


def test_a_call_that_has_moved_still_knows_what_was_written(monkeypatch, function, trace_call):
    monkeypatch.setattr(relocation, "has_float64", lambda device: False)
    doubled = function(lambda x: 2 * x.data.clamp_(-1, 1).clone(), lambda g, x: 2 * g)

    def spoil(x):
        hidden = 3 * x
        result = function(torch.sin, lambda g, x: g * x.cos())(hidden)
        hidden.data.zero_()
        return result

    assert [each.code for each in trace_call(spoil, torch.randn(9)).failing()] == ["GL507"]
    report = trace_call(lambda x: doubled(hidden := 3 * x) + hidden, torch.randn(9))
    assert "writes" in " ".join(each.message for each in report.failing())


class Noisy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, source):
        ctx.noise = torch.empty_like(x).normal_() + torch.rand(5, generator=source.generator)
        return x * ctx.noise

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.noise, None


def test_draws_in_place_and_from_an_arguments_generator_are_repeated(trace_call):
    source = types.SimpleNamespace(generator=torch.Generator().manual_seed(1))
    assert is_all_verified(trace_call(lambda x: Noisy.apply(x, source), torch.randn(5)))
    untraced = torch.Generator().manual_seed(1)
    torch.rand(5, generator=untraced)
    assert torch.equal(source.generator.get_state(), untraced.get_state())


def test_a_weight_that_only_backward_reads_gains_no_gradient_from_replays(function, trace_call):
    weight, x = nn.Parameter(torch.ones(3)), torch.randn(3)

    def backward(g, x):
        with torch.enable_grad():
            (weight * x.detach()).sum().backward()
        return 2 * g

    assert is_all_verified(trace_call(function(lambda x: 2 * x, backward), x))
    assert torch.equal(weight.grad, x)


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_anomaly_detection_stays_on_and_is_no_skip_reason(function, trace_call):
    with torch.autograd.set_detect_anomaly(True):
        report = trace_call(function(lambda x: 2 * x, lambda g, x: g), torch.randn(3))
        assert torch.is_anomaly_enabled()
    assert report.summary["failed"] == 1


def test_errors_and_warnings_point_at_the_program(function):
    def failing(*_):
        raise KeyError

    def run(context):
        with context, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.tensor(leaf(2))
            with pytest.raises(RuntimeError) as mismatch:
                leaf(2) @ leaf(3)
            with pytest.raises(KeyError) as inside:
                function(failing, None)(leaf(2))
        frames = [frame for e in (mismatch, inside) for frame in traceback.extract_tb(e.tb)]
        return [(w.filename, w.lineno) for w in caught], [frame.name for frame in frames]

    torch.set_warn_always(True)
    try:
        plain, traced = run(contextlib.nullcontext()), run(gradlint.trace())
    finally:
        torch.set_warn_always(False)
    assert traced[0] == plain[0] != []
    assert traced[1] == plain[1] or sys.version_info < (3, 11)


def test_errors_of_threads_and_ops_have_none_of_the_tracers_frames(monkeypatch):
    errors = []
    monkeypatch.setattr(threading, "excepthook", lambda failure: errors.append(failure.exc_value))

    with gradlint.trace(only=["custom"]):
        with pytest.raises(RuntimeError) as of_op:
            torch.ops.aten.mm(leaf(2), leaf(3))
        (thread := threading.Thread(target=lambda: 1 / 0)).start()
        thread.join()
    (of_thread,) = errors
    frames = [f for e in (of_op.value, of_thread) for f in traceback.extract_tb(e.__traceback__)]
    own = os.path.dirname(gradlint.runtime.__file__)
    assert not [f for f in frames if f.filename.startswith(own)] or sys.version_info < (3, 11)


def test_an_old_torch_is_refused_in_one_line(run_trace, tmp_path):
    (tmp_path / "torch.py").write_text("__version__ = '2.1.0'")
    traced = run_trace("import torch")
    assert traced.status == 2
    assert traced.stderr.strip().endswith(
        "torch 2.1.0 is too old; gradlint supports torch 2.8 to 2.14"
    )


def test_threads_that_train_models_of_their_own_end_as_they_do_untraced():
    def train(model):
        optimiser = torch.optim.Adam(model.parameters())
        for _ in range(10):
            optimiser.zero_grad()
            model(torch.ones(2, 4)).square().mean().backward()
            optimiser.step()
        return model.weight.tolist()

    def run(context):
        torch.manual_seed(0)
        with context as report, ThreadPoolExecutor(3) as pool:
            return list(pool.map(train, [nn.Linear(4, 4) for _ in range(3)])), report

    weights, report = run(gradlint.trace())
    assert weights == run(contextlib.nullcontext())[0]
    assert (report.findings, report.summary["steps"]) == ([], 30)
