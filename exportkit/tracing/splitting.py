"""Find out whether a model's own code treats a call as a whole, so that it must not run in chunks or a row at a time.

Running a prompt in parts is right if each token's result depends on the tokens up to it, and not on where the call
starts or ends. Own code can break that in three ways. It sums up the call, as `position_ids.max()` does. It works along
the new tokens or the rows, as a running sum or a shift does. Or it uses a length as a number, as in
`torch.where(torch.tensor(length) > 600, ...)`. One use of lengths is harmless, and masks are made of it:
`arange(new) + past` is a token's place in the sequence. So each tensor of indices is followed with its offset from such
places, and it may meet other tensors only once that offset has cancelled. A mask of its own must also be causal, which
is proved later, on the ONNX graph.

The libraries' code does none of this, but at a RoPE switch, which the spec names as a threshold.
"""

from __future__ import annotations

import enum

import sympy
import torch

from exportkit.compat.torch import tree_leaves
from exportkit.compat.tracer import Operator, operator_of, schema_of
from exportkit.tracing.own_code import made_by_own_code
from exportkit.tracing.sizes import B, S, Sizes, T

_LAYOUTS = {"view", "reshape", "_unsafe_view", "unsqueeze", "squeeze", "expand", "expand_as", "broadcast_to", "repeat"}
_LAYOUTS |= {"slice", "narrow", "transpose", "permute", "t", "flatten", "unflatten", "to", "_to_copy", "type_as"}
_LAYOUTS |= {"clone", "contiguous", "alias", "detach", "split", "split_with_sizes", "tril", "triu", "pad"}
_FACTORIES = {"zeros", "ones", "empty", "new_zeros", "new_ones", "new_empty", "zeros_like", "ones_like", "eye"}
_FILLS = {"full": 1, "new_full": 2}  # the argument that is a number, not a shape
_DIFFERENCES = {"sub", "eq", "ne", "lt", "le", "gt", "ge"}
_CONTROL_FLOW = (torch.ops.higher_order.cond, torch.ops.higher_order.while_loop)  # their bodies carry no marks
_CALL = {B, S, T}
_NAME_AXES_ONLY = {"transpose", "permute", "flatten", "unflatten", "unsqueeze", "squeeze"}
_NAME_AXES_ONLY |= {"stack", "cat", "repeat_interleave"}


class Parts(enum.Enum):
    """Whether a call may run in parts."""

    ALLOWED = enum.auto()
    IF_CAUSAL = enum.auto()
    NEVER = enum.auto()


class _WholeCall(Exception):
    """A node's result depends on where the call starts or ends."""


class _Offsets:
    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self._of_tensors: dict[torch.fx.Node, sympy.Expr] = {}

    def _offset(self, argument: object) -> sympy.Expr:
        """The part of a number, or of a tensor's elements, that changes with the call's sizes."""
        if not isinstance(argument, torch.fx.Node):
            return 0
        traced = argument.meta.get("val")
        if not isinstance(traced, torch.SymInt | torch.SymFloat | torch.SymBool):
            return self._of_tensors.get(argument, 0)
        size = sympy.sympify(self._sizes.of(traced))
        if not size.free_symbols & _CALL:
            return 0
        return size.as_coeff_Add()[1] if isinstance(size, sympy.Expr) else sympy.Dummy()

    def _shapes(self, node: torch.fx.Node) -> list[list[sympy.Expr]]:
        tensors = [each for each in tree_leaves(node.meta.get("val")) if isinstance(each, torch.Tensor)]
        return [[sympy.sympify(self._sizes.of(size)) for size in tensor.shape] for tensor in tensors]

    def _axes(self, node: torch.fx.Node) -> set[sympy.Symbol]:
        return {symbol for shape in self._shapes(node) for size in shape for symbol in size.free_symbols}

    def _sums_up(self, node: torch.fx.Node) -> bool:
        before, after = set().union(*map(self._axes, node.all_input_nodes)), self._axes(node)
        if not after <= _CALL:
            return True  # a selection by value, whose size and order depend on the whole call
        return (B in before and B not in after) or (bool(before & {S, T}) and not after & {S, T})

    def _works_along_the_call(self, node: torch.fx.Node, name: str) -> bool:
        """Whether one new token's or row's result may come from another's."""
        for shape in self._shapes(node):
            of_call = [size for size in shape if size.free_symbols & {B, S} and T not in size.free_symbols]
            is_shifted = any(size.as_coeff_Mul()[1] not in (B, S, B * S) for size in of_call)
            if is_shifted or sum(S in size.free_symbols for size in of_call) > 1:
                return True
        source = (
            next(iter(self._shapes(node.args[0])), []) if node.args and isinstance(node.args[0], torch.fx.Node) else []
        )
        defaults = {each.name: each.default_value for each in schema_of(operator_of(node)).arguments}
        given = defaults | dict(zip(defaults, node.args, strict=False)) | node.kwargs
        axes = [-1] if name.startswith("conv") else tree_leaves(given.get("dim", given.get("dims", [])))
        if name in _NAME_AXES_ONLY or not source or (name in ("slice", "narrow") and self._shapes(node) == [source]):
            return False
        return any(axis is not None and source[axis].free_symbols in ({B}, {S}, {B, S}) for axis in axes)

    def makes_mask(self, node: torch.fx.Node) -> bool:
        return any(S in shape and T in shape for shape in self._shapes(node))

    def follow(self, node: torch.fx.Node, name: str) -> None:
        offsets = [self._offset(each) for each in tree_leaves((node.args, node.kwargs))]
        if name in _FACTORIES or (name in _FILLS and self._offset(node.args[_FILLS[name]]) == 0):
            return
        if self._sums_up(node) or self._works_along_the_call(node, name):
            raise _WholeCall
        if name == "arange":
            start = self._offset(node.args[0]) if len(node.args) > 1 else 0
            length = sympy.sympify(self._sizes.of(node.meta["val"].shape[0]))
            counts_new_tokens = (length - S).is_number
            self._of_tensors[node] = start - (T - S) if counts_new_tokens else start
        elif name in _LAYOUTS:
            self._of_tensors[node] = offsets[0]
        elif name in ("add", "sub", "rsub") and len(offsets) == 2:
            signs = {"add": (1, 1), "sub": (1, -1), "rsub": (-1, 1)}[name]
            self._of_tensors[node] = signs[0] * offsets[0] + signs[1] * offsets[1]
        elif name in _DIFFERENCES and offsets[0] == offsets[1]:
            return
        elif any(offset != 0 for offset in offsets):
            raise _WholeCall


def own_code_allows_parts(program: torch.export.ExportedProgram, sizes: Sizes) -> Parts:
    offsets, parts = _Offsets(sizes), Parts.ALLOWED
    graphs = [module.graph for module in program.graph_module.modules() if isinstance(module, torch.fx.GraphModule)]
    if any(graph.find_nodes(op="call_function", target=target) for graph in graphs for target in _CONTROL_FLOW):
        return Parts.NEVER
    for node in (node for graph in graphs for node in graph.nodes if made_by_own_code(node)):
        if isinstance(node.target, Operator) and isinstance(node.meta.get("val"), torch.Tensor | list | tuple):
            try:
                offsets.follow(node, node.target.__name__.split(".")[0].removesuffix("_"))
            except _WholeCall:
                return Parts.NEVER
            parts = Parts.IF_CAUSAL if offsets.makes_mask(node) else parts
    return parts
