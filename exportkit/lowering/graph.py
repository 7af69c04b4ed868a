"""The ONNX graph under construction, with what the passes need to know and what they found."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from exportkit.contract.manifest import GraphFacts
from exportkit.contract.options import GraphOptions
from exportkit.contract.signature import (
    DECODER,
    SIZE_SOURCES,
    Component,
    Signature,
    decoder_components,
    encoder_components,
)
from exportkit.contract.spec import DecoderSpec
from exportkit.loading.weights import Storage, Weight
from exportkit.lowering import kernels
from exportkit.lowering.emitter import MICROSOFT, Emitter, Value, dims, typed
from exportkit.lowering.fallback import OPSET
from exportkit.lowering.tensors import is_weight, weight_of
from exportkit.targets import Target
from exportkit.tasks.flat import named_axes
from exportkit.tracing.sizes import P, S, Size, T, symbol, symbolic_shape

IR_VERSION = 10


class Refused(NamedTuple):
    """A node that has a rule's pattern, and that the rule left as it is."""

    rule: str
    node: ir.Node
    reason: str


@dataclass
class Graph:
    """A decoder with its lookup, so that they share their weights. Or an encoder, whose spec has no states."""

    g: Emitter
    spec: DecoderSpec
    options: GraphOptions
    inputs: dict[str, Value]  # by name
    output_names: list[str] = field(default_factory=list)
    storage: dict[Weight, Storage] = field(default_factory=dict)  # fp32 where it has none
    forms: dict[Weight, Hashable] = field(default_factory=dict)  # only matrices of one form are packed together
    facts: GraphFacts = field(default_factory=GraphFacts)
    refusals: list[Refused] = field(default_factory=list)
    attention_layers: dict[ir.Node, int] = field(default_factory=dict)  # of each one's Softmax and Attention nodes
    splits_if_causal: bool = False  # only the masks of its own code stand against running a call in parts
    is_encoder: bool = False
    data_sizes: list[Value] = field(default_factory=list)  # which a later pass may need, though nothing reads them yet

    @classmethod
    def empty(cls, spec: DecoderSpec, options: GraphOptions, is_encoder: bool = False) -> Graph:
        g = Emitter(ir.Graph([], [], nodes=[], name=DECODER.name, opset_imports={"": OPSET, MICROSOFT: 1}))
        g.kernels = kernels.available_from(options.runs_on.oldest_onnxruntime)
        graph = cls(g, spec, options, {}, is_encoder=is_encoder)
        ports = [port for signature in graph.components.values() for port in signature.inputs]
        for port in ports:
            dtype = ir.DataType.from_numpy(np.dtype(port.dtype))
            graph.inputs[port.name] = typed(g.input(port.name, dtype, port.axes), dtype, symbolic_shape(port))
        for port in reversed(ports if is_encoder else spec.extra_inputs):
            for axis, size in named_axes(port).items():
                g.define(symbol(size), graph.inputs[port.name], axis)
        for size, (name, axis) in () if is_encoder else SIZE_SOURCES.items():
            g.define(symbol(size), graph.inputs[name], axis % len(dims(graph.inputs[name])))
        return graph

    @property
    def components(self) -> dict[Component, Signature]:
        return encoder_components(self.spec) if self.is_encoder else decoder_components(self.spec, self.options)

    @property
    def tokens(self) -> Size:
        """How many the cache has seen after the step. In a static graph, T is the size of its buffers."""
        return P + S if self.spec.is_static else T

    @property
    def target(self) -> Target:
        return self.options.runs_on

    def storage_of(self, value: Value) -> Storage:
        return self.storage.get(weight_of(value), Storage.FP32) if is_weight(value) else Storage.FP32

    def weights(self) -> list[Value]:
        """The initializers that stand for the model's own tensors, and that the graph reads."""
        return [value for value in self.g.graph.initializers.values() if is_weight(value) and value.uses()]

    def add_output(self, name: str, value: Value) -> None:
        self.output_names.append(name)
        self.g.graph.outputs.append(value)

    def output(self, name: str) -> Value:
        return self.g.graph.outputs[self.output_names.index(name)]

    def nodes(self, *op_types: str) -> list[ir.Node]:
        return [node for node in self.g.graph if node.op_type in op_types]

    def outermost(self, node: ir.Node) -> ir.Node:
        """The node itself, or the loop in whose body it stands. A node that was removed stands in none."""
        if node.graph is self.g.graph:
            return node
        return next((outer for outer in self.g.graph if node in _with_bodies(outer)), node)

    def replace(self, old: Value, new: Value) -> None:
        if new is not old:
            new.meta.setdefault("dims", old.meta.get("dims"))
            old.replace_all_uses_with(new, replace_graph_outputs=True)

    def note(self, text: str) -> None:
        """For the summary, once."""
        if text not in self.facts.notes:
            self.facts.notes.append(text)

    def count(self, fusion: str) -> None:
        self.facts.fusions[fusion] = self.facts.fusions.get(fusion, 0) + 1

    def prune(self) -> None:
        """Drop what no output needs, and put the rest in order.

        It runs after most passes, and onnx_ir's sort and dead-code passes take 2.4 times as long on SmolLM2.
        """
        graph = self.g.graph
        needed = list(ancestors([*graph.outputs, *self.data_sizes]))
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
        node, inputs_are_done = stack.pop()
        if node is None:
            continue
        if inputs_are_done:
            yield node
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack += [(value.producer(), False) for value in reversed(reads(node))]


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
