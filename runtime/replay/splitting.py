"""Splits a large built-in call into calls that each make a slice of its output."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from gradlint.runtime.record.backward_observer import ObservedGradients
from gradlint.runtime.record.call import Call, Slot
from gradlint.runtime.record.memory import Snapshot
from gradlint.runtime.replay.layout import is_dense, may_overlap

HOST_PIECE = 1 << 20
"""In elements. Pieces this small reuse each other's memory, and stay in the cache."""
DEVICE_PIECE = 1 << 25

_Axes = dict[int, int | None]
"""For each input, the axis that is cut, counted from the last. None if every piece needs it all."""
_Rule = Callable[[Call, int], _Axes | None]


def _aligned(call: Call, axis: int) -> _Axes:
    """As broadcasting lines them up."""
    length = call.outputs[0].like.shape[axis]
    shapes = (item.snapshot.like.shape for item in call.inputs)
    return {
        index: axis if len(shape) >= -axis and shape[axis] == length else None
        for index, shape in enumerate(shapes)
    }


def _with(call: Call, axes: _Axes, name: str, position: int, axis: int | None) -> _Axes | None:
    """The same, but for one argument, which must not be passed twice."""
    slot = call.args[position] if position < len(call.args) else call.kwargs.get(name)
    is_alone = isinstance(slot, Slot) and [*call.args, *call.kwargs.values()].count(slot) == 1
    return axes | {slot.index: axis} if slot and is_alone else None


def _product(call: Call, axis: int) -> _Axes | None:
    if len(call.args) < 2 or any(
        not isinstance(slot, Slot) or call.inputs[slot.index].snapshot.like.dim() < 2
        for slot in call.args[-2:]
    ):
        return None
    if axis < -2:
        return _aligned(call, axis)
    return _with(call, _aligned(call, axis), "", len(call.args) - (2 if axis == -1 else 1), None)


def _linear(call: Call, axis: int) -> _Axes | None:
    weight = call.args[1] if len(call.args) > 1 else call.kwargs["weight"]
    if call.inputs[weight.index].snapshot.like.dim() != 2:
        return None
    axes: _Axes | None = _aligned(call, axis)
    if axes and axis == -1:
        axes = _with(call, axes, "input", 0, None)
    return axes and _with(call, axes, "weight", 1, -2 if axis == -1 else None)


def _embedding(call: Call, axis: int) -> _Axes | None:
    columns = {i: -1 if item.differentiable else None for i, item in enumerate(call.inputs)}
    return columns if axis == -1 else None


def _softmax(call: Call, axis: int) -> _Axes | None:
    along = call.args[1] if len(call.args) > 1 else call.kwargs.get("dim")
    is_across = isinstance(along, int) and (along - axis) % call.outputs[0].like.dim()
    return _aligned(call, axis) if is_across else None


def _convolution(call: Call, axis: int) -> _Axes | None:
    is_batch = -axis == int(call.callee.short_name[-2]) + 2
    return (
        _with(call, dict.fromkeys(range(len(call.inputs))), "input", 0, axis) if is_batch else None
    )


def _attention(call: Call, axis: int) -> _Axes | None:
    is_joint = call.argument("dropout_p") or (call.argument("enable_gqa") and axis == -3)
    return _aligned(call, axis) if axis < -2 and not is_joint else None


_ELEMENTWISE = """add radd sub rsub mul rmul div truediv neg pow square sqrt rsqrt exp log abs sin
    cos tanh sigmoid relu leaky_relu elu gelu silu softplus clamp where masked_fill float to
    type_as contiguous clone""".split()
_RULES: dict[str, _Rule] = {
    **dict.fromkeys(_ELEMENTWISE, _aligned),
    **dict.fromkeys(("matmul", "mm", "bmm", "addmm", "baddbmm"), _product),
    **dict.fromkeys(("softmax", "log_softmax"), _softmax),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), _convolution),
    "linear": _linear,
    "embedding": _embedding,
    "scaled_dot_product_attention": _attention,
}


@dataclass(frozen=True)
class Split:
    call: Call
    axes: _Axes
    shape: torch.Size
    """The shape of the pieces' outputs together."""
    output_axis: int
    scale: float | None = None
    """For a loss that is this times the sum of the pieces' outputs."""

    @property
    def length(self) -> int:
        return self.shape[self.output_axis]

    @property
    def shared(self) -> int:
        """The elements that every piece needs."""
        inputs = zip(self.call.inputs, self.axes.values(), strict=True)
        return sum(item.snapshot.like.numel() for item, axis in inputs if axis is None)

    @property
    def width(self) -> int:
        """A piece is no smaller than what it shares, which would otherwise be most of the work."""
        elements = max(piece_size(self.call), self.shared)
        return max(1, self.length * elements // max(1, self.call.size - self.shared))

    @property
    def largest(self) -> int:
        return self.shared + (self.call.size - self.shared) * self.width // self.length

    def pieces(self, flow: ObservedGradients) -> Iterator[tuple[Call, ObservedGradients]]:
        """Each with its part of the real gradients. That of a shared input goes to the first."""
        call, output = self.call, self.call.outputs[0].like
        values = [item.snapshot.value_anywhere() for item in call.inputs]
        incoming = flow.incoming[0].value_anywhere()
        if self.scale is not None:
            incoming = (incoming.double() * self.scale).expand(self.shape).contiguous()
        sent = {i: [*map(Snapshot.value_anywhere, parts)] for i, parts in flow.outgoing.items()}
        for start in range(0, self.length, width := self.width):
            cut = functools.partial(_cut, start, min(width, self.length - start), output.device)
            inputs = [
                dataclasses.replace(item, snapshot=cut(value, self.axes[index]))
                for index, (item, value) in enumerate(zip(call.inputs, values, strict=True))
            ]
            received = cut(incoming, self.output_axis)
            outgoing = {
                index: [cut(part, self.axes[index]) for part in parts]
                for index, parts in sent.items()
                if self.axes[index] is not None or not start
            }
            # Of a piece's output, a replay needs only the shape.
            yield (
                dataclasses.replace(call, inputs=inputs, outputs=[received]),
                dataclasses.replace(flow, incoming={0: received}, outgoing=outgoing),
            )


def _cut(start: int, width: int, device: torch.device, whole: Tensor, axis: int | None) -> Snapshot:
    part = whole if axis is None else whole.narrow(axis, start, width)
    # A replay keeps the strides that it is given, and would allocate the gaps.
    has_gaps = axis is not None and not (is_dense(part) or may_overlap(part))
    return Snapshot(part.to(device, copy=has_gaps), None)


def piece_size(call: Call) -> int:
    return HOST_PIECE if call.outputs[0].like.is_cpu else DEVICE_PIECE


def _of_loss(call: Call) -> Split | None:
    """By samples. A mean is a sum, over the weight of the targets that count."""
    scores, target, weight = map(call.argument, ("input", "target", "weight"))
    is_legacy = any(call.argument(name) is not None for name in ("size_average", "reduce"))
    like = call.inputs[scores.index].snapshot.like
    if is_legacy or len(call.args) > 2 or call.differentiable != [scores.index] or like.dim() < 2:
        return None
    labels = call.inputs[target.index].snapshot.value()
    axes: _Axes = dict.fromkeys(range(len(call.inputs)))
    axes |= {scores.index: -like.dim(), target.index: -labels.dim()}
    shape = torch.Size([len(like), *like.shape[2:]])
    if (reduction := call.argument("reduction", "mean")) == "none":
        return Split(call, axes, shape, -len(shape))
    total = 1.0
    if reduction == "mean" and labels.is_floating_point():
        total = like.numel() / like.shape[1]
    elif reduction == "mean":
        counted = labels[labels != call.argument("ignore_index", -100)].long()
        weights = call.inputs[weight.index].snapshot.value() if weight else None
        total = len(counted) if weights is None else float(weights[counted].double().sum())
    unreduced = dataclasses.replace(call, kwargs=call.kwargs | {"reduction": "none"})
    return Split(unreduced, axes, shape, -len(shape), 1 / total) if total else None


def split_of(call: Call, flow: ObservedGradients) -> Split | None:
    """The split with the smallest pieces. None if the call is small, or has none."""
    if len(call.outputs) != 1 or call.size < 3 * piece_size(call):
        return None
    likes = [each.like for each in (*call.snapshots, *flow.snapshots)]
    is_plain = all(each.layout == torch.strided and not each.is_complex() for each in likes)
    has_window = any(isinstance(slot, Slot) and slot.window for slot in call.args)
    if not is_plain or has_window or flow.internal or not flow.incoming:
        return None
    if call.callee.name in ("torch.nn.functional.cross_entropy", "torch.nn.functional.nll_loss"):
        return _of_loss(call)
    if (rule := _RULES.get(call.callee.bare_name)) is None:
        return None
    splits = [
        Split(call, axes, likes[0].shape, axis)
        for axis, length in enumerate(likes[0].shape, -likes[0].dim())
        if length > 1 and (axes := rule(call, axis))
    ]
    # Of those that are much alike, the outermost reads memory in order.
    best = min(splits, key=lambda each: each.largest // (2 * piece_size(call)), default=None)
    return best if best and best.width < best.length else None
