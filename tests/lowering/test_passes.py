"""Each pass on small graphs: one that it must rewrite, and near misses that it must leave. Either way, results stay."""

import pytest
import sketches
import test_attention_passes
import test_recurrent_passes
from helpers import assert_close
from sketches import (
    FUSED,
    HEADS,
    NO_MATCH,
    SIZE,
    SIZES,
    WIDTH,
    Sketch,
    angles,
    counts,
    from_table,
    outcome,
    outputs_of,
    rewritten,
    rotated,
    run,
)

from exportkit.errors import ExportError
from exportkit.lowering.emitter import FLOAT, dims
from exportkit.lowering.passes import order
from exportkit.lowering.passes.experts import loop_over_experts
from exportkit.lowering.passes.layouts import cancel_layouts
from exportkit.lowering.passes.norms import fuse_norms, fuse_residuals
from exportkit.lowering.passes.packing import pack_projections
from exportkit.lowering.passes.rotary import fuse_rotations
from exportkit.lowering.passes.sizes import equate_sizes_as_floats
from exportkit.lowering.passes.storage import store_weights
from exportkit.lowering.rules import Rule, itself
from exportkit.lowering.tensors import weight_of
from exportkit.tracing.sizes import B, S, T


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


def differing_far_out(s):
    is_far = s.Greater(s.g.reshape(s.positions, (B, 1, S, 1)), 500)
    return s.g.concat([angles(s), s.g.where(is_far, s.Neg(angles(s)), angles(s), FLOAT)], -1)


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


def test_every_pass_is_tried():
    passes = [*(step.run for step in order.STRUCTURE), *order.storage_passes(())]
    imported = (globals() | vars(sketches) | vars(test_attention_passes) | vars(test_recurrent_passes)).values()
    untried = [each for each in passes if not any(each is tried for tried in imported)]
    # These need a whole model, so tests/custom, tests/targets, tests/runtime and test_encoder_decoders.py try them.
    for_cuda = [order.fuse_packed_attention, order.assert_without_copies, order.note_what_leaves_the_device]
    with_encoder = [order.compute_cross_state_once, order.take_pixel_mask_as_booleans, order.count_own_tokens]
    choosing = [order.absorb_latent_attention, order.read_matrices, order.branch_on_choices]  # in test_choices.py
    assert set(untried) == {order.keep_cache_order, order.keep_only_windows, *for_cuda, *with_encoder, *choosing}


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
