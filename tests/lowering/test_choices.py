"""Attention that takes another form for a short step: latent attention, and layers that share keys."""

import json
import math

import numpy as np
import onnxruntime
import pytest
from helpers import assert_all_passed, needs_v5, operators, slow_if, tokens
from quantized_checkpoints import Awq, Gptq, save_quantized
from sketches import HEADS, LOWEST, SIZE, SIZES, WINDOW, counts, reasons, rewritten
from test_attention_passes import NOT_CAUSAL, ahead_when_far, attention, causal, windowed

import exportkit
from exportkit.contract.manifest import Manifest
from exportkit.lowering.emitter import BOOL, FLOAT, INT64, dims
from exportkit.lowering.nodes import Choice
from exportkit.lowering.passes.attention import fuse_attention, spell_out_attention
from exportkit.lowering.passes.attention_pattern import recognise_attention
from exportkit.lowering.passes.choices import branch_on_choices
from exportkit.lowering.passes.latent_attention import absorb_latent_attention
from exportkit.lowering.passes.matrices import read_matrices
from exportkit.lowering.passes.storage import store_weights
from exportkit.tracing.sizes import B, S, T
from models.tiny import tiny_model

LOWERING = (spell_out_attention, store_weights, read_matrices, branch_on_choices)


def in_branches(node):
    return [sorted(each.op_type for each in node.attributes[f"{side}_branch"].value) for side in ("then", "else")]


def test_a_branch_holds_what_only_its_side_needs():
    def draw(s):
        both, of_two, always = s.Sin(s.x), s.Abs(s.x), s.Cos(s.x)
        is_short = s.g.math("Less", S, 2, dtype=INT64, result=BOOL)
        first = Choice(is_short, s.Add(of_two, s.Mul(both, always)), s.Add(s.Mul(both, always), s.Relu(s.x))).emit(s.g)
        second = Choice(is_short, s.Max(first, of_two), first).emit(s.g)
        return s.Add(second, always)

    def by_hand(s):
        product, size = s.Mul(s.Sin(s.x), s.Cos(s.x)), s.Abs(s.x)
        short, long = s.Max(s.Add(size, product), size), s.Add(product, s.Relu(s.x))
        return s.Add(s.g.where(s.g.math("Less", S, 2, dtype=INT64, result=BOOL), short, long, FLOAT), s.Cos(s.x))

    drawings = iter((by_hand, draw))
    graph = rewritten(lambda s: next(drawings)(s), branch_on_choices)
    first, second = map(in_branches, graph.nodes("If"))
    assert (first, second) == ([["Abs", "Add"], ["Add", "Relu"]], [["Abs", "Max"], ["Identity"]])


def attending(s, query, key, value, visible=causal, softcap=None, sink=False):
    g, heads = s.g, dims(query)[1]
    places = g.reshape(s.Add(g.arange(S), T - S), (S, 1))
    seen = visible(s, places, g.arange(T), g.reshape(g.cast(s.mask, BOOL), (B, 1, 1, T)))
    scores = s.Mul(g.op("MatMul", query, g.swap(key, -1, -2), shape=(B, heads, S, T)), 0.2)
    scores = s.Mul(s.Tanh(scores), softcap) if softcap else scores
    scores = s.Add(scores, g.where(seen, 0, LOWEST, FLOAT))
    scores = g.concat([scores, g.expand(s.normal(1, heads, 1, 1), (B, heads, S, 1))], 3) if sink else scores
    weights = g.slice(g.math("Softmax", scores, axis=3), 3, 0, T)
    return g.swap(g.op("MatMul", weights, value, shape=(B, heads, S, dims(value)[-1])), 1, 2)


def latent(s, keys=(0, 1), values=(10, 1), expanded=lambda s, x: x, shared_heads=1, other_values=False, **settings):
    """Each head has 22 outputs, for keys of 10 and values of 6. The runs are given by their start and step."""
    g, new = s.g, s.heads(s.x)
    latents, shared = (g.concat([s.graph.inputs[f"past_key_values.0.{name}"], new], 2) for name in ("key", "value"))

    def by_head(name):
        product = expanded(s, s.linear(g.slice(latents, 1, 0, 1), s.weight(name, HEADS * 22, SIZE)))
        return g.swap(g.reshape(product, (B, T, HEADS, 22)), 1, 2)

    both = by_head("both")
    shared = g.expand(g.slice(g.slice(shared, 1, 0, shared_heads), 3, 0, 6), (B, HEADS, T, 6))
    key = g.concat([g.slice(both, 3, keys[0], 10, keys[1]), shared], 3)
    value = g.slice(by_head("values") if other_values else both, 3, values[0], 6, values[1])
    return attending(s, s.heads(s.Sin(s.x)), key, value, **settings)


LATENTS = {
    "keys, then values": ({}, 1),
    "values, a gap, then keys": ({"keys": (12, 1), "values": (1, 1)}, 1),
    "a softcap and sinks": ({"softcap": 3.0, "sink": True}, 1),
    "a mask that is not causal": ({"visible": ahead_when_far}, 1),
    "every other output as a key": ({"keys": (0, 2)}, 0),
    "a bias after the product": ({"expanded": lambda s, x: s.Add(x, s.normal(HEADS * 22))}, 0),
    "a rotated part for each head": ({"shared_heads": HEADS}, 0),
    "values from another matrix": ({"other_values": True}, 0),
}


@pytest.mark.parametrize("case", LATENTS)
def test_absorb_latent_attention(case):
    settings, absorbed = LATENTS[case]
    graph = rewritten(lambda s: latent(s, **settings), recognise_attention, absorb_latent_attention, *LOWERING)
    assert (graph.attention_layers != {}, counts(graph)["If"]) == (True, absorbed)


@pytest.mark.parametrize("target", ["web", "portable", "cuda"])
def test_other_targets_keep_the_models_own_latent_attention(target):
    graph = rewritten(latent, recognise_attention, absorb_latent_attention, *LOWERING, target=target)
    assert counts(graph)["If"] == 0


def sharing(s, swapped=False, **settings):
    first = attention(s)
    states = [s.graph.output(f"present.0.{name}") for name in ("key", "value")]
    return attending(s, s.g.swap(first, 1, 2), *states[:: -1 if swapped else 1], **settings)


WRITTEN = "it reads the cache that other attention has written"
READERS = {  # why the second layer is left
    "causal": ({}, []),
    "a window": ({"visible": windowed(WINDOW)}, []),
    "a softcap": ({"softcap": 3.0}, []),
    "sinks": ({"sink": True}, []),
    "looking ahead far out": ({"visible": ahead_when_far}, [NOT_CAUSAL]),
    "the values as its keys": ({"swapped": True}, [WRITTEN]),
}


@pytest.mark.parametrize("case", READERS)
def test_fuse_attention_that_shares_keys(case):
    settings, expected = READERS[case]
    sizes = [*SIZES, (2, 1, 900), (1, 1, 0)]
    graph = rewritten(lambda s: sharing(s, **settings), recognise_attention, fuse_attention, *LOWERING, sizes=sizes)
    assert (reasons(graph), counts(graph)["If"]) == (expected, 0 if expected else 1)


def test_an_older_kernel_reads_no_shared_keys():
    graph = rewritten(sharing, recognise_attention, fuse_attention, *LOWERING, sizes=SIZES[:2], target="web")
    assert reasons(graph) == [WRITTEN]


def results_of_a_step(folder, new, past, scratch):
    """The shape of the first result of each node that onnxruntime runs."""
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(scratch / "profile")
    session = onnxruntime.InferenceSession(folder / "onnx" / "model.onnx", options)
    feed = {"input_ids": tokens(1, new).numpy(), "position_ids": np.arange(past, past + new)[None]}
    feed |= {slot.past: np.zeros(slot.layout.sized(1, past), slot.dtype) for slot in Manifest.read(folder).spec.slots}
    session.run(None, feed | {"attention_mask": np.ones((1, past + new), np.int64)})
    with open(session.end_profiling()) as file:
        results = (event["args"].get("output_type_shape") for event in json.load(file) if event["cat"] == "Node")
    return [next(iter(each[0].values())) for each in results if each]


RANK, EXPANDED = 96, 4 * (16 + 16)
PRECISIONS = {
    "int4": {"quantize": "int4"},
    "fp32": {},
    "fp16": {"dtype": "fp16"},
    "int8": {"quantize": "int8"},
    "int4 in fp16": {"quantize": "int4", "dtype": "fp16"},
    "ordered GPTQ": {"checkpoint": Gptq(desc_act=True, sym=False)},
    "GPTQ in 2 bits": {"checkpoint": Gptq(bits=2), "quantize": "int8"},
    "AWQ": {"checkpoint": Awq()},
}


@needs_v5
@pytest.mark.parametrize("precision", slow_if(PRECISIONS, lambda name: name != "int4"))
def test_a_latent_step_neither_expands_the_past_nor_rebuilds_the_matrix(precision, tmp_path, out):
    options = dict(PRECISIONS[precision])
    source = tiny_model("minicpm3", num_hidden_layers=1, kv_lora_rank=RANK, q_lora_rank=32, vocab_size=112)
    if writer := options.pop("checkpoint", None):
        save_quantized(source, source := tmp_path / "source", writer)
    result = exportkit.export(source, out, check=False, **options)
    assert exportkit.check(out, source, scenarios=["decode", "second-turn-padded"]).passed
    assert result.fusions["latent attention"] == 1
    rounded = [part.parameter for each in Manifest.read(out).graph.quantized.values() for part in each.parts]
    assert any("kv_b_proj" in name for name in rounded) == (precision not in ("fp32", "fp16"))
    assert max(map(math.prod, results_of_a_step(out, 1, 49, tmp_path))) == 50 * RANK < RANK * EXPANDED
    assert [1, 1, 50, EXPANDED] in results_of_a_step(out, 50, 0, tmp_path)


@needs_v5
@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"cache": "static", "max_length": 96}, {"dtype": "fp16"}], ids=str)
def test_layers_that_share_keys_keep_one_buffer(options, out):
    assert_all_passed(exportkit.export(tiny_model("gemma4_text"), out, **options).report)
    assert Manifest.read(out).graph.shares_buffer


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["gpt_neox", "glm", "phi"])
def test_attention_turns_a_part_of_each_head_itself(model_type, out):
    model = tiny_model(model_type, hidden_size=256, **{"head_dim": 64} if model_type == "glm" else {})
    assert_all_passed(exportkit.export(model, out).report)
    assert (operators(out)["GroupQueryAttention"], operators(out)["RotaryEmbedding"]) == (3, 0)
