"""The recurrence of `patching.scan`, as onnxruntime's LinearAttention or as a standard Scan."""

from __future__ import annotations

import onnx_ir as ir

from exportkit.lowering.emitter import FLOAT, MICROSOFT, Emitter, Value, dims, typed
from exportkit.lowering.graph import Graph


def fuse_scans(graph: Graph) -> None:
    g = graph.g
    for node in graph.nodes("LinearScan"):
        query, key, value, decay, beta, state = node.inputs
        packed = [None if each is None else g.flatten(each, 2) for each in (query, key, value, decay, beta)]
        heads = dims(query)[2]
        output, last = g.node(
            f"{MICROSOFT}::LinearAttention",
            [*packed[:3], state, *(each for each in packed[3:] if each is not None)],
            2,
            q_num_heads=heads,
            kv_num_heads=heads,
            scale=1.0,
            update_rule="gated" if beta is None else "gated_delta",
        )
        graph.replace(node.outputs[0], g.reshape(typed(output, FLOAT, dims(packed[2])), dims(value)))  # type: ignore[arg-type]
        graph.replace(node.outputs[1], last)
        graph.count("recurrent scan")


def _step(g: Emitter, with_beta: bool) -> ir.Graph:
    body = Emitter(ir.Graph([], [], nodes=[], name=g.name("token")), outer=g)
    names = ["state", "query", "key", "value", "decay"] + ["beta"] * with_beta
    state, query, key, value, decay, *beta = (body.input(g.name(name), FLOAT, None) for name in names)

    def widen(vector: Value, axis: int) -> Value:
        return body.op("Unsqueeze", vector, g.const([axis]))

    def read(vector: Value, matrix: Value) -> Value:
        return body.op("Squeeze", body.op("MatMul", widen(vector, 2), matrix), g.const([2]))

    state = body.op("Mul", state, widen(body.op("Exp", decay), 3))
    if beta:
        value = body.op("Mul", body.op("Sub", value, read(key, state)), beta[0])
    state = body.op("Add", state, body.op("Mul", widen(key, 3), widen(value, 2)))
    body.graph.outputs.extend([state, read(query, state)])
    return body.graph


def spell_out_scans(graph: Graph) -> None:
    g = graph.g
    for node in graph.nodes("LinearScan"):
        *sequences, state = node.inputs
        by_token = [g.swap(each, 0, 1) for each in sequences if each is not None]
        body = _step(g, with_beta=len(by_token) == 5)
        last, outputs = g.node("Scan", [state, *by_token], 2, body=body, num_scan_inputs=len(by_token))
        graph.replace(node.outputs[0], g.swap(typed(outputs, FLOAT, dims(by_token[2])), 0, 1))
        graph.replace(node.outputs[1], last)
