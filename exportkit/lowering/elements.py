"""One element of a tensor in the graph, as a formula of its index and the call's sizes, for the solver.

The formula follows the graph backwards through the operators that masks and tables are made of. It stops at any other
operator, whose result becomes an unknown function of the index. So a formula may know less than is true, but never
more: what the solver proves of it holds for all sizes, tokens, positions and padding.

Floats are read as real numbers. Rounding could turn a comparison, so one is followed only between whole numbers. An
unknown float is taken to be `ORDINARY`, unless a huge constant, such as a mask's, flows into it.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy
import z3

from exportkit.lowering.emitter import (
    BOOL,
    FLOAT,
    INT32,
    INT64,
    RESHAPES,
    Dims,
    Value,
    constant,
    dims,
    has_dims,
    scalar,
)
from exportkit.lowering.nodes import Attention
from exportkit.lowering.tensors import is_weight, weight_of
from exportkit.targets import group_query_attention as gqa
from exportkit.tracing.sizes import Size
from exportkit.tracing.solver import Inexpressible, Solver, Term, floor_divide, maximum, minimum, remainder

Index = tuple[Term, ...]

ORDINARY = 10**20
_INFINITY = 10**39  # beyond any float32
_LARGEST_TABLE = 2**27  # bytes
_MOST_RUNS = 64  # of equal values, in a table that is spelled out
_WIDE = (BOOL, INT32, INT64, FLOAT, ir.DataType.DOUBLE)  # in narrower types, ordinary values overflow or get rounded

_COMPARISONS = {"Equal": operator.eq, "Less": operator.lt, "LessOrEqual": operator.le}
_COMPARISONS |= {"Greater": operator.gt, "GreaterOrEqual": operator.ge}
_EXACT: dict[str, Callable[..., Term]] = {
    **{"Add": operator.add, "Sub": operator.sub, "Neg": operator.neg, "Abs": z3.Abs, "Min": minimum, "Max": maximum},
    **{"And": z3.And, "Or": z3.Or, "Xor": z3.Xor, "Not": z3.Not, "Where": z3.If, "Identity": lambda term: term},
}
_FUNCTIONS = ("Cos", "Sin", "Exp", "Log", "Sqrt", "Reciprocal", "Pow", "Floor", "Ceil", "Tanh", "Round", "Sign")
_ELEMENTWISE = (*_COMPARISONS, *_EXACT, *_FUNCTIONS, "Mul", "Div", "Mod", "Cast")
_MOVES = (*RESHAPES, "Expand", "Transpose", "Slice", "Concat", "Gather", "GatherND", "Tile", "Trilu")
_ATTENTION = ("Softmax", Attention.OP_TYPE, gqa.OP_TYPE)  # what a mask hides does not come out of these


def _is_float(value: Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()


def _array(value: Value) -> np.ndarray | None:
    held = value.const_value
    return held.numpy() if held is not None and held.nbytes <= _LARGEST_TABLE else None


def _is_integral(value: Value) -> bool:
    """Whether it holds whole numbers only."""
    if "is_integral" not in value.meta:
        node = value.producer()
        if not _is_float(value):
            integral = True
        elif node is None:
            array = _array(value)
            integral = array is not None and bool(np.all(array == np.floor(array)))
        else:
            keeps = node.op_type in (*_EXACT, *_MOVES, "Mul", "Cast")
            integral = keeps and all(_is_integral(each) for each in node.inputs if each is not None)
        value.meta["is_integral"] = integral
    return bool(value.meta["is_integral"])


def _may_be_huge(value: Value) -> bool:
    waiting, seen = [value], {value}
    while waiting:
        current = waiting.pop()
        node, array = current.producer(), constant(current)
        if node is None and array is None and current.dtype == FLOAT and is_weight(current):
            array = None if weight_of(current).is_parameter else _array(current)
        if array is not None and array.size and float(np.abs(array).max()) > ORDINARY:
            return True
        if node is not None and node.op_type not in _ATTENTION:
            inputs = {each for each in node.inputs if each is not None and _is_float(each)} - seen
            seen |= inputs
            waiting += inputs
    return False


def _shape(value: Value) -> Dims:
    if not has_dims(value):
        raise Inexpressible("a shape that is not known")
    return dims(value)


def _integers(value: Value | None) -> list[int]:
    if (array := constant(value)) is None:
        raise Inexpressible("an axis or a step that is not constant")
    return [int(each) for each in array.ravel()]


def _with(index: Index, axis: int, position: Term) -> Index:
    changed = list(index)
    changed[axis] = position
    return tuple(changed)


class Elements:
    def __init__(self, mask: Value | None) -> None:
        """`mask` is the graph's attention_mask, which holds 0 and 1. An encoder may have none."""
        self.solver = Solver()
        self._mask = mask
        self._known: dict[
            tuple[object, ...], tuple[Index, Term]
        ] = {}  # holding an index keeps its ids from being reused

    def any_index(self, shape: Sequence[Size]) -> tuple[Index, list[Term]]:
        """Unknowns for the axes of a tensor, and the premises that they lie inside it."""
        index = tuple(z3.FreshInt(ctx=self.solver.context) for _ in shape)
        inside = [z3.And(each >= 0, each < self.solver.term(size)) for each, size in zip(index, shape, strict=True)]
        return index, inside

    def at(self, value: Value, index: Index) -> Term:
        """`index` may be one into a broadcast of the value."""
        shape = _shape(value)
        own = zip(index[len(index) - len(shape) :], shape, strict=True)
        index = tuple(self.solver.integer(0) if size == 1 else z3.simplify(each) for each, size in own)
        key = (value, *(each.get_id() for each in index))
        if key not in self._known:
            try:
                term = self._computed(value, index)
            except Inexpressible:
                term = self._unknown(str(value.name), index, value)
            self._known[key] = index, term
        return self._known[key][1]

    def _unknown(self, name: str, arguments: Sequence[Term], value: Value) -> Term:
        """Some function of the arguments, with the type of `value`."""
        sort = z3.BoolSort if value.dtype == BOOL else z3.RealSort if _is_float(value) else z3.IntSort
        term = z3.Function(name, *(each.sort() for each in arguments), sort(self.solver.context))(*arguments)
        if value is self._mask:
            self.solver.facts += [term >= 0, term <= 1]
        elif _is_float(value) and not _may_be_huge(value):
            self.solver.facts += [term >= -ORDINARY, term <= ORDINARY]
        return term

    def _computed(self, value: Value, index: Index) -> Term:
        node = value.producer()
        if node is None:
            return self._in_table(value, index)
        if node.op_type in _ELEMENTWISE:
            return self._elementwise(node, [self.at(each, index) for each in node.inputs if each is not None])
        if node.op_type in _MOVES:
            return self._moved(node, index)
        if node.op_type == "Shape" and _shape(value) == (1,):
            return self.solver.term(_shape(node.inputs[0])[node.attributes.get_int("start", 0)])  # type: ignore[arg-type]
        if node.op_type == "Range" and not _is_float(value):
            start, _, step = (self.at(each, ()) for each in node.inputs)  # type: ignore[arg-type]
            return start + index[0] * step
        raise Inexpressible(node.op_type)

    def _number(self, number: float, value: Value) -> Term:
        context = self.solver.context
        if value.dtype == BOOL:
            return z3.BoolVal(bool(number), context)
        if not _is_float(value):
            return z3.IntVal(int(number), context)
        if math.isnan(number):
            raise Inexpressible("NaN")
        return z3.RealVal(Fraction(max(-_INFINITY, min(float(number), _INFINITY))), context)

    def _in_runs(self, values: np.ndarray, position: Term, value: Value) -> Term:
        """values[position], for a vector of few runs."""
        starts = np.flatnonzero(values[1:] != values[:-1]) + 1
        if len(starts) > _MOST_RUNS:
            return self._unknown(f"{value.name} runs", [position], value)
        term = self._number(values[0], value)
        for start in starts.tolist():
            term = z3.If(position >= start, self._number(values[start], value), term)
        return term

    def _in_table(self, value: Value, index: Index) -> Term:
        """A constant is finite, so its regularities are found by looking at all of it."""
        array = _array(value)
        if array is None or not array.size:
            raise Inexpressible("an input")
        index = tuple(each for each, size in zip(index, array.shape, strict=True) if size > 1)
        array = array.squeeze()
        if array.ndim == 0:
            return self._number(array.item(), value)
        if array.ndim == 2 and np.array_equal(array[1:, 1:], array[:-1, :-1]):  # a band, such as a triangle of ones
            diagonals = np.concatenate([array[:0:-1, 0], array[0]])
            return self._in_runs(diagonals, index[1] - index[0] + len(array) - 1, value)
        half = array.shape[-1] // 2
        if np.array_equal(array[..., :half], array[..., half:]):
            index = _with(index, -1, index[-1] % half)
        elif np.array_equal(array[..., ::2], array[..., 1::2]):
            index = _with(index, -1, index[-1] / 2 * 2)
        if array.ndim == 1 and np.array_equal(array, np.arange(len(array))) and value.dtype in (INT32, INT64):
            return index[0]
        return (
            self._in_runs(array, index[0], value) if array.ndim == 1 else self._unknown(str(value.name), index, value)
        )

    def _elementwise(self, node: Any, terms: list[Term]) -> Term:
        kind, (result,) = node.op_type, node.outputs
        integral = [_is_integral(each) for each in node.inputs]
        if kind == "Cast" and (result.dtype in _WIDE or node.inputs[0].dtype == BOOL):
            if integral[0] or _is_float(result):
                return self._cast(terms[0], result)
        elif result.dtype in _WIDE:
            if kind in _EXACT:
                return _EXACT[kind](*terms)
            if kind in _COMPARISONS and all(integral):
                return _COMPARISONS[kind](*terms)
            by_number = [constant(each) is not None and _shape(each) in ((), (1,)) for each in node.inputs]
            if kind == "Mul" and (all(integral) or any(by_number)):
                return terms[0] * terms[1]
            if kind == "Div" and _is_float(result) and by_number[1] and scalar(node.inputs[1]) != 0:
                return terms[0] / terms[1]
            if kind == "Div" and not _is_float(result):  # rounds towards zero
                left, right = terms
                return z3.If((left < 0) == (right < 0), floor_divide(left, right), -floor_divide(-left, right))
            if kind == "Mod" and not _is_float(result) and not node.attributes.get_int("fmod", 0):
                return remainder(*terms)
        return self._unknown(str(node.name), terms, result)

    def _cast(self, term: Term, result: Value) -> Term:
        if result.dtype == BOOL:
            return term if z3.is_bool(term) else term != 0
        if z3.is_bool(term):
            return z3.If(term, self._number(1, result), self._number(0, result))
        if _is_float(result):
            return term if z3.is_real(term) else z3.ToReal(term)
        return z3.ToInt(term) if z3.is_real(term) else term

    def _from_end(self, position: Term, size: Size) -> Term:
        return z3.If(position < 0, position + self.solver.term(size), position)

    def _moved(self, node: Any, index: Index) -> Term:
        kind, source, (result,) = node.op_type, node.inputs[0], node.outputs
        shape, axis = _shape(source), node.attributes.get_int("axis", 0)
        if kind == "Expand":
            return self.at(source, index)
        if kind in RESHAPES:
            return self.at(source, self._reshaped(index, _shape(result), shape))
        if kind == "Transpose":
            order = list(node.attributes["perm"].value)
            return self.at(source, tuple(index[order.index(each)] for each in range(len(shape))))
        if kind == "Tile":
            return self.at(
                source, tuple(each % self.solver.term(size) for each, size in zip(index, shape, strict=True))
            )
        if kind == "Trilu":
            above, diagonal = index[-1] - index[-2], self.at(node.inputs[1], ()) if len(node.inputs) > 1 else 0
            kept = above >= diagonal if node.attributes.get_int("upper", 1) else above <= diagonal
            return z3.If(kept, self.at(source, index), self._number(0, result))
        if kind == "Slice":
            return self.at(source, self._sliced(node, index))
        if kind == "Concat":
            return self._joined(list(node.inputs), index, axis)
        if kind == "Gather":
            axis %= len(shape)
            end = axis + len(_shape(node.inputs[1]))
            position = self._from_end(self.at(node.inputs[1], index[axis:end]), shape[axis])
            return self.at(source, (*index[:axis], position, *index[end:]))
        *outer, depth = _shape(node.inputs[1])
        if node.attributes.get_int("batch_dims", 0):
            raise Inexpressible(kind)
        picked = (self.at(node.inputs[1], (*index[: len(outer)], self.solver.integer(each))) for each in range(depth))
        return self.at(source, (*map(self._from_end, picked, shape), *index[len(outer) :]))

    def _sliced(self, node: Any, index: Index) -> Index:
        if len(node.inputs) < 5:
            raise Inexpressible("a slice with default axes or steps")
        source, starts, _, axes, steps = node.inputs
        for number, (axis, step) in enumerate(zip(_integers(axes), _integers(steps), strict=True)):
            size = _shape(source)[axis]
            start = maximum(self._from_end(self.at(starts, (self.solver.integer(number),)), size), 0)
            start = start if step > 0 else minimum(start, self.solver.term(size - 1))
            index = _with(index, axis, start + index[axis] * step)
        return index

    def _joined(self, parts: list[Value], index: Index, axis: int) -> Term:
        first, *rest = parts
        if not rest:
            return self.at(first, index)
        length = self.solver.term(_shape(first)[axis])
        later = self._joined(rest, _with(index, axis, index[axis] - length), axis)
        return z3.If(index[axis] < length, self.at(first, index), later)

    def _reshaped(self, index: Index, shape: Sequence[Size], source: Sequence[Size]) -> Index:
        """The index into `source` of the same element. Each run of axes with equal products is worked out alone."""
        given = [(each, size) for each, size in zip(index, shape, strict=True) if size != 1]
        wanted = [axis for axis, size in enumerate(source) if size != 1]
        source_index = [self.solver.integer(0)] * len(source)
        while given and wanted:
            count, other = _equal_products([size for _, size in given], [source[axis] for axis in wanted])
            flat = reduce(lambda flat, pair: flat * self.solver.term(pair[1]) + pair[0], given[1:count], given[0][0])
            for axis in wanted[1:other][::-1]:
                source_index[axis], flat = flat % self.solver.term(source[axis]), flat / self.solver.term(source[axis])
            source_index[wanted[0]] = flat
            given, wanted = given[count:], wanted[other:]
        return tuple(source_index)


def _equal_products(first: list[Size], second: list[Size]) -> tuple[int, int]:
    """How many leading sizes of each give the same product."""
    for count in range(1, len(first) + 1):
        for other in range(1, len(second) + 1):
            if sympy.expand(math.prod(first[:count]) - math.prod(second[:other])) == 0:
                return count, other
    return len(first), len(second)
