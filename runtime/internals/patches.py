"""Changes to other modules, remembered so that they can all be undone."""

from __future__ import annotations

import contextlib
from typing import Any


class Patches(contextlib.ExitStack):
    def set(self, owner: Any, name: str, value: object) -> None:
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, value)
