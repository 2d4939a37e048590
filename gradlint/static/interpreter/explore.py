"""Builds the model of a Function by running it once for each path that is explored.

A path is chosen by a policy: take every branch, or skip every branch, with at most one condition
flipped. That meets each condition both ways, in a number of runs that grows only linearly.
"""

from __future__ import annotations

import ast
import contextlib
from dataclasses import dataclass, replace
from typing import Any

import libcst as cst

from gradlint.config.intent import Intent
from gradlint.core import conventions
from gradlint.static.derive.evaluate import Point
from gradlint.static.derive.tensor import Misfit, OutOfReach, Tensor, filled
from gradlint.static.events import Mark, Phase
from gradlint.static.interpreter import attributes, calls, functions, lengths
from gradlint.static.interpreter.decisions import Decisions, chosen_option, is_plausible
from gradlint.static.interpreter.machine import Machine, Raised, Unfollowable
from gradlint.static.model import FunctionModel
from gradlint.static.paths import ForwardParameter, Path, Returned
from gradlint.static.source.discover import FunctionDefinition
from gradlint.static.source.facts import number_in, own_attributes
from gradlint.static.source.module import Span, SyntaxSite
from gradlint.static.source.scope import Scope
from gradlint.static.terms import Term, TermTable, subterms
from gradlint.static.values import Frame, Items, Value

MAX_PATHS = 16
MAX_TOTAL_STEPS = 2400
"""No further path is started once a Function has cost this many steps."""
MAX_RERUN_STEPS = 20_000
"""For all the runs that write out the loops of one Function."""
MAX_STEPS_FOR_HELPERS = 800
"""Nor, after this many, one that differs only inside a helper."""


@dataclass
class _FoundMethod:
    span: Span
    node: cst.FunctionDef
    scope: Scope
    takes_class: bool

    @property
    def parameters(self) -> list[cst.Param]:
        return functions.positional(self.node)[self.takes_class :]

    @property
    def is_transparent(self) -> bool:
        return functions.is_transparent(self.node)

    @property
    def has_star(self) -> bool:
        return isinstance(self.node.params.star_arg, cst.Param)


def build_model(definition: FunctionDefinition, intent: Intent) -> FunctionModel:
    scopes = (definition.forward, definition.setup_context, definition.backward)
    methods = [_method(scope) for scope in scopes]
    readable = [each if each and each.is_transparent else None for each in methods]
    model = _model(definition, intent, *readable)
    if methods[-1] and None in (readable[i] for i, each in enumerate(methods) if each):
        model.undecorated = _model(definition, intent, *methods)
    return model


def _model(
    definition: FunctionDefinition,
    intent: Intent,
    forward: _FoundMethod | None = None,
    setup: _FoundMethod | None = None,
    backward: _FoundMethod | None = None,
) -> FunctionModel:
    model = FunctionModel(definition, intent)
    if forward is None or not definition.is_complete or (definition.setup_context and not setup):
        return model
    if not definition.is_split and not _takes_ctx(forward, backward):
        return model
    model.has_star_inputs = forward.has_star
    model.inputs = [_input(forward, p) for p in forward.parameters[not definition.is_split :]]

    _explore(model, forward, setup, backward)
    if backward and _never_runs_backward(model):
        model.paths, model.is_exhaustive = [], True
        _explore(model, forward, setup, None)
    if (jvp := _method(definition.jvp)) and jvp.is_transparent:
        model.forward_mode = replace(model, paths=[], is_exhaustive=True, is_forward_mode=True)
        _explore(model.forward_mode, forward, setup, jvp)
    return model


def _never_runs_backward(model: FunctionModel) -> bool:
    """Every output is marked as not differentiable, or that depends on the installation alone."""
    marking = set()
    for path in model.paths:
        marks = [mark for mark in path.all(Mark) if mark.method == "mark_non_differentiable"]
        marked = {value for mark in marks for value in mark.values or ()}
        if path.output_values and marked.issuperset(path.output_values):
            marking.add(path)
    if not marking:
        return False
    others = [path for path in model.paths if path.outputs and path not in marking]
    return all(_skips_by_installation(path, marking) for path in others)


def _skips_by_installation(path: Path, marking: set[Path]) -> bool:
    """The path fails a guard of the mark that no input has a part in, such as a version test."""
    marks = [mark for each in marking for mark in each.all(Mark)]
    guards = set(subterms(guard for mark in marks for guard in mark.guards))
    return all(term.op != "input" for term in guards) and any(
        path.decisions.get(condition, holds) != holds
        and all(term.op != "input" for term in subterms([condition]))
        for each in marking
        for condition, holds in each.decisions.items()
    )


def _explore(
    model: FunctionModel,
    forward: _FoundMethod,
    setup: _FoundMethod | None,
    backward: _FoundMethod | None,
) -> None:
    terms, steps = TermTable(), 0
    policies: list[tuple[int, bool, Term | None]] = [(-1, True, None), (-1, False, None)]
    explored: list[Decisions] = []
    model.rerun = _Reruns(model, terms, (forward, setup, backward))
    while policies:
        depth, take_branches, flipped = policies.pop(0)
        if flipped and any(run.would_repeat(take_branches, flipped) for run in explored):
            continue
        budget = MAX_STEPS_FOR_HELPERS if depth > 0 else MAX_TOTAL_STEPS
        if len(model.paths) >= MAX_PATHS or steps >= budget:
            model.is_exhaustive = False
            break
        m = Machine(terms, Decisions(terms, take_branches, flipped))
        with contextlib.suppress(Raised, Unfollowable, RecursionError):
            _PathRun(m, model).through(forward, setup, backward)
        steps += m.steps
        if all(run.made != m.decisions.made for run in explored):
            explored.append(m.decisions)
            _rate(m.path, m.decisions, model)
            model.paths.append(m.path)
        if not m.decisions.free:
            return
        if flipped is None:
            policies += [(depth, take_branches, term) for term, depth in m.decisions.free.items()]
            # The Function's own branches come before those of its helpers.
            policies.sort(key=lambda policy: policy[0])


class _Reruns:
    """Follows paths again at example inputs. The gradients of all inputs share these runs."""

    def __init__(
        self,
        model: FunctionModel,
        terms: TermTable,
        methods: tuple[_FoundMethod, _FoundMethod | None, _FoundMethod | None],
    ) -> None:
        self._model, self._terms, self._methods = model, terms, methods
        self._results: dict[tuple[object, ...], Path | Misfit] = {}
        self._steps = 0

    def __call__(self, path: Path, inputs: dict[Term, Any]) -> Path:
        key = (path, *inputs, repr(list(inputs.values())))
        if key not in self._results:
            self._results[key] = self._run(path, inputs)
        if isinstance(result := self._results[key], Misfit):
            raise result
        return result

    def _run(self, path: Path, inputs: dict[Term, Any]) -> Path | Misfit:
        if self._steps > MAX_RERUN_STEPS:
            raise OutOfReach("a loop, with too many shapes to try")
        m = Machine(self._terms, Decisions(self._terms, True, None))
        m.sample = Point(inputs)
        m.decisions.made |= path.decisions
        try:
            _PathRun(m, self._model).through(*self._methods)
        except (Raised, Misfit):
            return Misfit(*m.consulted)
        except Unfollowable as error:
            raise OutOfReach("code that cannot be followed") from error
        finally:
            self._steps += m.steps
        return m.path


def _rate(path: Path, decisions: Decisions, model: FunctionModel) -> None:
    path.is_plausible &= is_plausible(decisions)
    slot = chosen_option(decisions) if path.is_plausible else None
    if slot is not None and model.inputs[slot].name in conventions.MODE_OPTIONS:
        path.is_plausible, path.mode_option = False, model.inputs[slot].name


def _method(scope: Scope | None) -> _FoundMethod | None:
    if scope is None:
        return None
    assert isinstance(scope.node, ast.FunctionDef)
    span = scope.module.span(scope.node)
    node = cst.ensure_type(span.node, cst.FunctionDef)
    takes_class = "classmethod" in functions.decorators(node)
    return _FoundMethod(span, node, scope, takes_class)


def _takes_ctx(forward: _FoundMethod, backward: _FoundMethod | None) -> bool:
    """False for a base whose subclasses are to add `setup_context`, and for `forward(*args)`."""
    if not forward.parameters:
        return False
    name = forward.parameters[0].name.value
    twin = backward.parameters[0].name.value if backward and backward.parameters else None
    if name == twin or conventions.is_context(name):
        return True
    return "save_for_backward" in own_attributes(forward.scope, ast.Load)


def _input(forward: _FoundMethod, parameter: cst.Param) -> ForwardParameter:
    assert isinstance(forward.scope.node, ast.FunctionDef)
    name, signature = parameter.name.value, forward.scope.node.args
    listed = [*signature.posonlyargs, *signature.args]
    defaults = dict(
        zip((each.arg for each in listed[::-1]), signature.defaults[::-1], strict=False)
    )
    annotation = next((each.annotation for each in listed if each.arg == name), None)
    return ForwardParameter(
        name,
        SyntaxSite(forward.span, parameter),
        parameter.default is not None,
        number_in(defaults.get(name)),
        ast.unparse(annotation) if annotation else "",
    )


class _PathRun:
    def __init__(self, m: Machine, model: FunctionModel) -> None:
        self.m, self.model, self.definition = m, model, model.definition

    def through(
        self, forward: _FoundMethod, setup: _FoundMethod | None, backward: _FoundMethod | None
    ) -> None:
        m, path = self.m, self.m.path
        m.is_forward_mode = self.model.is_forward_mode
        # State on an instance, or an `apply` of its own, reaches ctx in ways that are not followed.
        if self.definition.defines("__init__"):
            m.escaped, m.ctx.saved = True, None
        path.inputs = [
            Value(m.terms.make("input", data=index), each.annotation.endswith("Tensor"))
            for index, each in enumerate(self.model.inputs)
        ]
        if m.sample:
            for value in path.inputs:
                value.is_tensor = isinstance(m.sample.values.get(value.term), Tensor)
        m.has_star_inputs = forward.has_star
        rest: Value | None = None
        if forward.has_star:
            rest = lengths.counted(m.open_sequence("*inputs", []), 0)
        leading = [] if self.definition.is_split else [m.ctx]
        path.outputs = self._call(forward, [*leading, *path.inputs], rest)
        if setup is not None:
            m.phase = Phase.SETUP
            inputs = m.open_sequence("inputs", path.inputs) if rest else m.sequence(path.inputs[:])
            inputs.surplus = len(path.inputs) if rest else None
            keyword_only = [m.unknown("keyword-only inputs")] * (len(setup.parameters) == 4)
            self._call(setup, [m.ctx, inputs, *keyword_only, path.outputs.value], None)
        if backward is not None and not self.definition.defines("boxed_grads_call"):
            m.phase = Phase.BACKWARD
            m.decisions.in_forward = set(m.decisions.made)
            if m.is_forward_mode:
                gradients, rest = self._tangents(), None
            else:
                gradients, rest = self._incoming(backward, path.outputs)
            self._sample_gradients(path.inputs if m.is_forward_mode else path.output_values)
            path.gradients = self._call(backward, [m.ctx, *gradients], rest)

    def _sample_gradients(self, primals: list[Value]) -> None:
        m = self.m
        for gradient, primal in zip(m.path.incoming, primals, strict=False):
            if m.sample and isinstance(example := m.example(primal.term), Tensor):
                m.sample.values[gradient.term] = filled(example.shape, 0.5)

    def _tangents(self) -> list[Value]:
        m = self.m
        m.path.incoming = [
            Value(m.terms.make("grad", data=index), is_tensor=True)
            for index in range(len(m.path.inputs))
        ]
        return list(m.path.incoming)

    def _incoming(
        self, backward: _FoundMethod, outputs: Returned
    ) -> tuple[list[Value], Value | None]:
        m, slots = self.m, outputs.slots
        named = max(len(backward.parameters) - 1, 0)
        required = sum(each.default is None for each in backward.parameters[1:])
        fits = slots is not None and required <= len(slots)
        fits = fits and (len(slots or ()) <= named or backward.has_star)
        count = len(slots or ()) if fits else named
        only_one = count == 1 and not backward.has_star and not isinstance(outputs.value, Items)
        for index in range(count):
            gradient = Value(m.terms.make("grad", data=index), is_tensor=True)
            m.path.incoming.append(gradient)
            if only_one or (fits and slots and slots[index].is_tensor):
                m.materialised.add(gradient)
        gradients = list(m.path.incoming)
        if fits or not backward.has_star:
            return gradients, None
        element = Value(m.terms.make("grad", data=count), is_tensor=True)
        m.path.incoming.append(element)
        m.path.has_star_incoming = True
        rest = m.open_sequence("*grads", [element])
        rest.element = element
        lengths.counted(rest, outputs.value.surplus, -count)
        return gradients, rest

    def _call(self, method: _FoundMethod, args: list[Value], rest: Value | None) -> Returned:
        m = self.m
        frame = Frame(method.span, calls.enclosing_scope(method.scope), method=method.scope)
        if method.takes_class:
            args = [attributes.named(m, self.definition.scope, "cls"), *args]
        keywords = {p.name.value: m.unknown(p) for p in method.node.params.kwonly_params}
        value = functions.enter(m, frame, method.node, args, keywords, rest)
        slots: list[Value] | None
        if isinstance(value, Items):
            slots = None if value.is_list else value.items
        else:
            slots = [value] if value.is_tensor or value.is_const or self._is_single(value) else None
        site = SyntaxSite(method.span, frame.returned_at) if frame.returned_at else None
        return Returned(
            value, m.term_of(value), site, slots, [m.term_of(slot) for slot in slots or ()]
        )

    def _is_single(self, value: Value) -> bool:
        """Forward's result is taken for one output unless unknown code made it."""
        if self.m.sample:
            return True
        return self.m.phase is Phase.FORWARD and value.born.op not in ("opaque", "attribute")
