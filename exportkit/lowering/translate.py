"""An ExportedProgram as an ONNX graph with the contract's inputs and outputs. Twins repeat their template's nodes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import sympy
import torch
from onnx_ir.tensor_adapters import from_torch_dtype
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.node import map_arg

from exportkit.compat.torch import tree_leaves
from exportkit.compat.tracer import Operator, Symbolic, first_expression
from exportkit.contract.options import GraphOptions
from exportkit.contract.signature import EMBED_TOKENS, EMBEDDINGS, INPUTS_EMBEDS, PAST_LENGTH
from exportkit.contract.state import Slot
from exportkit.errors import ExportError, ExportkitError, brief
from exportkit.loading.weights import Skeleton, Weight
from exportkit.lowering.assertions import Assertions
from exportkit.lowering.aten.promotion import SHORT_FLOATS
from exportkit.lowering.emitter import BOOL, INT64, Emitter, Value
from exportkit.lowering.graph import Graph
from exportkit.lowering.operators import Env, constant_of, lower_operator
from exportkit.lowering.tensors import add_weight
from exportkit.tracing import markers, mutation
from exportkit.tracing.program import Trace
from exportkit.tracing.sizes import P
from exportkit.tracing.splitting import Parts

Node = torch.fx.Node
_WRAPPERS = ("wrap_with_set_grad_enabled", "wrap_with_autocast")
_ASSERTIONS = ("_assert", "sym_constrain_range")
_READS = ("item", "_local_scalar")
_TRACED = (torch.Tensor, torch.SymInt, torch.SymFloat)
_PERMUTE = torch.ops.aten.permute.default
_PREFIX = "model."  # of FlatDecoder's parameters


class _Translator:
    def __init__(self, trace: Trace, skeleton: Skeleton, options: GraphOptions) -> None:
        trace.program = mutation.functional(trace.program)
        self.trace, self.skeleton, self.sizes = trace, skeleton, trace.sizes()
        self.inputs, self.outputs = trace.inputs, trace.outputs
        self.graph = Graph.empty(trace.spec, options, trace.is_encoder)
        self.graph.splits_if_causal = trace.parts is Parts.IF_CAUSAL
        self.graph.facts.notes += trace.notes
        self.g: Emitter = self.graph.g
        self.assertions = Assertions(self.g)
        self.initializers: dict[Weight, Value] = {}
        self.offsets: set[sympy.Symbol] = set()  # of views into memory, which a graph does not have
        self.results: dict[str, Value] = {}  # by the name of an output
        described = trace.program.graph_signature.input_specs
        self.tensor_names = {spec.arg.name: spec.target for spec in described if spec.target}  # by placeholder
        self.call_sizes = set(self.g.symbols)
        self.prefix = "" if trace.is_encoder else _PREFIX
        # Attention reads these states as they come in. What the trace computes for them only goes out.
        self.cross_states = {
            self.outputs[each.present]: each for each in trace.signature.slots if each in trace.spec.read_only
        }
        self.twins_slots: dict[Slot, Slot] = {}  # by the template's, while a twin is translated

    def run(self) -> Graph:
        graph, nodes = self.graph, list(self.trace.program.graph.nodes)
        for guard in graph.spec.guards:
            self.assertions.on_sizes(guard.condition, guard.text)
        for branch in self.trace.asserted:
            self.assertions.on_value(self.g.size(branch.condition), str(branch.condition))
        env: Env = {node: graph.inputs[name] for name, node in self.inputs.items()}
        env |= {node: self._tensor(node) for node in nodes if node.name in self.tensor_names}
        if graph.spec.is_static:
            past = env[self.inputs[PAST_LENGTH]] = self.assertions.on_room(graph.inputs[PAST_LENGTH])
            self.g.symbols[P] = lambda: past
        self._walk(nodes, env)
        if graph.is_encoder:
            self._assert_replaced(nodes, env)
        self.results = {name: env[node] for name, node in self.outputs.items()} | self.results
        first = next(iter(self.outputs))
        self.results[first] = self.assertions.gate(self.results[first], self.graph.target.is_standard)
        for component, signature in graph.components.items():
            for name in signature.output_names:
                graph.add_output(name, self.results[EMBEDDINGS if component is EMBED_TOKENS else name])
        if graph.is_encoder:  # all of its shapes may hang on such a size
            for symbol in [each for each in self.g.symbols if each not in self.call_sizes]:
                graph.data_sizes.append(value := self.g.size(symbol))
                self.g.symbols[symbol] = partial(lambda computed: computed, value)
        graph.prune()
        return graph

    def _assert(self, name: str, condition: Value | sympy.Basic | bool, *message: object) -> None:
        """What the program checks of its data while it runs. Conditions on a call's sizes are among the guards."""
        guarded = set() if self.graph.is_encoder else self.call_sizes  # there, one may stand for a number from data
        if name.startswith("_assert_async"):
            assert isinstance(condition, Value)
            self.assertions.on_value(condition, str(message[0]) if message else "its own assertion to hold")
        elif isinstance(condition, sympy.Basic) and not condition.free_symbols <= guarded:
            if not condition.free_symbols & self.offsets:
                self.assertions.on_value(self.g.size(condition), str(condition))

    def _assert_replaced(self, nodes: list[Node], env: Env) -> None:
        """Where the tracer took a number from data to equal another, it used that other, also in its own assertion."""
        g = self.g
        for node in nodes:
            traced = node.meta.get("val")
            found: list[tuple[object, Callable[[], Value]]] = []
            if isinstance(traced, torch.SymInt | torch.SymBool) and getattr(node.target, "__name__", "").startswith(
                _READS
            ):
                found = [(traced, partial(g.reshape, env[node.all_input_nodes[0]], (1,)))]
            elif isinstance(traced, torch.Tensor) and node.meta.get("unbacked_bindings"):
                shape = partial(g.op, "Shape", env[node], dtype=INT64, shape=(1,))
                found = [(size, partial(shape, start=axis, end=axis + 1)) for axis, size in enumerate(traced.shape)]
            for size, actual in found:
                if isinstance(size, Symbolic) and (taken := self.sizes.of(size)) != self.sizes.rewrite(
                    first_expression(size)
                ):
                    equal = g.math("Equal", actual(), g.size(taken), dtype=INT64, result=BOOL)
                    self.assertions.on_value(equal, f"{node.name} is {taken}")

    def _weight_of(self, placeholder: Node) -> Weight | None:
        """None for a node that is no weight, such as a constant that the tracer found."""
        name = self.tensor_names.get(placeholder.name)
        if name is None:
            return None
        constant = self.trace.program.constants.get(name)
        return self.skeleton.weights.get(name.removeprefix(self.prefix)) or self.skeleton.weight_of(constant)

    def _tensor(self, placeholder: Node) -> Value:
        if weight := self._weight_of(placeholder):
            return self._initializer(weight)
        constant = self.trace.program.constants[self.tensor_names[placeholder.name]]
        assert isinstance(constant, torch.Tensor)
        return constant_of(self.g, self.skeleton.true_values(constant).detach())

    def _initializer(self, weight: Weight) -> Value:
        dtype = from_torch_dtype(weight.handle.dtype)
        if weight.size <= 1 or weight.handle.is_complex() or dtype in SHORT_FLOATS:
            return constant_of(self.g, weight.read())
        if weight not in self.initializers:
            self.initializers[weight] = add_weight(self.g, weight, dtype)
        return self.initializers[weight]

    def _walk(self, nodes: Iterable[Node], env: Env) -> None:
        for node in nodes:
            if node.op == "get_attr":
                env[node] = operator.attrgetter(str(node.target))(node.graph.owning_module)
            elif node.op == "call_function":
                env[node] = self._call(node, env)
            if slot := self.cross_states.get(node):
                slot = self.twins_slots.get(slot, slot)
                self.results[slot.present], env[node] = env[node], self.graph.inputs[slot.past]

    def _call(self, node: Node, env: Env) -> Any:
        traced, name = node.meta.get("val"), getattr(node.target, "__name__", "")
        args: Any = map_arg(node.args, env.__getitem__)
        if name.startswith(_ASSERTIONS):
            return self._assert(name, *args)
        if node.target is operator.getitem:
            return args[0][args[1]]
        if isinstance(traced, torch.SymInt | torch.SymFloat | torch.SymBool | int | float):
            size = self.sizes.of(traced)
            if isinstance(size, sympy.Symbol) and name.startswith("sym_storage_offset"):
                self.offsets.add(size)
            if isinstance(size, sympy.Basic) and name.startswith(_READS):
                symbol = size.lhs if isinstance(size, sympy.Eq) and size.rhs == 1 else size  # a boolean is `u0 == 1`
                if isinstance(symbol, sympy.Symbol) and not (self.graph.is_encoder and symbol in self.g.symbols):
                    self.g.symbols[symbol] = partial(self.g.reshape, args[0], (1,))
            return size
        if name in _WRAPPERS:
            at = next(index for index, arg in enumerate(args) if isinstance(arg, torch.fx.GraphModule))
            body = args[at].graph
            inner = dict(zip(body.find_nodes(op="placeholder"), args[at + 1 :], strict=True))
            self._walk(body.nodes, inner)
            return map_arg(body.output_node().args[0], inner.__getitem__)
        if name == "mark.default":
            return self._marked(node, env, *args)
        if not isinstance(node.target, Operator):
            raise ExportError(f"The model uses {name}, which exportkit can't translate to ONNX. Try --format pt2.")
        return lower_operator(self.g, node, env, self.sizes.of)

    def _marked(self, node: Node, env: Env, value: Value, kind: str, name: str) -> Value:
        if kind == markers.EMBEDDINGS:
            self.results[EMBEDDINGS] = value
            return self.graph.inputs[INPUTS_EMBEDS]
        return self._repeated(node, env, value, name) if kind == markers.LAYER_TWIN else value

    def _data_sizes(self, nodes: list[Node]) -> set[sympy.Symbol]:
        for node in nodes:
            if "data sizes" not in node.meta:
                traced = [each for each in tree_leaves(node.meta.get("val")) if isinstance(each, _TRACED)]
                node.meta["data sizes"] = set(free_unbacked_symbols(traced))
        return {symbol for node in nodes for symbol in node.meta["data sizes"]}

    def _repeated(self, marker: Node, env: Env, hidden: Value, name: str) -> Value:
        """Translate the template's nodes again, with this layer's input, weights and state."""
        twin, nodes = self.trace.twins[name], list(marker.graph.nodes)
        start, end = (
            next(index for index, node in enumerate(nodes) if node.args[1:] == (kind, twin.template))
            for kind in (markers.LAYER_START, markers.LAYER_END)
        )
        prefix, weights = f"{twin.template}.", self.skeleton.weights
        paths = {weight: key.removeprefix(prefix) for key, weight in weights.items() if key.startswith(prefix)}
        env = env | {nodes[start]: hidden}
        for node in nodes:
            if (weight := self._weight_of(node)) and weight in paths:
                env[node] = self._initializer(weights[f"{name}.{paths[weight]}"])
        own_slots = {  # by the template's
            slot: replace(slot, layer=twin.cache_layers[slot.layer])
            for slot in self.trace.signature.slots
            if slot.layer in twin.cache_layers
        }
        for slot, own in own_slots.items():
            past = self.inputs[slot.past]
            copies = [user for user in past.users if user.target is torch.ops.aten.clone.default]
            env |= dict.fromkeys([past, *copies], self.graph.inputs[own.past])
            if slot.order:  # its axes are put in the model's order before any layer runs
                self._walk([user for each in (past, *copies) for user in each.users if user.target is _PERMUTE], env)
        # A size that depends on data, such as the count of `nonzero`, is another in each layer.
        counts = self._data_sizes(nodes[start:end]) - self._data_sizes(nodes[:start])
        self.sizes.renamed = {count: sympy.Symbol(f"{count} of {name}", **count.assumptions0) for count in counts}
        self.twins_slots = own_slots
        self._walk(nodes[start + 1 : end + 1], env)
        self.sizes.renamed, self.twins_slots = {}, {}
        self._walk([self.outputs[slot.present] for slot in own_slots if slot.order], env)
        self.results = {own.present: env[self.outputs[slot.present]] for slot, own in own_slots.items()} | self.results
        return env[nodes[end]]


def translate(trace: Trace, skeleton: Skeleton, options: GraphOptions) -> Graph:
    try:
        return _Translator(trace, skeleton, options).run()
    except ExportkitError:
        raise
    except Exception as error:
        raise ExportError(f"The trace can't be translated to ONNX ({brief(error)}). Try --format pt2.") from error
