"""States with one entry for every n tokens, and indexers that choose among tokens or groups."""

import copy

import numpy as np
import onnx
import pytest
import torch
import transformers
from faults import faulty_graph
from helpers import assert_all_passed, assert_close, graph_of, needs_v5, tokens

import exportkit
from exportkit.cache.walk import state_of
from exportkit.tasks.probe import probe
from models.tiny import tiny_model

pytestmark = needs_v5

TYPES = ("deepseek_v4", "qwen4_text", "qwen4_exp_text", "qwen4_moe_text", "kolibri1_1")
UNLIKE = ("deepseek_v4", "qwen4_exp_text", "kolibri1_1")
TARGETS = ({}, {"target": "web"}, {"target": "portable"}, {"quantize": "int8"}, {"format": "pt2"})
ONE_LAYER = {"num_hidden_layers": 1, "layer_types": ["compressed_sparse_attention"], "mlp_layer_types": ["hash_moe"]}
RELEASED_RATES = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
KOLIBRI = {"index_topk": 2048, "index_num_local_tokens": 128, "index_num_sink_tokens": 8, "index_pool_size": 16384}
STATE, TAIL = "0.compressed_state_compressor", "0.compression_tail_compressor"


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    model = tiny_model("deepseek_v4", **ONE_LAYER)
    return model, exportkit.export(model, tmp_path_factory.mktemp("sparse") / "out", check=False).path


def test_a_grouped_state_has_an_axis_of_its_own_and_passes(one_layer):
    model, folder = one_layer
    graph = graph_of(folder).graph
    axes = {each.name: each.type.tensor_type.shape.dim[1].dim_param for each in (*graph.input, *graph.output)}
    assert axes[f"past_key_values.{STATE}"] == "past_sequence_length_by_2"
    assert axes[f"present.{STATE}"] == "total_sequence_length_by_2"
    assert_all_passed(exportkit.check(folder, model))


@pytest.mark.parametrize(
    ("model_type", "settings", "expected"),
    [
        (
            "deepseek_v4",
            {"compress_rates": RELEASED_RATES, "index_topk": 512},
            {"compression-4": 4, "compression-128": 128, "sparse-budget": 2048},
        ),
        ("qwen4_text", {}, {"compression-4": 4, "sparse-budget": 8}),
        ("kolibri1_1", KOLIBRI, {"sparse-budget": 2184, "sparse-pool": 16384}),
    ],
)
def test_the_thresholds_count_tokens(model_type, settings, expected):
    assert probe(tiny_model(model_type, **settings)).spec.thresholds.items() >= expected.items()


def scaled_output(key, factor):
    def plant(s):
        name = f"present.{key}"
        for node in s.graph.node:
            for values in (node.input, node.output):
                values[:] = ["true" if each == name else each for each in values]
        s.add("Mul", "true", s.constant(factor, np.float32), output=name)

    return plant


def changed_input(key, change):
    def plant(s):
        name = f"past_key_values.{key}"
        for node in s.graph.node:
            node.input[:] = ["changed" if each == name else each for each in node.input]
        s.add(*change(s, name), output="changed")

    return plant


def zeroed(s, name):
    return "Mul", name, s.constant(0, np.float32)


def entries_reversed(s, name):
    return "Slice", name, *(s.constant([value], np.int64) for value in (-1, -(2**31), 1, -1))


@pytest.mark.parametrize(
    ("plant", "tensor"),
    [
        (scaled_output(STATE, 1.002), f"present.{STATE}"),
        (scaled_output(TAIL, 1.002), f"present.{TAIL}"),
        (changed_input(STATE, entries_reversed), f"present.{STATE}"),
        (changed_input("0.compression_tail_indexer", zeroed), "present.0.compressed_state_indexer"),
    ],
    ids=["entries off by 0.2%", "a tail off by 0.2%", "the past's entries reversed", "the indexer's tail lost"],
)
def test_the_check_finds_a_fault_in_the_state(one_layer, plant, tensor, tmp_path):
    model, folder = one_layer
    faulty = faulty_graph(folder, plant, tmp_path)
    report = exportkit.check(faulty, model, scenarios=["compression-2", "compression-2-padded"])
    assert [each.divergence.tensor for each in report.failures] == [tensor, tensor]


def test_the_check_finds_a_budget_that_is_one_group_off(one_layer, tmp_path):
    other = tiny_model("deepseek_v4", **ONE_LAYER, index_topk=4)
    report = exportkit.check(faulty_graph(one_layer[1], lambda _: None, tmp_path), other, scenarios=["sparse-budget*"])
    assert [each.name for each in report.failures] == ["sparse-budget", "sparse-budget-prompt"]


@pytest.mark.slow
@pytest.mark.parametrize("options", TARGETS, ids=str)
@pytest.mark.parametrize("model_type", TYPES)
def test_a_type_passes_on_each_target(model_type, options, out):
    assert_all_passed(exportkit.export(tiny_model(model_type), out, **options).report)
    if options.get("target") == "portable":
        onnx.checker.check_model(str(out / "onnx" / "model.onnx"), full_check=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("deepseek_v4", {"compress_rates": RELEASED_RATES, "index_topk": 512, "sliding_window": 128}),
        ("qwen4_text", {"indexer_budget": 2048}),
        ("qwen4_text", {"indexer_compress_ratio": 1}),
    ],
)
def test_other_rates_and_budgets_pass(model_type, settings, out):
    assert_all_passed(exportkit.export(tiny_model(model_type, **settings), out).report)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["ort", "web"])
def test_a_model_that_takes_padding_to_be_on_the_left_keeps_its_answers(target, out):
    """Within Kolibri's budget, padding on the right moves what earlier tokens attend to."""
    model = tiny_model("kolibri1_1", **KOLIBRI)
    report = exportkit.export(model, out, target=target).report
    others = {each.name: each.reason for each in report.scenarios if each.status != "passed"}
    assert list(others) == ["second-turn-padded"]
    assert others["second-turn-padded"].startswith("eager disagrees with itself")
    ids, mask = tokens(1, 600), (torch.arange(600) < 590).long()[None]
    error = (exportkit.load(out)(ids, attention_mask=mask).logits - model(ids, attention_mask=mask).logits)[0, :590]
    assert error.abs().amax(dim=1).median() < 1e-4  # a few of 600 tokens round to another NVFP4 value


@pytest.mark.slow
def test_an_activation_that_rounds_the_other_way_is_no_fault(exported):
    """With these tokens, one of Kolibri's values lies on the border between two of NVFP4's."""
    model, folder = exported("kolibri1_1")
    for seed, name in ((14, "long-prompt"), (21, "decode")):
        assert_all_passed(exportkit.check(folder, model, seed=seed, scenarios=name))


@pytest.mark.slow
@pytest.mark.parametrize("model_type", UNLIKE)
@torch.no_grad()
def test_every_length_and_every_split_is_right(model_type, exported):
    model, folder = exported(model_type)
    lm, ids = exportkit.load(folder), tokens(1, 24)
    expected = model(ids).logits
    for length in range(1, 24):
        first = lm(ids[:, :length])
        assert_close(torch.cat([first.logits, lm(ids[:, length:], cache=first.cache).logits], dim=1), expected)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", UNLIKE)
@pytest.mark.parametrize("beams", [1, 3])
def test_a_padded_batch_generates_eagers_tokens(model_type, beams, exported):
    model, folder = exported(model_type)
    mask = torch.tensor([[0] * 3 + [1] * 6, [1] * 9])
    options = {"attention_mask": mask, "max_new_tokens": 16, "min_new_tokens": 16, "num_beams": beams}
    assert torch.equal(
        exportkit.load(folder).generate(tokens(2, 9), **options), model.generate(tokens(2, 9), **options)
    )


@pytest.mark.slow
@pytest.mark.parametrize("model_type", UNLIKE)
@pytest.mark.parametrize("static", [False, True])
@torch.no_grad()
def test_a_cache_goes_to_eager_and_back(model_type, static, exported):
    model, folder = exported(model_type)
    lm, ids = exportkit.load(folder), tokens(2, 30)
    expected = model(ids).logits
    assert_close(model(ids[:, 9:], cache=lm(ids[:, :9]).cache.to_eager()).logits, expected[:, 9:])
    given = model(ids[:, :9], cache=transformers.StaticCache(model.config, 40) if static else None).cache
    options = {"max_new_tokens": 6, "min_new_tokens": 6}
    continued = lm.generate(ids[:, :12], cache=copy.deepcopy(given), **options)
    assert torch.equal(continued, model.generate(ids[:, :12], **options))
    assert_close(lm(ids[:, 9:17], cache=given).logits, expected[:, 9:17])
    assert_close(model(ids[:, 17:], cache=given).logits, expected[:, 17:])


@pytest.mark.slow
def test_token_ids_in_a_cache_stay_integers(exported):
    cache = exportkit.load(exported("qwen4_exp_text")[1])(ids := tokens(1, 5)).cache.to_eager(torch.bfloat16)
    assert state_of(cache)["0.conv_state_2"].dtype == torch.long
    assert state_of(cache)["0.conv_state_2"].tolist() == ids[:, -2:].tolist()


def test_a_grouped_cache_refuses_a_crop(one_layer):
    with pytest.raises(exportkit.InputError, match="can't be cropped"):
        exportkit.load(one_layer[1])(tokens(1, 9)).cache.crop(-2)


@pytest.mark.slow
@torch.no_grad()
def test_a_users_own_program_runs_below_and_above_one_group():
    layers = ONE_LAYER | {"layer_types": ["heavily_compressed_attention"]}
    flat = exportkit.FlatDecoder(model := tiny_model("deepseek_v4", **layers))
    with exportkit.patched():
        program = torch.export.export(flat, flat.example_inputs(), dynamic_shapes=flat.dynamic_shapes()).module()
    for length in (1, 30):
        _, *others = flat.example_inputs(batch=1, length=length, past=0)
        assert_close(program(tokens(1, length), *others)[0], model(tokens(1, length)).logits)
