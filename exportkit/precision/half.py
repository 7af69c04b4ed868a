"""fp16: weights, products and the cache. Norms and the residual stream stay fp32, as does whatever would overflow."""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from exportkit.cache.walk import state_of
from exportkit.compat.transformers import returned_cache
from exportkit.loading.weights import Skeleton
from exportkit.lowering.emitter import FLOAT, HALF, Emitter, Value, dims, made_by, typed
from exportkit.lowering.graph import Graph
from exportkit.lowering.tensors import StreamedTensor
from exportkit.precision.bias import only_masks, within_half
from exportkit.precision.streaming import Matrix, Streaming, Tensor
from exportkit.precision.tables import compressible, replace_lookups

LIMIT = float(np.finfo(np.float16).max) / 8  # other text may reach further than calibration did
CACHE = 0  # the key of the cache's range, among the ids of weights
_ROWS = 2  # of calibration text at once, and four times that in all
_CARRIERS = ("Split", "Reshape", "Transpose")
_BIAS, _SINK = 10, 11  # among the inputs of GroupQueryAttention


def measure_ranges(skeleton: Skeleton, ids: Tensor) -> dict[int, float]:
    """By a weight's id: the largest value into or out of its product, in fp32."""
    ranges: dict[int, float] = defaultdict(float)

    def note(matrix: Matrix | None, values: Tensor) -> None:
        key = CACHE if matrix is None else id(matrix.tensor)
        ranges[key] = max(ranges[key], float(values.abs().max()) if values.numel() else 0.0)

    for batch in ids[: 4 * _ROWS].split(_ROWS):
        try:
            output = Streaming(skeleton, on_input=note, on_output=note).run(batch, use_cache=True)
        except AttributeError:  # custom code whose cache methods are gone: its projections bound its cache
            output = Streaming(skeleton, on_input=note, on_output=note).run(batch)
        for key, state in state_of(returned_cache(output)).items():
            if key.endswith((".key", ".value")):
                note(None, state)
    return dict(ranges)


def choose_half(graph: Graph, ranges: dict[int, float]) -> None:
    """Mark the weights that fp16 can hold, with all that passes through them."""
    for weight in compressible(graph):
        tensor = weight.meta["tensor"]
        largest = max(float(part.abs().max()) for _, part in Matrix(graph.skeleton, tensor).chunks())
        reach = max(largest, ranges.get(id(tensor), 0.0 if weight.meta["is_table"] else torch.inf))
        if reach <= LIMIT:
            weight.meta["storage"] = 16
        elif id(tensor) in ranges:
            graph.facts.notes.append(f"{weight.name} stays in fp32: its values reach {reach:.3g}, near fp16's limit.")


def _to_half(g: Emitter, value: Value) -> Value:
    """Looks back through a cast from fp16."""
    widened = made_by(value, "Cast")
    return widened.inputs[0] if widened and widened.inputs[0].dtype == HALF else g.cast(value, HALF)


def _run_in_half(graph: Graph, node: Any) -> None:
    """Give a node fp16 inputs, and widen its outputs for their readers."""
    g = graph.g
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    inputs = [each if each is None or each.dtype != FLOAT else _to_half(g, each) for each in node.inputs]
    outputs = g.node(f"{node.domain}::{node.op_type}", inputs, len(node.outputs), **attributes)
    for old, new in zip(node.outputs, outputs, strict=True):
        graph.replace(old, g.cast(typed(new, HALF, old.meta.get("dims")), FLOAT))


def _halved(graph: Graph, weight: Value) -> Value:
    source: Any = weight.const_value
    name, weight.name = str(weight.name), f"{weight.name}.fp32"
    half = graph.g.initializer(name, StreamedTensor(source.chunks, HALF, dims(weight)))
    half.meta.update(weight.meta)
    return half


def _widened_rows(table: Value, g: Emitter, indices: Value) -> Value:
    return g.cast(g.op("Gather", table, indices, axis=0), FLOAT)


def _halve_cache(graph: Graph) -> None:
    g = graph.g
    for slot in (slot for slot in graph.spec.slots if slot.name in ("key", "value")):
        past = graph.past[slot.key]
        users = list(past.uses())
        past.dtype = HALF
        for user, index in users:
            user.replace_input_with(index, g.cast(past, FLOAT))
    for node in graph.nodes("GroupQueryAttention"):
        node.replace_input_with(_BIAS, within_half(g, node.inputs[_BIAS]))
        _run_in_half(graph, node)
    for index, name in enumerate(graph.output_names):
        if name.endswith((".key", ".value")):
            g.graph.outputs[index] = _to_half(g, g.graph.outputs[index])


def _has_bias_beside_sink(node: ir.Node) -> bool:
    bias, sink = (*node.inputs, None)[_BIAS : _SINK + 1]
    return sink is not None and bias is not None and not only_masks(bias)


def halve(graph: Graph, ranges: dict[int, float]) -> None:
    for weight in list(graph.g.graph.initializers.values()):
        if weight.meta.get("storage") == 16 and weight.uses():
            half = _halved(graph, weight)
            replace_lookups(graph, weight, partial(_widened_rows, half))
            weight.replace_all_uses_with(half)
    for node in graph.nodes("Linear", *_CARRIERS):
        widened = made_by(node.inputs[0], "Cast")
        if node.inputs[1].dtype == HALF if node.op_type == "Linear" else widened and widened.inputs[0].dtype == HALF:
            _run_in_half(graph, node)
    if ranges.get(CACHE, max(ranges.values(), default=0.0)) > LIMIT:
        graph.facts.notes.append("The cache and attention stay in fp32: their values come near fp16's limit.")
    elif any(map(_has_bias_beside_sink, graph.nodes("GroupQueryAttention"))):
        graph.facts.notes.append("The cache and attention stay in fp32: fp16 can't hold a bias beside attention sinks.")
    else:
        _halve_cache(graph)
