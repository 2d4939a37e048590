"""The values that are worth trying for a parameter, the likeliest first."""

from __future__ import annotations

import dataclasses
import enum
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from gradlint.runtime.search.invent.values import (
    OMITTED,
    STAND_IN,
    ArgumentSpec,
    Array,
    Code,
    Imported,
    Instance,
    Value,
)
from gradlint.runtime.source.usage import ArgumentRole, Usage, Usages, axes_of

_DEEPEST = 2
"""How far objects are built within objects."""
_EMPTY = inspect.Parameter.empty


def _codes(text: str) -> tuple[Code, ...]:
    return tuple(map(Code, text.split(" | ")))


def _layer(template: str, *, is_opaque: bool = False) -> Code:
    return Code(template.replace("@", "StandIn(){to}"), STAND_IN, is_opaque)


_VECTOR = ("n",)
_BY_ROLE: dict[ArgumentRole, tuple[Value, ...]] = {
    ArgumentRole.TENSOR: (Array(),),
    ArgumentRole.INDEX: (
        Array(_VECTOR, "indices"),
        Array(contents="indices"),
        Array(_VECTOR, "lengths"),
    ),
    ArgumentRole.MASK: (Array(contents="a mask"), Array(contents="all true")),
    ArgumentRole.TENSORS: (Array(count=2), Array(count=1), Array(count=3)),
    ArgumentRole.MODULE: (
        _layer("@"),
        Code("StandIn(outputs=2){to}", STAND_IN),
        *_codes("torch.nn.Linear({n}, {n}){to} | torch.nn.Conv2d({n}, {n}, 3, padding=1){to}"),
    ),
    ArgumentRole.MODULES: (
        _layer("torch.nn.ModuleList([@, @])"),
        _layer("[torch.nn.ModuleList([@, @])]"),
    ),
    ArgumentRole.CALLABLE: (_layer("@", is_opaque=True), Code("torch.sum", is_opaque=True)),
    ArgumentRole.SIZE: _codes("{n} | 2 | 3 | 1 | {half} | 8 | 0"),
    ArgumentRole.AXIS: _codes("-1 | 1 | 0"),
    ArgumentRole.SHAPE: _codes("({n}, {n}) | ({n},) | (2, 2) | ({n}, {n}, {n}) | ({half}, {half})"),
    ArgumentRole.NUMBER: _codes("0.7 | 1.5 | 0.25 | 2 | 10.0 | 1e-6"),
    ArgumentRole.FLAG: _codes("False | True"),
    ArgumentRole.TEXT: _codes("'mean' | 'none'"),
    ArgumentRole.MAPPING: _codes("{}"),
    ArgumentRole.DTYPE: _codes("{dtype}"),
    ArgumentRole.DEVICE: _codes("{device}"),
    ArgumentRole.NOTHING: _codes("None"),
}
_BY_ANNOTATION = (
    (r"(?i)^(list|tuple|sequence|iterable)\W+(torch\.)?Tensor", ArgumentRole.TENSORS),
    (r"(?i)^(list|tuple|sequence|iterable)\W.*Module|ModuleList", ArgumentRole.MODULES),
    (r"(?i)^(list|tuple|sequence)\W+int|\bSize\b|_size_\d_t", ArgumentRole.SHAPE),
    (r"^Callable", ArgumentRole.CALLABLE),
    (r"(?i)^(dict|mapping)", ArgumentRole.MAPPING),
    (r"^Bool(Tensor|\[)", ArgumentRole.MASK),
    (r"^(Long|Int)(Tensor|\[)", ArgumentRole.INDEX),
    (r"Tensor|Parameter", ArgumentRole.TENSOR),
    (r"\bModule\b", ArgumentRole.MODULE),
    (r"\bbool\b", ArgumentRole.FLAG),
    (r"\b(float|Scalar|number)\b", ArgumentRole.NUMBER),
    (r"\b(Sym)?[iI]nt\b", ArgumentRole.SIZE),
    (r"\bstr\b", ArgumentRole.TEXT),
    (r"\bdtype\b", ArgumentRole.DTYPE),
    (r"\bdevice\b", ArgumentRole.DEVICE),
)
# What the field's usual names mean. Each pattern matches a whole word of a name.
_BY_NAME: tuple[tuple[str, ArgumentRole, tuple[Value, ...]], ...] = (
    ("^(is|use|has|return|do|keep)_.*|inplace|training|causal|keepdims?", ArgumentRole.FLAG, ()),
    (r"eps\w*|[ar]?tol\w*", ArgumentRole.NUMBER, _codes("1e-6")),
    (r"(n_?|max_?)?iters?|iterations|steps", ArgumentRole.SIZE, _codes("50")),
    ("n?bits?|bitwidth", ArgumentRole.SIZE, _codes("4 | 8")),
    ("kernel_size|k|order|degree", ArgumentRole.SIZE, _codes("3 | 2")),
    ("strides?|dilation|groups|padding|pad", ArgumentRole.SIZE, _codes("1")),
    ("heads?|depth|(n|num)_layers", ArgumentRole.SIZE, _codes("2")),
    (
        "^(n|num|d)_.*|size|channels|features|width|height|classes|rank|length",
        ArgumentRole.SIZE,
        (),
    ),
    ("dims?|axis", ArgumentRole.AXIS, ()),
    ("shape|sizes", ArgumentRole.SHAPE, ()),
    ("dtype", ArgumentRole.DTYPE, ()),
    ("device", ArgumentRole.DEVICE, ()),
    ("kwargs|options|opts", ArgumentRole.MAPPING, ()),
    ("group|generator|stream", ArgumentRole.NOTHING, ()),
    ("mode|method|reduction|type", ArgumentRole.TEXT, ()),
    ("mask", ArgumentRole.MASK, ()),
    ("cu_seqlens", ArgumentRole.INDEX, (Array((2,), "bounds", is_int32=True),)),
    (r"offsets|\w*ptr", ArgumentRole.INDEX, (Array(("n+1",), "offsets"),)),
    (r"lens?|lengths|\w*lens", ArgumentRole.INDEX, (Array(_VECTOR, "lengths"),)),
    ("edge_index|edges", ArgumentRole.INDEX, (Array((2, "n"), "indices"),)),
    ("perm|permutation", ArgumentRole.INDEX, (Array(_VECTOR, "distinct indices"),)),
    ("index|indices|idxs?|inds?|ids|labels?|targets?|rows?|cols?", ArgumentRole.INDEX, ()),
    (r"min|low\w*|lo|lb", ArgumentRole.NUMBER, _codes("-0.6")),
    (r"max|high|upper|hi|ub", ArgumentRole.NUMBER, _codes("0.8")),
    ("dropout|prob|momentum", ArgumentRole.NUMBER, _codes("0.25")),
    (
        r"alpha|lambd\w*|lam|scale|temp\w*|tau|thresh\w*|factor|slope|coef\w*|dt",
        ArgumentRole.NUMBER,
        (),
    ),
    ("blocks|layers|modules", ArgumentRole.MODULES, ()),
    ("module|model|net|network|layer|block", ArgumentRole.MODULE, ()),
    ("fn|func|function|f|g", ArgumentRole.CALLABLE, ()),
    ("bias|gamma|beta|gain", ArgumentRole.TENSOR, (Array(_VECTOR),)),
    ("weight", ArgumentRole.TENSOR, (Array(_VECTOR), Array())),
    (r"x|y|inp\w*|tensor|logits", ArgumentRole.TENSOR, ()),
)
_ARRAYS = (ArgumentRole.TENSOR, ArgumentRole.INDEX, ArgumentRole.MASK)
_FALLBACKS = (
    ArgumentRole.TENSOR,
    ArgumentRole.NUMBER,
    ArgumentRole.SIZE,
    ArgumentRole.NOTHING,
    ArgumentRole.MODULE,
    ArgumentRole.FLAG,
    ArgumentRole.SHAPE,
)


class Chooser:
    """Makes the holes of a signature."""

    def __init__(
        self, usages: Usages, namespace: Mapping[str, Any], usages_of: Callable[[type], Usages]
    ) -> None:
        """`namespace` is where annotations are looked up."""
        self._usages, self._namespace, self._usages_of = usages, namespace, usages_of

    def holes(
        self, parameters: list[inspect.Parameter], depth: int = 0
    ) -> tuple[ArgumentSpec, ...]:
        """At a `depth` above 0 they are a constructor's, which seldom takes tensors."""
        holes = []
        for parameter in parameters:
            if parameter.kind is not parameter.VAR_KEYWORD:
                usage = self._usages.of(parameter.name)
                choices = tuple(dict.fromkeys(self._choices(parameter, usage, depth)))
                holes.append(ArgumentSpec(parameter, choices, frozenset(usage.aliases)))
        return tuple(holes)

    def instance(self, cls: type, depth: int = 1) -> Instance:
        namespace = vars(inspect.getmodule(cls))
        inner = Chooser(
            self._usages if depth == 1 else self._usages_of(cls), namespace, self._usages_of
        )
        return Instance(imported(cls), inner.holes(_constructor_parameters(cls), depth))

    def _choices(self, parameter: inspect.Parameter, usage: Usage, depth: int) -> Iterator[Value]:
        if parameter.kind is parameter.VAR_POSITIONAL:
            starred = (
                (*_BY_ROLE[ArgumentRole.MODULES][:1], OMITTED)
                if depth
                else (Array(count=1), OMITTED)
            )
            yield from (*starred, Array(count=2), Array(count=3))
            return
        default, annotation = parameter.default, _annotation_text(parameter)
        if default is not _EMPTY:
            yield OMITTED
        yield from self._declared(annotation, depth)
        stated = [role for pattern, role in _BY_ANNOTATION if re.search(pattern, annotation)][:1]
        stated = stated or _roles_of_value(default)
        named, usual = _by_name(parameter.name)
        roles = _roles(stated, named, usage, is_constructor=depth > 0)
        if roles[0] not in (*_ARRAYS, ArgumentRole.MODULE, ArgumentRole.CALLABLE):
            # 0 and 1 hide a forgotten term or factor.
            is_plain = roles[0] is not ArgumentRole.NUMBER
            yield from (
                Code(repr(each)) for each in usage.defaults if is_plain or each not in (0, 1)
            )
            yield from (Code(repr(each)) for each in usage.literals if is_plain)
        shapes = [*map(axes_of, map(str.split, re.findall(r"Tensor, *\W([^'\"]+)", annotation)))]
        for role in roles:
            for value in (*(usual if role in named else ()), *_BY_ROLE[role]):
                for axes in [*shapes, *usage.shapes] if isinstance(value, Array) else ():
                    yield dataclasses.replace(value, axes=axes)  # type: ignore[arg-type]
                yield value
        yield from (Code(repr(each)) for each in usage.literals)

    def _declared(self, annotation: str, depth: int) -> Iterator[Value]:
        """The members of the `Literal`s and enums that it names, and objects of other classes."""
        for listed in re.findall(r"Literal\[(.*?)\]", annotation):
            yield from (Code(each.strip()) for each in listed.split(","))
        for word in re.findall(r"[A-Z]\w+", annotation):
            cls = self._namespace.get(word)
            if not isinstance(cls, type) or issubclass(cls, torch.Tensor):
                continue
            if issubclass(cls, enum.Enum):
                yield from (Code(f"{cls.__name__}.{each.name}", imported(cls)) for each in cls)
            elif depth < _DEEPEST and _package_of(cls.__module__) == _package_of(
                self._namespace["__name__"]
            ):
                family = [each for each in (cls, *cls.__subclasses__()) if can_be_built(each)]
                yield from (self.instance(each, max(depth, 1) + 1) for each in family[:4])


def imported(cls: type) -> Imported:
    return Imported(cls.__module__, cls.__name__, cls)


def can_be_built(cls: type) -> bool:
    is_named = getattr(inspect.getmodule(cls), cls.__name__, None) is cls
    return is_named and not inspect.isabstract(cls)


def parameters_of(function: Any) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return []


def _constructor_parameters(cls: type) -> list[inspect.Parameter]:
    """With those of its bases, as far as it passes `*args` and `**kwargs` on to them."""
    found: dict[str, inspect.Parameter] = {}
    for base in cls.__mro__:
        if base in (torch.nn.Module, object) or "__init__" not in vars(base):
            continue
        own = parameters_of(vars(base)["__init__"])[1:]
        found = {name: each for name, each in found.items() if each.kind != each.VAR_POSITIONAL}
        for each in own:
            is_inherited = base is not cls and bool(found) and each.kind < each.VAR_POSITIONAL
            found.setdefault(
                each.name, each.replace(kind=each.KEYWORD_ONLY) if is_inherited else each
            )
        if not any(each.kind is each.VAR_KEYWORD for each in own):
            break
    return list(found.values()) or parameters_of(cls) * (not issubclass(cls, torch.nn.Module))


def _package_of(module: str) -> str:
    return module.partition(".")[0]


def _annotation_text(parameter: inspect.Parameter) -> str:
    annotation = parameter.annotation
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    text = re.sub(
        r"\b(typing|collections\.abc|jaxtyping)\.", "", "" if annotation is _EMPTY else text
    )
    return re.sub(r"^(Optional|Union)\[|^None \| ", "", text)


def _roles_of_value(default: object) -> list[ArgumentRole]:
    roles = {
        bool: ArgumentRole.FLAG,
        int: ArgumentRole.SIZE,
        float: ArgumentRole.NUMBER,
        str: ArgumentRole.TEXT,
        tuple: ArgumentRole.SHAPE,
    }
    return [role for kind, role in roles.items() if type(default) is kind]


def _by_name(name: str) -> tuple[list[ArgumentRole], tuple[Value, ...]]:
    for pattern, role, usual in _BY_NAME:
        if re.search(rf"(?i)(^|_)({pattern})\d*($|_)", name):
            return [role], usual
    return [], ()


def _roles(
    stated: list[ArgumentRole], named: list[ArgumentRole], usage: Usage, *, is_constructor: bool
) -> list[ArgumentRole]:
    """What is stated outweighs what the code does, which outweighs the name."""
    used = [role for role, _ in usage.roles.most_common()]
    if ArgumentRole.MODULE in used or (is_constructor and ArgumentRole.CALLABLE in used + named):
        used.insert(0, ArgumentRole.MODULE)
    if is_constructor and named == [ArgumentRole.AXIS] and ArgumentRole.AXIS not in used:
        named = [ArgumentRole.SIZE, *named]
    # A name or a use may say which kind of tensor or integer it is.
    kinds = {
        ArgumentRole.TENSOR: _ARRAYS,
        ArgumentRole.SIZE: (ArgumentRole.AXIS,),
        ArgumentRole.FLAG: tuple(ArgumentRole),
    }
    first = stated or used[:1]
    finer = [role for role in (*named, *used) if first and role in kinds.get(first[0], ())]
    if stated:
        is_exact = stated[0] in (ArgumentRole.FLAG, ArgumentRole.TEXT)
        return stated if is_exact else list(dict.fromkeys([*finer[:1], *stated, *finer]))
    otherwise = [ArgumentRole.SIZE] * is_constructor
    return list(dict.fromkeys([*finer[:1], *used, *named, *otherwise, *_FALLBACKS]))
