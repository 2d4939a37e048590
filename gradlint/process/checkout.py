"""Under `compare --since`, makes the reference import the old revision of the project's modules.

An editable install, or `PYTHONPATH`, would otherwise hand it the work tree's, and the two programs
would be one. Every Python process of such a run imports this at start-up.
"""

from __future__ import annotations

import importlib.util
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType


class _Finder:
    def __init__(self, work_tree: str, checkout: str) -> None:
        self._work_tree, self._checkout = os.path.join(work_tree, ""), os.path.join(checkout, "")

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is None or not spec.has_location or name.partition(".")[0] == "gradlint":
            return spec
        origin = os.path.realpath(spec.origin or "")
        old = self._checkout + origin.removeprefix(self._work_tree)
        # What git does not track, such as a virtual environment, is only linked into the checkout.
        if (
            origin.startswith(self._work_tree)
            and os.path.isfile(old)
            and os.path.realpath(old) == old
        ):
            return importlib.util.spec_from_file_location(name, old)
        return spec


def import_from(work_tree: str, checkout: str) -> None:
    sys.meta_path.insert(0, _Finder(work_tree, checkout))
