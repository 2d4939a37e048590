"""Says what a constant ratio is made of: a number, a tensor's size, or an option."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from gradlint.static.derive.measure import measure
from gradlint.static.derive.problem import Problem
from gradlint.static.derive.tensor import Misfit
from gradlint.static.derive.trials import SamplePoint

SIZE = "N"


@dataclass(frozen=True)
class Factor:
    """`number` times each name to its power. The name "N" is a tensor's size."""

    number: float
    powers: tuple[tuple[str, float], ...] = ()
    unrounded: float = field(default=0.0, compare=False)
    """The inverse of a rounded seventh would be 6.9999."""

    def __str__(self) -> str:
        def product(sign: int) -> list[str]:
            chosen = [(name, power * sign) for name, power in self.powers if power * sign > 0]
            return [name if power == 1 else f"{name}**{power:g}" for name, power in chosen]

        above = product(1)
        if abs(self.number) != 1 or not above:
            above.insert(0, f"{abs(self.number):g}")
        return "-" * (self.number < 0) + "/".join(["*".join(above), *product(-1)])

    def inverse(self) -> Factor:
        number = 1 / (self.unrounded or self.number)
        return Factor(_rounded(number), tuple((n, -power) for n, power in self.powers), number)

    @property
    def legend(self) -> str:
        """Ends a sentence that names the factor."""
        return f", where {SIZE} is a count of elements" if SIZE in dict(self.powers) else ""


def explain(problem: Problem, trial: SamplePoint, ratio: float) -> Factor | None:
    """Vary the size and each option in turn. None if the ratio is no product of their powers."""
    larger = 4 if trial.size == 3 else trial.size + 2
    variations = [(SIZE, float(trial.size), float(larger), replace(trial, size=larger))]
    for index, (option, value) in enumerate(zip(problem.options, trial.options, strict=True)):
        other = value + 2 if type(value) is int else value * 0.9
        other = 3 - value if option in problem.counts else other
        options = (*trial.options[:index], other, *trial.options[index + 1 :])
        variations.append((problem.names[option], value, other, replace(trial, options=options)))
    number, powers = ratio, []
    for name, value, other, varied in variations if ratio else ():
        try:
            changed = measure(problem, varied).factor
        except Misfit:
            continue
        if changed is None or changed / ratio <= 0:
            return None
        exact = math.log(changed / ratio) / math.log(other / value)
        power = round(exact * 2) / 2
        if abs(exact - power) > 1e-2:
            return None
        number /= value**power
        if power:
            # Whether a mean covers one dimension or several depends on ranks that are not known.
            is_count = name == SIZE and power.is_integer()
            powers.append((name, math.copysign(1, power) if is_count else power))
    return Factor(_rounded(number), tuple(powers), number)


def _rounded(number: float) -> float:
    return float(f"{number:.5g}")
