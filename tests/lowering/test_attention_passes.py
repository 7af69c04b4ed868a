"""The passes for attention, each on graphs that it must rewrite and on near misses."""

import dataclasses

import numpy as np
import pytest
from sketches import (
    FUSED,
    HEADS,
    LOWEST,
    NO_MATCH,
    SIZE,
    SIZES,
    WIDTH,
    WINDOW,
    counts,
    doubled,
    from_table,
    outcome,
    reasons,
    rewritten,
    rotated,
)

from exportkit.lowering.emitter import BOOL, FLOAT, INT64, dims, typed
from exportkit.lowering.passes.attention import allow_parts_if_causal, fuse_attention
from exportkit.lowering.passes.attention_inputs import feed_attention_packed, rotate_in_attention
from exportkit.lowering.passes.attention_pattern import recognise_attention
from exportkit.lowering.passes.experts import loop_over_experts
from exportkit.lowering.passes.full_attention import fuse_full_attention
from exportkit.lowering.passes.layouts import cancel_layouts
from exportkit.lowering.passes.rotary import fuse_rotations
from exportkit.lowering.passes.webgpu import avoid_flash_kernel, bar_webgpu
from exportkit.tracing.sizes import B, S, T


def causal(s, query, key, is_real):
    return s.And(s.LessOrEqual(key, query), is_real)


def attention(
    s, visible=causal, *, inputs=None, extra_bias=None, weights=lambda each: each, hidden=LOWEST, of_key=None
):
    g = s.g
    query, key, value = inputs or (s.heads(each) for each in (s.x, s.Sin(s.x), s.Cos(s.x)))
    key, value = (
        g.concat([s.graph.inputs[f"past_key_values.{name}"], new], 2)
        for name, new in (("0.key", key), ("0.value", value))
    )
    s.graph.add_output("present.0.key", key)
    s.graph.add_output("present.0.value", value)
    query = of_key(s, query, key) if of_key else query
    places = g.reshape(s.Add(g.arange(S), T - S), (S, 1))
    seen = visible(s, places, g.arange(T), g.reshape(g.cast(s.mask, BOOL), (B, 1, 1, T)))
    scores = s.Mul(g.op("MatMul", query, g.swap(key, -1, -2), shape=(B, HEADS, S, T)), 0.25)
    scores = s.Add(scores, g.where(seen, 0, hidden, FLOAT))
    scores = s.Add(scores, extra_bias(s)) if extra_bias else scores
    mixed = g.op("MatMul", weights(g.math("Softmax", scores, axis=3)), value, shape=(B, HEADS, S, SIZE))
    return g.swap(mixed, 1, 2)


def windowed(size, also=None):
    def visible(s, query, key, is_real):
        near = s.Greater(key, s.Sub(query, size))
        return s.And(causal(s, query, key, is_real), s.Or(near, also(s, query, key)) if also else near)

    return visible


def ahead_when_far(s, query, key, is_real):
    return s.And(s.Or(s.LessOrEqual(key, query), s.Greater(query, 800)), is_real)


def padding_shown_when_far(s, query, key, is_real):
    return s.And(s.LessOrEqual(key, query), s.Or(is_real, s.Greater(query, 800)))


def by_count(s, query, key, is_real):
    """A window of real tokens, which reaches further back than that many places."""
    running = s.g.op("CumSum", s.mask, s.g.const(1), shape=(B, T))
    own = s.g.reshape(s.g.slice(running, 1, T - S, S), (B, 1, S, 1))
    return s.And(causal(s, query, key, is_real), s.Greater(s.g.reshape(running, (B, 1, 1, T)), s.Sub(own, WINDOW)))


def triangle(spoiled):
    def visible(s, query, key, is_real):
        table = np.tril(np.ones((907, 907), bool))
        table[905, 906] = spoiled
        return s.And(s.g.slice(s.g.slice(s.g.const(table, BOOL), 0, T - S, S), 1, 0, T), is_real)

    return visible


def alibi(s):
    running = s.g.op("CumSum", s.g.cast(s.mask, FLOAT), s.g.const(1), shape=(B, T))
    return s.Mul(s.g.reshape(running, (B, 1, 1, T)), s.g.const([[[0.01]], [[0.02]]], FLOAT))


NOT_CAUSAL = "its mask is not known to be causal at every length"
ATTENTIONS = {  # the kernel's window, or why the layer is left
    "causal": ({}, 0),
    "a mask of -10,000": ({"hidden": -1e4}, 0),
    "a stored triangle": ({"visible": triangle(False)}, 0),
    "ALiBi": ({"extra_bias": alibi}, 0),
    "a window": ({"visible": windowed(WINDOW)}, WINDOW),
    "a window one wider": ({"visible": windowed(WINDOW + 1)}, 0),
    "every 8th older key": ({"visible": windowed(WINDOW, lambda s, q, k: s.Equal(s.Mod(k, 8), 7))}, 0),
    "a window that ends": ({"visible": windowed(WINDOW, lambda s, q, k: s.Greater(q, 800))}, 0),
    "a window of real tokens": ({"visible": by_count}, 0),
    "looking ahead far out": ({"visible": ahead_when_far}, NOT_CAUSAL),
    "a triangle with a late gap": ({"visible": triangle(True)}, NOT_CAUSAL),
    "a mask of -100": ({"hidden": -100}, NOT_CAUSAL),
    "ALiBi that can outgrow the mask": ({"extra_bias": alibi, "hidden": -1e4}, NOT_CAUSAL),
    "padding shown far out": (
        {"visible": padding_shown_when_far},
        "its mask is not known to hide the padding at every length",
    ),
    "a query made from the cache": (
        {"of_key": lambda s, query, key: s.Add(query, s.g.slice(key, 2, T - S, S))},
        "its inputs depend on its cache",
    ),
    "one query head for all keys": (
        {"of_key": lambda s, query, key: s.g.slice(query, 1, 0, 1)},
        "its query heads do not divide among its key heads",
    ),
}


@pytest.mark.parametrize("case", ATTENTIONS)
def test_fuse_attention(case):
    settings, expected = ATTENTIONS[case]
    graph = rewritten(lambda s: attention(s, **settings), recognise_attention, fuse_attention)
    windows = [node.attributes.get_int("local_window_size", 0) for node in graph.nodes("GroupQueryAttention")]
    assert [*windows, *reasons(graph)] == [expected]


@pytest.mark.parametrize("groups", [(B, HEADS, 1), (B * HEADS, 1)], ids=str)
def test_attention_whose_mask_is_grouped_in_another_way_is_left(groups):
    def draw(s):
        g, heads = s.g, s.heads(s.x)
        key = g.concat([s.graph.inputs["past_key_values.0.key"], heads], 2)
        scores = g.reshape(g.op("MatMul", heads, g.swap(key, -1, -2), shape=(B, HEADS, S, T)), (*groups, S, T))
        bias = g.expand(g.cast(g.arange(T), FLOAT), (*groups, S, T))
        weights = g.math("Softmax", s.Add(scores, bias), axis=len(groups) + 1)
        return g.swap(g.op("MatMul", g.reshape(weights, (B, HEADS, S, T)), key, shape=dims(heads)), 1, 2)

    assert reasons(rewritten(draw, recognise_attention)) == ["its heads are laid out in a way of its own"]


@pytest.mark.parametrize(("in_query", "expected"), [(False, FUSED), (True, ["its inputs depend on its cache"])])
def test_a_loop_over_the_cache_matters_only_before_attention(in_query, expected):
    def draw(s):
        def looped(key):
            g, rows = s.g, s.g.reshape(s.g.slice(key, 2, T - S, S), (B * S, WIDTH, 1))
            chosen = g.reshape(g.math("Mod", s.ids, 4, dtype=INT64), (B * S,))
            picked = g.op("Gather", s.normal(4, WIDTH, WIDTH), chosen, axis=0, shape=(B * S, WIDTH, WIDTH))
            return g.reshape(g.op("MatMul", picked, rows, shape=dims(rows)), (B, HEADS, S, SIZE))

        if in_query:
            return attention(s, of_key=lambda s, query, key: s.Mul(looped(key), 0.1))
        return s.Add(attention(s), s.g.swap(looped(s.graph.output("present.0.key")), 1, 2))

    graph = rewritten(draw, loop_over_experts, recognise_attention, fuse_attention)
    assert (counts(graph)["Loop"], outcome(graph, "GroupQueryAttention")) == (1, expected)


def test_fuse_attention_leaves_weights_that_are_changed():
    graph = rewritten(lambda s: attention(s, weights=s.Sqrt), recognise_attention, fuse_attention)
    assert reasons(graph) == ["its attention weights do more than multiply the values"]


@pytest.mark.parametrize(("visible", "allowed"), [(causal, True), (ahead_when_far, False)])
def test_allow_parts_if_causal(visible, allowed):
    def draw(s):
        s.graph.splits_if_causal, s.graph.spec = True, dataclasses.replace(s.graph.spec, splits_calls=False)
        return attention(s, visible)

    assert rewritten(draw, recognise_attention, allow_parts_if_causal).spec.splits_calls == allowed


def rotating_attention(s, key_table=doubled):
    query, key, value = (s.heads(s.linear(s.x, s.weight(name, WIDTH, WIDTH))) for name in "qkv")
    return attention(s, inputs=(rotated(s, query), rotated(s, key, key_table), value))


UP_TO_ROTATION = (fuse_rotations, recognise_attention, fuse_attention, cancel_layouts, rotate_in_attention)


@pytest.mark.parametrize(
    ("key_table", "target", "moved"), [(doubled, "ort", True), (from_table, "ort", False), (doubled, "web", False)]
)
def test_rotate_in_attention(key_table, target, moved):
    sizes = SIZES[:2] if target == "web" else SIZES
    graph = rewritten(lambda s: rotating_attention(s, key_table), *UP_TO_ROTATION, sizes=sizes, target=target)
    assert (counts(graph)["GroupQueryAttention"], counts(graph)["RotaryEmbedding"]) == (1, 0 if moved else 2)


@pytest.mark.parametrize(("order", "packed"), [((0, 1, 2), True), ((1, 0, 2), False), ((0, 1, 1), False)])
def test_feed_attention_packed(order, packed):
    def draw(s):
        whole = s.linear(s.x, s.weight("qkv", 3 * WIDTH, WIDTH))
        parts = [
            typed(each, FLOAT, dims(s.x)) for each in s.g.node("Split", [whole, s.g.const([WIDTH] * 3)], 3, axis=-1)
        ]
        return attention(s, inputs=[s.heads(parts[index]) for index in order])

    graph = rewritten(draw, recognise_attention, fuse_attention, cancel_layouts, feed_attention_packed)
    (node,) = graph.nodes("GroupQueryAttention")
    assert (node.inputs[1] is None) == packed


@pytest.mark.parametrize("target", ["web", "ort"])
def test_avoid_flash_kernel(target):
    graph = rewritten(
        attention, recognise_attention, fuse_attention, avoid_flash_kernel, target=target, sizes=SIZES[:2]
    )
    (node,) = graph.nodes("GroupQueryAttention")
    assert ("smooth_softmax" in node.attributes) == (target == "web")


@pytest.mark.parametrize(("target", "barred"), [("ort", True), ("web", False)])
def test_bar_webgpu(target, barred):
    graph = rewritten(rotating_attention, *UP_TO_ROTATION, bar_webgpu, target=target, sizes=SIZES[:2])
    assert counts(graph)["If"] == barred


def full_attention(s, masked=lambda s, scores: scores, *, merged=False, by_head=False, axis=-1, is_encoder=True):
    """Among the new tokens alone."""
    g, s.graph.is_encoder = s.g, is_encoder
    rows = (B * HEADS,) if merged else (B, HEADS)
    query, key, value = (g.reshape(s.heads(each), (*rows, S, SIZE)) for each in (s.x, s.Sin(s.x), s.Cos(s.x)))
    scores = s.Mul(g.op("MatMul", query, g.swap(key, -1, -2), shape=(*rows, S, S)), 0.4)
    weights = g.math("Softmax", masked(s, scores), axis=axis % (len(rows) + 2))
    mixed = g.op("MatMul", weights, s.Neg(value) if by_head else value, shape=(*rows, S, SIZE))
    return g.swap(g.reshape(mixed, (B, HEADS, S, SIZE)), 1, 2)


def is_odd(s, shape):
    """Of each token. Some rows have no such token, and there no query sees a key."""
    return s.g.reshape(s.Equal(s.g.remainder(s.ids, 2), 1), shape)


def hiding(s, scores, fill=LOWEST):
    return s.Add(scores, s.g.where(is_odd(s, (B, 1, 1, S)), 0, fill, FLOAT))


def filling(s, scores):
    return s.g.where(is_odd(s, (B, 1, S, 1)), scores, -1e9, FLOAT)


def by_distance(s, scores):
    distance = s.g.cast(s.Sub(s.g.arange(S), s.g.reshape(s.g.arange(S), (S, 1))), FLOAT)
    return s.Add(scores, s.Mul(s.Sin(distance), s.normal(HEADS, 1, 1)))


def regrouped(s, scores):
    return s.g.reshape(hiding(s, s.g.reshape(scores, (B, HEADS, S, S))), dims(scores))


ANOTHER_RESULT = ["a query that sees no key would get another result"]
FULL_ATTENTION = {
    "no mask": (full_attention, FUSED),
    "values that lie by head": (lambda s: full_attention(s, by_head=True), FUSED),
    "padding": (lambda s: full_attention(s, hiding), FUSED),
    "padding, with values by head": (lambda s: full_attention(s, hiding, by_head=True), FUSED),
    "a bias by position": (lambda s: full_attention(s, by_distance), FUSED),
    "a bias and padding": (lambda s: full_attention(s, lambda s, x: hiding(s, by_distance(s, x))), FUSED),
    "a fill": (lambda s: full_attention(s, filling), FUSED),
    "a fill over padding": (lambda s: full_attention(s, lambda s, x: filling(s, hiding(s, x))), FUSED),
    "heads among the rows": (lambda s: full_attention(s, regrouped, merged=True), FUSED),
    "padding over a fill": (lambda s: full_attention(s, lambda s, x: hiding(s, filling(s, x))), ANOTHER_RESULT),
    "a floor": (lambda s: full_attention(s, lambda s, x: s.Max(hiding(s, x), LOWEST)), ANOTHER_RESULT),
    "a softcap": (lambda s: full_attention(s, lambda s, x: s.Tanh(x)), ["the kernel has no softcap"]),
    "over the queries": (lambda s: full_attention(s, axis=-2), NO_MATCH),
    "in a decoder": (lambda s: full_attention(s, is_encoder=False), NO_MATCH),
}


@pytest.mark.parametrize("case", FULL_ATTENTION)
def test_fuse_full_attention(case):
    draw, expected = FULL_ATTENTION[case]
    graph = rewritten(draw, fuse_full_attention, sizes=[(12, 1, 2), (12, 2, 2), (2, 300, 0)])
    assert outcome(graph, "MultiHeadAttention") == expected


def test_bar_webgpu_from_full_attention():
    assert counts(rewritten(full_attention, fuse_full_attention, bar_webgpu))["If"] == 1


def test_attention_that_no_kernel_takes_keeps_the_models_own_operators():
    before, after = rewritten(attention), rewritten(attention, recognise_attention)
    assert len(after.attention_layers) == 2  # its Softmax, and the node that was made of it
    assert counts(after) == counts(before)
