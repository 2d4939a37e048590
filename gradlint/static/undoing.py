"""Which in-place writes a later one takes back."""

from __future__ import annotations

from gradlint.static.events import Write
from gradlint.static.terms import Term
from gradlint.static.values import Value

_PAIRS = {"add": "sub", "mul": "div", "exp": "log", "neg": "neg", "reciprocal": "reciprocal"}
_INVERSES = _PAIRS | {second: first for first, second in _PAIRS.items()}


def lasting(writes: list[Write]) -> list[Write]:
    """The writes whose effect is still there after the last of them."""
    standing: dict[Value, list[Write]] = {}
    for write in writes:
        earlier = standing.setdefault(write.target.base, [])
        last = earlier[-1] if earlier else None
        if last and _restores(write):
            earlier.clear()
        elif last and last.target.born.plain is write.target.born.plain and _cancel(last, write):
            earlier.pop()
        else:
            earlier.append(write)
    return [w for w in writes if any(w is each for each in standing[w.target.base])]


def _restores(write: Write) -> bool:
    """Whether a write copies back a clone of what the tensor first held."""
    if write.how != "copy_" or write.target is not write.target.base or not write.content.args:
        return False
    source = write.content.args[0].plain
    while source.op == "same":
        source = source.args[0]
    return source is write.target.born


def _cancel(first: Write, second: Write) -> bool:
    (done, where), (undone, there) = _step(first.content.plain), _step(second.content.plain)
    if where is not there:
        return False
    if _INVERSES.get(done.op) == undone.op:
        return done.args[1:] == undone.args[1:]
    if done.op != undone.op or len(done.args) != 2 or len(undone.args) != 2:
        return False
    one, other = done.args[1], undone.args[1]
    if all(each.op == "const" and type(each.data) in (int, float) for each in (one, other)):
        is_opposite, is_reciprocal = one.data == -other.data, one.data * other.data == 1
    else:
        orders = ((one, other), (other, one))
        is_opposite = any(a.op == "neg" and a.args == (b,) for a, b in orders)
        is_reciprocal = any(
            a.op == "div" and a.args[0].op == "const" and (a.args[0].data, a.args[-1]) == (1, b)
            for a, b in orders
        )
    return is_opposite if done.op in ("add", "sub") else done.op in ("mul", "div") and is_reciprocal


def _step(content: Term) -> tuple[Term, Term | None]:
    """The operation, and the index if it is `x[index] += ...`."""
    if content.op == "assign":
        _, where, new = content.args
        if new.args and new.args[0].op == "index" and new.args[0].args[1] is where:
            return new, where
    return content, None
