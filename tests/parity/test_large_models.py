"""The check of a model that stays in its files. Tiny models take that path here, with its sizes scaled down."""

import logging
import mmap
import time
from functools import partial

import numpy as np
import onnx
import onnxruntime
import peft
import psutil
import pytest
import torch
import transformers
from onnx.external_data_helper import ExternalDataInfo

import exportkit
from exportkit import progress
from exportkit.loading import lazy
from exportkit.loading.checkpoint_source import CheckpointSource
from exportkit.loading.live import eager_copy
from exportkit.loading.source import open_source
from exportkit.parity.large import products, session, weights
from exportkit.parity.large.stretches import StretchedSession
from exportkit.runtime.session import SessionSettings
from exportkit.system import resources, spill
from exportkit.system.lockstep import in_lockstep, shared_call
from exportkit.system.mapped import mapped
from exportkit.tasks.whole import WholeSource
from models.seq2seq import tiny_speech_model
from models.tiny import tiny_model
from models.vision import tiny_vision_model


def as_large(monkeypatch):
    monkeypatch.setattr(resources, "_LARGE_MODEL", 0)
    monkeypatch.setattr(lazy, "_AT_ONCE", 1500)
    monkeypatch.setattr(spill, "_LEAST", 256)
    monkeypatch.setattr(spill, "_FILE", 2**20)
    monkeypatch.setattr(weights, "_LEAST", 1)
    monkeypatch.setattr(products, "_AT_ONCE", 1500)
    monkeypatch.setattr(products, "_LEAST_ELEMENTS", 1)
    monkeypatch.setattr(session, "STRETCH", 20_000)
    monkeypatch.setattr(CheckpointSource, "_adapted", lambda _: pytest.fail("the checkpoint was loaded whole"))


def saved(kind, folder, **settings):
    tiny_model(kind, **settings).save_pretrained(folder / "source")
    return folder / "source"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"quantize": "int8"}),
        slow("mixtral", {"quantize": "int4"}),
        slow("gpt2", {"quantize": "int8", "logits": "last"}),
        slow("gpt_oss", {"quantize": "int8"}),
        slow("llama4_text", {"quantize": "int4"}),
        slow("falcon", {"dtype": "fp16"}),
        slow("gemma3_text", {"target": "portable"}),
        slow("qwen3_next", {}),
        slow("gemma3_text", {"quantize": "int8", "cache": "window"}),
        slow("llama", {"quantize": "int8", "cache": "static", "max_length": 96}),
        slow("minicpm3", {"quantize": "int8"}),
        slow("deepseek_v3", {"hidden_states": True, "inputs_embeds": True}),
    ],
    ids=str,
)
def test_the_streamed_check_finds_what_the_held_one_does(kind, options, tmp_path, monkeypatch):
    source = saved(kind, tmp_path)
    held = exportkit.export(source, tmp_path / "held", **options).report
    as_large(monkeypatch)
    streamed = exportkit.export(source, tmp_path / "streamed", **options).report
    assert [(each.name, each.status) for each in streamed.scenarios] == [(e.name, e.status) for e in held.scenarios]
    if held.quality:
        assert streamed.quality.kl == pytest.approx(held.quality.kl, rel=0.2)
    assert exportkit.verify(tmp_path / "streamed").passed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tiny", "kind", "task"),
    [
        (tiny_vision_model, "llava", "image-text-to-text"),
        (tiny_speech_model, "whisper", "automatic-speech-recognition"),
    ],
)
def test_a_whole_model_streams_and_its_scenarios_share_the_examples(tiny, kind, task, tmp_path, out, monkeypatch):
    for each in tiny(kind):
        each.save_pretrained(folder := tmp_path / "source")
    as_large(monkeypatch)
    assert exportkit.export(folder, out, task=task).report.passed
    part = WholeSource(open_source(folder, task=task)).lazy()
    assert eager_copy(part)._split.examples is part._split.examples


def test_stretches_return_an_output_that_only_constants_make():
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21]> g (float[1] x) => (float[1] y, float[1] z) <float[1] w = {2}> '
        "{ z = Neg(w) y = Add(x, z) }"
    )

    def opened(graph):
        return onnxruntime.InferenceSession(graph.SerializeToString())

    assert StretchedSession(model, opened(model), opened, 1).run(None, {"x": np.ones(1, np.float32)}) == [-1, -2]


def test_stretches_round_activations_as_the_whole_graph_does(checkpoint, out, monkeypatch):
    graph = exportkit.export(checkpoint, out, quantize="int8", check=False).path / "onnx" / "model.onnx"
    whole = SessionSettings().start(graph, ())
    feed = {each.name: np.zeros((1, each.shape[1], 0, each.shape[3]), np.float32) for each in whole.get_inputs()[3:]}
    feed |= dict.fromkeys(("input_ids", "position_ids"), np.arange(5)[None]) | {"attention_mask": np.ones((1, 5), int)}
    as_large(monkeypatch)
    stretched = session.MappedSettings().start(graph, ())
    assert isinstance(stretched, StretchedSession)
    expected, exact = whole.run(["logits"], feed)[0], SessionSettings(repack=False).start(graph, ()).run(None, feed)[0]
    assert np.abs(stretched.run(["logits"], feed)[0] - expected).max() < 0.01 * np.abs(exact - expected).max()


@pytest.mark.parametrize("options", [{}, slow({"quantize": "int8"})], ids=str)
def test_a_change_in_the_published_bytes_fails(options, tmp_path, out, monkeypatch):
    exportkit.export(source := saved("llama", tmp_path), out, check=False, **options)
    tensors = onnx.load(out / "onnx" / "model.onnx", load_external_data=False).graph.initializer
    place = ExternalDataInfo(next(each for each in tensors if "layers.1.mlp.down_proj" in each.name))
    data = np.memmap(out / "onnx" / place.location, np.uint8, "r+", place.offset, place.length)
    data[-256:] = data[:256]
    data.flush()
    (out / "exportkit.json").unlink()  # whose digests would tell at once
    as_large(monkeypatch)
    assert not exportkit.check(out / "onnx" / "model.onnx", source, scenarios="one-token").passed


@pytest.mark.slow
def test_the_reference_keeps_its_adapter_apart(tmp_path, out, monkeypatch):
    base = transformers.AutoModelForCausalLM.from_pretrained(source := saved("llama", tmp_path))
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(base, config).save_pretrained(tmp_path / "adapter")
    as_large(monkeypatch)
    assert exportkit.export(tmp_path / "adapter", out, quantize="int8").report.passed
    assert not exportkit.check(out, source, adapter=None, scenarios="one-token").passed


def test_scenarios_share_each_reading_of_a_matrix(tmp_path, out, monkeypatch):
    exportkit.export(saved("mixtral", tmp_path), out, check=False)
    as_large(monkeypatch)
    readings, multiply = [], lazy._products
    monkeypatch.setattr(lazy, "_products", lambda *given: readings.append(given[0].key) or multiply(*given))
    with exportkit.patched():
        assert exportkit.check(out, scenarios=["left-pad-row1", "right-pad-row0", "right-pad-row1"]).passed
    of_head = readings.count("lm_head.weight")
    assert of_head == 6  # three steps, one pass without a cache, a row alone, and a step on the graph's cache
    assert max(readings.count(key) for key in readings if "experts" in key) <= 8 * of_head


def test_an_error_in_lockstep_unwinds_every_task():
    ended = []

    def task(number):
        try:
            return 1 / shared_call("key", (0,), lambda given: [sum(given) - 2 * each for each in given], number)
        finally:
            ended.append(number)

    assert in_lockstep([partial(task, 1), partial(task, 2)]) == [1, -1]
    with pytest.raises(ZeroDivisionError):
        in_lockstep([partial(task, 3), partial(task, 1), partial(task, 2)])
    assert ended == [1, 2, 3, 1, 2]


def test_spilling_keeps_values_and_views(monkeypatch):
    as_large(monkeypatch)
    values = torch.randn(40, 30)
    with spill.spilling():
        joined, view, same = torch.cat([values, values]), values[5:], values.to(torch.float32)
        joined[:40] *= 2
    assert torch.equal(joined, torch.cat([2 * values, values]))
    assert not joined.untyped_storage().resizable()  # as only a mapped one is
    assert (view.data_ptr(), same.data_ptr()) == (values[5:].data_ptr(), values.data_ptr())


@pytest.mark.skipif(not hasattr(mmap, "MADV_DONTNEED"), reason="the system unmaps pages by itself")
def test_mapped_pages_leave_the_process_and_keep_their_bytes(tmp_path):
    size, process = 2**28, psutil.Process()
    with (tmp_path / "data").open("w+b") as file:
        file.truncate(size)
        data = np.frombuffer(mapped(file, writable=True), np.uint8)
    time.sleep(0.1)
    before = process.memory_info().rss
    data[::4096] = 7
    for _ in range(600):
        if has_left := process.memory_info().rss < before + size // 2:
            break
        time.sleep(0.05)
    assert has_left
    assert (data[::4096] == 7).all()


def test_a_long_step_tells_the_time_that_is_left(monkeypatch, caplog):
    monkeypatch.setattr(progress.time, "monotonic", iter(range(0, 6000, 60)).__next__)
    with caplog.at_level(logging.INFO, "exportkit"), progress.long_step("Writing", 10):
        for _ in range(10):
            progress.advance()
    assert caplog.messages[:2] == ["Writing", "Writing: 10%, about 9 min left"]
    assert caplog.messages[-1] == "Writing: 90%, about 60 s left"
