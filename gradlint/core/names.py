"""Names in messages: a short list of them, and the nearest to a misspelt one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

_SHOWN = 3


def listed(names: Sequence[str]) -> str:
    rest = len(names) - _SHOWN
    return ", ".join(names[:_SHOWN]) + (f" and {rest} more" if rest > 0 else "")


def quoted(names: Sequence[str]) -> str:
    return listed([f"`{name}`" for name in names])


def did_you_mean(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    import difflib

    spellings = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(word.lower(), spellings, n=1, cutoff=cutoff)
    return f"; did you mean `{spellings[nearest[0]]}`?" if nearest else ""
