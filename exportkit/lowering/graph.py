"""The ONNX graph under construction, with what the passes need to know and what they found."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from exportkit.contract.manifest import GraphFacts
from exportkit.contract.options import GraphOptions
from exportkit.contract.spec import PAST, DecoderSpec
from exportkit.loading.weights import Skeleton
from exportkit.lowering.emitter import FLOAT, INT64, MICROSOFT, Emitter, Value
from exportkit.lowering.fallback import OPSET
from exportkit.tracing.sizes import B, S, T

IR_VERSION = 10


@dataclass
class Graph:
    g: Emitter
    spec: DecoderSpec
    options: GraphOptions
    skeleton: Skeleton
    token_inputs: list[Value]  # input_ids, attention_mask, position_ids
    embeddings: Any  # the inputs_embeds input, if there is one
    past: dict[str, Value]  # by Slot.key
    output_names: list[str] = field(default_factory=list)
    facts: GraphFacts = field(default_factory=GraphFacts)
    unfused: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))  # layers, by reason
    splits_if_causal: bool = False  # only the masks of its own code stand against running a call in parts

    @classmethod
    def empty(cls, spec: DecoderSpec, options: GraphOptions, skeleton: Skeleton) -> Graph:
        g = Emitter(ir.Graph([], [], nodes=[], name="decoder", opset_imports={"": OPSET, MICROSOFT: 1}))
        embeddings = g.input("inputs_embeds", FLOAT, (B, S, spec.embedding_size)) if options.inputs_embeds else None
        ids = g.input("input_ids", INT64, (B, S))
        mask, positions = g.input("attention_mask", INT64, (B, T)), g.input("position_ids", INT64, (B, S))
        # Sizes never come from a state, which may be a buffer longer than its contents.
        for symbol, source, axis in ((B, positions, 0), (S, positions, 1), (T, mask, 1)):
            g.define(symbol, source, axis)
        past = {}
        for slot in spec.slots:
            dtype = ir.DataType.from_numpy(np.dtype(slot.dtype))
            past[slot.key] = g.input(slot.past, dtype, slot.sized(B, PAST))  # type: ignore[arg-type]
            past[slot.key].meta.update(dims=slot.sized(B, T - S), slot=slot)
        return cls(g, spec, options, skeleton, [ids, mask, positions], embeddings, past)

    def add_output(self, name: str, value: Value) -> None:
        self.output_names.append(name)
        self.g.graph.outputs.append(value)

    def output(self, name: str) -> Value:
        return self.g.graph.outputs[self.output_names.index(name)]

    def nodes(self, *op_types: str) -> list[Any]:
        return [node for node in self.g.graph if node.op_type in op_types]

    def replace(self, old: Value, new: Value) -> None:
        if new is not old:
            new.meta.setdefault("dims", old.meta.get("dims"))
            old.replace_all_uses_with(new, replace_graph_outputs=True)

    def count(self, fusion: str) -> None:
        self.facts.fusions[fusion] = self.facts.fusions.get(fusion, 0) + 1

    def tidy(self) -> None:
        """Drop what no output needs, and put the rest in order."""
        graph = self.g.graph
        needed = list(ancestors(graph.outputs))
        kept = set(needed)
        for node in graph:
            if node not in kept:
                for each in _with_bodies(node):
                    for index in range(len(each.inputs)):
                        each.replace_input_with(index, None)
        graph.remove(list(graph))
        graph.extend(needed)


def _with_bodies(node: ir.Node) -> Iterator[ir.Node]:
    yield node
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield from ir.traversal.RecursiveGraphIterator(attribute.as_graph())


def reads(node: ir.Node) -> list[Value]:
    """A node's inputs, and the outer values that its loop bodies use."""
    return [
        value for each in _with_bodies(node) for value in each.inputs if value is not None and value.graph is node.graph
    ]


def ancestors(values: Iterable[Value]) -> Iterator[ir.Node]:
    """The nodes that these values depend on, each after its own inputs."""
    seen: set[ir.Node] = set()
    stack = [(value.producer(), False) for value in reversed(list(values))]
    while stack:
        node, ready = stack.pop()
        if node is not None and ready:
            yield node
        elif node is not None and node not in seen:
            seen.add(node)
            stack += [(node, True), *((value.producer(), False) for value in reversed(reads(node)))]


def extracted(outputs: list[Value], name: str, inputs: list[Value] | None = None) -> ir.Model:
    """A model of just what these values need. It shares the graph's nodes and initializers."""
    nodes = list(ancestors(outputs))
    sources = list(dict.fromkeys([*(value for node in nodes for value in reads(node)), *outputs]))
    domains = {each.domain for node in nodes for each in _with_bodies(node)}
    view = ir.GraphView(
        [value for value in sources if value.is_graph_input()] if inputs is None else inputs,
        outputs,
        nodes=nodes,
        initializers=[value for value in sources if value.is_initializer()],
        opset_imports={"": OPSET} | ({MICROSOFT: 1} if MICROSOFT in domains else {}),
        name=name,
    )
    return ir.Model(view, ir_version=IR_VERSION, producer_name="exportkit")  # type: ignore[arg-type]
