"""The state of a program while its axes that follow the sequence are padded to one fixed length.

The traced program has axes as long as the past, or as all tokens. Each becomes as long as the buffers. One invariant
holds for every tensor: along such an axis its first entries are the traced tensor's, and the rest may be anything, NaN
too. An axis may also end in a few entries of another kind, such as attention sinks. Those stay at its end.

Each operator keeps that invariant by a rule of its own, and one without a rule is refused. Where the number of tokens
is used as a number, and not as a shape, it is computed from the input `past_length`. So the results are those of the
traced program at every length that fits, whatever the model's code makes of padding or of positions.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

import sympy
import torch
from torch.fx import Node
from torch.fx.node import map_arg

from exportkit.compat.tracer import faking
from exportkit.contract.guards import fold
from exportkit.tracing.sizes import SIZE_OPERATORS, B, P, S, Size, Sizes, T
from exportkit.tracing.solver import Inexpressible, Solver, as_expression

aten: Any = torch.ops.aten
Number: TypeAlias = Node | int  # a size in the new program
Shape: TypeAlias = tuple[Size, ...]

_ON_TENSORS = {
    "+": aten.add.Tensor,
    "*": aten.mul.Tensor,
    "//": aten.floor_divide.default,
    "%": aten.remainder.Tensor,
    "min": aten.minimum.default,
    "max": aten.maximum.default,
}


class NoStaticForm(Exception):
    """Says what an operator does that no rule covers."""


def follows_tokens(size: object) -> bool:
    return isinstance(size, sympy.Basic) and size.has(T)


def tail_of(size: Size) -> int:
    """How many entries of another kind a padded axis ends in."""
    return int(size - T) if (size - T).is_Integer else 0


class Padding:
    """Makes the new nodes, and knows the traced shape of each tensor."""

    def __init__(
        self, graph: torch.fx.Graph, sizes: Sizes, length: int, mask: Node, positions: Node, past: Node
    ) -> None:
        """The inputs have their new shapes. The mask's is a symbol, if the length is to stay one."""
        self.graph, self.sizes, self.length = graph, sizes, length
        self.shapes: dict[Node, Shape] = {}
        self.fills: dict[Node, float] = {}  # what a tensor holds in all of its padding, where that is known
        self._solver, self._traced_value = Solver(), past.meta["val"]
        self._traced = set(graph.nodes)
        self._settled: dict[Size, Size] = {}
        self._shared: dict[object, Any] = {}
        with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
            width = mask.meta["val"].shape[1]
            self._leaves: dict[str, Number] = {
                str(size): self.call(aten.sym_size.int, positions, axis) for axis, size in enumerate((B, S))
            }
            self._leaves[str(T)] = width if isinstance(width, int) else self.call(aten.sym_size.int, mask, 1)
            self.past = self.call(aten.select.int, past, 0, 0)
            self._first = self.call(aten.alias.default, past)  # what all layers share goes before it. Nothing reads it

    def proves(self, condition: sympy.Basic) -> bool:
        """For every call that fits into the buffers."""
        with suppress(Inexpressible):
            return self._solver.proves(self._solver.term(condition), self._solver.total <= self.length)
        return False

    def settled(self, size: Size) -> Size:
        """A traced size in its plainest form. Slicing leaves ones such as min(T, 512)."""
        if not follows_tokens(size) or size == T - S or ((size - T).is_Integer and size - T >= 0):
            return size
        if size not in self._settled:
            equal = (each for each in (T, S, T - S, 1) if self.proves(sympy.Eq(size, each)))
            if (plain := next(equal, None)) is None:
                raise NoStaticForm(f"makes an axis of length {size}")
            self._settled[size] = plain
        return self._settled[size]

    def traced_shape(self, node: Node) -> Shape:
        value = node.meta.get("val")
        return (
            tuple(self.settled(self.sizes.of(size)) for size in value.shape) if isinstance(value, torch.Tensor) else ()
        )

    def padded_axes(self, node: Node) -> list[int]:
        return [axis for axis, size in enumerate(self.shapes[node]) if follows_tokens(size)]

    def call(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        node = self.graph.call_function(target, args, kwargs)
        with faking(self._traced_value):
            values, named = map_arg((args, kwargs), lambda each: each.meta["val"])
            node.meta |= {"val": target(*values, **named), "nn_module_stack": {}}
        return node

    def _once(self, key: object, make: Callable[[], Any]) -> Any:
        """What follows from the sizes alone stands before all layers, for a layer's nodes may be repeated."""
        if key not in self._shared:
            with self.graph.inserting_before(self._first):
                self._shared[key] = make()
        return self._shared[key]

    def size(self, size: Size) -> Any:
        """The length of an axis in the new program, or any other number that does not follow the tokens."""
        padded = T + tail_of(size) if follows_tokens(size) else size
        if isinstance(padded, int | float):
            return padded

        def apply(function: Callable[..., object], *operands: object) -> object:
            is_known = not any(isinstance(each, Node) for each in operands)
            return function(*operands) if is_known else self.call(function, *operands)

        operators = {name: partial(apply, function) for name, function in SIZE_OPERATORS.items()}
        return self._once(padded, lambda: fold(as_expression(padded), lambda x: self._leaves.get(x, x), operators))

    def shape(self, shape: Sequence[Size]) -> list[Number]:
        return [self.size(size) for size in shape]

    def value(self, number: Size) -> Node:
        """A whole number that may follow the tokens, as a tensor without axes."""

        def leaf(each: int | float | str) -> Node:
            if isinstance(each, float):
                raise NoStaticForm(f"computes {number} in floating point")
            if each == str(P):
                return self.past
            return self.call(aten.scalar_tensor.default, self._leaves.get(str(each), each), dtype=torch.int64)

        def make() -> Node:
            try:
                operators = {name: partial(self.call, target) for name, target in _ON_TENSORS.items()}
                return fold(as_expression(sympy.expand(sympy.sympify(number).subs(T, P + S))), leaf, operators)
            except (KeyError, Inexpressible) as error:
                raise NoStaticForm(f"computes {number}") from error

        return self._once(("value", number), make)

    def counting(self, size: Size) -> Node:
        """0, 1, ... along an axis."""
        return self._once(("counting", size), lambda: self.call(aten.arange.default, self.size(size)))

    def along(self, vector: Node, axis: int, rank: int) -> Node:
        return self.call(aten.reshape.default, vector, [-1 if each == axis else 1 for each in range(rank)])

    def _is_kept(self, size: Size, axis: int, rank: int) -> Node:
        """True for the entries of an axis that are no padding."""

        def make() -> Node:
            kept = self.call(aten.lt.Tensor, self.counting(size), self.value(size - tail_of(size)))
            if tail_of(size):
                kept = self.call(
                    aten.logical_or.default, kept, self.call(aten.ge.Scalar, self.counting(size), self.size(T))
                )
            return self.along(kept, axis, rank)

        return self._once(("kept", size, axis, rank), make)

    def filled(self, node: Node, axes: Sequence[int], fill: float) -> Node:
        """With `fill` in the padding of these axes. An infinity stands for the furthest value of its type."""
        shape, dtype = self.shapes[node], node.meta["val"].dtype
        padded = [axis for axis in self.padded_axes(node) if axis in axes]
        if not padded or self.fills.get(node) == fill:
            return node
        number = fill
        if dtype == torch.bool:
            number = fill > 0
        elif math.isinf(fill) and not dtype.is_floating_point:
            number = torch.iinfo(dtype).max if fill > 0 else torch.iinfo(dtype).min
        other = self._once((number, dtype), lambda: self.call(aten.scalar_tensor.default, number, dtype=dtype))
        for axis in padded:
            node = self.call(aten.where.self, self._is_kept(shape[axis], axis, len(shape)), node, other)
        self.shapes[node] = shape
        if padded == self.padded_axes(node):
            self.fills[node] = fill
        return node

    def cleared(self, node: Node) -> Node:
        return self.filled(node, self.padded_axes(node), 0)

    def expression(self, argument: object) -> Any:
        """An argument that is a number, as a Python number or in terms of B, S and T."""
        return self.sizes.of(argument.meta.get("val")) if isinstance(argument, Node) else argument

    def is_count(self, argument: object) -> bool:
        """Whether an argument is a traced number that follows the tokens."""
        is_traced = isinstance(argument, Node) and argument in self._traced
        return is_traced and follows_tokens(self.expression(argument))
