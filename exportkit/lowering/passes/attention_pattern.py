"""Read one layer's attention out of the standard operators that its own code traced to."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from exportkit.lowering.emitter import FLOAT, RESHAPES, Emitter, Value, dims, made_by, scalar
from exportkit.lowering.match import NoMatch, last_axis_slice, only_user, operands
from exportkit.tracing.sizes import B, S, T

LOWEST = float(np.finfo(np.float32).min)
HIDDEN = -1e4  # a bias at or below this hides a key


@dataclass(frozen=True)
class Scores:
    """softcap * tanh(query . key * scale / softcap) + the sum of the biases"""

    query: Value
    key: Value  # transposed
    scale: float = 1.0
    softcap: float | None = None
    biases: tuple[Value, ...] = field(default=())


@dataclass(frozen=True)
class Attention:
    scores: Scores
    key: Value
    value: Value
    sink: Value | None
    output: Value  # [B, heads, S, head_size], or with the first two merged


def _times(g: Emitter, scores: Scores, factor: float) -> Scores:
    softcap = scores.softcap and scores.softcap * factor
    biases = tuple(g.math("Mul", bias, factor) for bias in scores.biases)
    return replace(scores, scale=scores.scale * factor, softcap=softcap, biases=biases)


def _scores(g: Emitter, value: Value) -> Scores | None:
    if (value.meta.get("dims") or ())[-2:] != (S, T):
        return None
    if product := made_by(value, "MatMul"):
        return Scores(*product.inputs)
    if (node := made_by(value, *RESHAPES)) and (inner := _scores(g, node.inputs[0])):
        # some models merge the batch and the heads for the product
        biases = tuple(g.reshape(g.expand(bias, dims(node.inputs[0])), dims(value)) for bias in inner.biases)
        return replace(inner, biases=biases)
    if (node := made_by(value, "Tanh")) and (inner := _scores(g, node.inputs[0])):
        return None if inner.biases or inner.softcap else replace(inner, softcap=1.0)
    if node := made_by(value, "Where"):
        for kept, (then, otherwise) in ((1, (0, LOWEST)), (2, (LOWEST, 0))):
            if (scalar(node.inputs[3 - kept]) or 0) <= HIDDEN and (inner := _scores(g, node.inputs[kept])):
                return replace(inner, biases=(*inner.biases, g.where(node.inputs[0], then, otherwise, FLOAT)))
    for op_type in ("Add", "Mul", "Div", "Max"):
        for left, right in operands(value, op_type):
            number = scalar(right)
            if (op_type != "Add" and number is None) or not (inner := _scores(g, left)):
                continue
            if op_type == "Add":
                return replace(inner, biases=(*inner.biases, right))
            if op_type == "Max" and number and number <= LOWEST:
                return inner
            if op_type != "Max" and number and number > 0:
                return _times(g, inner, number if op_type == "Mul" else 1 / number)
    return None


def _without_sink(g: Emitter, logits: Value) -> tuple[Value, Value | None]:
    """Undo `cat(scores, sinks) - max`, and return the sinks as [heads]."""
    for shifted, largest in operands(logits, "Sub"):
        if (node := made_by(largest, "ReduceMax")) and node.inputs[0] is shifted and dims(largest)[-1] == 1:
            logits = shifted
    joined = made_by(logits, "Concat")
    if not joined or len(joined.inputs) != 2 or dims(joined.inputs[1])[-1] != 1:
        return logits, None
    sink = joined.inputs[1]
    while node := made_by(sink, "Expand"):
        sink = node.inputs[0]
    if dims(sink) != (1, dims(logits)[1], 1, 1):
        raise NoMatch("its attention sinks vary by token")
    return joined.inputs[0], g.flatten(sink, 0)


def _ungrouped(g: Emitter, value: Value) -> Value:
    """Undo the repetition of keys or values for grouped heads, and any merging of the batch with the heads."""
    node = made_by(value, *RESHAPES)
    if node and (spread := made_by(node.inputs[0], "Expand")):
        shape = dims(spread.inputs[0])
        if len(shape) == 5 and shape[2] == 1 and dims(spread.outputs[0])[1] == shape[1]:
            return g.reshape(spread.inputs[0], (*shape[:2], *shape[3:]))
    if node and len(dims(value)) == 3 and dims(node.inputs[0])[-2:] == dims(value)[-2:]:
        return node.inputs[0]
    return value


def read_attention(g: Emitter, probabilities: Value) -> Attention | None:
    """The attention around a Softmax, None if that is something else, or NoMatch with the reason."""
    softmax = probabilities.producer()
    shape = probabilities.meta.get("dims") or ()
    if softmax is None or shape[-2:] not in ((S, T), (S, T + 1)) or softmax.attributes["axis"].value != len(shape) - 1:
        return None
    logits, sink = _without_sink(g, softmax.inputs[0])  # type: ignore[arg-type]
    if sink is not None:
        probabilities = only_user(probabilities, "Slice")
        if probabilities is None or (last_axis_slice(probabilities) or ())[1:] != (0, 1):
            raise NoMatch("it uses its attention sinks in a way of its own")
    probabilities = only_user(probabilities, "Reshape") or probabilities
    output, scores = only_user(probabilities, "MatMul"), _scores(g, logits)
    if output is None or output.producer().inputs[0] is not probabilities or dims(probabilities)[-2:] != (S, T):
        raise NoMatch("its attention weights do more than multiply the values")
    if scores is None:
        raise NoMatch("its scores are no scaled product of queries and keys plus a bias")
    key = _ungrouped(g, g.swap(scores.key, -1, -2))
    for unscaled, factor in operands(key, "Mul"):
        if (number := scalar(factor)) and number > 0:
            key, scores = _ungrouped(g, unscaled), replace(scores, scale=scores.scale * number)
    if len(dims(scores.query)) not in (3, 4) or dims(key)[0] != B:
        raise NoMatch("its heads are laid out in a way of its own")
    return Attention(scores, key, _ungrouped(g, output.producer().inputs[1]), sink, output)
