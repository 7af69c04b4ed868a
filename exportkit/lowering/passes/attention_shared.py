"""Attention over the keys and values of an earlier layer, whose GroupQueryAttention has written them.

Given no new keys and no present, the kernel reads a cache where it lies, and only its filled slots. So that cache can
stay one buffer. In that form it refuses several new tokens onto a past at a batch above 1, so only a step of one token
takes it. A longer one appends the earlier layer's new entries again, to a copy that is then dropped.
"""

from __future__ import annotations

import onnx_ir as ir

from exportkit.lowering.emitter import BOOL, FLOAT, INT64, MICROSOFT, Value, dims, made_by, typed
from exportkit.lowering.graph import Graph
from exportkit.lowering.nodes import Attention, Choice
from exportkit.targets import Kernel
from exportkit.targets import group_query_attention as gqa
from exportkit.targets.group_query_attention import Input
from exportkit.tracing.sizes import B, S


def takes_shared_cache(graph: Graph) -> bool:
    return graph.target.has(Kernel.QUERY_SEQLENS) and graph.target.branches_cheaply


def writer_of(graph: Graph, attention: Attention) -> ir.Node | None:
    """The kernel whose present this attention reads, if the target's kernel can read one."""
    writer = made_by(attention.key, gqa.OP_TYPE)
    is_present = writer and tuple(writer.outputs[1:]) == (attention.key, attention.value)
    return writer if is_present and takes_shared_cache(graph) else None


def read_shared_cache(graph: Graph, attention: Attention, writer: ir.Node, query: Value, window: int | None) -> Value:
    """`query` and the result are [B, S, heads * size]."""
    g, (_, kv_heads, _, size) = graph.g, dims(attention.key)
    inputs = {place: gqa.input_at(writer.inputs, place) for place in Input} | {
        Input.QUERY: query,
        Input.PAST_KEY: attention.key,
        Input.PAST_VALUE: attention.value,
        Input.ATTENTION_BIAS: attention.bias,
        Input.HEAD_SINK: attention.sink,
    }

    def kernel(changed: dict[Input, Value | None], outputs: int) -> Value:
        output, *_ = g.node(
            f"{MICROSOFT}::{gqa.OP_TYPE}",
            gqa.in_order(inputs | changed),
            outputs,
            num_heads=dims(attention.query)[1],
            kv_num_heads=kv_heads,
            scale=attention.scale,
            softcap=attention.softcap,
            local_window_size=window,
        )
        return typed(output, FLOAT, dims(query))

    nothing = g.empty((B, 0, kv_heads * size), FLOAT)
    in_place = kernel({Input.KEY: nothing, Input.VALUE: nothing, Input.QUERY_SEQLENS: None}, 1)
    return Choice(g.math("Less", S, 2, dtype=INT64, result=BOOL), in_place, kernel({}, 3)).emit(g)
