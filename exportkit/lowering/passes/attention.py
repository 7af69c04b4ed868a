"""Lower each `Attention` node: with its cache as onnxruntime's GroupQueryAttention, or to the model's own operators.

The kernel is given every row at the full length, and the model's own mask as `attention_bias`. That is right for any
padding. With a static cache its `total_sequence_length` is the buffers' size, which it takes for an upper bound.
"""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace

import onnx_ir as ir

from exportkit.contract.state import KEY
from exportkit.lowering.emitter import FLOAT, INT32, MICROSOFT, Emitter, Value, dims, typed
from exportkit.lowering.graph import Graph
from exportkit.lowering.nodes import Attention
from exportkit.lowering.passes.attention_cache import appended, made_from, require_only_readers
from exportkit.lowering.passes.attention_mask import established_window
from exportkit.lowering.passes.attention_shared import read_shared_cache, takes_shared_cache, writer_of
from exportkit.lowering.rules import Refusal, Rule, itself, require
from exportkit.targets import Kernel
from exportkit.targets import group_query_attention as gqa
from exportkit.tracing.sizes import B, S, T


def _made_from_cache(graph: Graph, node: ir.Node) -> set[Value]:
    """The values that follow from the updated cache, of those that this attention could read.

    The kernel writes that cache, so it can take none of them. The search ends at its own result and at later layers'.
    """
    attention, layers = Attention.of(node), graph.attention_layers
    from_here = [each for each in graph.nodes(Attention.OP_TYPE) if layers[each] >= layers[node]]
    return made_from(graph, (attention.key, attention.value), from_here)


def _window(graph: Graph, attention: Attention) -> int | None:
    """The kernel skips keys outside a window. The bias hides them too, so this only saves time."""
    if attention.bias is None:
        raise Refusal("it has no mask")
    return established_window(graph, attention.bias)


def _check_heads(graph: Graph, attention: Attention) -> None:
    _, kv_heads, _, size = dims(attention.key)
    require(dims(attention.value) == dims(attention.key), "its keys and values differ in width")
    require(size % 8 == 0, f"its head size, {size}, is no multiple of 8")
    require(dims(attention.query)[1] % kv_heads == 0, "its query heads do not divide among its key heads")
    require(not (attention.softcap and graph.target.for_browsers), "WebGPU's kernel would ignore its softcap")


def _check_reader(graph: Graph, node: ir.Node) -> None:
    """Of attention whose cache another layer writes."""
    _check_heads(graph, Attention.of(node))
    _window(graph, Attention.of(node))


def _with_fused_readers(graph: Graph, node: ir.Node) -> list[ir.Node]:
    """The node, and the others with its keys and values that the kernel will take."""
    attention, nodes = Attention.of(node), [node]
    for other in graph.nodes(Attention.OP_TYPE) if takes_shared_cache(graph) else ():
        reader = Attention.of(other)
        if other is not node and reader.key is attention.key and reader.value is attention.value:
            with suppress(Refusal):
                _check_reader(graph, other)
                nodes.append(other)
    return nodes


def _check(graph: Graph, node: ir.Node) -> None:
    attention = Attention.of(node)
    if writer_of(graph, attention):
        return _check_reader(graph, node)
    key, value = (appended(graph, present).new for present in (attention.key, attention.value))
    _check_heads(graph, attention)
    after_cache = _made_from_cache(graph, node)
    require(attention.bias not in after_cache, "its mask depends on its cache")
    require(not after_cache & {attention.query, attention.sink, key, value}, "its inputs depend on its cache")
    require(
        graph.spec.splits_calls or not graph.target.appends_by_row,
        f"the {graph.target.name} kernel takes a second turn a row at a time, and this model needs the whole call",
    )
    if graph.spec.is_static:  # the kernel leaves the unused slots as they came, and other readers count on zeros
        require_only_readers(graph, _with_fused_readers(graph, node))
    _window(graph, attention)


def kernel_operands(graph: Graph, node: ir.Node) -> list[tuple[Value, Value]]:
    """The past and the new entries, of the keys and of the values. Raises Refusal unless the kernel takes the node."""
    _check(graph, node)
    attention = Attention.of(node)
    states = (appended(graph, present) for present in (attention.key, attention.value))
    return [(state.past, state.new) for state in states]


def _by_token(g: Emitter, by_head: Value) -> Value:
    return g.flatten(g.swap(by_head, 1, 2), 2)


def _append_and_attend(graph: Graph, attention: Attention) -> Value:
    """The kernel's present replaces the model's own."""
    g = graph.g
    slot, past_key, key, _ = appended(graph, attention.key)
    _, past_value, value, _ = appended(graph, attention.value)
    heads, (_, kv_heads, _, size) = dims(attention.query)[1], dims(key)
    inputs = {
        gqa.Input.QUERY: _by_token(g, attention.query),
        gqa.Input.KEY: _by_token(g, key),
        gqa.Input.VALUE: _by_token(g, value),
        gqa.Input.PAST_KEY: past_key,
        gqa.Input.PAST_VALUE: past_value,
        gqa.Input.SEQLENS_K: g.expand(g.cast(graph.tokens - 1, INT32), (B,)),
        gqa.Input.TOTAL_SEQUENCE_LENGTH: g.cast(T, INT32),
        gqa.Input.ATTENTION_BIAS: attention.bias,
        gqa.Input.HEAD_SINK: attention.sink,
    }
    if graph.target.has(Kernel.QUERY_SEQLENS):
        inputs[gqa.Input.QUERY_SEQLENS] = g.expand(g.cast(S, INT32), (B,))
    output, present_key, present_value = g.node(
        f"{MICROSOFT}::{gqa.OP_TYPE}",
        gqa.in_order(inputs),
        3,
        num_heads=heads,
        kv_num_heads=kv_heads,
        scale=attention.scale,
        softcap=attention.softcap,
        local_window_size=slot.window or _window(graph, attention),
        sliding_window_cache=1 if slot.window else None,
    )
    for old, new, past in ((attention.key, present_key, past_key), (attention.value, present_value, past_value)):
        graph.replace(old, typed(new, None, dims(past if slot.capacity else old)))
    return typed(output, FLOAT, (B, S, heads * size))


def to_kernel(graph: Graph, node: ir.Node) -> None:
    g, attention = graph.g, Attention.of(node)
    _, heads, _, size = dims(attention.query)
    if writer := writer_of(graph, attention):
        output = read_shared_cache(graph, attention, writer, _by_token(g, attention.query), _window(graph, attention))
    else:
        output = _append_and_attend(graph, attention)
    by_head = g.swap(g.reshape(output, (B, S, heads, size)), 1, 2)
    graph.replace(node.outputs[0], g.reshape(by_head, dims(node.outputs[0])))


_FUSE = Rule(
    name=gqa.FUSION, op_types=(Attention.OP_TYPE,), pattern=itself, check=_check, rewrite=to_kernel, is_fusion=True
)


def _unfused(graph: Graph) -> dict[int, str]:
    """Why, by layer."""
    layers = graph.attention_layers
    return dict(sorted((layers[each.node], each.reason) for each in graph.refusals if each.node in layers))


def fuse_attention(graph: Graph) -> bool:
    changed = _FUSE(graph)
    layers_by_reason = defaultdict(list)
    for layer, reason in _unfused(graph).items():
        layers_by_reason[reason].append(str(layer))
    for reason, layers in layers_by_reason.items():
        noun = "layers" if len(layers) > 1 else "layer"
        graph.note(f"Standard operators in attention {noun} {', '.join(layers)}: {reason}.")
    if not graph.attention_layers and any(slot.role is KEY for slot in graph.spec.slots):
        graph.note("Standard operators in attention: it has no softmax over [new tokens, all tokens].")
    return changed


def _to_own_operators(graph: Graph, node: ir.Node) -> None:
    graph.replace(node.outputs[0], Attention.of(node).spelled_out)


spell_out_attention = Rule(
    name="standard attention", op_types=(Attention.OP_TYPE,), pattern=itself, rewrite=_to_own_operators
)


def allow_parts_if_causal(graph: Graph) -> bool:
    """A token that sees later ones would miss those in the next chunk."""
    nodes = graph.nodes(Attention.OP_TYPE)
    if graph.splits_if_causal and nodes and not _unfused(graph):
        with suppress(Refusal):
            for node in nodes:
                _window(graph, Attention.of(node))
            graph.spec = replace(graph.spec, splits_calls=True)
    return False
