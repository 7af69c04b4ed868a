"""The recurrence of `patching.scan`, as onnxruntime's LinearAttention or as a standard Scan."""

from __future__ import annotations

import onnx_ir as ir

from exportkit.lowering.emitter import FLOAT, MICROSOFT, Emitter, Value, dims, has_dims, made_by, reshaped_from, typed
from exportkit.lowering.graph import Graph
from exportkit.lowering.nodes import LINEAR_SCAN, LinearScan
from exportkit.lowering.rules import Rule, itself


def _distinct_heads(vectors: Value) -> Value:
    """What [B, S, heads, size] was made of by repeating each head in turn, or else the value itself."""
    batch, tokens, _, size = dims(vectors)
    expand = made_by(vectors, "Expand") or made_by(reshaped_from(vectors, ()), "Expand")
    if expand is None or not has_dims(source := expand.inputs[0]) or not has_dims(expand.outputs[0]):
        return vectors
    wide = dims(expand.outputs[0])
    is_repeat = (
        len(wide) > 3 and (*wide[:2], wide[-1]) == (batch, tokens, size) and dims(source) == (*wide[:-2], 1, size)
    )
    return source if is_repeat else vectors


def _to_kernel(graph: Graph, node: ir.Node) -> None:
    g, scan = graph.g, LinearScan.of(node)
    query, key = _distinct_heads(scan.query), _distinct_heads(scan.key)
    if dims(query) != dims(key):
        query, key = scan.query, scan.key
    query, key, value, decay = (g.flatten(each, 2) for each in (query, key, scan.value, scan.decay))
    beta = None if scan.beta is None else g.flatten(scan.beta, 2)
    heads, size = dims(scan.query)[2:]
    output, last = g.node(
        f"{MICROSOFT}::LinearAttention",
        [query, key, value, scan.state, decay, beta],
        2,
        q_num_heads=dims(query)[2] // size,
        kv_num_heads=heads,
        scale=1.0,
        update_rule="gated" if beta is None else "gated_delta",
    )
    graph.replace(node.outputs[0], g.reshape(typed(output, FLOAT, dims(value)), dims(scan.value)))
    graph.replace(node.outputs[1], last)


def _step(g: Emitter, with_beta: bool) -> ir.Graph:
    body = Emitter(ir.Graph([], [], nodes=[], name=g.name("token")), outer=g)
    names = ["state", "query", "key", "value", "decay", *(["beta"] if with_beta else [])]
    state, query, key, value, decay, *beta = (body.input(g.name(name), FLOAT, None) for name in names)

    def widen(vector: Value, axis: int) -> Value:
        return body.op("Unsqueeze", vector, body.const([axis]))

    def read(vector: Value, matrix: Value) -> Value:
        return body.op("Squeeze", body.op("MatMul", widen(vector, 2), matrix), body.const([2]))

    state = body.op("Mul", state, widen(body.op("Exp", decay), 3))
    if beta:
        value = body.op("Mul", body.op("Sub", value, read(key, state)), beta[0])
    state = body.op("Add", state, body.op("Mul", widen(key, 3), widen(value, 2)))
    body.graph.outputs.extend([state, read(query, state)])
    return body.graph


def _to_loop(graph: Graph, node: ir.Node) -> None:
    g, scan = graph.g, LinearScan.of(node)
    sequences = (scan.query, scan.key, scan.value, scan.decay, scan.beta)
    by_token = [g.swap(each, 0, 1) for each in sequences if each is not None]
    body = _step(g, with_beta=scan.beta is not None)
    last, outputs = g.node("Scan", [scan.state, *by_token], 2, body=body, num_scan_inputs=len(by_token))
    graph.replace(node.outputs[0], g.swap(typed(outputs, FLOAT, dims(g.swap(scan.value, 0, 1))), 0, 1))
    graph.replace(node.outputs[1], last)


fuse_scans = Rule(name="recurrent scan", op_types=(LINEAR_SCAN,), pattern=itself, rewrite=_to_kernel, is_fusion=True)
spell_out_scans = Rule(name="standard scan", op_types=(LINEAR_SCAN,), pattern=itself, rewrite=_to_loop)
