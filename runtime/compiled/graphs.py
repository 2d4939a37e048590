"""Runs a graph that dynamo captured op by op, each as if from the line that it came from."""

from __future__ import annotations

import ast
import contextlib
import copy
import functools
import re
from typing import Any

import torch
from torch import fx

from gradlint.runtime import internals
from gradlint.runtime.internals.trees import tensors_in
from gradlint.runtime.record.skip_reasons import ReplayRefused
from gradlint.runtime.sites import Line, Origin, Site, SiteFinder, line_of_source, origin_of
from gradlint.runtime.source.definitions import syntax_tree

APPLIES = "gradlint_applies"
"""In a node's `meta`: the Function's class, its arguments, and the names of its results' nodes."""


class NodeName(str):
    """Stands for a node's value among a Function's arguments."""


def copy_of(graph: fx.GraphModule) -> fx.GraphModule:
    """A compiler may rewrite the graph that it is given. The copy has no checkpoints."""
    copied = fx.GraphModule(graph, copy.deepcopy(graph.graph))
    for node in copied.graph.nodes:
        if internals.is_checkpoint_in_graph(node.target):
            body = node.args[0].target
            setattr(copied, body, copy_of(getattr(graph, body)))
            node.target, node.kwargs = _call_body, {}
    copied.recompile()
    return copied


def _call_body(body: fx.GraphModule, *args: Any) -> Any:
    """Uncompiled, dynamo's checkpoint would draw new random numbers when it recomputes."""
    return body(*args)


def functions_in(graph: fx.GraphModule) -> list[type]:
    nodes = [
        node
        for each in graph.modules()
        if isinstance(each, fx.GraphModule)
        for node in each.graph.nodes
    ]
    return [node.meta[APPLIES][0] for node in nodes if APPLIES in node.meta]


def run_eagerly(graph: fx.GraphModule, sites: SiteFinder, *args: Any) -> Any:
    with contextlib.ExitStack() as stack:
        return _Interpreter(graph, sites, sites.current(), stack).run(*args)


class _Interpreter(fx.Interpreter):
    def __init__(
        self, graph: fx.GraphModule, sites: SiteFinder, caller: Site, stack: contextlib.ExitStack
    ) -> None:
        super().__init__(graph, garbage_collect_values=False)
        self.extra_traceback = False
        self._sites, self._caller, self._stack = sites, caller, stack
        self._values: dict[str, Any] = {}
        self._applications: set[fx.Node] = set()

    def run_node(self, n: fx.Node) -> Any:
        if n.name not in self._values:
            with self._sites.pretending(_site_of(n, self._caller)):
                self._values[n.name] = self._value_of(n)
        return self._values[n.name]

    def _value_of(self, node: fx.Node) -> Any:
        if not self._applications.isdisjoint(node.all_input_nodes):
            return None  # What dynamo's stand-in for a Function returns besides its results.
        if APPLIES in node.meta:
            function, args, results = node.meta[APPLIES]
            given = fx.node.map_aggregate(
                args, lambda a: self._values[a] if isinstance(a, NodeName) else a
            )
            self._values.update(zip(results, tensors_in(function.apply(*given)), strict=True))
            self._applications.add(node)
            return None
        if internals.is_opaque_in_graph(node.target):
            raise ReplayRefused("it holds a transform, or a Function that cannot be called alone")
        if node.target is _call_body:
            (body, *args), _ = self.fetch_args_kwargs_from_env(node)
            return _Interpreter(body, self._sites, self._caller, self._stack).run(*args)
        value = super().run_node(node)
        if isinstance(value, torch.autocast):  # It must be left, should an op inside raise.
            self._stack.callback(self._leave, node)
        return value

    def _leave(self, entry: fx.Node) -> None:
        if not any(user.name in self._values for user in entry.users):
            self._values[entry.name].__exit__(None, None, None)


def _site_of(node: fx.Node, caller: Site) -> Site:
    is_switch = getattr(node.target, "__name__", "") == internals.GRAD_MODE_SWITCH
    lines = _lines_of((node.next if is_switch else node).meta.get("stack_trace") or "")
    if is_switch:
        lines = tuple(filter(None, map(_switch_around, lines))) or lines
    own = [line for line in lines if origin_of(line.path) is Origin.USER]
    inner = next(iter(lines), caller.inner)
    path, _ = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("", None))
    inside = re.findall(r"\w+", re.sub(r"^\w\[.*?\]|\._modules|\._orig_mod|getattr", "", path))
    module = ".".join(filter(None, [caller.module, *inside]))
    return Site(next(iter(own), caller.line), inner, None, module)


@functools.lru_cache(maxsize=4096)
def _lines_of(trace: str) -> tuple[Line, ...]:
    """Outside torch, the innermost first."""
    frames = re.findall(r'File "(.*?)", line (\d+)', trace)[::-1]
    outside = (Origin.USER, Origin.PACKAGE)
    return tuple(line_of_source(path, int(n)) for path, n in frames if origin_of(path) in outside)


@functools.lru_cache(maxsize=256)
def _switch_around(line: Line) -> Line | None:
    """Dynamo keeps no line for the `with` or the decorator that turns gradients off."""
    numbers = [
        switch.lineno
        for node in ast.walk(syntax_tree(line.path))
        for switch in (
            *getattr(node, "decorator_list", ()),
            *(each.context_expr for each in getattr(node, "items", ())),
        )
        if switch.lineno <= line.number <= getattr(node, "end_lineno", 0)
        and "grad" in ast.unparse(switch)
    ]
    return line_of_source(line.path, max(numbers)) if numbers else None
