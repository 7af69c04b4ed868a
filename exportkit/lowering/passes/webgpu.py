"""Keep fused attention from being silently wrong on onnxruntime's WebGPU provider.

That provider's GroupQueryAttention ignores `softcap` and `query_seqlens`, and rotates by a token's place in the cache
instead of by `position_ids`. Its MultiHeadAttention can't be kept from the flash kernel. A graph for browsers uses none
of them. Any other that needs one is made to fail as WebGPU loads it.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from exportkit.lowering.emitter import BOOL, FLOAT, INT32, MICROSOFT, Emitter, Value
from exportkit.lowering.graph import Graph
from exportkit.targets import Kernel
from exportkit.targets import group_query_attention as gqa
from exportkit.targets.group_query_attention import Input, input_at

_HEAD_SIZE = 8  # the least that the kernel takes


def avoid_flash_kernel(graph: Graph) -> bool:
    """From 32 new tokens on, WebGPU's flash kernel is wrong on the Vulkan drivers that could be tried.

    `smooth_softmax` rules that kernel out. It adds a sink to the softmax, and the lowest number there weighs nothing.
    """
    nodes = graph.nodes(gqa.OP_TYPE) if graph.target.for_browsers else []
    for node in nodes:
        node.attributes.add(ir.AttrInt64("smooth_softmax", 1))
        if input_at(node.inputs, Input.HEAD_SINK) is None:
            dtype, heads = node.outputs[0].dtype or FLOAT, node.attributes["num_heads"].as_int()
            node.resize_inputs(max(len(node.inputs), Input.HEAD_SINK + 1))
            node.replace_input_with(Input.HEAD_SINK, graph.g.const([np.finfo(dtype.numpy()).min] * heads, dtype))
    return bool(nodes)


def _needs_what_webgpu_ignores(node: ir.Node) -> bool:
    ignored = (input_at(node.inputs, place) for place in (Input.POSITION_IDS, Input.QUERY_SEQLENS))
    return any(each is not None for each in ignored) or bool(node.attributes.get_float("softcap"))


def _branch(g: Emitter, total: Value, refused: bool) -> ir.Graph:
    body = Emitter(ir.Graph([], [], nodes=[], name=g.name("not_for_webgpu" if refused else "as_it_is")), outer=g)
    if refused:
        token = body.op("Expand", body.cast(total, FLOAT), body.const([1, 1, _HEAD_SIZE]))
        inputs = dict.fromkeys((Input.QUERY, Input.KEY, Input.VALUE), token)
        inputs |= {Input.SEQLENS_K: body.const([0], INT32), Input.TOTAL_SEQUENCE_LENGTH: body.const(1, INT32)}
        attended, _, _ = body.node(
            f"{MICROSOFT}::{gqa.OP_TYPE}", gqa.in_order(inputs), 3, num_heads=1, kv_num_heads=1, causal=0
        )
        total = body.cast(body.op("ReduceMax", attended, keepdims=0), INT32)
    body.graph.outputs.append(body.op("Identity", total))
    return body.graph


def _through_bar(g: Emitter, count: Value) -> Value:
    """WebGPU won't make a kernel with `causal=0`. So one stands in a branch that only a negative count would take."""
    never = g.math("Less", count, 0, result=BOOL)
    branches = {"then_branch": _branch(g, count, refused=True), "else_branch": _branch(g, count, refused=False)}
    return g.op("If", never, dtype=INT32, shape=(), **branches)


def _zero_from(g: Emitter, value: Value) -> Value:
    """onnxruntime would drop the branch for a constant, or for a size that it knows."""
    first = g.op("Slice", g.op("Reshape", value, g.const([-1])), g.const([0]), g.const([1]))
    number = g.op("ReduceSum", first, keepdims=0, shape=())
    return g.cast(g.math("Less", number, number, result=BOOL), INT32)


def bar_webgpu(graph: Graph) -> bool:
    g = graph.g
    if node := next(filter(_needs_what_webgpu_ignores, graph.nodes(gqa.OP_TYPE)), None):
        total = node.inputs[Input.TOTAL_SEQUENCE_LENGTH]
        assert total is not None
        node.replace_input_with(Input.TOTAL_SEQUENCE_LENGTH, _through_bar(g, total))
    elif node := next(iter(graph.nodes(*Kernel.FULL_ATTENTION.value)), None):
        query = node.inputs[0]
        assert query is not None
        node.replace_input_with(0, g.math("Add", query, _through_bar(g, _zero_from(g, query))))
    return node is not None
