"""One search for each route to a Function. They take turns, by the work that each has done."""

from __future__ import annotations

import time
from collections.abc import Iterator

from gradlint.runtime.search.invent.attempt import Attempt, Runner, Stage
from gradlint.runtime.search.invent.call_spec import CallSpec
from gradlint.runtime.search.invent.search import Search

_HEAD_START, _MOST_WORK = 150_000, 4_000_000
"""In the units of `Attempt.cost`. Callers get a head start, as their inputs are more trusted."""
_PROMISE = 4
"""How many more turns a search gets once it has entered the Function."""
_OBSTACLES = {
    Stage.RETURNED: "none of its outputs requires a gradient",
    Stage.IN_GRAPH: "its output was never finite",
    Stage.DIFFERENTIATED: "its gradient was never finite",
}


class Searches:
    def __init__(
        self, runner: Runner, through: Iterator[CallSpec], direct: CallSpec, deadline: float
    ) -> None:
        """`through` has the nearest callers first."""
        self._runner, self._through, self._deadline = runner, through, deadline
        self._direct = Search(runner, direct)
        self._all = [self._direct]
        self._open = {self._direct: 1}
        """With how much less each is worth than the first."""

    def attempts(self) -> Iterator[Attempt]:
        """The attempts that got a gradient out of the Function, and then the best of the rest."""
        work = 0
        while work < _MOST_WORK and time.thread_time() < self._deadline:
            # Each further caller may need an import, so it waits until the nearer ones have failed.
            is_due = work >= (len(self._all) - 1) * _HEAD_START // 8
            is_idle = all(each is self._direct and each.is_done for each in self._open)
            if (is_due or is_idle) and (spec := next(self._through, None)):
                self._all.append(search := Search(self._runner, spec))
                self._open[search] = len(self._all) - 1
            busy = [each for each in self._open if not each.is_done]
            may_be_direct = work >= _HEAD_START or not busy
            done = [e for e in self._open if e.is_done and (e is not self._direct or may_be_direct)]
            if done:
                del self._open[done[-1]]
                yield done[-1].best
            elif busy:
                search = min(busy, key=self._debt)
                work -= search.cost
                search.step()
                work += search.cost
            else:
                return
        rest = [each.best for each in reversed(self._open)]
        yield from (each for each in rest if each.stage is Stage.ALIVE)
        yield from (each for each in rest if each.stage is Stage.FINITE_GRADIENT)
        yield from (each for each in rest if each.is_broken)

    def _debt(self, search: Search) -> float:
        has_entered = search.best.stage >= Stage.ENTERED
        return search.cost * self._open[search] / (_PROMISE if has_entered else 1)

    def skip_reason(self) -> str:
        """Why no call got a gradient out of the Function."""
        best = max((each.best for each in self._all), key=lambda each: each.stage)
        if not best.error:
            return _OBSTACLES.get(best.stage, "no call that was tried put it in a graph")
        phase = "backward" if best.stage >= Stage.FINITE else "forward"
        return f"{phase} raised on all the inputs that were tried: {best.error}"
