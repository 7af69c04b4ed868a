"""The disk space that is announced is what an export takes. `benchmarks/scale.py` measures the memory."""

import logging

import pytest

import exportkit
from exportkit.contract.options import GraphOptions
from exportkit.loading.source import open_source
from exportkit.pipeline.estimate import checking, graph_bytes
from models.tiny import tiny_model


@pytest.mark.parametrize(("kind", "options"), [("llama", {"dtype": "fp16"}), ("mixtral", {"quantize": "int8"})])
def test_the_weights_take_the_estimated_space(kind, options, tmp_path, out, caplog):
    tiny_model(kind, hidden_size=128, intermediate_size=256, num_hidden_layers=1).save_pretrained(tmp_path / "source")
    with caplog.at_level(logging.INFO, "exportkit"):
        files = exportkit.export(tmp_path / "source", out, check=False, **options).files
    estimate = graph_bytes(open_source(tmp_path / "source").sizes, GraphOptions(**options))
    assert estimate == pytest.approx(files["onnx/model.onnx_data"], rel=0.1)
    assert caplog.messages[1].startswith("This needs about")


def test_a_static_cache_counts(checkpoint):
    sizes, length = open_source(checkpoint).sizes, 2**16
    static, dynamic = (
        checking(sizes, each, True) for each in (GraphOptions(cache="static", max_length=length), GraphOptions())
    )
    assert static.memory - dynamic.memory > 4 * sizes.cache * length
