"""Does backward return the same gradient each time? If not, no difference can be taken."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.runtime.codes import stale_state
from gradlint.runtime.evidence import Evidence, Fault, declared, failed, held, undecided
from gradlint.runtime.numerics.formula import check_formula
from gradlint.runtime.numerics.judgement import Agreement
from gradlint.runtime.replay.replay import Replay
from gradlint.runtime.verify.checks.context import Check, CheckContext

_RANDOM = "its backward is random; if it is an estimator, declare `# gradlint: surrogate`"


def _run(context: CheckContext) -> Iterator[Evidence]:
    probe, run = context.probe, context.replay.run()
    context.call.random.advance()
    if probe.difference(run.vjp(probe.fresh()), probe.baseline) is None:
        yield held()
    elif _is_right_with_the_draws_of_forward(context.replay):
        yield failed(
            Fault(
                stale_state.RULE,
                "backward draws other random numbers than forward did; with forward's it is right",
                help="save the mask or noise in forward, or save the generator's state and "
                "restore it inside `torch.random.fork_rng()`",
            )
        )
    elif context.intent.surrogate:
        yield declared("a declared surrogate")
    else:
        yield undecided(_RANDOM, is_final=True)


def _is_right_with_the_draws_of_forward(replay: Replay) -> bool:
    rewound = replay.at({})
    rewound.rewinds_random = True
    results = {judgement.result for judgement in check_formula(rewound, thorough=True)}
    return results - {Agreement.BOTH_ZERO} == {Agreement.AGREES}


CHECK = Check(
    "repeatability", _run, lambda context: context.call.callee.is_custom, is_premise=True, order=30
)
