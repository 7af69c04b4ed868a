"""--cache window and --cache static, as a user meets them."""

import copy
import json
import math

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from helpers import assert_all_passed, assert_close, cli, graph_of, needs_v5, operators, slow_if, tokens
from sized import with_sizes, with_visible

import exportkit
from exportkit import InputError
from exportkit.compat.transformers import CACHE_NAME, returned_cache
from exportkit.runtime.onnx import OnnxRunner
from models.tiny import tiny_model

LENGTH = 40
WINDOW, STATIC = {"cache": "window"}, {"cache": "static", "max_length": LENGTH}
KINDS = {
    "window": WINDOW,
    "static": STATIC,
    "window portable": WINDOW | {"target": "portable"},
    "static portable": STATIC | {"target": "portable"},
    "static pt2": STATIC | {"format": "pt2"},
    "window last": WINDOW | {"logits": "last", "inputs_embeds": True, "hidden_states": True},
    "static last": STATIC | {"logits": "last", "inputs_embeds": True, "hidden_states": True},
    "static pt2 last": STATIC | {"format": "pt2", "logits": "last", "inputs_embeds": True, "hidden_states": True},
}
GREEDY = {"max_new_tokens": 14, "min_new_tokens": 14, "do_sample": False}
PADDED = {"input_ids": tokens(2, 19), "attention_mask": torch.tensor([[0] * 15 + [1] * 4, [1] * 19])}
WAYS = [{"input_ids": tokens(1, 2)}, {"input_ids": tokens(1, 26)}, PADDED, PADDED | {"num_beams": 3}]


def assert_same_tokens(lm, model, **arguments):
    assert lm.generate(**GREEDY | arguments).tolist() == model.generate(**GREEDY | arguments).tolist()


def opened(exported, options, model_type="mistral"):
    model, folder = exported(model_type, **options)
    return exportkit.load(folder), model


@pytest.mark.parametrize("kind", slow_if(KINDS, lambda kind: kind.endswith(("pt2", "last", "window portable"))))
def test_generate_gives_eagers_tokens(kind, exported):
    lm, model = opened(exported, KINDS[kind])
    for arguments in WAYS:
        assert_same_tokens(lm, model, **arguments)


FAMILIES = {
    "window": ["gemma2", "gemma3_text", "gemma4_text", "gpt_oss", "llama4_text", "gpt_neo", "inkling_text"],
    "static": ["gemma3_text", "gemma4_text", "gpt_oss", "bloom", "gpt_neo", "deepseek_v3", "qwen3_next", "lfm2"],
}


@needs_v5
@pytest.mark.slow
@pytest.mark.parametrize("target", ["ort", "portable"])
@pytest.mark.parametrize(("cache", "model_type"), [(cache, each) for cache in FAMILIES for each in FAMILIES[cache]])
def test_a_family_passes_and_generates(cache, model_type, target, out):
    model = tiny_model(model_type)
    report = exportkit.export(
        model, out, target=target, cache=cache, max_length=96 if cache == "static" else None
    ).report
    assert_all_passed(report)
    assert_all_passed(exportkit.verify(out))
    for arguments in WAYS:
        assert_same_tokens(exportkit.load(out), model, **arguments)


@pytest.mark.slow
@pytest.mark.parametrize("precision", [{"dtype": "fp16"}, {"quantize": "int8"}, {"quantize": "int4", "dtype": "fp16"}])
@pytest.mark.parametrize("options", [WINDOW, STATIC | {"max_length": 128}], ids=["window", "static"])
def test_fewer_bits_pass_and_give_the_dynamic_graphs_tokens(options, precision, exported, out):
    """In a shorter static cache, the rows of calibration would be shorter too."""
    model, dynamic = exported("mistral", **precision)
    assert exportkit.export(model, out, **options, **precision).report.passed
    assert_all_passed(exportkit.verify(out))
    for arguments in WAYS[:3]:
        assert_same_tokens(exportkit.load(out), exportkit.load(dynamic), **arguments)


@pytest.mark.parametrize("kind", slow_if(["window", "window portable"], lambda kind: "portable" in kind))
def test_a_window_stays_flat_over_many_turns(kind, exported):
    lm, model = opened(exported, KINDS[kind])
    ids, cache, logits = tokens(1, 120), None, []
    for turn in ids.split([9, 1, 1, 30, 1, 2, 75, 1], dim=1):
        output = lm(turn, past_key_values=cache)
        cache = output.past_key_values
        logits.append(output.logits)
        assert {each.untyped_storage().nbytes() for each in cache.state.values()} <= {896, 6 * 896}  # 7 entries each
    assert_close(torch.cat(logits, dim=1), model(ids).logits)


@pytest.mark.slow
@pytest.mark.parametrize("options", [WINDOW, STATIC], ids=["window", "static"])
def test_a_cache_goes_to_eager_and_back(options, exported):
    (lm, model), (dynamic, _), ids = opened(exported, options), opened(exported, {}), tokens(2, 23)
    expected, cache = model(ids).logits[:, 20:], lm(ids[:, :20]).past_key_values
    assert_close(model(ids[:, 20:], **{CACHE_NAME: cache.to_eager()}).logits, expected)
    assert_close(dynamic(ids[:, 20:], past_key_values=cache.to_legacy_cache()).logits, expected)
    with pytest.warns(UserWarning, match="not extended"):
        assert_close(dynamic(ids[:, 20:], past_key_values=cache).logits, expected)
    assert_close(lm(ids[:, 20:], past_key_values=copy.deepcopy(cache)).logits, expected)
    eager = returned_cache(model(ids[:, :20], use_cache=True))
    assert_close(lm(ids[:, 20:22], past_key_values=eager).logits, expected[:, :2])
    assert_close(model(ids[:, 22:], **{CACHE_NAME: eager}).logits, expected[:, 2:])


def test_a_failed_call_leaves_a_window_as_it_was(exported):
    (lm, model), ids = opened(exported, WINDOW), tokens(1, 11)
    cache = lm(ids[:, :9]).past_key_values

    def interrupt(so_far, scores):
        if so_far.shape[1] > 20:
            raise KeyboardInterrupt
        return scores

    with pytest.raises(KeyboardInterrupt):
        lm.generate(ids, past_key_values=cache, logits_processor=[interrupt], **GREEDY)
    assert_close(lm(ids[:, 9:], past_key_values=cache).logits, model(ids).logits[:, 9:])


def test_a_window_is_cropped_only_as_far_as_it_reaches(exported):
    (lm, model), ids = opened(exported, WINDOW), tokens(1, 13)
    cache = lm(ids).past_key_values
    cache.crop(12)
    assert_close(lm(ids[:, 12:], past_key_values=cache).logits, model(ids).logits[:, 12:])
    with pytest.raises(InputError, match=r"--cache window.*can't be cropped to 5"):
        cache.crop(5)
    assert lm.generate(ids, past_key_values=cache, **GREEDY).tolist() == model.generate(ids, **GREEDY).tolist()
    with pytest.raises(InputError, match=r"Prompt lookup.*--cache window.*dynamic or static"):
        lm.generate(ids, prompt_lookup_num_tokens=3, **GREEDY)


def test_a_static_cache_takes_back_a_draft(exported):
    assert_same_tokens(*opened(exported, STATIC), input_ids=tokens(1, 4).repeat(1, 4), prompt_lookup_num_tokens=3)


def test_load_says_that_a_static_cache_is_full(exported):
    (lm, model), ids = opened(exported, STATIC), tokens(1, LENGTH + 1)
    output = lm(ids[:, :LENGTH])
    assert_close(output.logits, model(ids[:, :LENGTH]).logits)
    full = f"static cache holds {LENGTH} tokens .--max-length.*has reached {LENGTH + 1}"
    with pytest.raises(InputError, match=full):
        lm(ids[:, LENGTH:], past_key_values=output.past_key_values)
    with pytest.raises(InputError, match=full):
        lm.generate(ids[:, :30], **GREEDY)
    with pytest.raises(InputError, match=f"has room for {LENGTH}"):
        lm(ids[:, :1], past_key_values=returned_cache(model(ids, use_cache=True)))


def bare_step(folder):
    """The graph with nothing of ours around it."""
    if (folder / "model.pt2").exists():
        module = torch.export.load(folder / "model.pt2").module()
        return lambda *inputs: [each.detach() for each in module(*(each.contiguous() for each in inputs))]
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(str(folder / "onnx" / "model.onnx"), options)
    names = [each.name for each in session.get_inputs()]
    return lambda *inputs: [
        torch.from_numpy(each) for each in session.run(None, dict(zip(names, map(np.array, inputs), strict=True)))
    ]


@pytest.mark.parametrize("kind", slow_if(["static", "static portable", "static pt2"], lambda kind: "pt2" in kind))
def test_the_bare_graph_ignores_junk_and_raises_past_the_end(kind, exported):
    model, folder = exported("mistral", **KINDS[kind])
    step, ids, mask = bare_step(folder), tokens(2, LENGTH), torch.ones(2, LENGTH, dtype=torch.long)
    states, logits = [torch.zeros(2, 2, LENGTH, 16) for _ in range(6)], []
    for (start, end), junk in zip(
        [(0, 9), (9, 10), (10, 39), (39, 40)], [math.nan, math.inf, -1e30, math.nan], strict=True
    ):
        for state in states:
            state[:, :, start:] = junk
        positions = torch.arange(start, end).expand(2, -1)
        found, *states = step(ids[:, start:end], mask, positions, *states, torch.tensor([start]))
        logits.append(found)
    assert_close(torch.cat(logits, dim=1), model(ids).logits)
    for past, new in [(LENGTH, 1), (LENGTH - 1, 2), (-1, 1), (2**63 - 1, 1), (0, LENGTH + 1)]:
        with pytest.raises(Exception, match=r"needs.room.in.its.static.cache"):
            step(tokens(2, new), mask, tokens(2, new), *states, torch.tensor([past]))


def test_a_portable_static_graph_has_one_shape_for_every_value(exported, tmp_path):
    folder = exported("mistral", **KINDS["static portable"])[1]
    graph = graph_of(folder)
    assert {node.domain for node in graph.graph.node} == {""}
    ports = (*graph.graph.input, *graph.graph.output)
    names = {axis.dim_param for port in ports for axis in port.type.tensor_type.shape.dim}
    assert names == {"", "batch_size", "sequence_length"}
    options = onnxruntime.SessionOptions()  # with those two given, onnxruntime folds all arithmetic on shapes away
    options.add_free_dimension_override_by_name("batch_size", 1)
    options.add_free_dimension_override_by_name("sequence_length", 4)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "fixed.onnx")
    onnxruntime.InferenceSession(str(folder / "onnx" / "model.onnx"), options)
    fixed = onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "fixed.onnx", load_external_data=False)).graph
    shaped = {
        each.name
        for each in (*fixed.value_info, *fixed.output)
        if each.type.tensor_type.HasField("shape") and all(axis.dim_value for axis in each.type.tensor_type.shape.dim)
    }
    assert [name for node in fixed.node for name in node.output if name not in shaped] == []


@pytest.mark.parametrize("options", [WINDOW, STATIC], ids=["window", "static"])
def test_the_default_target_updates_its_buffers_in_place(options, exported, monkeypatch):
    folder = exported("mistral", **options)[1]
    assert operators(folder)["GroupQueryAttention"] == 3
    assert not (folder / "genai_config.json").exists()
    assert f"--cache {options['cache']}" in " ".join(json.loads((folder / "exportkit.json").read_text())["other_notes"])
    monkeypatch.delattr(OnnxRunner, "run")  # the path that copies
    assert exportkit.load(folder).generate(tokens(1, 9), **GREEDY).shape == (1, 23)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache": "ring"}, "--cache can't be 'ring'.*dynamic, window, static"),
        ({"cache": "static"}, "needs --max-length"),
        ({"max_length": 64}, "Add --cache static"),
        (WINDOW | {"max_length": 64}, "Add --cache static"),
        *(({"cache": "static", "max_length": bad}, "whole number from 8") for bad in (0, 7, True, 64.0, "64", 2**31)),
        (WINDOW | {"format": "pt2"}, "ONNX only"),
        (WINDOW | {"target": "web"}, "transformers.js.*--target portable"),
        (STATIC | {"target": "cuda"}, "--target cuda has no form.*Drop --cache"),
        (STATIC | {"task": "text2text-generation"}, "text-generation only"),
        (WINDOW | {"task": "feature-extraction"}, "text-generation only"),
    ],
)
def test_options_that_do_not_go_together_are_refused_before_loading(options, message, out):
    with pytest.raises(InputError, match=message):
        exportkit.export("no/such-model", out, **options)


@pytest.mark.parametrize(
    ("model_type", "changes", "options", "message"),
    [
        ("llama", {}, WINDOW, "needs sliding layers"),
        ("mistral", {"sliding_window": 2**20}, WINDOW, "needs sliding layers"),
        ("gpt2", {"n_positions": 32}, STATIC, "can represent 32 tokens. Lower it"),
        pytest.param("deepseek_v4", {}, STATIC, "pools every", marks=[needs_v5, pytest.mark.slow]),
        pytest.param("doge", {}, WINDOW, "can't bound any layer", marks=[needs_v5, pytest.mark.slow]),
    ],
)
def test_a_model_that_does_not_suit_is_refused(model_type, changes, options, message, out):
    with pytest.raises(InputError, match=message):
        exportkit.export(tiny_model(model_type, **changes), out, **options)
    assert not out.exists()


@pytest.mark.parametrize(
    "visible",
    [
        lambda query, key, real: real & (key <= query) & ((key > query - 6) | (query > 5000)),
        pytest.param(
            lambda query, key, real: real & (key <= query) & ((key > query - 6) | (key == 0)), marks=pytest.mark.slow
        ),
    ],
    ids=["wider far beyond any scenario", "with the first token"],
)
def test_a_mask_that_ever_leaves_its_window_is_not_bounded(visible, out):
    model = with_visible(tiny_model("mistral", num_hidden_layers=1), visible)
    with pytest.raises(InputError, match="known to stay within a window at every length"):
        exportkit.export(model, out, check=False, **WINDOW)


@pytest.mark.slow
def test_a_static_cache_has_to_lie_within_a_guard_on_the_length(out):
    model = with_sizes(
        tiny_model("llama", num_hidden_layers=1), 0, lambda x, batch, new, total: x * (2 if total + new > 400 else 1)
    )
    with pytest.raises(InputError, match=r"branches at.*Lower --max-length"):
        exportkit.export(model, out, cache="static", max_length=201)
    assert_all_passed(exportkit.export(model, out, cache="static", max_length=200).report)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["onnx", "pt2"])
def test_a_table_that_is_read_from_the_past_on_may_end_with_the_cache(format, out):
    table = torch.linspace(1, 2, 128)[:, None]
    model = tiny_model("llama", num_hidden_layers=1)
    with_sizes(model, 0, lambda x, batch, new, total: x * (table[total - new : total] + 1).expand(-1, 64).sqrt())
    report = exportkit.export(model, out, format=format, cache="static", max_length=128).report
    assert {"cache-full", "cache-full-append"} <= {each.name for each in report.scenarios if each.status == "passed"}


@pytest.mark.slow
def test_the_commands_take_a_static_cache(checkpoint, out):
    done = cli("export", checkpoint, "-o", out, "--cache", "static", "--max-length", "16")
    assert done.returncode == 0 and "cache-full" in done.stdout
    assert "cache-overflow" in cli("verify", out).stdout
    assert cli("generate", out, "Hello", "--max-new-tokens", "4").returncode == 0
    done = cli("generate", out, "A prompt of over sixteen tokens")
    assert done.returncode == 2 and "static cache holds 16 tokens" in done.stderr
