"""Each pass on small graphs: one that it must rewrite, and near misses that it must leave. Either way, results stay."""

import collections
import dataclasses

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from helpers import assert_close

from exportkit.contract.options import GraphOptions
from exportkit.contract.spec import DecoderSpec
from exportkit.contract.state import Slot
from exportkit.errors import ExportError
from exportkit.loading.weights import InMemory, Weight
from exportkit.lowering.emitter import BOOL, END, FLOAT, INT64, OURS, dims, typed
from exportkit.lowering.graph import Graph, extracted
from exportkit.lowering.nodes import Linear
from exportkit.lowering.passes import order
from exportkit.lowering.passes.attention import allow_parts_if_causal, fuse_attention, spell_out_attention
from exportkit.lowering.passes.attention_inputs import feed_attention_packed, rotate_in_attention
from exportkit.lowering.passes.attention_pattern import recognise_attention
from exportkit.lowering.passes.convolutions import fuse_convolutions
from exportkit.lowering.passes.experts import loop_over_experts
from exportkit.lowering.passes.full_attention import fuse_full_attention
from exportkit.lowering.passes.layouts import cancel_layouts
from exportkit.lowering.passes.norms import fuse_norms, fuse_residuals
from exportkit.lowering.passes.packing import pack_projections
from exportkit.lowering.passes.rotary import fuse_rotations
from exportkit.lowering.passes.scans import fuse_scans, spell_out_scans
from exportkit.lowering.passes.sizes import equate_sizes_as_floats
from exportkit.lowering.passes.storage import store_weights
from exportkit.lowering.passes.webgpu import avoid_flash_kernel, bar_webgpu
from exportkit.lowering.rules import Rule, itself
from exportkit.lowering.tensors import add_weight, weight_of
from exportkit.patching.scan import linear_scan
from exportkit.tracing.sizes import B, S, T

HEADS, SIZE, WIDTH, WINDOW = 2, 16, 32, 600
LOWEST = float(np.finfo(np.float32).min)
SIZES = [(2, 3, 0), (1, 1, 4), (2, 7, 900)]  # rows, new tokens, past ones


class Sketch:
    """A graph under construction, with the tokens' embeddings as `x`."""

    def __init__(self, **options):
        slots = tuple(Slot(0, name, (HEADS, None, SIZE)) for name in ("key", "value"))
        spec = DecoderSpec(slots, 50, 50, WIDTH, thresholds={"sliding-window": WINDOW})
        self.graph = Graph.empty(spec, GraphOptions(**options))
        self.g, self.random = self.graph.g, np.random.default_rng(0)
        self.ids, self.mask, self.positions = map(
            self.graph.inputs.get, ("input_ids", "attention_mask", "position_ids")
        )
        self.x = self.g.op("Gather", self.normal(50, WIDTH), self.ids, axis=0, shape=(B, S, WIDTH))

    def __getattr__(self, op_type):
        result = BOOL if op_type in ("Equal", "Less", "LessOrEqual", "Greater") else None
        return lambda *operands: self.g.math(op_type, *operands, result=result)

    def normal(self, *shape):
        return self.g.const(self.random.normal(size=shape), FLOAT)

    def weight(self, name, *shape):
        tensor = torch.tensor(self.random.normal(size=shape) / 4, dtype=torch.float32)
        return add_weight(self.g, Weight(name, tensor, InMemory(tensor)), FLOAT)

    def linear(self, x, weight):
        return Linear(x, (weight,), transposed=False).emit(self.g)

    def heads(self, x):
        return self.g.swap(self.g.reshape(x, (B, S, HEADS, SIZE)), 1, 2)


def outputs_of(graph, sizes):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    model = extracted(list(graph.g.graph.outputs), "sketch")
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), options)
    for batch, new, past in sizes:
        random, mask = np.random.default_rng(1), np.ones((batch, past + new), np.int64)
        mask[1:, :2] = 0
        feed = {"input_ids": random.integers(50, size=(batch, new)), "attention_mask": mask}
        feed["position_ids"] = (mask.cumsum(1) - 1).clip(0)[:, past:]
        feed |= {
            slot.past: random.normal(size=slot.layout.sized(batch, past)).astype(np.float32)
            for slot in graph.spec.slots
        }
        result = session.run(None, {each.name: feed[each.name] for each in session.get_inputs()})[0]
        yield result[mask[:, past:] == 1]


def run(graph, *passes):
    graph.prune()
    order.run_passes(graph, passes)


def reasons(graph):
    return [each.reason for each in graph.refusals]


def rewritten(draw, *passes, sizes=SIZES, **options):
    """The graph that `draw` makes, after these passes. Its result, [B, S, ...], must be what it was without them."""
    graphs = []
    for chosen in ((), passes):
        sketch = Sketch(**options)
        result = draw(sketch)
        sketch.graph.add_output("logits", result)
        sketch.g.graph.outputs.insert(0, sketch.g.graph.outputs.pop())
        sketch.graph.output_names.insert(0, sketch.graph.output_names.pop())
        run(sketch.graph, *chosen, spell_out_attention, store_weights)
        graphs.append(sketch.graph)
    for before, after in zip(*(outputs_of(graph, sizes) for graph in graphs), strict=True):
        assert_close(after, before)
    return graphs[1]


def counts(graph):
    return collections.Counter(node.op_type for node in graph.g.graph)


FUSED, NO_MATCH = "fused", []


def outcome(graph, op_type):
    """FUSED if the graph has one such node, and else the reasons for which rules refused."""
    return FUSED if counts(graph)[op_type] == 1 else reasons(graph)


def norm(s, x, *, power=2, axis=2, of=None, epsilon=1e-2):
    shape = [1 if each == axis else size for each, size in enumerate(dims(x))]
    mean = s.g.op("ReduceMean", s.Pow(of or x, power), s.g.const([axis]), keepdims=1, shape=shape)
    return s.Mul(s.Mul(x, s.Reciprocal(s.Sqrt(s.Add(mean, epsilon)))), s.normal(WIDTH))


NORMS = {
    "an RMS norm": (lambda s: norm(s, s.x), FUSED),
    "a fourth power": (lambda s: norm(s, s.x, power=4), NO_MATCH),
    "over the tokens": (lambda s: norm(s, s.x, axis=1), ["its mean is not over the last axis"]),
    "another tensor's size": (lambda s: norm(s, s.x, of=s.Sin(s.x)), NO_MATCH),
    "an epsilon that varies": (lambda s: norm(s, s.x, epsilon=s.g.cast(T, FLOAT)), ["its epsilon is no constant"]),
}


@pytest.mark.parametrize("case", NORMS)
def test_fuse_norms(case):
    draw, expected = NORMS[case]
    assert outcome(rewritten(draw, fuse_norms), "SimplifiedLayerNormalization") == expected


@pytest.mark.parametrize(("axes", "transposes"), [((0, 2, 1, 3), 0), ((0, 1, 3, 2), 2)])
def test_a_norm_goes_before_a_transpose_that_keeps_its_axis(axes, transposes):
    def draw(s):
        x = s.g.transpose(s.Mul(s.g.reshape(s.x, (B, S, 1, WIDTH)), s.normal(WIDTH, 1)), axes)
        return s.g.transpose(norm(s, x, axis=3), axes)

    found = counts(rewritten(draw, fuse_norms, cancel_layouts))
    assert (found["SimplifiedLayerNormalization"], found["Transpose"]) == (1, transposes)


RESIDUALS = {
    "a residual sum": (lambda s: s.Add(norm(s, total := s.Add(s.x, s.Sin(s.x))), total), FUSED),
    "a bias": (lambda s: norm(s, s.Add(s.x, s.normal(WIDTH))), ["a term of the sum is broadcast"]),
    "a difference": (lambda s: norm(s, s.Sub(s.x, s.Sin(s.x))), NO_MATCH),
}


@pytest.mark.parametrize("case", RESIDUALS)
def test_fuse_residuals(case):
    draw, expected = RESIDUALS[case]
    assert outcome(rewritten(draw, fuse_norms, fuse_residuals), "SkipSimplifiedLayerNormalization") == expected


def angles(s):
    positions = s.g.reshape(s.g.cast(s.positions, FLOAT), (B, 1, S, 1))
    return s.Mul(positions, s.g.const(np.geomspace(1, 1e-3, SIZE // 2), FLOAT))


def doubled(s):
    return s.g.concat([angles(s), angles(s)], -1)


def differing_far_out(s):
    is_far = s.Greater(s.g.reshape(s.positions, (B, 1, S, 1)), 500)
    return s.g.concat([angles(s), s.g.where(is_far, s.Neg(angles(s)), angles(s), FLOAT)], -1)


def from_table(s, last_row=0.0):
    table = np.tile(np.arange(907)[:, None] * np.geomspace(1, 1e-3, SIZE // 2), 2)
    table[-1, 0] += last_row
    rows = s.g.op("Gather", s.g.const(table, FLOAT), s.positions, axis=0, shape=(B, S, SIZE))
    return s.g.reshape(rows, (B, 1, S, SIZE))


def rotated(s, x, table=doubled, negate=1):
    halves = [s.g.slice(x, -1, start, SIZE // 2) for start in (0, SIZE // 2)]
    halves[negate] = s.Neg(halves[negate])
    return s.Add(s.Mul(x, s.Cos(table(s))), s.Mul(s.g.concat(halves[::-1], -1), s.Sin(table(s))))


ROTATIONS = {
    "computed tables": ({}, True),
    "a stored table": ({"table": from_table}, True),
    "halves that differ far out": ({"table": differing_far_out}, False),
    "a stored table that differs in its last row": ({"table": lambda s: from_table(s, last_row=1.0)}, False),
    "the other way round": ({"negate": 0}, False),
}


@pytest.mark.parametrize("case", ROTATIONS)
def test_fuse_rotations(case):
    settings, fused = ROTATIONS[case]
    graph = rewritten(lambda s: s.g.swap(rotated(s, s.heads(s.x), **settings), 1, 2), fuse_rotations)
    assert counts(graph)["RotaryEmbedding"] == fused
    assert any("not known to turn" in note for note in graph.facts.notes) == ("differ" in case)


def partly_rotated(s, x, rest=lambda s, x: s.g.slice(x, -1, SIZE, SIZE), start=0):
    return s.g.concat([rotated(s, s.g.slice(x, -1, start, SIZE)), rest(s, x)], -1)


PARTIAL_ROTATIONS = {  # whether the kernel takes the whole head
    "the first part": ({}, True),
    "the second part, put first": ({"start": SIZE, "rest": lambda s, x: s.g.slice(x, -1, 0, SIZE)}, False),
    "beside the part that was turned": ({"rest": lambda s, x: s.g.slice(x, -1, 0, SIZE)}, False),
    "beside another's rest": ({"rest": lambda s, x: s.g.slice(s.Sin(x), -1, SIZE, SIZE)}, False),
}


def wide_heads(s, x):
    return s.g.concat([s.heads(x), s.heads(s.Cos(x))], -1)


@pytest.mark.parametrize("case", PARTIAL_ROTATIONS)
def test_fuse_partial_rotations(case):
    settings, whole = PARTIAL_ROTATIONS[case]
    graph = rewritten(lambda s: s.g.swap(partly_rotated(s, wide_heads(s, s.x), **settings), 1, 2), fuse_rotations)
    (node,) = graph.nodes("RotaryEmbedding")
    assert dims(node.outputs[0])[-1] == HEADS * SIZE * (2 if whole else 1)


@pytest.mark.parametrize(("starts", "fused"), [((0, 1), 1), ((1, 0), 0)])
def test_fuse_a_rotation_that_unzips_its_pairs(starts, fused):
    def draw(s):
        x1, x2 = (s.g.slice(s.heads(s.x), -1, start, SIZE // 2, step=2) for start in starts)
        cos, sin = s.Cos(angles(s)), s.Sin(angles(s))
        halves = [s.Sub(s.Mul(x1, cos), s.Mul(x2, sin)), s.Add(s.Mul(x2, cos), s.Mul(x1, sin))]
        return s.g.swap(s.g.concat(halves, -1), 1, 2)

    assert counts(rewritten(draw, fuse_rotations))["RotaryEmbedding"] == fused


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


def projections(s, second_input=None, rows=WIDTH, reuse=False):
    first, second = s.weight("first", WIDTH, WIDTH), s.weight("second", rows, WIDTH)
    total = s.Add(s.linear(s.x, first), s.g.slice(s.linear(second_input or s.x, second), -1, 0, WIDTH))
    return s.linear(total, second) if reuse else total


PROJECTIONS = {
    "of one input": (projections, 1),
    "of two inputs": (lambda s: projections(s, second_input=s.Sin(s.x)), 2),
    "a large one": (lambda s: projections(s, rows=2**14), 2),
    "a weight that is used again": (lambda s: projections(s, reuse=True), 3),
}


@pytest.mark.parametrize("case", PROJECTIONS)
def test_pack_projections(case):
    draw, products = PROJECTIONS[case]
    assert counts(rewritten(draw, pack_projections))["MatMul"] == products


@pytest.mark.parametrize("tied", [False, True])
def test_store_weights_turns_a_matrix_once_unless_it_is_a_table_too(tied):
    s = Sketch()
    weight = s.weight("head", 50, WIDTH)
    x = s.g.op("Gather", weight, s.ids, axis=0, shape=dims(s.x)) if tied else s.x
    s.graph.add_output("logits", s.g.concat([x, s.linear(x, weight)], -1))
    run(s.graph, store_weights)
    assert counts(s.graph)["Transpose"] == tied
    for result in outputs_of(s.graph, SIZES):
        assert_close(result[:, WIDTH:], result[:, :WIDTH] @ weight_of(weight).read().numpy().T)


@pytest.mark.parametrize(("back", "left"), [([1, 2, 0], 0), ([1, 0, 2], 2)])
def test_cancel_layouts(back, left):
    def draw(s):
        turned = s.g.op("Transpose", s.x, perm=[2, 0, 1], shape=(WIDTH, B, S))
        again = s.g.op("Transpose", turned, perm=back, shape=[dims(turned)[axis] for axis in back])
        return s.Sin(again) if dims(again) == dims(s.x) else s.g.swap(s.Sin(again), 1, 2)

    assert counts(rewritten(draw, cancel_layouts))["Transpose"] == left


def experts(s, columns=1, axis=0, choice=lambda s: s.g.math("Mod", s.ids, 4)):
    rows = s.g.reshape(s.x, (B * S, WIDTH // columns, columns))
    chosen = s.g.reshape(choice(s), (B * S,))
    stacked = s.normal(4, 4, WIDTH // columns)
    picked = s.g.op("Gather", stacked, chosen, axis=axis, shape=[(B * S, 4), (4, B * S)][axis] + (WIDTH // columns,))
    product = s.g.op("MatMul", s.g.swap(picked, 0, axis), rows, shape=(B * S, 4, columns))
    return s.g.reshape(product, (B, S, 4 * columns))


@pytest.mark.parametrize(("settings", "loops"), [({}, 1), ({"columns": 2}, 0), ({"axis": 1}, 0)], ids=str)
def test_loop_over_experts(settings, loops):
    assert counts(rewritten(lambda s: experts(s, **settings), loop_over_experts))["Loop"] == loops


CHOICES = {  # of 4 experts, from the token ids
    "spread": lambda s: s.g.math("Mod", s.ids, 4),
    "all the last": lambda s: s.Add(s.Mul(s.ids, 0), 3),
    "mostly one": lambda s: s.g.math("Min", s.g.math("Div", s.ids, 4), 3),
    "from the end": lambda s: s.Sub(s.g.math("Mod", s.ids, 4), 4),
}


@pytest.mark.parametrize("choice", CHOICES)
def test_portable_experts_run_in_blocks(choice):
    sizes = [(1, length, 0) for length in range(1, 18)] + [(3, 100, 0)]
    graph = rewritten(lambda s: experts(s, choice=CHOICES[choice]), loop_over_experts, sizes=sizes, target="portable")
    assert (counts(graph)["Scan"], counts(graph)["Loop"]) == (1, 0)


@pytest.mark.parametrize(
    ("target", "of_size", "is_float"), [("portable", True, True), ("portable", False, False), ("ort", True, False)]
)
def test_equate_sizes_as_floats(target, of_size, is_float):
    def draw(s):
        number = s.g.size(S) if of_size else s.Add(s.g.reshape(s.ids, (B, S, 1)), s.g.size(S))
        return s.Add(s.x, s.Equal(number, 7))

    (node,) = rewritten(draw, equate_sizes_as_floats, target=target).nodes("Equal")
    assert node.inputs[0].dtype.is_floating_point() == is_float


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


def test_every_pass_is_tried_here():
    passes = [*(step.run for step in order.STRUCTURE), *order.storage_passes(())]
    untried = [each for each in passes if not any(each is tried for tried in globals().values())]
    # These need a whole model, so tests/custom, tests/targets, tests/runtime and test_encoder_decoders.py try them.
    for_cuda = [order.fuse_packed_attention, order.assert_without_copies, order.note_what_leaves_the_device]
    with_encoder = [order.compute_cross_state_once, order.take_pixel_mask_as_booleans, order.count_own_tokens]
    choosing = [order.absorb_latent_attention, order.read_matrices, order.branch_on_choices]  # in test_choices.py
    assert set(untried) == {order.keep_cache_order, order.keep_only_windows, *for_cuda, *with_encoder, *choosing}


def test_attention_that_no_kernel_takes_keeps_the_models_own_operators():
    before, after = rewritten(attention), rewritten(attention, recognise_attention)
    assert len(after.attention_layers) == 2  # its Softmax, and the node that was made of it
    assert counts(after) == counts(before)


def test_a_rule_cannot_add_nodes_while_it_matches():
    def check(graph, node):
        graph.g.math("Neg", node.outputs[0])

    careless = Rule(name="careless", op_types=("Sin",), pattern=itself, check=check, rewrite=lambda *_: None)
    with pytest.raises(ExportError, match=r"The careless pass failed \(a rule made a Neg while it was matching"):
        rewritten(lambda s: s.Sin(s.x), careless)


def in_a_cycle(g, x):
    result = g.math("Neg", first := g.math("Cos", x))
    first.producer().replace_input_with(0, result)
    return result


def named_twice(g, x):
    result = g.math("Neg", x)
    result.name = x.name
    return result


FAULTS = {
    "which nothing has made before it": in_a_cycle,
    "another value is named": named_twice,
    "its inputs differ in type": lambda g, x: g.op("Add", x, g.const(1), shape=dims(x)),
    "does not follow from its input's": lambda g, x: g.op("Transpose", x, perm=[1, 0, 2], shape=dims(x)),
    "its shape, \\(batch_size, total": lambda g, x: g.reshape(x, (B, T, WIDTH)),
    "the portable target has no such kernel": lambda g, x: g.op("SimplifiedLayerNormalization", x, x, shape=dims(x)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_verifier_names_the_pass_that_broke_the_graph(fault):
    def breaking(graph):
        graph.g.graph.outputs[0] = FAULTS[fault](graph.g, graph.output("logits"))
        return True

    s = Sketch(target="portable")
    s.graph.add_output("logits", s.x)
    with pytest.raises(ExportError, match=f"The breaking pass failed .*{fault}"):
        run(s.graph, breaking)
