"""fp16: weights, products and the cache. Norms and the residual stream stay fp32, as does whatever would overflow."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import onnx_ir as ir

from exportkit import progress
from exportkit.cache.walk import state_of
from exportkit.compat.transformers import returned_cache
from exportkit.contract.state import role_of
from exportkit.loading.weights import Matrix, Skeleton, Storage, Weight
from exportkit.lowering.emitter import FLOAT, HALF, Emitter, Value, dims, made_by, operands, typed
from exportkit.lowering.graph import Graph
from exportkit.lowering.nodes import Linear
from exportkit.lowering.rules import Pass
from exportkit.lowering.tensors import add_weight, weight_of
from exportkit.precision.bias import only_masks, within_half
from exportkit.precision.stacks import whole
from exportkit.precision.streaming import Streaming, Tensor
from exportkit.precision.uses import UNSEEN, compressible, note_incompressible, note_kept, replace_lookups
from exportkit.targets import group_query_attention as gqa
from exportkit.tasks.batches import Batch

LIMIT = float(np.finfo(np.float16).max) / 8  # other text may reach further than calibration did
_ROWS, _BATCHES = 2, 4  # of calibration
_CARRIERS = ("Split", "Reshape", "Transpose")


@dataclass
class Ranges:
    """The largest values that calibration saw, in fp32."""

    products: dict[Weight, float] = field(default_factory=dict)  # into or out of each weight's product
    cache: float | None = None

    def note_product(self, matrix: Matrix, values: Tensor) -> None:
        weight = whole(matrix.weight)  # any expert may get what one of them got
        self.products[weight] = max(self.products.get(weight, 0.0), _largest(values))

    def of_attention(self, graph: Graph) -> float:
        """Where no cache could be measured, the projections bound it."""
        return max(self.products.values(), default=0.0) if self.cache is None or graph.is_encoder else self.cache


def _largest(values: Tensor) -> float:
    return float(values.abs().max()) if values.numel() else 0.0


def largest_in(weight: Weight) -> float:
    return max(map(_largest, weight.runs()))


def measure_ranges(skeleton: Skeleton, inputs: Batch) -> Ranges:
    ranges = Ranges()
    watching = partial(Streaming, skeleton, on_input=ranges.note_product, on_output=ranges.note_product)
    batches = inputs.split(_ROWS)[:_BATCHES]
    with progress.long_step("Measuring the range of the activations", len(batches)):
        for batch in batches:
            try:
                output = watching().run(batch, use_cache=True)
            except AttributeError:  # custom code whose cache methods are gone
                output = watching().run(batch)
            for key, state in state_of(returned_cache(output)).items():
                if role_of(key).is_attention:
                    ranges.cache = max(ranges.cache or 0.0, _largest(state))
            progress.advance()
    return ranges


def fitting_half(graphs: Sequence[Graph], ranges: Ranges) -> set[Weight]:
    """The weights that fp16 can hold, with all that passes through them. The summary names the others."""
    graph = graphs[0]
    fitting, unseen, stays = set(), [], "computes" if graph.options.quantize else "stays"
    for each in compressible(graphs):
        if each.weight not in ranges.products and not each.is_table:
            unseen.append(each.weight)
            continue
        reach = max(largest_in(each.weight), ranges.products.get(each.weight, 0.0))
        if reach <= LIMIT:
            fitting.add(each.weight)
        elif each.weight in ranges.products:
            graph.note(f"{each.weight.name} {stays} in fp32: its values reach {reach:.3g}, near fp16's limit.")
    note_kept(graph, unseen, "fp32 arithmetic" if graph.options.quantize else "fp32", UNSEEN)
    return fitting


def choose_half(graphs: Sequence[Graph], ranges: Ranges) -> Pass:
    """Give those weights fp16 storage. Returns the pass that stores them so."""
    storage = dict.fromkeys(fitting_half(graphs, ranges), Storage.FP16)
    for graph in graphs:
        graph.storage |= storage
    note_incompressible(graphs)
    return partial(halve, ranges=ranges)


def _before_widening(value: Value) -> Value | None:
    """The fp16 value that this is a cast of."""
    cast = made_by(value, "Cast")
    return cast.inputs[0] if cast and cast.inputs[0].dtype == HALF else None


def to_half(g: Emitter, value: Value) -> Value:
    return _before_widening(value) or g.cast(value, HALF)


def _run_in_half(graph: Graph, node: ir.Node) -> None:
    """Give a node fp16 inputs, and widen its outputs for their readers."""
    g = graph.g
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    inputs = [each if each is None or each.dtype != FLOAT else to_half(g, each) for each in node.inputs]
    outputs = g.node(f"{node.domain}::{node.op_type}", inputs, len(node.outputs), **attributes)
    for old, new in zip(node.outputs, outputs, strict=True):
        graph.replace(old, g.cast(typed(new, HALF, old.meta.get("dims")), FLOAT))


def _halved(graph: Graph, value: Value) -> Value:
    """The fp16 initializer takes over the name."""
    value.name = f"{value.name}.fp32"
    return add_weight(graph.g, weight_of(value), HALF, dims(value))


def _widened_rows(table: Value, g: Emitter, indices: Value) -> Value:
    return g.cast(g.op("Gather", table, indices, axis=0), FLOAT)


def _halve_cache(graph: Graph) -> None:
    g, slots = graph.g, [slot for slot in graph.spec.slots if slot.role.is_attention]
    for slot in slots:
        past = graph.inputs[slot.past]
        users = [use for use in past.uses() if use.node.op_type != "Shape"]
        past.dtype = HALF
        for user, index in users:
            user.replace_input_with(index, g.cast(past, FLOAT))
    for node in graph.nodes(gqa.OP_TYPE):
        if bias := gqa.input_at(node.inputs, gqa.Input.ATTENTION_BIAS):
            node.replace_input_with(gqa.Input.ATTENTION_BIAS, within_half(g, bias))
        _run_in_half(graph, node)
    for slot in slots:
        g.graph.outputs[graph.output_names.index(slot.present)] = to_half(g, graph.output(slot.present))


def _has_bias_beside_sink(node: ir.Node) -> bool:
    bias, sink = (gqa.input_at(node.inputs, place) for place in (gqa.Input.ATTENTION_BIAS, gqa.Input.HEAD_SINK))
    return sink is not None and bias is not None and not only_masks(bias)


def _can_run_in_half(node: ir.Node) -> bool:
    """A product with an fp16 weight, or a change of layout after an fp16 result."""
    if node.op_type == Linear.OP_TYPE:
        return Linear.of(node).weights[0].dtype == HALF
    return _before_widening(operands(node)[0]) is not None


def halve(graph: Graph, ranges: Ranges) -> bool:
    """The weights whose storage is fp16, the changes of layout after an fp16 result, attention and its cache."""
    for value in graph.weights():
        if graph.storage_of(value) is Storage.FP16:
            half = _halved(graph, value)
            replace_lookups(graph, value, partial(_widened_rows, half))
            value.replace_all_uses_with(half)
    for node in graph.nodes(Linear.OP_TYPE, *_CARRIERS):
        if _can_run_in_half(node):
            _run_in_half(graph, node)
    if graph.is_encoder and not graph.nodes(gqa.OP_TYPE):
        return True
    if ranges.of_attention(graph) > LIMIT:
        graph.note("The cache and attention stay in fp32: their values come near fp16's limit.")
    elif any(map(_has_bias_beside_sink, graph.nodes(gqa.OP_TYPE))):
        graph.note("The cache and attention stay in fp32: fp16 can't hold a bias beside attention sinks.")
    else:
        _halve_cache(graph)
    return True
