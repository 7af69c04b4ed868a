"""The check reaches far lengths with a tiled past, and takes the path that `load` takes."""

from dataclasses import fields, replace

import pytest
import torch
from faults import (
    faulty_graph,
    mask_ignored_beyond,
    past_measured_by_its_tensor,
    past_of_padding_alone,
    rewrite,
    window_of,
)
from helpers import assert_all_passed, assert_close, copy_of, needs_v5, operators, rope_model, tokens

import exportkit
from exportkit.contract.options import CheckOptions
from exportkit.contract.spec import DecoderSpec
from exportkit.parity import reach
from exportkit.parity.scenarios import scenarios_for
from exportkit.precision import bias
from exportkit.runtime.cache import ExportedCache
from exportkit.tasks.probe import probe
from models.tiny import tiny_model


@pytest.fixture(autouse=True)
def no_blame(monkeypatch):
    """Blame exports the model again for each failure, and has tests of its own."""
    monkeypatch.setattr("exportkit.pipeline.blame.blame", lambda *arguments: None)


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    model = tiny_model("mistral", num_hidden_layers=1, sliding_window=4096)
    return model, exportkit.export(model, tmp_path_factory.mktemp("windowed") / "out", check=False).path


def failed(report):
    return [each.name for each in report.failures]


def planned(spec, **options):
    return {each.name: each for each in scenarios_for(spec, CheckOptions(**options))}


def test_a_far_window_is_crossed_by_default_and_without_a_prefill(windowed):
    model, folder = windowed
    sizes = []

    def note(_, args, kwargs):
        sizes.append(kwargs["input_ids"].shape[1])

    with model.register_forward_pre_hook(note, with_kwargs=True):
        report = exportkit.check(folder, model, scenarios=["sliding-*", "*far"])
    assert_all_passed(report)
    assert [each.name for each in report.scenarios] == [
        "sliding-window",
        "sliding-window-prompt",
        "far",
        "left-pad-far",
    ]
    assert max(sizes) < 10


@pytest.mark.parametrize("size", [4095, 4096, 4097])
@pytest.mark.parametrize("whose", ["ours", "foreign"])
def test_a_far_window_off_by_one_is_caught(size, whose, windowed, tmp_path):
    model, folder = windowed
    graph = faulty_graph(folder, window_of(size), tmp_path)
    report = exportkit.check(graph if whose == "foreign" else tmp_path / "faulty", model, scenarios="sliding-*")
    assert len(report.failures) == (0 if size == 4096 else 2)
    assert all(each.error > 0.02 for each in report.failures)  # so fp16's tolerance would catch it too


def test_a_fault_at_a_length_that_no_config_names_is_caught(windowed, tmp_path):
    model, folder = windowed
    faulty = rewrite(copy_of(folder, tmp_path), mask_ignored_beyond(500))
    assert failed(exportkit.check(faulty, model)) == ["left-pad-far"]
    assert failed(exportkit.check(rewrite(faulty, window_of(1500)), model, scenarios=["far", "decode"])) == ["far"]


@needs_v5
def test_a_window_that_keeps_some_older_keys_is_published_right(out):
    def keep_every_eighth(_, args, kwargs):
        mask = kwargs["attention_mask"]
        new, total = mask.shape[-2:]
        keys = torch.arange(total)
        is_older = keys < torch.arange(total - new, total)[:, None] - 599
        return args, kwargs | {"attention_mask": mask.masked_fill(is_older & (keys % 8 == 7), 0)}

    model, ids = tiny_model("mistral", num_hidden_layers=1, sliding_window=600), tokens(1, 900)
    model.model.layers[0].self_attn.register_forward_pre_hook(keep_every_eighth, with_kwargs=True)
    results = {each.name: each for each in exportkit.export(model, out).report.scenarios}
    assert "its cache drops keys that its mask lets it see" in results["far"].reason
    assert_close(exportkit.load(out)(ids).logits, model(ids).logits)


def test_a_fault_of_shared_buffers_is_caught(windowed, tmp_path):
    model, folder = windowed
    graph = faulty_graph(folder, past_measured_by_its_tensor, tmp_path)
    assert_all_passed(exportkit.check(graph, model, scenarios="decode"))
    assert failed(exportkit.check(tmp_path / "faulty", model, scenarios="decode")) == ["decode"]


def test_a_fault_of_chunks_is_caught(windowed, tmp_path):
    model, folder = windowed
    graph = faulty_graph(folder, past_of_padding_alone, tmp_path)
    assert_all_passed(exportkit.check(graph, model, scenarios="left-pad-*"))
    assert failed(exportkit.check(tmp_path / "faulty", model, scenarios="left-pad-*")) == ["left-pad-row1"]


def test_a_cache_that_reorders_or_grows_wrongly_is_caught(windowed, monkeypatch):
    model, folder = windowed
    grow = ExportedCache._grow

    def forgetful(cache, *sizes):
        grow(cache, *sizes)
        for tensor in cache.state.values():
            tensor[:, :, -1:] = 0

    monkeypatch.setattr(ExportedCache, "reorder_cache", lambda cache, order: None)
    monkeypatch.setattr(ExportedCache, "_grow", forgetful)
    report = exportkit.check(folder, model, scenarios=["decode", "reorder", "right-pad-row1", "second-turn-padded"])
    assert failed(report) == ["right-pad-row1", "second-turn-padded", "reorder"]


def test_fp16_holds_alibi_at_a_far_length_and_the_check_sees_it_drift(tmp_path, monkeypatch):
    model, ids = tiny_model("bloom", n_head=16, hidden_size=128, n_layer=2), tokens(1, 2040)
    exportkit.export(model, tmp_path / "right", dtype="fp16", check=False)
    assert operators(tmp_path / "right")["GroupQueryAttention"] == 2
    assert_all_passed(exportkit.check(tmp_path / "right", model, scenarios=["*far", "left-pad-*"]))
    with torch.no_grad():
        expected = model(ids).logits
    assert (exportkit.load(tmp_path / "right")(ids).logits - expected).abs().max() < 0.01 * expected.abs().max()
    monkeypatch.setattr(bias, "only_masks", lambda value: True)
    exportkit.export(model, tmp_path / "drifting", dtype="fp16", check=False)
    assert failed(exportkit.check(tmp_path / "drifting", model, scenarios=["far", "long-prompt"])) == ["far"]


@needs_v5
@pytest.mark.slow
@pytest.mark.parametrize("slope", [0, 0.5])
def test_fp16_keeps_a_bias_beside_sinks_in_fp32(slope, out):
    model = tiny_model("gpt_oss", num_hidden_layers=1, layer_types=["full_attention"])

    def tilt(_, args, kwargs):
        mask = kwargs["attention_mask"]
        return args, kwargs | {"attention_mask": mask + slope * torch.arange(mask.shape[-1])}

    if slope:
        model.model.layers[0].self_attn.register_forward_pre_hook(tilt, with_kwargs=True)
    exported = exportkit.export(model, out, dtype="fp16", check=False)
    assert any("beside attention sinks" in note for note in exported.notes) == bool(slope)
    assert operators(out)["GroupQueryAttention"] == 1
    assert_all_passed(exportkit.check(out, model, scenarios=["far", "decode"]))


@pytest.mark.parametrize("thorough", [False, True])
def test_a_threshold_out_of_reach_is_not_run(thorough, monkeypatch):
    spec = probe(tiny_model("mistral", sliding_window=262_144, max_position_embeddings=131_072)).spec
    reasons = {each.why_not_run for each in planned(spec, thorough=thorough, only=("sliding-*",)).values()}
    assert reasons == {"it lies at 262,144 tokens, beyond the model's 131,072 positions"}
    monkeypatch.setattr(reach, "available_memory", lambda: 10**9 if thorough else 10**8)
    found = planned(replace(spec, context_length=None), thorough=thorough)
    assert "262,144 tokens needs about" in found["sliding-window"].why_not_run
    assert not found["far"].why_not_run


def test_scenarios_stay_within_what_the_graph_takes(windowed):
    class Guarded(DecoderSpec):
        def refusal(self, batch, new, total):
            return "Too many." if batch * total > 1000 or batch > 2 else None

    spec = probe(windowed[0]).spec
    found = planned(Guarded(**{field.name: getattr(spec, field.name) for field in fields(spec)}))
    assert [found[name].steps[-1].feed.mask.shape for name in ("far", "left-pad-far")] == [(1, 1000), (2, 500)]
    assert "sliding-window" not in found
    assert found["reorder"].why_not_run.endswith("Too many.")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_a_far_rope_switch_is_crossed(kind, out):
    config = rope_model(kind).config.to_dict()
    scaling = dict(config.get("rope_parameters") or config["rope_scaling"])
    if kind == "dynamic":
        model = tiny_model("llama", num_hidden_layers=1, max_position_embeddings=4096, rope_scaling=scaling)
    else:
        scaling = {"type": kind, **{name: scaling[name] for name in ("short_factor", "long_factor")}}
        sizes = {"original_max_position_embeddings": 4096, "max_position_embeddings": 8192}
        model = tiny_model("phi3", num_hidden_layers=1, sliding_window=None, rope_scaling=scaling, **sizes)
    exportkit.export(model, out, check=False)
    assert_all_passed(exportkit.check(out, model, scenarios="rope-*"))


@needs_v5
@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "settings", "options"),
    [
        ("deepseek_v32", {"index_topk": 2048}, {}),
        ("llama4_text", {"attention_chunk_size": 8192}, {}),
        ("gemma3_text", {"sliding_window": 1024}, {"format": "pt2"}),
    ],
    ids=["indexer", "chunks", "pt2"],
)
def test_other_far_thresholds_are_crossed(model_type, settings, options, out):
    report = exportkit.export(tiny_model(model_type, **settings), out, **options).report
    assert_all_passed(report)
    assert any(each.name.endswith(("budget", "chunk", "window")) for each in report.scenarios)
