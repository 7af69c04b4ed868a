"""Answer an encoder's questions about the numbers that it reads from its inputs, such as a picture's grid.

The tracer has only symbols for those. Their values in each example come from running the graph so far, as far as it
needs no weights and no pixels. An answer that all examples share is taken, and the graph asserts it.
"""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.fx.node import map_arg

from exportkit.compat.torch import tree_leaves
from exportkit.compat.tracer import ABOUT_LAYOUT, Symbolic, first_expression, traced_node
from exportkit.tracing.branches import as_condition
from exportkit.tracing.own_code import callers, package_of

Tensor = torch.Tensor


class _Run:
    """One example's way through a growing graph."""

    def __init__(self, inputs: dict[torch.fx.Node, Tensor]) -> None:
        self.symbols: dict[sympy.Basic, sympy.Basic] = {}
        self.values: dict[torch.fx.Node, Any] = {}
        self._seen = set(inputs)
        for node, tensor in inputs.items():
            self._learn(node.meta["val"], tensor)
            if not tensor.is_floating_point():
                self.values[node] = tensor.clone()

    def _learn(self, traced: object, real: Any) -> None:
        for each, value in zip(tree_leaves(traced), tree_leaves(real), strict=False):
            for size, number in (
                zip(each.shape, value.shape, strict=True) if isinstance(each, Tensor) else [(each, value)]
            ):
                if isinstance(size, Symbolic):
                    expression = first_expression(size)
                    if isinstance(expression, sympy.Eq) and expression.rhs == 1:  # a boolean is `u0 == 1`
                        expression, number = expression.lhs, int(number)
                    if expression.is_Symbol:
                        self.symbols.setdefault(expression, sympy.sympify(number))

    def _value(self, node: torch.fx.Node) -> Any:
        traced = node.meta.get("val")
        if isinstance(traced, torch.SymInt) and (size := first_expression(traced).xreplace(self.symbols)).is_Integer:
            return int(size)
        if node.op == "get_attr":
            return node.meta["val"].constant.clone()
        args, kwargs = map_arg((node.args, node.kwargs), self.values.__getitem__)
        return node.target(*args, **kwargs)  # type: ignore[operator]

    def catch_up(self, graph: torch.fx.Graph) -> None:
        for node in graph.nodes:
            if node not in self._seen and "val" in node.meta:
                self._seen.add(node)
                with suppress(Exception):  # it needs a weight or a pixel
                    self.values[node] = self._value(node)
                    self._learn(node.meta["val"], self.values[node])


def _is_about_layout() -> bool:
    """Whether torch asks only to choose strides, which a graph does not have."""
    return any(package_of(frame) == "torch" and frame.f_code.co_name in ABOUT_LAYOUT for frame in callers())


class Examples:
    def __init__(self, traced: Sequence[Tensor], examples: Sequence[Sequence[Tensor]]) -> None:
        nodes = [traced_node(each) for each in traced]
        self._graph = nodes[0].graph
        examples = sorted(examples, key=lambda each: -sum(tensor.shape.numel() for tensor in each))
        with ThreadPoolExecutor(1) as untraced:  # the tracer's modes belong to its own thread
            self._runs = [*untraced.map(lambda each: _Run(dict(zip(nodes, each, strict=True))), examples)]

    def _answers(self, question: sympy.Basic) -> list[sympy.Basic]:
        """The largest example's comes first. One that takes weights or pixels to tell has symbols left."""
        with ThreadPoolExecutor(1) as untraced:
            list(untraced.map(lambda run: run.catch_up(self._graph), self._runs))
        return [question.xreplace(run.symbols) for run in self._runs]

    def answer_for(self, shape_env: Any) -> None:
        """From now on, wherever the tracer has no answer."""
        evaluate = shape_env.evaluate_expr

        def answered(question: sympy.Basic, *args: object, **kwargs: object) -> sympy.Basic:
            if isinstance(question, sympy.Eq) and isinstance(question.rhs, sympy.logic.boolalg.BooleanAtom):
                question = question.lhs if question.rhs else ~question.lhs  # torch can't compare two booleans
            try:
                return evaluate(question, *args, **kwargs)
            except GuardOnDataDependentSymNode:
                (answer, *others), is_free = self._answers(question), _is_about_layout()
                if answer.free_symbols or (not is_free and any(each != answer for each in others)):
                    raise
            if not is_free:
                shape_env.guard_or_defer_runtime_assert(as_condition(question, answer), "as in every example")
            return answer

        shape_env.evaluate_expr = answered
