"""Rotation as onnxruntime's RotaryEmbedding.

The kernel's tables are the model's own cosines and sines of this step, a row for each token. So every RoPE variant,
switch and padding is right, and no table limits the length.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

from exportkit.lowering.elements import Elements
from exportkit.lowering.emitter import FLOAT, MICROSOFT, RESHAPES, Emitter, Value, dims, made_by
from exportkit.lowering.graph import Graph
from exportkit.lowering.match import last_axis_slice, operands
from exportkit.tracing.sizes import B, S

_UNEQUAL = "Standard operators in rotation: its tables are not known to turn both elements of a pair alike."


class _Rotation(NamedTuple):
    x: Value
    cos: Value
    sin: Value
    interleaved: bool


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
    if cut is None or dims(first) != dims(second) or dims(cut[0])[-1] != 2 * dims(first)[-1]:
        return None
    expected = [(cut[0], 0, 2), (cut[0], 1, 2)] if interleaved else [(cut[0], 0, 1), (cut[0], dims(first)[-1], 1)]
    return cut[0] if [cut, last_axis_slice(second)] == expected else None


def _pairs_are_equal(graph: Graph, table: Value, interleaved: bool) -> bool:
    """Whether, at every size and position, a full-width table has one value for both elements of each pair."""
    key = f"pairs are equal {interleaved}"
    if key not in table.meta:
        elements, half = Elements(graph.token_inputs[1]), dims(table)[-1] // 2
        (*token, pair), inside = elements.any_index((*dims(table)[:-1], half))
        places = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + half)
        first, second = (elements.at(table, (*token, place)) for place in places)
        table.meta[key] = elements.solver.proves(first == second, *inside)
    return bool(table.meta[key])


def _half_table(graph: Graph, table: Value, interleaved: bool) -> Value | None:
    """One element of each pair, which is all that the kernel takes."""
    if not dims(table) or dims(table)[-1] == 1:
        return None
    if _pairs_are_equal(graph, table, interleaved):
        return graph.g.slice(table, -1, 0, dims(table)[-1] // 2, 1 + interleaved)
    if _UNEQUAL not in graph.facts.notes:
        graph.facts.notes.append(_UNEQUAL)
    return None


def _turned(value: Value) -> tuple[Value, bool] | None:
    """x, and whether it is interleaved, if `value` is (-x2, x1)."""
    found = _two_parts(value)
    negated = made_by(found[0][0], "Neg") if found else None
    x = _source_of(found[0][1], negated.inputs[0], found[1]) if found and negated else None
    return (x, found[1]) if found and x is not None else None


def _by_rotate_half(graph: Graph, result: Value) -> _Rotation | None:
    """x * cos + (-x2, x1) * sin"""
    for straight, across in operands(result, "Add"):
        for rotated, sin in operands(across, "Mul"):
            if found := _turned(rotated):
                x, interleaved = found
                for cos in (other for source, other in operands(straight, "Mul") if source is x):
                    half_cos, half_sin = (_half_table(graph, table, interleaved) for table in (cos, sin))
                    if half_cos is not None and half_sin is not None:
                        return _Rotation(x, half_cos, half_sin, interleaved)
    return None


def _by_halves(result: Value) -> _Rotation | None:
    """(x1 * cos - x2 * sin, x2 * cos + x1 * sin)"""
    found = _two_parts(result)
    if found is None:
        return None
    (first, second), interleaved = found
    terms = {frozenset(pair) for term, _ in operands(second, "Add") for pair in operands(term, "Mul")}
    for left, right in operands(first, "Sub"):
        for (x1, cos), (x2, sin) in itertools.product(operands(left, "Mul"), operands(right, "Mul")):
            x = _source_of(x1, x2, interleaved)
            if x is not None and terms == {frozenset((x2, cos)), frozenset((x1, sin))}:
                return _Rotation(x, cos, sin, interleaved)
    return None


def _emit(g: Emitter, rotation: _Rotation) -> Value | None:
    shape = dims(rotation.x)
    heads_first = len(shape) == 4 and shape[2] == S
    if len(shape) != 4 or shape[0] != B or shape[1 + heads_first] != S:
        return None
    half = shape[3] // 2
    per_token = (B, 1, S, half) if heads_first else (B, S, 1, half)
    if any(dims(table) not in (per_token, (1, *per_token[1:])) for table in (rotation.cos, rotation.sin)):
        return None
    x = g.swap(rotation.x, 1, 2) if heads_first else rotation.x
    cos, sin = (g.reshape(g.expand(table, per_token), (B * S, half)) for table in (rotation.cos, rotation.sin))
    flat = g.flatten(x, 2)
    rotated = g.op(
        f"{MICROSOFT}::RotaryEmbedding",
        *(flat, g.reshape(g.arange(B * S), (B, S)), cos, sin),
        interleaved=int(rotation.interleaved),
        num_heads=dims(x)[2],
        rotary_embedding_dim=shape[3],
        shape=dims(flat),
    )
    rotated = g.reshape(rotated, dims(x))
    return g.swap(rotated, 1, 2) if heads_first else rotated


def fuse_rotations(graph: Graph) -> None:
    for node in graph.nodes("Add", "Concat", "Reshape"):
        result = node.outputs[0]
        if result.dtype != FLOAT or len(result.meta.get("dims") or ()) != 4:
            continue
        rotation = _by_rotate_half(graph, result) if node.op_type == "Add" else _by_halves(result)
        fused = _emit(graph.g, rotation) if rotation and dims(rotation.x) == dims(result) else None
        if fused is not None:
            graph.replace(result, fused)
            graph.count("rotation")
