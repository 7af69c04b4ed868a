"""Adds nodes to an ONNX graph. Equal nodes are made once, and layout changes that cancel are not made at all."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
import sympy

from exportkit.lowering import kernels, size_arithmetic
from exportkit.tracing.sizes import S, Size, T

Value = ir.Value
Dims: TypeAlias = tuple[Size, ...]
Operand: TypeAlias = Value | Size | float
FLOAT, HALF, INT64, INT32, BOOL = (ir.DataType[name] for name in ("FLOAT", "FLOAT16", "INT64", "INT32", "BOOL"))
DOUBLE = ir.DataType.DOUBLE
MICROSOFT = "com.microsoft"
OURS = "exportkit"  # the domain of nodes that a later pass replaces
END = 2**63 - 1
_PAST = sympy.Dummy(integer=True, nonnegative=True)
RESHAPES = ("Reshape", "Unsqueeze", "Squeeze")


def dims(value: Value) -> Dims:
    return value.meta["dims"]


def has_dims(value: Value) -> bool:
    """A value that a loop or torch.onnx made may have no known shape."""
    return value.meta.get("dims") is not None


def operands(node: ir.Node) -> list[Value]:
    """The inputs of a node that has no empty one."""
    values = [value for value in node.inputs if value is not None]
    assert len(values) == len(node.inputs)
    return values


def reshaped_from(value: Value, shape: Dims) -> Value:
    """The value before as many reshapes as it takes to reach `shape`, or before all of them."""
    while dims(value) != shape and (node := made_by(value, *RESHAPES)) and "dims" in node.inputs[0].meta:
        value = node.inputs[0]
    return value


def made_by(value: Value | None, *op_types: str) -> Any:
    """The node that produces `value`, if it is of one of these types."""
    node = value.producer() if value is not None else None
    return node if node is not None and node.op_type in op_types else None


def constant(value: Value | None) -> np.ndarray | None:
    """The numpy array of a small constant, or None."""
    held = value.const_value if value is not None else None
    return held.numpy() if isinstance(held, ir.Tensor) else None


def scalar(value: Value | None) -> float | None:
    array = constant(value)
    return float(array.item()) if array is not None and array.size == 1 else None


def size_in(value: Value) -> sympy.Expr | None:
    """The size that `Emitter.size` made this value for."""
    return sympy.sympify(value.meta["size"]) if "size" in value.meta else None


def broadcast(*shapes: Dims) -> Dims:
    columns = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)[::-1]


def _never_zero(size: Size) -> bool:
    return isinstance(size, int) or bool(size.xreplace({T: S + _PAST}).is_positive)


class Emitter:
    def __init__(self, graph: ir.Graph, outer: Emitter | None = None) -> None:
        """With `outer`, this is the body of a loop or a branch. Its constants are stored in the outer graph.

        They are its own, though. onnxruntime keeps a shared one on the device where the outer graph reads it, and a
        node of the body that runs on WebGPU then raises.
        """
        self.graph, self._outer = graph, outer
        self.symbols: dict[
            sympy.Symbol, Callable[[], Value]
        ] = {}  # int64 [1], made on demand: an unused node gets dropped
        self.kernels: kernels.Kernels = outer.kernels if outer else kernels.OLDEST
        self._is_frozen = False
        self._made: dict[Any, Any] = {}
        self._numbers: Iterator[int] = outer._numbers if outer else itertools.count()

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Meanwhile, making a node or a constant is an error."""
        self._is_frozen = True
        try:
            yield
        finally:
            self._is_frozen = False

    def name(self, hint: str) -> str:
        if self._is_frozen:
            raise RuntimeError(f"a rule made a {hint} while it was matching")
        return f"{hint}_{next(self._numbers)}"

    def input(self, name: str, dtype: ir.DataType, shape: Dims | None) -> Value:
        declared = None if shape is None else ir.Shape([size if isinstance(size, int) else str(size) for size in shape])
        value = Value(name=name, type=ir.TensorType(dtype), shape=declared)
        value.meta["dims"] = shape
        self.graph.inputs.append(value)
        return value

    def initializer(self, name: str, tensor: ir.Tensor | ir.LazyTensor) -> Value:
        if self._outer:
            return self._outer.initializer(name, tensor)
        tensor.name = self.name(name) if name in self.graph.initializers else name
        value = Value(name=tensor.name, type=ir.TensorType(tensor.dtype), shape=tensor.shape, const_value=tensor)
        value.meta["dims"] = tuple(tensor.shape)
        self.graph.register_initializer(value)
        return value

    def const(self, data: object, dtype: ir.DataType = INT64) -> Value:
        with np.errstate(over="ignore"):
            array = np.asarray(data).astype(dtype.numpy())
        key = (array.tobytes(), array.shape, dtype)
        if key not in self._made or not self._made[key].is_initializer():
            self._made[key] = self.initializer(self.name("const"), ir.Tensor(array))
        return self._made[key]

    def node(self, op_type: str, inputs: Sequence[Value | None], outputs: int = 1, **attributes: Any) -> list[Value]:
        """The outputs of a node. `op_type` may carry a domain, as in `com.microsoft::SwiGLU`."""
        attributes = {name: value for name, value in attributes.items() if value is not None}
        while inputs and inputs[-1] is None:  # some of onnxruntime's optimizers crash on an empty last input
            inputs = inputs[:-1]
        has_body = any(isinstance(value, ir.Graph) for value in attributes.values())
        key = (op_type, tuple(inputs), outputs, object() if has_body else repr(attributes))
        if key not in self._made or self._made[key].graph is None:
            domain, _, name = op_type.rpartition("::")
            node = ir.node(name, inputs, attributes, domain=domain, num_outputs=outputs, name=self.name(name))
            for index, value in enumerate(node.outputs):
                value.name = f"{node.name}:{index}"
                value.dtype = next((each.dtype for each in inputs if each is not None and each.dtype), FLOAT)
            self.graph.append(node)
            self._made[key] = node
        return list(self._made[key].outputs)

    def op(
        self,
        op_type: str,
        *inputs: Value | None,
        dtype: ir.DataType | None = None,
        shape: Sequence[Size] | None = None,
        **attributes: Any,
    ) -> Value:
        """A node with one output, by default of its first input's type. A type without a kernel gets a stand-in."""
        first = kernels.first_operand(op_type)
        data = inputs[first] if op_type in self.kernels else None
        if data is not None and (wide := self.computing_type(op_type, data)) != data.dtype:
            widened = [self.cast(each, wide) if each and each.dtype == data.dtype else each for each in inputs[first:]]
            result = dtype if op_type in kernels.FIXED_RESULT else wide
            value = self.op(op_type, *inputs[:first], *widened, dtype=result, shape=shape, **attributes)
            return self.cast(value, dtype or data.dtype or wide)
        (value,) = self.node(op_type, inputs, **attributes)
        return typed(value, dtype or value.dtype, shape)

    def computing_type(self, op_type: str, data: Value) -> ir.DataType:
        return kernels.computing_type(self.kernels, op_type, data.dtype or FLOAT)

    def math(
        self,
        op_type: str,
        *operands: Operand,
        dtype: ir.DataType | None = None,
        result: ir.DataType | None = None,
        **attributes: Any,
    ) -> Value:
        """An elementwise node on values, numbers and sizes, all brought to `dtype` or else to the first value's."""
        dtype = dtype or next(operand.dtype or FLOAT for operand in operands if isinstance(operand, Value))
        values = [self.cast(operand, dtype) for operand in operands]
        known = [value.meta.get("dims") for value in values]
        shape = None if None in known else broadcast(*known)  # type: ignore[arg-type]
        return self.op(op_type, *values, dtype=result or dtype, shape=shape, **attributes)

    def where(self, condition: Value, then: Operand, otherwise: Operand, dtype: ir.DataType) -> Value:
        if dtype == BOOL:  # onnxruntime has no Where for booleans
            return self.cast(self.where(condition, then, otherwise, INT32), BOOL)
        values = [self.cast(condition, BOOL), self.cast(then, dtype), self.cast(otherwise, dtype)]
        return self.op("Where", *values, dtype=dtype, shape=broadcast(*map(dims, values)))

    def cast(self, value: Operand, dtype: ir.DataType) -> Value:
        """A value, a number or a size, as a value of `dtype`."""
        if isinstance(value, sympy.Basic):
            value = self.op("Squeeze", self.size(value), shape=())
        if not isinstance(value, Value):
            return self.const(value, dtype)
        if value.dtype == dtype:
            return value
        if scalar(value) is not None:
            return self.const(constant(value), dtype)
        return self.op("Cast", value, to=int(dtype), dtype=dtype, shape=value.meta.get("dims"))

    def define(self, symbol: sympy.Symbol, source: Value, axis: int) -> None:
        self.symbols[symbol] = partial(self.op, "Shape", source, start=axis, end=axis + 1, dtype=INT64, shape=(1,))

    def size(self, expr: Size | float) -> Value:
        """A size, or arithmetic on sizes, as a [1] tensor. It is computed once, from the graph's inputs."""
        value = size_arithmetic.computed(self, expr)
        value.meta["size"] = expr
        return value

    def _fmod(self, left: Value, right: Value) -> tuple[Value, Value]:
        """C's remainder of floats, and where Python's differs: there its sign is not the divisor's."""
        rest = self.math("Mod", left, right, fmod=1)
        signs = self.math("Mul", self.math("Sign", rest), self.math("Sign", right))
        return rest, self.math("Less", signs, 0, result=BOOL)

    def remainder(self, left: Operand, right: Operand, dtype: ir.DataType = INT64) -> Value:
        """Python's `%`."""
        left, right = self.cast(left, dtype), self.cast(right, dtype)
        if not dtype.is_floating_point():
            return self.math("Mod", left, right)
        rest, differs = self._fmod(left, right)
        return self.where(differs, self.math("Add", rest, right), rest, dtype)

    def floor_divide(self, left: Operand, right: Operand, dtype: ir.DataType = INT64) -> Value:
        """Python's `//`. It is not the floor of the rounded quotient: 1.0 // 0.1 is 9."""
        left, right = self.cast(left, dtype), self.cast(right, dtype)
        if not dtype.is_floating_point():  # in int64, since the difference may not fit a narrower type
            multiple = self.math("Sub", left, self.remainder(left, right), dtype=INT64)
            return self.cast(self.math("Div", multiple, right), dtype)
        rest, differs = self._fmod(left, right)
        quotient = self.math("Sub", self.math("Div", self.math("Sub", left, rest), right), differs)
        below = self.math("Floor", quotient)
        nearest = self.math("Add", below, self.math("Greater", self.math("Sub", quotient, below), 0.5, result=BOOL))
        return self.where(self.math("Equal", right, 0, result=BOOL), self.math("Div", left, right), nearest, dtype)

    def sizes(self, shape: Sequence[Size]) -> Value:
        if all(isinstance(size, int) for size in shape):
            return self.const(list(shape))
        parts = [self.size(size) for size in shape]
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=0, shape=(len(parts),))

    def reshape(self, value: Value, shape: Sequence[Size]) -> Value:
        shape = tuple(shape)
        value = reshaped_from(value, shape)
        if dims(value) == shape:
            return value

        def code(axis: int, size: Size) -> int:
            """0 copies the input's size and -1 takes the rest, which spares most reshapes any arithmetic."""
            if isinstance(size, int):
                return size
            return 0 if dims(value)[axis : axis + 1] == (size,) else -1

        spec = [code(axis, size) for axis, size in enumerate(shape)]
        if 0 not in shape and (-1 not in spec or (spec.count(-1) == 1 and all(map(_never_zero, shape)))):
            return self.op("Reshape", value, self.const(spec), shape=shape)
        return self.op("Reshape", value, self.sizes(shape), allowzero=1, shape=shape)

    def transpose(self, value: Value, order: Sequence[int]) -> Value:
        order = list(order)
        if node := made_by(value, "Transpose"):
            value, order = node.inputs[0], [node.attributes["perm"].value[axis] for axis in order]
        shape = tuple(dims(value)[axis] for axis in order)
        return value if order == sorted(order) else self.op("Transpose", value, perm=order, shape=shape)

    def swap(self, value: Value, first: int, second: int) -> Value:
        order = list(range(len(dims(value))))
        order[first], order[second] = order[second], order[first]
        return self.transpose(value, order)

    def expand(self, value: Value, shape: Sequence[Size]) -> Value:
        shape = tuple(shape)
        return value if dims(value) == shape else self.op("Expand", value, self.sizes(shape), shape=shape)

    def slice(self, value: Value, axis: int, start: Size, length: Size, step: int = 1) -> Value:
        shape = dims(value)
        axis %= len(shape)
        if length == shape[axis] and step == 1:
            return value
        end = start + length * step
        bounds = [self.size(start), self.size(END if end == shape[axis] else end), self.size(axis), self.size(step)]
        return self.op("Slice", value, *bounds, shape=(*shape[:axis], length, *shape[axis + 1 :]))

    def concat(self, values: Sequence[Value], axis: int) -> Value:
        # torch lets an empty vector stand among tensors of any rank
        values = [value for value in values if dims(value) != (0,) and dims(value)[axis] != 0] or list(values[:1])
        if len(values) == 1:
            return values[0]
        shape = list(dims(values[0]))
        axis %= len(shape)
        total = sympy.sympify(sum(dims(value)[axis] for value in values))
        shape[axis] = int(total) if total.is_Integer else total
        return self.op("Concat", *values, axis=axis, shape=tuple(shape))

    def empty(self, shape: Dims, dtype: ir.DataType) -> Value:
        """A tensor with an axis of length 0."""
        if all(isinstance(size, int) for size in shape):
            return self.const(np.zeros(shape), dtype)
        return self.reshape(self.const([], dtype), shape)

    def arange(self, count: Size) -> Value:
        return self.op("Range", self.const(0), self.cast(count, INT64), self.const(1), shape=(count,))

    def flatten(self, value: Value, start: int) -> Value:
        """Merge the axes from `start` on."""
        return self.reshape(value, (*dims(value)[:start], math.prod(dims(value)[start:])))


def typed(value: Value, dtype: ir.DataType | None, shape: Sequence[Size] | None) -> Value:
    if dtype is not None:
        value.dtype = dtype
    if shape is not None:
        value.meta["dims"] = tuple(shape)
    return value
