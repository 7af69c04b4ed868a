"""An ExportedProgram as an ONNX graph with the contract's inputs and outputs. Twins repeat their template's nodes."""

from __future__ import annotations

import operator
from functools import partial
from typing import Any

import sympy
import torch
from onnx_ir.tensor_adapters import from_torch_dtype
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.node import map_arg

from exportkit.compat.torch import tree_leaves
from exportkit.compat.tracer import Operator
from exportkit.contract.options import GraphOptions
from exportkit.errors import ExportError, ExportkitError, brief
from exportkit.loading.weights import Skeleton, row_chunks
from exportkit.lowering import kernels, mutation
from exportkit.lowering.assertions import Assertions
from exportkit.lowering.aten.promotion import SHORT_FLOATS
from exportkit.lowering.emitter import Emitter, Value
from exportkit.lowering.graph import Graph
from exportkit.lowering.operators import constant_of, lower_operator
from exportkit.lowering.tensors import StreamedTensor
from exportkit.tracing import markers
from exportkit.tracing.program import Trace
from exportkit.tracing.sizes import B, S, T
from exportkit.tracing.solver import as_expression
from exportkit.tracing.splitting import Parts

Node = torch.fx.Node
_WRAPPERS = ("wrap_with_set_grad_enabled", "wrap_with_autocast")
_ASSERTIONS = ("_assert", "sym_constrain_range")
_TRACED = (torch.Tensor, torch.SymInt, torch.SymFloat)
_PREFIX = "model."  # of FlatDecoder's parameters


class _Translator:
    def __init__(self, trace: Trace, skeleton: Skeleton, options: GraphOptions) -> None:
        trace.program = mutation.functional(trace.program)
        self.trace, self.skeleton, self.sizes = trace, skeleton, trace.sizes()
        self.graph = Graph.empty(trace.spec, options, skeleton)
        self.graph.splits_if_causal = trace.parts is Parts.IF_CAUSAL
        self.g: Emitter = self.graph.g
        self.g.kernels = kernels.OLDEST if options.target == "portable" else kernels.RECENT
        model = skeleton.model
        self.tensors = dict(
            [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
        )
        self.names = {id(tensor): name for name, tensor in reversed(self.tensors.items())}
        self.weights: dict[int, Value] = {}
        signature = trace.program.graph_signature
        self.targets = {spec.arg.name: spec.target for spec in signature.input_specs if spec.target}
        outputs = trace.program.graph.output_node().args[0]
        self.outputs = [node for node, spec in zip(outputs, signature.output_specs, strict=True) if not spec.target]
        self.state_nodes = dict(zip(trace.slots, zip(trace.inputs[3:], self.outputs[1:], strict=False), strict=True))
        self.present: dict[str, Value] = {}
        self.assertions = Assertions(self.g)

    def run(self) -> Graph:
        graph, nodes = self.graph, list(self.trace.program.graph.nodes)
        env: dict[Node, Any] = dict(zip(self.trace.inputs, graph.token_inputs, strict=False))
        for guard in graph.spec.guards:
            self.assertions.on_sizes(guard.condition, guard.text)
        env |= {past: graph.past[slot.key] for slot, (past, _) in self.state_nodes.items()}
        env |= {node: self._weight(self._tensor(node)) for node in nodes if node.name in self.targets}
        self._walk(nodes, env)
        self.present |= {slot.key: env[present] for slot, (_, present) in self.state_nodes.items()}
        graph.add_output("logits", self.assertions.gate(env[self.outputs[0]]))
        for slot in graph.spec.slots:
            graph.add_output(slot.present, self.present[slot.key])
        if graph.options.hidden_states:
            graph.add_output("last_hidden_state", env[self.outputs[-1]])
        return graph

    def _assert(self, name: str, condition: Any) -> None:
        """What the program checks of its data while it runs. Conditions on a call's sizes are among the guards."""
        if name.startswith("_assert_async"):
            self.assertions.on_value(condition, "its own assertion to hold")
        elif isinstance(condition, sympy.Basic) and not condition.free_symbols <= {B, S, T}:
            self.assertions.on_sizes(as_expression(condition), str(condition))

    def _tensor(self, placeholder: Node) -> torch.Tensor:
        target = self.targets[placeholder.name]
        known = self.tensors.get(target.removeprefix(_PREFIX))
        return self.trace.program.constants[target] if known is None else known

    def _weight(self, tensor: torch.Tensor) -> Value:
        dtype, read = from_torch_dtype(tensor.dtype), self.skeleton.read
        if tensor.numel() <= 1 or id(tensor) not in self.names or tensor.is_complex() or dtype in SHORT_FLOATS:
            return constant_of(self.g, read(tensor))
        if id(tensor) not in self.weights:
            shape = tuple(tensor.shape)
            streamed = StreamedTensor(lambda: (read(tensor, rows).numpy() for rows in row_chunks(shape)), dtype, shape)
            value = self.weights[id(tensor)] = self.g.initializer(self.names[id(tensor)], streamed)
            value.meta["tensor"] = tensor
        return self.weights[id(tensor)]

    def _walk(self, nodes: Any, env: dict[Node, Any]) -> None:
        for node in nodes:
            if node.op == "get_attr":
                env[node] = operator.attrgetter(node.target)(node.graph.owning_module)
            elif node.op == "call_function":
                env[node] = self._call(node, env)

    def _call(self, node: Node, env: dict[Node, Any]) -> Any:
        traced, name = node.meta.get("val"), getattr(node.target, "__name__", "")
        args: Any = map_arg(node.args, env.__getitem__)
        if name.startswith(_ASSERTIONS):
            return self._assert(name, args[0])
        if node.target is operator.getitem:
            return args[0][args[1]]
        if isinstance(traced, torch.SymInt | torch.SymFloat | torch.SymBool | int | float):
            size = self.sizes.of(traced)
            if isinstance(size, sympy.Basic) and name.startswith(("item", "_local_scalar")):
                symbol = size.lhs if isinstance(size, sympy.Eq) and size.rhs == 1 else size  # a boolean is `u0 == 1`
                if isinstance(symbol, sympy.Symbol):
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

    def _marked(self, node: Node, env: dict[Node, Any], value: Value, kind: str, name: str) -> Value:
        if kind == markers.EMBEDDINGS:
            self.graph.add_output("lookup", value)
            return self.graph.embeddings
        return self._repeated(node, env, value, name) if kind == markers.LAYER_TWIN else value

    def _data_sizes(self, nodes: list[Node]) -> set[sympy.Symbol]:
        for node in nodes:
            if "data sizes" not in node.meta:
                traced = [each for each in tree_leaves(node.meta.get("val")) if isinstance(each, _TRACED)]
                node.meta["data sizes"] = set(free_unbacked_symbols(traced))
        return {symbol for node in nodes for symbol in node.meta["data sizes"]}

    def _repeated(self, marker: Node, env: dict[Node, Any], hidden: Value, name: str) -> Value:
        """Translate the template's nodes again, with this layer's input, weights and state."""
        twin, nodes = self.trace.twins[name], list(marker.graph.nodes)
        start, end = (
            next(index for index, node in enumerate(nodes) if node.args[1:] == (kind, twin.template))
            for kind in (markers.LAYER_START, markers.LAYER_END)
        )
        prefix = f"{twin.template}."
        own = {id(tensor): key.removeprefix(prefix) for key, tensor in self.tensors.items() if key.startswith(prefix)}
        env = env | {nodes[start]: hidden}
        for node in nodes:
            if node.name in self.targets and id(self._tensor(node)) in own:
                env[node] = self._weight(self.tensors[f"{name}.{own[id(self._tensor(node))]}"])
        states = {
            f"{twin.cache_layers[slot.layer]}.{slot.name}": pair
            for slot, pair in self.state_nodes.items()
            if slot.layer in twin.cache_layers
        }
        for key, (past, _) in states.items():
            copies = [user for user in past.users if user.target is torch.ops.aten.clone.default]
            env |= dict.fromkeys([past, *copies], self.graph.past[key])
        # A size that depends on data, such as the count of `nonzero`, is another in each layer.
        counts = self._data_sizes(nodes[start:end]) - self._data_sizes(nodes[:start])
        self.sizes.renamed = {count: sympy.Symbol(f"{count} of {name}", **count.assumptions0) for count in counts}
        self._walk(nodes[start + 1 : end + 1], env)
        self.sizes.renamed = {}
        self.present |= {key: env[present] for key, (_, present) in states.items()}
        return env[nodes[end]]


def translate(trace: Trace, skeleton: Skeleton, options: GraphOptions) -> Graph:
    try:
        return _Translator(trace, skeleton, options).run()
    except ExportkitError:
        raise
    except Exception as error:
        raise ExportError(f"The trace can't be translated to ONNX ({brief(error)}). Try --format pt2.") from error
