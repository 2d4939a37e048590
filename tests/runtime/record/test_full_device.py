"""A step that fits the device fits traced. A dispatch mode stands in for the allocator."""

import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import gradlint
from gradlint.runtime.record import memory_budget, spill
from gradlint.runtime.record.memory import Memory, ValuesLost
from gradlint.runtime.replay import relocation, splitting
from gradlint.runtime.replay.replay import Replay
from gradlint.runtime.verify.checks import direct


class Device(TorchDispatchMode):
    """Counts the storages that the program's ops made, for as long as anyone keeps them."""

    def __init__(self, capacity=1 << 40):
        super().__init__()
        self.capacity, self.peak, self.questions = capacity, 0, 0
        self.storages = weakref.WeakSet()

    @property
    def used(self):
        return sum(storage.nbytes() for storage in self.storages)

    def free_and_total(self, device):
        self.questions += 1
        return self.capacity - self.used, self.capacity

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        tensors = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
        self.storages.update(each.untyped_storage() for each in tensors)
        if (used := self.used) > self.capacity:
            del result, tensors
            raise torch.OutOfMemoryError
        self.peak = max(self.peak, used)
        return result


@pytest.fixture
def device_of(monkeypatch):
    def make(*capacity):
        device = Device(*capacity)
        monkeypatch.setattr(memory_budget, "free_and_total", device.free_and_total)
        return device

    return make


def train(steps=1, last=lambda x: x):
    torch.manual_seed(0)
    layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(8))
    for _ in range(steps):
        x = torch.randn(256, 32)
        for layer in layers:
            x = (x + (layer(x) * 0.5).add_(1)).tanh()
        last(x).square().mean().backward()
    return [parameter.grad for parameter in layers.parameters()]


def test_a_step_that_nearly_fills_the_device_is_verified(device_of):
    with device_of() as plain:
        expected = train(steps=2)
    with gradlint.trace() as roomy, device_of() as traced:
        train(steps=2)
    assert traced.peak > 2 * plain.peak
    with gradlint.trace() as report, device_of(int(1.1 * plain.peak)):
        gradients = train(steps=2)
    assert all(map(torch.equal, gradients, expected))
    assert report.summary == roomy.summary
    assert report.summary["verified"] > 40 and not report.summary["skipped"]


def test_a_nan_is_diagnosed_from_spilled_values(device_of):
    def last(x):
        return (x * 0).sqrt() + 1

    with device_of() as plain:
        train(last=last)
    with gradlint.trace() as report, device_of(int(1.1 * plain.peak)):
        train(last=last)
    assert ["`Tensor.sqrt`, where `input` is" in f.message for f in report.findings] == [True]


def test_an_op_that_wants_most_of_the_device_gets_it(device_of):
    x = torch.randn(8192, requires_grad=True)
    with gradlint.trace() as report, device_of(20 * x.nbytes):
        y = x + 1 + 1 + 1 + 1 + 1
        assert torch.zeros(17, 8192).numel()
        y.sum().backward()
    assert report.summary["verified"] == 6
    with gradlint.trace(), device_of(20 * x.nbytes), pytest.raises(torch.OutOfMemoryError):
        torch.zeros(21, 8192)


def test_a_step_with_room_asks_once(device_of):
    with gradlint.trace(), device_of() as device:
        train(steps=3)
    assert device.questions <= 3


def test_records_are_freed_while_backward_runs(monkeypatch):
    monkeypatch.setattr(splitting, "HOST_PIECE", 1 << 14)
    x, alive = torch.randn(512, 256, requires_grad=True), []
    with gradlint.trace() as report:
        first = x * 2
        first.register_hook(lambda _: alive.append(memory() is not None))
        hidden = first + 1
        memory = weakref.ref(hidden.untyped_storage())
        loss = (hidden + 1).sin().sum()
        del hidden
        loss.backward()
    assert (alive, report.summary["verified"]) == ([False], 5)


@pytest.mark.parametrize("hold", [lambda x: x[1:], torch.Tensor.untyped_storage, lambda x: None])
def test_only_what_the_program_has_dropped_is_emptied(hold):
    memory, x = Memory(), torch.arange(8192.0).view(64, 128).t()[3:]
    snapshot, expected, held = memory.snapshot(x), x.clone(), hold(x)
    del x
    assert memory.vacate() == (held is None)
    assert bool(snapshot.like.untyped_storage().nbytes()) == (held is not None)
    assert torch.equal(snapshot.value(), expected) and snapshot.value().stride() == (1, 128)


def test_an_overwrite_is_remembered_through_a_spill():
    memory, x = Memory(), torch.ones(8192)
    snapshot = memory.snapshot(x)
    memory.before_write(x.untyped_storage(), lambda: None)
    x.zero_()
    del x
    assert memory.vacate() and snapshot.is_overwritten() and snapshot.value().all()


def test_with_a_full_disk_values_are_lost_and_the_device_is_freed(monkeypatch):
    def refuse():
        raise OSError("No space left on device")

    monkeypatch.setattr(spill.tempfile, "TemporaryFile", refuse)
    memory = Memory()
    snapshot = memory.snapshot(torch.ones(8192))
    assert memory.vacate() and not snapshot.like.untyped_storage().nbytes()
    with pytest.raises(ValuesLost, match="too little memory"):
        snapshot.value()


def test_a_replay_that_overflows_the_accelerator_runs_on_the_host(monkeypatch, trace_call):
    start = Replay.__init__

    def overflow(replay, call, *args):
        if not isinstance(call.outputs[0], relocation._OnCpu):
            raise torch.OutOfMemoryError
        start(replay, call, *args)

    monkeypatch.setattr(Replay, "__init__", overflow)
    monkeypatch.setattr(relocation, "accelerator_of", lambda call: torch.device("cuda"))
    assert trace_call(torch.exp, torch.randn(direct._LARGE_CALL)).summary["verified"] == 1
