"""Operators that make tensors, or move their elements without looking at them."""

from __future__ import annotations

import itertools

from exportkit.lowering.aten.table import Result, along_an_axis, translates
from exportkit.lowering.emitter import BOOL, DOUBLE, END, INT64, Emitter, Operand, Value, dims
from exportkit.tracing.sizes import Size


@translates("alias", "clone", "contiguous", "detach", "lift_fresh_copy", "to", "_to_copy", "type_as")
def _same(g: Emitter, out: Result, x: Value, *_: object) -> Value:
    return x  # the caller casts every result to its traced type


@translates("dropout")
def _dropout(g: Emitter, out: Result, x: Value, share: float, training: bool) -> Value | None:
    return None if training and share else x


@translates("view.default", "_unsafe_view", "reshape", "reshape_as", "view_as", "flatten", "unflatten")
@translates("squeeze", "unsqueeze", "atleast_2d.default")
def _reshape(g: Emitter, out: Result, x: Value, *_: object) -> Value:
    return g.reshape(x, out.dims)


@translates("expand", "expand_as", "broadcast_to")
def _expand(g: Emitter, out: Result, x: Value, *_: object) -> Value:
    return g.expand(x, out.dims)


@translates("transpose", "swapaxes")
def _transpose(g: Emitter, out: Result, x: Value, first: int, second: int) -> Value:
    return g.swap(x, first, second) if out.dims else x


@translates("t", "mT")
def _t(g: Emitter, out: Result, x: Value) -> Value:
    return g.swap(x, -1, -2) if len(out.dims) > 1 else x


@translates("permute", "numpy_T")
def _permute(g: Emitter, out: Result, x: Value, order: list[int] | None = None) -> Value:
    rank = len(out.dims)
    return g.transpose(x, range(rank)[::-1] if order is None else [axis % rank for axis in order])


@translates("slice")
def _slice(g: Emitter, out: Result, x: Value, axis: int, start: Size, end: Size, step: int) -> Value:
    start, end = start or 0, END if end is None else end
    if isinstance(start, int) and start >= 0 and isinstance(out.dims[axis], int) and isinstance(dims(x)[axis], int):
        return g.slice(x, axis, start, out.dims[axis], step)
    if step == 1 and out.dims == dims(x):
        return x
    return g.op("Slice", x, *(g.size(bound) for bound in (start, end, axis % len(out.dims), step)))


@translates("narrow")
def _narrow(g: Emitter, out: Result, x: Value, axis: int, start: Size, length: Size) -> Value:
    if isinstance(start, int):
        return g.slice(x, axis, start + dims(x)[axis] if start < 0 else start, length)
    if not isinstance(start, Value) and start + length == dims(x)[axis]:  # the last ones, so the start is not negative
        return g.slice(x, axis, start, length)
    first = g.reshape(g.cast(start, INT64), (1,))
    rest = g.op("Slice", x, first, g.size(END), g.size(axis))  # a negative start counts from the end
    return g.op("Slice", rest, g.size(0), g.size(length), g.size(axis))


@translates("select")
def _select(g: Emitter, out: Result, x: Value, axis: int, index: Operand) -> Value:
    if dims(x)[axis] == 1:
        return g.reshape(x, out.dims)
    return g.op("Gather", x, g.cast(index, INT64), axis=axis)


@translates("split", "split_with_sizes", "chunk", "tensor_split.sections")
def _split(g: Emitter, out: list[Result], x: Value, _: object, axis: int) -> list[Value]:
    lengths = [part.dims[axis] for part in out]
    starts = itertools.accumulate(lengths, initial=0)
    return [g.slice(x, axis, start, length) for start, length in zip(starts, lengths, strict=False)]


@translates("tensor_split.indices")
def _split_at(g: Emitter, out: list[Result], x: Value, places: list[Size], axis: int) -> list[Value]:
    """The places may go back or past the end, so the parts may overlap."""
    bounds = itertools.pairwise([None, *places, None])
    return [_slice(g, part, x, axis, start, end, 1) for part, (start, end) in zip(out, bounds, strict=True)]


@translates("unfold")
def _unfold(g: Emitter, out: Result, x: Value, axis: int, size: Size, step: Size) -> Value | None:
    if not dims(x):
        return None
    axis %= len(dims(x))
    starts = g.reshape(g.math("Mul", g.arange(out.dims[axis]), step), (out.dims[axis], 1))
    shape = (*out.dims[: axis + 1], size, *out.dims[axis + 1 : -1])
    windows = g.op("Gather", x, g.math("Add", starts, g.arange(size)), axis=axis, shape=shape)
    return g.transpose(windows, [*range(axis + 1), *range(axis + 2, len(shape)), axis + 1])


@translates("unbind")
def _unbind(g: Emitter, out: list[Result], x: Value, axis: int) -> list[Value]:
    return [_select(g, part, x, axis, index) for index, part in enumerate(out)]


@translates("cat", "concat", "concatenate")
def _cat(g: Emitter, out: Result, parts: list[Value], axis: int) -> Value:
    return g.concat([g.cast(part, out.dtype) for part in parts], axis)


@translates("stack")
def _stack(g: Emitter, out: Result, parts: list[Value], axis: int) -> Value:
    shape = list(out.dims)
    shape[axis] = 1
    return _cat(g, out, [g.reshape(part, shape) for part in parts], axis)


@translates("repeat")
def _repeat(g: Emitter, out: Result, x: Value, counts: list[Size]) -> Value:
    padded = g.reshape(x, (1,) * (len(counts) - len(dims(x))) + dims(x))
    return g.op("Tile", padded, g.sizes(counts)) if counts else x


@translates("repeat_interleave.self_int")
def _repeat_interleave(g: Emitter, out: Result, x: Value, count: Size, axis: int | None, *_: object) -> Value:
    split = len(dims(x)) if axis is None else axis % len(dims(x)) + 1
    before, after = dims(x)[:split], dims(x)[split:]
    return g.reshape(g.expand(g.reshape(x, (*before, 1, *after)), (*before, count, *after)), out.dims)


@translates("pad")
def _pad(g: Emitter, out: Result, x: Value, amounts: list[Size], mode: str, fill: Operand) -> Value | None:
    return _constant_pad(g, out, x, amounts, fill or 0) if mode == "constant" else None


@translates("constant_pad_nd")
def _constant_pad(g: Emitter, out: Result, x: Value, amounts: list[Size], fill: Operand) -> Value:
    if 0 in dims(x):
        return _filled(g, out, fill)
    if not amounts:
        return x
    # For every axis: when onnxruntime moves a Transpose past a Pad, it overlooks the input that names some.
    by_axis = [*amounts, *[0] * (2 * len(dims(x)) - len(amounts))][::-1]
    return g.op("Pad", x, g.sizes(by_axis[1::2] + by_axis[::2]), g.cast(fill, out.dtype))


@translates("flip")
@along_an_axis
def _flip(g: Emitter, out: Result, x: Value, axes: list[int]) -> Value:
    if not axes:
        return x
    return g.op("Slice", x, *(g.const(each) for each in ([-1] * len(axes), [-END] * len(axes), axes, [-1] * len(axes))))


@translates("tril")
def _tril(g: Emitter, out: Result, x: Value, diagonal: Operand, upper: int = 0) -> Value:
    return g.op("Trilu", g.cast(x, INT64) if out.dtype == BOOL else x, g.cast(diagonal, INT64), upper=upper)


@translates("triu")
def _triu(g: Emitter, out: Result, x: Value, diagonal: Operand) -> Value:
    return _tril(g, out, x, diagonal, upper=1)


@translates("scalar_tensor")
def _filled(g: Emitter, out: Result, fill: Operand, *_: object) -> Value:
    return g.expand(g.cast(fill, out.dtype), out.dims)


translates("zeros", "zeros_like", "new_zeros", "zero", "empty", "empty_like", "new_empty")(
    lambda g, out, *_: _filled(g, out, 0)
)
translates("ones", "ones_like", "new_ones")(lambda g, out, *_: _filled(g, out, 1))
translates("full", "full_like", "fill", "copy")(lambda g, out, _, fill, *rest: _filled(g, out, fill))
translates("new_full")(lambda g, out, _, shape, fill, *rest: _filled(g, out, fill))
translates("arange.default")(lambda g, out, *_: g.arange(out.dims[0]))


@translates("arange.start")
def _arange_from(g: Emitter, out: Result, start: Size, *_: object) -> Value:
    return _arange_by(g, out, start, None, 1)


@translates("arange.start_step")
def _arange_by(g: Emitter, out: Result, start: Size, end: Size, step: Size, *_: object) -> Value:
    has_fractions = out.dtype.is_floating_point() and DOUBLE in (g.size(start).dtype, g.size(step).dtype)
    return g.math(
        "Add", g.math("Mul", g.arange(out.dims[0]), step, dtype=DOUBLE if has_fractions else out.dtype), start
    )


@translates("slice_scatter")
def _slice_scatter(
    g: Emitter, out: Result, x: Value, part: Value, axis: int, start: Size, end: Size, step: int
) -> Value:
    part = g.cast(part, out.dtype)
    if dims(part) == out.dims:
        return part
    if 0 in dims(part):
        return x
    axis %= len(out.dims)
    head = x.meta.get(f"head of axis {axis}")
    if head and step == 1 and start == dims(head)[axis] == out.dims[axis] - dims(part)[axis]:
        return g.concat([head, part], axis)  # the two writes leave nothing of what they were made into
    bounds = (start or 0, END if end is None else end, 0, step)
    places = g.op("Slice", g.arange(out.dims[axis]), *map(g.size, bounds), shape=(dims(part)[axis],))
    shape = [1] * len(out.dims)
    shape[axis] = dims(part)[axis]
    written = g.op("ScatterElements", x, g.expand(g.reshape(places, shape), dims(part)), part, axis=axis)
    if step == 1 and not start:
        written.meta[f"head of axis {axis}"] = part
    return written


@translates("select_scatter")
def _select_scatter(g: Emitter, out: Result, x: Value, part: Value, axis: int, index: Operand) -> Value:
    shape = list(out.dims)
    shape[axis] = 1
    places = g.expand(g.cast(index, INT64), shape)
    return g.op("ScatterElements", x, places, g.reshape(g.cast(part, out.dtype), shape), axis=axis)
