"""Store the rotation's cosines and sines for every position, where they follow from a token's position alone.

That is read from the nodes that compute them. Their only input is `position_ids`, and each keeps the tokens apart: it
works element by element, or along axes of a fixed size. Frequencies that follow a call's last position fail this at
their ReduceMax, and stay computed. The stored values are those nodes' own results.
"""

from __future__ import annotations

import functools
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import onnxruntime

from exportkit.contract.signature import POSITION_IDS
from exportkit.lowering.emitter import RESHAPES, Dims, Value, dims, has_dims, operands
from exportkit.lowering.graph import Graph, ancestors, extracted, reads
from exportkit.tracing.sizes import B, S, Size

_FEWEST_ROWS = 4096  # a model with few stated positions is often run past them
_MOST_BYTES = 2**26  # of all tables. Computing a step's rows costs only a few small kernels
_ELEMENTWISE = ("Add", "Sub", "Mul", "Div", "Neg", "Pow", "Cos", "Sin", "Cast", "Where", "Identity")


def _around_tokens(shape: Dims) -> list[Size] | None:
    """The axes, with each run of fixed sizes as one. None if another size varies, or one of the two comes twice."""
    runs: list[Size] = [1]
    for size in (each for axis in shape for each in ((B, S) if axis == B * S else (axis,))):
        if isinstance(size, int):
            runs[-1] *= size
        elif size in (B, S) and size not in runs:
            runs += [size, 1]
        else:
            return None
    return runs


def _is_constant(value: Value) -> bool:
    sources = [value, *(each for node in ancestors([value]) for each in reads(node))]
    return not any(each.is_graph_input() for each in sources)


def _data_of(node: ir.Node) -> list[Value] | None:
    """The inputs from which a node takes each token's elements, if it keeps the tokens apart."""
    first, *others = inputs = operands(node)
    if not all(map(has_dims, inputs)):
        return None
    before, after = dims(first), dims(node.outputs[0])
    if node.op_type in _ELEMENTWISE:
        return inputs
    if node.op_type in ("Expand", "Transpose"):
        return [first]
    if node.op_type in RESHAPES:
        return [first] if _around_tokens(before) == _around_tokens(after) else None
    if node.op_type == "Concat":
        return inputs if isinstance(after[node.attributes["axis"].as_int()], int) else None
    if node.op_type == "Gather" and _is_constant(first):
        return others
    if node.op_type == "Gather" and _is_constant(others[0]):
        return [first] if isinstance(before[node.attributes.get_int("axis", 0)], int) else None
    if node.op_type == "Slice" and len(others) >= 3 and all(each.is_initializer() for each in others):
        axes = others[2].const_value.numpy()  # type: ignore[union-attr]
        return [first] if all(isinstance(before[axis], int) for axis in axes) else None
    return None


def follows_position_alone(table: Value, positions: Value) -> bool:
    @functools.cache
    def follows(value: Value) -> bool:
        if value is positions or _is_constant(value):
            return True
        node = value.producer()
        if node is None or None in node.inputs or not has_dims(value) or _around_tokens(dims(value)) is None:
            return False
        data = _data_of(node)
        return data is not None and all(map(follows, data))

    return follows(table)


def _computed(tables: list[Value], positions: Value, rows: int) -> list[np.ndarray]:
    model = ir.to_proto(extracted(tables, "tables", [positions]))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return list(session.run(None, {POSITION_IDS: np.arange(rows, dtype=np.int64)[None]}))


def tabulate_rotations(graph: Graph) -> None:
    """Each RotaryEmbedding comes with tables that have a row for each new token."""
    spec, positions, nodes = graph.spec, graph.inputs[POSITION_IDS], graph.nodes("RotaryEmbedding")
    tables = list(dict.fromkeys(table for node in nodes for table in operands(node)[2:]))
    if not tables:
        return
    rows = spec.max_positions or (spec.context_length and max(spec.context_length, _FEWEST_ROWS))
    reason = None
    if not all(follows_position_alone(table, positions) for table in tables):
        reason = "they are not known to follow from a token's position alone"
    elif not rows:
        reason = "the model states no longest sequence"
    elif rows * sum(dims(table)[1] for table in tables) * np.float32().itemsize > _MOST_BYTES:
        reason = f"for {rows} positions they would take over {_MOST_BYTES >> 20} MiB"
    if reason or not rows:
        graph.note(f"The rotation's tables are computed at each step: {reason}.")
        return
    for table, array in zip(tables, _computed(tables, positions, rows), strict=True):
        stored = graph.g.initializer("rotation_table", ir.Tensor(array))
        for node in nodes:
            for index in (index for index in (2, 3) if node.inputs[index] is table):
                node.replace_input_with(index, stored)
    for node in nodes:
        node.replace_input_with(1, positions)
    graph.spec = replace(spec, max_positions=rows)
    graph.note(f"The rotation's tables hold {rows} positions, and the graph raises past them.")
