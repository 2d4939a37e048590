"""A traced run must end exactly where an untraced one does."""

import contextlib
import logging
import random
import sys
import threading
import warnings
import weakref

import numpy
import pytest
import torch
from torch import nn

import gradlint
from gradlint.core.options import UnsupportedTorch
from gradlint.runtime.record import ownership


class Noisy(torch.autograd.Function):
    calls = 0
    log = []  # noqa: RUF012

    @staticmethod
    def forward(ctx, x, owner):
        Noisy.calls += 1
        Noisy.log.append(random.random() + numpy.random.rand())
        owner.seen += 1
        print("forward")
        ctx.noise = torch.rand_like(x)
        return x * ctx.noise

    @staticmethod
    def backward(ctx, grad):
        Noisy.calls += 1
        return grad * ctx.noise, None


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 8, max_norm=1.0)
        self.norm = nn.BatchNorm1d(5)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, tokens):
        return Noisy.apply(self.layer(self.norm(self.embed(tokens))), self)


def train(device, context):
    for seed in (torch.manual_seed, random.seed, numpy.random.seed):
        seed(0)
    Noisy.calls, Noisy.log = 0, []
    model = Model().to(device)
    optimiser = torch.optim.Adam(model.parameters())
    with context:
        for step in range(4):
            tokens = torch.randint(9, (3, 5), device=device)
            model(tokens).square().mean().backward()
            if step % 2:
                optimiser.step()
                optimiser.zero_grad(set_to_none=step < 3)
        with torch.no_grad():
            evaluated = model.eval()(tokens)
    tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters()), evaluated]
    state = [tensor.tolist() for tensor in (*tensors, torch.rand(2, device=device))]
    return state, Noisy.calls, Noisy.log, random.random(), numpy.random.rand()


def test_state_and_output_are_bit_identical(device, capsys):
    plain = train(device, contextlib.nullcontext())
    printed = capsys.readouterr().out
    assert train(device, gradlint.trace()) == plain
    assert capsys.readouterr().out == printed


def patchable_state():
    owners = [module for name, module in sys.modules.items() if name.startswith("torch")]
    owners += [nn.Parameter, torch.UntypedStorage, torch.amp.GradScaler, torch.autograd.Variable]
    owners += [*torch.autograd.Function.__mro__, torch._C.ScriptMethod, torch._C.ScriptFunction]
    owners += [nn.Module, torch.optim.Optimizer, threading.Thread, logging.Logger, warnings, sys]
    functions = {
        (id(owner), name): id(value)
        for owner in owners
        for name, value in list(vars(owner).items())
        if callable(value) or isinstance(value, (classmethod, staticmethod)) or "engine" in name
    }
    optimiser = sys.modules["torch.optim.optimizer"]
    hooks = [*optimiser._global_optimizer_pre_hooks, *optimiser._global_optimizer_post_hooks]
    tables = hooks, list(warnings.filters), dict(torch.jit._builtins._get_builtin_table())
    return functions, tables, list(sys.meta_path), torch._C._len_torch_function_stack()


def test_every_patch_is_undone_even_after_an_error():
    with gradlint.trace():
        pass
    before = patchable_state()
    with pytest.raises(KeyError), gradlint.trace(), gradlint.trace():
        raise KeyError
    assert patchable_state() == before


def test_a_fault_of_the_tracers_is_reported_and_kept_from_the_program(monkeypatch, trace_call):
    monkeypatch.delenv("GRADLINT_DEBUG")
    monkeypatch.setattr(ownership, "claim", lambda *_: 1 / 0)
    x = torch.ones(2)
    report = trace_call(torch.exp, x)
    assert x.grad is not None
    assert (report.summary["skipped"], report.summary["verified"]) == (1, 0)
    assert "ZeroDivisionError" in next(iter(report.summary["tracer_errors"]))


def test_a_missing_private_api_is_named_at_the_start(monkeypatch):
    monkeypatch.delattr(torch._C, "_current_autograd_node")
    with pytest.raises(UnsupportedTorch, match="_current_autograd_node"), gradlint.trace():
        pass


@pytest.mark.parametrize("runs_backward", [True, False])
def test_records_are_freed_with_the_check_or_with_the_graph(runs_backward):
    weight = torch.ones(100, requires_grad=True)
    with gradlint.trace():
        hidden = weight * 2
        memory = weakref.ref(hidden.untyped_storage())
        loss = (hidden + 1).sum()
        del hidden
        assert memory() is not None
        loss = loss.backward() or loss if runs_backward else None
        assert memory() is None
