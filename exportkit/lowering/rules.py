"""A rule is a pattern, a check and a rewrite.

The pattern finds nodes of the right form. The check decides whether the rewrite is right at every size, and gives a
reason where it is not. Neither can add to the graph, so a node that is refused stays exactly as it was.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

import onnx_ir as ir

from exportkit.lowering.graph import Graph, Refused

Match = TypeVar("Match")
Pass = Callable[[Graph], bool]  # returns whether it changed any node


class Refusal(Exception):
    """A rewrite would be wrong here, or is not known to be right. A `note` goes into the export's summary."""

    def __init__(self, reason: str, note: str | None = None) -> None:
        super().__init__(reason)
        self.note = note


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Refusal(reason)


def _always(graph: Graph, match: object) -> None:
    """For a rewrite that is right wherever its pattern matches."""


@dataclass(frozen=True, kw_only=True)
class Rule(Generic[Match]):
    """A pass that tries each node of these types once."""

    name: str
    op_types: tuple[str, ...]
    pattern: Callable[[ir.Node], Iterable[Match]]  # each way to read a node. It may raise Refusal, too
    check: Callable[[Graph, Match], None] = _always  # raises Refusal
    rewrite: Callable[[Graph, Match], None]
    is_fusion: bool = False  # the summary counts it, under its name

    def __call__(self, graph: Graph) -> bool:
        changed = False
        for node in graph.nodes(*self.op_types):
            with graph.g.frozen():
                match = self._accepted(graph, node)
            if match is not None:
                self.rewrite(graph, match)
                changed = True
                if self.is_fusion:
                    graph.count(self.name)
        return changed

    def _accepted(self, graph: Graph, node: ir.Node) -> Match | None:
        """The first match that passes the check. If none does, the graph keeps the first reason."""
        refusals = []
        try:
            for match in self.pattern(node):
                try:
                    self.check(graph, match)
                except Refusal as refusal:
                    refusals.append(refusal)
                else:
                    return match
        except Refusal as refusal:
            refusals.append(refusal)
        if refusals:
            graph.refusals.append(Refused(self.name, node, str(refusals[0])))
            if refusals[0].note:
                graph.note(refusals[0].note)
        return None


def itself(node: ir.Node) -> Iterable[ir.Node]:
    """The pattern that every node has."""
    return [node]
