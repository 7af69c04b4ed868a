"""Rotation as onnxruntime's RotaryEmbedding.

The kernel's tables are the model's own cosines and sines of this step, a row for each token. So every RoPE variant,
switch and padding is right, and no table limits the length.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from exportkit.contract.signature import ATTENTION_MASK
from exportkit.lowering.elements import Elements
from exportkit.lowering.emitter import FLOAT, MICROSOFT, RESHAPES, Dims, Value, dims, has_dims, made_by
from exportkit.lowering.graph import Graph
from exportkit.lowering.patterns import Cut, Op, Var, last_axis_slice, only_user
from exportkit.lowering.rules import Refusal, Rule, require
from exportkit.tracing.sizes import B, S

_UNEQUAL = "its tables are not known to turn both elements of a pair alike"

# x1 and x2 are the halves of x, or its even and odd elements.
_X, _X1, _X2, _COS, _SIN = Var(), Var(), Var(), Var(), Var()
_TURNED = Var()  # (-x2, x1)
_WHOLE = _X * _COS + _TURNED * _SIN
_FIRST_PART, _SECOND_PART = _X1 * _COS - _X2 * _SIN, _X2 * _COS + _X1 * _SIN


class _Rotation(NamedTuple):
    result: Value
    x: Value  # [B, heads, S, size] or [B, S, heads, size]
    tables: tuple[Value, Value]  # the cosines and the sines
    interleaved: bool
    full_width: bool  # the tables have an entry for each element, and not one for each pair
    unzips: bool = False  # the pairs are interleaved in x, and the result has their elements in its halves

    @property
    def heads_first(self) -> bool:
        return dims(self.x)[2] == S

    @property
    def table_shape(self) -> Dims:
        """With one entry for each pair, which is all that the kernel takes."""
        half = dims(self.x)[3] // 2
        return (B, 1, S, half) if self.heads_first else (B, S, 1, half)


def _two_parts(value: Value) -> tuple[list[Value], bool] | None:
    """The halves of a concatenation on the last axis, or the two strands of an interleaving."""
    flattened = made_by(value, *RESHAPES)
    joined = made_by(flattened.inputs[0] if flattened else value, "Concat")
    if not joined or len(joined.inputs) != 2 or joined.attributes["axis"].value != len(dims(joined.outputs[0])) - 1:
        return None
    if not flattened:
        return list(joined.inputs), False
    strands = [made_by(part, *RESHAPES) for part in joined.inputs]
    return ([node.inputs[0] for node in strands], True) if all(strands) and dims(joined.outputs[0])[-1] == 2 else None


def _source_of(first: Value, second: Value, interleaved: bool) -> Value | None:
    """The tensor whose two halves, or whose even and odd elements, these are."""
    cut = last_axis_slice(first)
    if cut is None or dims(first) != dims(second) or dims(cut.source)[-1] != 2 * dims(first)[-1]:
        return None
    x, half = cut.source, dims(first)[-1]
    expected = [Cut(x, 0, 2), Cut(x, 1, 2)] if interleaved else [Cut(x, 0, 1), Cut(x, half, 1)]
    return x if [cut, last_axis_slice(second)] == expected else None


def _of_the_whole(result: Value) -> Iterator[_Rotation]:
    for bound in _WHOLE.matches(result):
        if turned := _two_parts(bound[_TURNED]):
            (negated, x1), interleaved = turned
            for inner in Op("Neg", _X2).matches(negated):
                if _source_of(x1, inner[_X2], interleaved) is bound[_X]:
                    yield _Rotation(result, bound[_X], (bound[_COS], bound[_SIN]), interleaved, full_width=True)


def _part_by_part(result: Value) -> Iterator[_Rotation]:
    if parts := _two_parts(result):
        (first, second), interleaved = parts
        for in_first in _FIRST_PART.matches(first):
            for bound in _SECOND_PART.matches(second, in_first):
                if (x := _source_of(bound[_X1], bound[_X2], interleaved)) is not None:
                    yield _Rotation(result, x, (bound[_COS], bound[_SIN]), interleaved, full_width=False)
                elif not interleaved and (x := _source_of(bound[_X1], bound[_X2], interleaved=True)) is not None:
                    yield _Rotation(result, x, (bound[_COS], bound[_SIN]), True, full_width=False, unzips=True)


def _rotations(node: ir.Node) -> Iterator[_Rotation]:
    (result,) = node.outputs
    if result.dtype == FLOAT and has_dims(result) and len(dims(result)) == 4:
        yield from _of_the_whole(result) if node.op_type == "Add" else _part_by_part(result)


def _pairs_are_equal(graph: Graph, table: Value, interleaved: bool) -> bool:
    """Whether, at every size and position, a full-width table has one value for both elements of each pair."""
    key = f"pairs are equal {interleaved}"
    if key not in table.meta:
        elements, half = Elements(graph.inputs.get(ATTENTION_MASK)), dims(table)[-1] // 2
        (*token, pair), inside = elements.any_index((*dims(table)[:-1], half))
        places = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + half)
        first, second = (elements.at(table, (*token, place)) for place in places)
        table.meta[key] = elements.solver.proves(first == second, *inside)
    return bool(table.meta[key])


def _check(graph: Graph, rotation: _Rotation) -> None:
    shape, table_shapes = dims(rotation.x), [dims(table) for table in rotation.tables]
    if rotation.full_width:
        require(all(each and each[-1] != 1 for each in table_shapes), "its tables have one value for a whole head")
        if not all(_pairs_are_equal(graph, table, rotation.interleaved) for table in rotation.tables):
            raise Refusal(_UNEQUAL, note=f"Standard operators in rotation: {_UNEQUAL}.")
        table_shapes = [(*each[:-1], each[-1] // 2) for each in table_shapes]
    require(shape == dims(rotation.result), "its tables broadcast what they turn")
    require(shape[0] == B and S in shape[1:3], "it is not by batch and token")
    by_token = (rotation.table_shape, (1, *rotation.table_shape[1:]))
    require(all(each in by_token for each in table_shapes), "its tables do not have one row for each token")


def _with_the_rest(rotation: _Rotation) -> tuple[Value, Value]:
    """What the kernel takes and gives: whole heads, if x is their first part and the rest is put back as it was."""
    cut, joined = last_axis_slice(rotation.x), only_user(rotation.result, "Concat")
    if cut and joined and not rotation.unzips and (cut.start, cut.step) == (0, 1) and dims(joined) == dims(cut.source):
        first, *others = made_by(joined, "Concat").inputs
        rest = Cut(cut.source, dims(rotation.x)[-1], 1)
        if first is rotation.result and list(map(last_axis_slice, others)) == [rest] and dims(joined)[-1] % 2 == 0:
            return cut.source, joined
    return rotation.x, rotation.result


def _rewrite(graph: Graph, rotation: _Rotation) -> None:
    g, half = graph.g, rotation.table_shape[-1]

    def row_for_each_token(table: Value) -> Value:
        if rotation.full_width:
            table = g.slice(table, -1, 0, half, step=2 if rotation.interleaved else 1)
        return g.reshape(g.expand(table, rotation.table_shape), (B * S, half))

    x, result = _with_the_rest(rotation)
    x = g.swap(x, 1, 2) if rotation.heads_first else x
    flat = g.flatten(x, 2)
    rotated = g.op(
        f"{MICROSOFT}::RotaryEmbedding",
        flat,
        g.reshape(g.arange(B * S), (B, S)),
        *map(row_for_each_token, rotation.tables),
        interleaved=int(rotation.interleaved),
        num_heads=dims(x)[2],
        rotary_embedding_dim=2 * half,
        shape=dims(flat),
    )
    if rotation.unzips:
        rotated = g.swap(g.reshape(rotated, (*dims(x)[:3], half, 2)), 3, 4)
    rotated = g.reshape(rotated, dims(x))
    graph.replace(result, g.swap(rotated, 1, 2) if rotation.heads_first else rotated)


fuse_rotations = Rule(
    name="rotation",
    op_types=("Add", "Concat", "Reshape"),
    pattern=_rotations,
    check=_check,
    rewrite=_rewrite,
    is_fusion=True,
)
