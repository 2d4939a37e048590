"""Variants in size: around blocks, size 1, and axes that were equal by chance."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence

import torch

from gradlint.core.conventions import AXIS_OPTIONS
from gradlint.runtime.internals.trees import options_in, replace_leaves
from gradlint.runtime.record.call import Call
from gradlint.runtime.replay.arguments import Arguments, name_of
from gradlint.runtime.search.vary import options, structure
from gradlint.runtime.search.vary.trials import Trials
from gradlint.runtime.search.vary.variant import Group, OfSize

Accepts = Callable[[Arguments | None], bool]
_MOST_SPLITS = 64
_MOST_AXES = 5
_LARGEST = 1 << 16
"""The elements to which a small call may grow."""
_LARGEST_TOGETHER = 1 << 20
"""The same, where several axes of one tensor grow at once."""
_PAST_BLOCKS = (33, 129)


def groups_of(call: Call, arguments: Arguments) -> list[Group]:
    """One for each size. Axes of size 1 broadcast, so of these only leading ones count."""
    axes: dict[int, list[tuple[int, int]]] = {}
    for index, tensor in arguments.tensors.items():
        for axis, size in enumerate(tensor.shape):
            if size > 1 or (size == 1 and axis == 0 and tensor.dim() > 1):
                axes.setdefault(size, []).append((index, axis))
    options = {
        key: [each for each in options_in(value) if type(each) is int]
        for key, value in arguments.values.items()
        if name_of(call, key) not in AXIS_OPTIONS or (type(value) is int and value > _MOST_AXES)
    }
    return [
        Group(
            size, tuple(each), tuple(k for k, ints in options.items() if size > 1 and size in ints)
        )
        for size, each in axes.items()
    ]


def with_size(arguments: Arguments | None, group: Group, size: int) -> Arguments | None:
    if arguments is None:
        return None
    first, first_axis = group.axes[0]
    old, tensors = arguments.tensors[first].shape[first_axis], {}
    for index, tensor in arguments.tensors.items():
        axes = [axis for owner, axis in group.axes if owner == index]
        if tensor.layout != torch.strided:
            return None
        if (resized := structure.resized(tensor, axes, old, size)) is None:
            return None
        tensors[index] = resized

    def in_step(value: int) -> int:
        return size if type(value) is int and value == old else value

    options = {key: replace_leaves(arguments.values[key], int, in_step) for key in group.options}
    return arguments.with_tensors(tensors).with_values(options)


def sizes_near(size: int, elements: int, blocks: Sequence[int] = ()) -> list[int]:
    """The most telling first. `elements` is the size of the whole call."""
    power = 1 << max(size - 1, 1).bit_length()
    beyond = [each for each in (*_PAST_BLOCKS, *(block + 1 for block in blocks)) if each > size]
    sizes = [size - 1, size + 1, 1, 2 * size, 7, power, power + 1, 3, *beyond]
    most = max(2 * size, size * _LARGEST // max(elements, 1))
    return [each for each in dict.fromkeys(sizes) if 0 < each <= most and each != size]


def series(trials: Trials, *, is_brief: bool) -> Iterator[Iterator[OfSize]]:
    """For each size, the variants that keep its axes equal, and those that part them."""
    call, arguments, accepts = trials.call, trials.real, trials.accepts
    groups, blocks = groups_of(call, arguments), _blocks_of(trials)
    for group in groups:
        together = _together(call, arguments, group, accepts, blocks)
        telling = (1, group.size + 1, _PAST_BLOCKS[0])
        yield (each for each in together if each.size in telling) if is_brief else together
        if group.size > 1:
            yield _apart(call, arguments, group, accepts)
    yield _made_equal(call, arguments, groups)


def _blocks_of(trials: Trials) -> list[int]:
    """The options, and the constants of the code that ran, which may be the size of a block."""
    numbers = (*options.options_of(trials).values(), *trials.coverage.constants())
    return sorted({each for each in numbers if type(each) is int and each >= max(_PAST_BLOCKS)})


def _together(
    call: Call, arguments: Arguments, group: Group, accepts: Accepts, blocks: Sequence[int]
) -> Iterator[OfSize]:
    # An option may equal the size by chance.
    for each in dict.fromkeys([group, dataclasses.replace(group, options=())]):
        if _is_free(call, arguments, each, accepts):
            yield from _of_group(call, arguments, each, sizes_near(group.size, call.size, blocks))
            return


def _is_free(call: Call, arguments: Arguments, group: Group, accepts: Accepts) -> bool:
    variants = _of_group(call, arguments, group, sizes_near(group.size, call.size))
    return any(accepts(each.arguments) for each in variants)


def _apart(call: Call, arguments: Arguments, whole: Group, accepts: Accepts) -> Iterator[OfSize]:
    """Forward shows that axes are independent by taking either of them as the longer."""
    sizes = [whole.size + 1, whole.size - 1] if whole.size > 2 else [3, 5]
    subsets = itertools.chain.from_iterable(
        itertools.combinations(whole.axes, count) for count in range(1, len(whole.axes))
    )
    taken: set[tuple[int, int]] = set()
    for axes in itertools.islice(subsets, _MOST_SPLITS):
        if not taken.isdisjoint(axes):
            continue
        parts = dict.fromkeys(Group(whole.size, axes, each) for each in (whole.options, ()))
        rest = Group(whole.size, tuple(each for each in whole.axes if each not in axes))
        free = [
            part
            for part in parts
            if accepts(with_size(arguments, part, sizes[0]))
            and accepts(with_size(arguments, *((part, sizes[1]) if whole.size > 2 else (rest, 3))))
        ]
        if len(free) != 1:
            continue
        taken.update(axes)
        if _is_free(call, arguments, whole, accepts):
            for variant in _of_group(call, arguments, free[0], sizes):
                change = f"{variant.change}, no longer equal to {_named(call, rest)}"
                yield dataclasses.replace(variant, change=change, whole=whole)
        else:
            yield from _of_group(call, arguments, free[0], sizes_near(whole.size, call.size))


def _made_equal(call: Call, arguments: Arguments, groups: list[Group]) -> Iterator[OfSize]:
    """Code that finds an axis by its length goes wrong when two are alike."""
    ordered = sorted((each for each in groups if each.size > 1), key=lambda group: group.size)
    for smaller, larger in itertools.combinations(ordered, 2):
        for variant in _of_group(call, arguments, larger, [smaller.size]):
            change = f"{variant.change}, equal to {_named(call, smaller)}"
            yield dataclasses.replace(variant, change=change)


def _of_group(call: Call, arguments: Arguments, group: Group, sizes: list[int]) -> Iterator[OfSize]:
    together = max(collections.Counter(index for index, _ in group.axes).values())
    for size in sizes:
        growth = size / group.size
        if growth > 2 and call.size * growth**together > _LARGEST_TOGETHER:
            continue
        if (variant := of_size(call, arguments, group, size)) is not None:
            yield variant


def of_size(call: Call, arguments: Arguments, group: Group, size: int) -> OfSize | None:
    if (changed := with_size(arguments, group, size)) is None:
        return None
    change = f"{_named(call, group)} at size {size} instead of {group.size}"
    return OfSize(changed, change, group, size)


def _named(call: Call, group: Group) -> str:
    index, axis = group.axes[0]
    return f"axis {axis} of `{call.input_name(index)}`"
