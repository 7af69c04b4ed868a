"""The passes for scans and convolutions, each on graphs that it must rewrite and on near misses."""

import numpy as np
import pytest
import torch
from helpers import assert_close
from sketches import FUSED, HEADS, SIZE, SIZES, WIDTH, Sketch, counts, outcome, outputs_of, rewritten, run

from exportkit.lowering.emitter import END, FLOAT, OURS, dims, typed
from exportkit.lowering.passes.convolutions import fuse_convolutions
from exportkit.lowering.passes.scans import fuse_scans, spell_out_scans
from exportkit.patching.scan import linear_scan
from exportkit.tracing.sizes import B, S


@pytest.mark.parametrize(("lower", "op_type"), [(fuse_scans, "LinearAttention"), (spell_out_scans, "Scan")])
@pytest.mark.parametrize("delta_rule", [False, True])
def test_a_scan_becomes_a_kernel_or_a_loop(lower, op_type, delta_rule):
    s = Sketch()
    x = s.g.reshape(s.Mul(s.x, 0.2), (B, S, HEADS, SIZE))
    gate = s.Sigmoid(s.g.slice(x, -1, 0, 1))
    state = s.g.expand(s.g.const(0.5, FLOAT), (B, HEADS, SIZE, SIZE))
    output, _ = s.g.node(
        f"{OURS}::LinearScan", [x, s.Sin(x), s.Cos(x), s.Neg(gate), gate if delta_rule else None, state], 2
    )
    s.graph.add_output("logits", s.g.concat([x, typed(output, FLOAT, dims(x))], -1))
    run(s.graph, lower)
    assert counts(s.graph)[op_type] == 1
    (result,) = outputs_of(s.graph, [(1, 70, 0)])
    x, found = torch.from_numpy(result[None]).chunk(2, -1)
    gate, state = x[..., :1].sigmoid(), torch.full((1, HEADS, SIZE, SIZE), 0.5)
    assert_close(found, linear_scan(x, x.sin(), x.cos(), -gate, gate if delta_rule else None, state)[0])


def repeated(s, x, how):
    """Four heads of 8, made of fewer."""
    if how == "one":
        return s.g.expand(s.g.reshape(s.g.slice(x, -1, 0, 8), (B, S, 1, 8)), (B, S, 4, 8))
    shape = {"in turn": (2, 1, 8), "as a whole": (1, 2, 8), "by element": (2, 8, 1)}[how]
    wide = s.g.expand(s.g.reshape(s.g.slice(x, -1, 0, 16), (B, S, *shape)), (B, S, *(max(n, 2) for n in shape)))
    return s.g.reshape(wide, (B, S, 4, 8))


@pytest.mark.parametrize(
    ("queries", "keys", "heads"),
    [
        ("in turn", "in turn", 2),
        ("one", "one", 1),
        ("one", "in turn", 4),
        ("as a whole", "as a whole", 4),
        ("by element", "by element", 4),
    ],
)
def test_a_scan_takes_repeated_heads_once(queries, keys, heads):
    results = []
    for lower in (spell_out_scans, fuse_scans):
        s = Sketch()
        value, x = s.g.reshape(s.x, (B, S, 4, 8)), s.Mul(s.x, 0.2)
        gate, state = s.Sigmoid(s.g.slice(value, -1, 0, 1)), s.g.expand(s.normal(4, 8, 8), (B, 4, 8, 8))
        inputs = [repeated(s, x, queries), repeated(s, s.Sin(x), keys), value, s.Neg(gate), gate, state]
        s.graph.add_output("logits", typed(s.g.node(f"{OURS}::LinearScan", inputs, 2)[0], FLOAT, dims(value)))
        run(s.graph, lower)
        results.append(np.concatenate(list(outputs_of(s.graph, SIZES))))
    assert_close(*results)
    assert s.graph.nodes("LinearAttention")[0].attributes["q_num_heads"].value == heads


def convolution(s, *, held=4, taps=4, dilation=1, padded=True, silu=True, bias=False, early=0, group=WIDTH, stale=0):
    """Each token's result, beside the new state."""
    g, reach = s.g, (taps - 1) * dilation
    first = g.reshape(g.slice(s.ids, 1, 0, 1), (B,))
    state = g.op("Gather", s.normal(50, WIDTH, held), first, axis=0, shape=(B, WIDTH, held))
    joined, pad = g.concat([state, g.swap(s.x, 1, 2)], 2), reach * padded
    weights = s.normal(WIDTH, WIDTH // group, taps), s.normal(WIDTH) if bias else None
    shape = (B, WIDTH, held + S + 2 * pad - reach)
    y = g.op("Conv", joined, *weights, shape=shape, pads=[pad, pad], dilations=[dilation], group=group)
    y = g.slice(y, 2, 0, held + S + pad - reach - early)
    y = s.Mul(y, s.Sigmoid(y)) if silu else y
    y = y if dims(y)[2] == S else g.op("Slice", y, *map(g.size, (-S, END, 2, 1)), shape=(B, WIDTH, S))
    present = g.reshape(g.slice(joined, 2, S - stale, held), (B, 1, WIDTH * held))
    return g.concat([g.swap(y, 1, 2), g.expand(present, (B, S, WIDTH * held))], 2)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, FUSED),
        ({"held": 3, "taps": 3, "silu": False, "bias": True}, FUSED),
        ({"held": 3, "padded": False}, FUSED),
        ({"held": 8, "dilation": 2}, FUSED),
        ({"stale": 1}, FUSED),
        ({"held": 7, "dilation": 2}, ["its state is no whole number of taps"]),
        ({"held": 2}, ["its state does not hold all that a token sees"]),
        ({"early": 1}, ["a token's last tap is not on that token"]),
        ({"group": 1}, ["it mixes channels"]),
    ],
    ids=str,
)
def test_fuse_convolutions(settings, expected):
    graph = rewritten(lambda s: convolution(s, **settings), fuse_convolutions)
    assert outcome(graph, "CausalConvWithState") == expected
    assert counts(graph)["Max"] == (expected == FUSED and "stale" not in settings)  # the kernel's own new state


@pytest.mark.parametrize("lower", [fuse_scans, spell_out_scans])
def test_a_running_sum_is_no_scan(lower):
    graph = rewritten(lambda s: s.g.op("CumSum", s.x, s.g.const(1), shape=dims(s.x)), lower)
    assert counts(graph) == {"Gather": 1, "CumSum": 1}
