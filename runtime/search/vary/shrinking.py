"""Makes failing arguments as small as they can be while they fail in the same way."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from gradlint.runtime.replay.arguments import Arguments
from gradlint.runtime.search.vary.sizes import with_size
from gradlint.runtime.search.vary.variant import Group

_SMALL = (2, 3, 4, 5, 8, 9, 17, 33, 65, 129)


def shrunk(
    arguments: Arguments,
    groups: Iterable[Group],
    still_fails: Callable[[Arguments, Group, int], bool],
) -> Arguments:
    """The longest axes first, each to the first of a few small sizes that will do."""
    for group in sorted(groups, key=lambda group: -group.size):
        index, axis = group.axes[0]
        for size in _SMALL:
            if size >= arguments.tensors[index].shape[axis]:
                break
            smaller = with_size(arguments, group, size)
            if smaller is not None and still_fails(smaller, group, size):
                arguments = smaller
                break
    return arguments
