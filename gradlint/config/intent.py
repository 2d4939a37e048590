"""`# gradlint:` comments: what the author declares about a Function, and what they silence."""

from __future__ import annotations

import contextlib
import io
import math
import re
import tokenize
from dataclasses import dataclass, field

from gradlint.catalog import all_rules, selector_problem, selects
from gradlint.core.domains import SPELLING, Declared, declare
from gradlint.core.names import did_you_mean

_DIRECTIVE = re.compile(r"#\s*gradlint\s*:([^#]*)")
_ITEM = re.compile(r"\s*([\w-]+)\s*(?:\[([^\]]*)\]|=\s*([^\s,;]*))?\s*[,;]?")
_DOMAIN = rf"(?:{SPELLING})(?![\w-])"
_DOMAINS = re.compile(
    rf"\s*domain\s*\[([^\]]*)\]\s*=\s*"
    rf"((?:{_DOMAIN}|[\w-]+)(?:\s*\+\s*(?:{_DOMAIN}|[\w-]*)|\s*,\s*{_DOMAIN})*)\s*[,;]?"
)
_NOQA = re.compile(r"#\s*noqa\s*:\s*((?:[A-Z]+[0-9]+[\s,]*)+)", re.IGNORECASE)
_WORDS = ("ignore", "surrogate", "scale", "rtol", "no-replay", "domain")
_LAYOUT = (tokenize.NL, tokenize.INDENT, tokenize.DEDENT, tokenize.ENDMARKER)


@dataclass(frozen=True)
class Intent:
    surrogate: bool = False
    scale: float | None = None
    rtol: float | None = None
    no_replay: bool = False
    ignore: tuple[str, ...] = ()
    """Rule codes."""
    domains: Declared = ()
    """An input goes by its parameter's name, or by its position among the arguments, from "0"."""
    examples: tuple[str, ...] = ()
    """Functions that return arguments, as `package.module:name` or `/absolute/file.py:name`."""

    def merged(self, other: Intent) -> Intent:
        """Both declarations together; where they disagree, `other` wins."""
        return Intent(
            surrogate=self.surrogate or other.surrogate,
            scale=self.scale if other.scale is None else other.scale,
            rtol=self.rtol if other.rtol is None else other.rtol,
            no_replay=self.no_replay or other.no_replay,
            ignore=tuple(dict.fromkeys(self.ignore + other.ignore)),
            domains=declare(self.domains + other.domains),
            examples=tuple(dict.fromkeys(self.examples + other.examples)),
        )


@dataclass
class Directive:
    """One comment addressed to gradlint."""

    line: int
    column: int
    end_column: int
    alone: bool
    intent: Intent = field(default_factory=Intent)
    problem: str | None = None
    selectors: tuple[str, ...] = ()
    """What its `ignore` lists, as written."""
    covers: range = range(0)
    """The lines on which its `ignore` applies."""
    used: set[str] = field(default_factory=set)
    """The codes that it has silenced."""


@dataclass
class _Block:
    is_class: bool
    indent: int
    header: range
    """The lines of the block's decorators and of its `class` or `def` statement."""
    end: int


class Comments:
    """The directives of one source file. Reads tokens only, so newer syntax does no harm."""

    def __init__(self, source: str) -> None:
        self.directives: list[Directive] = []
        self._definitions: list[_Block] = []
        if _DIRECTIVE.search(source) or re.search("noqa.*GL", source):
            # Broken source keeps the directives that come before the fault.
            with contextlib.suppress(tokenize.TokenError, SyntaxError):
                self._read(source)
                self._flag_stray_declarations()
            self._widen_to_bodies()

    def intent_at(self, line: int) -> Intent:
        """What is declared on the innermost class around `line`, and on a `def` at `line`."""
        classes = [d for d in self._definitions if d.is_class and d.header.start <= line <= d.end]
        functions = [d for d in self._definitions if not d.is_class and line in d.header]
        intent = Intent()
        for definition in classes[-1:] + functions:
            for directive in self.directives:
                if _belongs_to(directive, definition):
                    intent = intent.merged(directive.intent)
        return intent

    def ignores(self, code: str, line: int) -> bool:
        """Also notes the use on each directive that applies."""
        applying = [d for d in self.directives if code in d.intent.ignore and line in d.covers]
        for directive in applying:
            directive.used.add(code)
        return bool(applying)

    def _read(self, source: str) -> None:
        statement: list[tokenize.TokenInfo] = []
        inline: list[Directive] = []
        open_definitions: list[_Block] = []
        decorated_from: int | None = None
        for token in tokenize.generate_tokens(io.StringIO(source, newline=None).readline):
            if token.type == tokenize.COMMENT:
                if directive := _directive(token, alone=not statement):
                    self.directives.append(directive)
                    inline += [directive] if statement else []
            elif token.type == tokenize.NEWLINE and statement:
                (first, indent), last = statement[0].start, token.start[0]
                words = [part.string for part in statement[:2]]
                open_definitions = [d for d in open_definitions if d.indent < indent]
                if words[0] in ("class", "def") or words == ["async", "def"]:
                    header = range(decorated_from or first, last + 1)
                    open_definitions.append(_Block(words[0] == "class", indent, header, last))
                    self._definitions.append(open_definitions[-1])
                decorated_from = (decorated_from or first) if words[0] == "@" else None
                for definition in open_definitions:
                    definition.end = last
                for directive in inline:
                    directive.covers = range(first, last + 1)
                statement, inline = [], []
            elif token.type not in (*_LAYOUT, tokenize.NEWLINE):
                statement.append(token)

    def _flag_stray_declarations(self) -> None:
        for directive in self.directives:
            declares = directive.intent != Intent(ignore=directive.intent.ignore)
            if declares and not any(_belongs_to(directive, d) for d in self._definitions):
                directive.problem = "a declaration belongs on the Function's `class` line"

    def _widen_to_bodies(self) -> None:
        for directive in self.directives:
            if directive.alone:
                directive.covers = range(directive.line, directive.line + 2)
            for definition in self._definitions:
                if directive.line in definition.header or (
                    directive.alone and directive.line == definition.header.start - 1
                ):
                    directive.covers = range(definition.header.start, definition.end + 1)


def codes_for(selectors: list[str]) -> tuple[str, ...]:
    """Expand codes, prefixes and names. Raises ValueError for one that covers no rule."""
    for selector in selectors:
        if problem := selector_problem(selector):
            raise ValueError(problem)
    rules = all_rules().values()
    return tuple(rule.code for rule in rules if any(selects(each, rule) for each in selectors))


def _belongs_to(directive: Directive, definition: _Block) -> bool:
    header = definition.header
    if directive.line in header:
        return True
    opens_body = directive.line == header.stop and directive.column > definition.indent + 1
    return directive.alone and (opens_body or directive.line == header.start - 1)


def _directive(token: tokenize.TokenInfo, *, alone: bool) -> Directive | None:
    (line, start), end = token.start, token.end[1]
    own, noqa = _DIRECTIVE.search(token.string), _NOQA.search(token.string)
    codes = tuple(re.findall(r"\bGL[0-9]+", noqa[1])) if noqa else ()
    if not own and not codes:
        return None
    directive = Directive(line, start + 1, end + 1, alone, Intent(ignore=codes), selectors=codes)
    if own:
        for listed in re.findall(r"ignore\s*\[([^\]]*)\]", own[1]):
            directive.selectors += tuple(listed.replace(",", " ").split())
        try:
            directive.intent = directive.intent.merged(_parse(own[1]))
        except ValueError as problem:
            directive.problem = str(problem)
    return directive


def _parse(text: str) -> Intent:
    """Read `surrogate, rtol=1e-2`. What follows the last item is the author's own remark."""
    item = _ITEM.match(text)
    if item is None:
        raise ValueError(f"expected one of {', '.join(_WORDS)}")
    intent = Intent()
    while item is not None:
        if item[1] == "domain":
            item = _DOMAINS.match(text, item.start())
            if item is None or not (inputs := item[1].replace(",", " ").split()):
                raise ValueError("`domain` needs an input and a domain: `domain[A]=symmetric`")
            names = re.split("[+,]", item[2])
            intent = intent.merged(Intent(domains=declare((each, names) for each in inputs)))
        else:
            intent = intent.merged(_declared(item[1], item[2], item[3]))
        following = _ITEM.match(text, item.end())
        item = following if following and following[1] in _WORDS else None
    return intent


def _declared(word: str, codes: str | None, number: str | None) -> Intent:
    if word not in _WORDS:
        raise ValueError(f"unknown directive `{word}`{did_you_mean(word, _WORDS, cutoff=0)}")
    if word == "ignore":
        if not (selectors := (codes or "").replace(",", " ").split()):
            raise ValueError("`ignore` needs the codes to silence, as in `ignore[GL101]`")
        return Intent(ignore=codes_for(selectors))
    if word in ("surrogate", "no-replay"):
        if codes is not None or number is not None:
            raise ValueError(f"`{word}` takes no value")
        return Intent(surrogate=word == "surrogate", no_replay=word == "no-replay")
    try:
        value = float(number or "")
    except ValueError:
        value = math.nan
    if not math.isfinite(value) or (word == "rtol" and value <= 0):
        wanted = "a positive number" if word == "rtol" else "a number"
        raise ValueError(f"`{word}` needs {wanted}, as in `{word}=1e-2`")
    return Intent(scale=value) if word == "scale" else Intent(rtol=value)
