"""Calibration sees a product however the model spells it, and whatever mode its caller is in."""

import pytest
import torch
from helpers import assert_all_passed, assert_close, contents, graph_of, save_checkpoint, tokens
from torch.nn import functional

import exportkit
from exportkit.contract.manifest import Manifest
from exportkit.loading.source import open_source
from exportkit.precision.streaming import Streaming
from exportkit.tasks.batches import Batch
from models.tiny import tiny_model

SPELLINGS = {
    "T": lambda x, w: x @ w.T,
    "matmul": lambda x, w: torch.matmul(x, w.t()),
    "keywords": lambda x, w: functional.linear(input=x, weight=w),
    "other": lambda x, w: torch.matmul(input=x, other=w.transpose(0, 1).contiguous().to(x.dtype)),
    "mm": lambda x, w: x.flatten(0, 1).mm(w.permute(1, 0)).unflatten(0, x.shape[:2]),
    "addmm": lambda x, w: torch.addmm(x.new_ones(1), x.flatten(0, 1), w.mT, beta=0).unflatten(0, x.shape[:2]),
    "einsum": lambda x, w: torch.einsum("...i,oi->...o", x, w),
    "einsum, weight first": lambda x, w: torch.einsum("io,bis->bos", w.T, x.mT).mT,
    "weight on the left": lambda x, w: (w @ x.mT).mT,
}


def respelled(model, spellings):
    """Each projection in turn gets one of the spellings. Returns their weights' names."""
    layers = [(name, module) for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    for (_, module), spelling in zip(layers, spellings, strict=False):
        forward = {"forward": lambda self, x, spelling=spelling: spelling(x, self.weight).contiguous()}
        module.__class__ = type("Spelled", (torch.nn.Linear,), forward)
    return [f"{name}.weight" for name, _ in layers[: len(spellings)]]


def test_streaming_sees_each_spelling_with_the_true_weights(tmp_path):
    model = tiny_model("llama", num_hidden_layers=2, hidden_size=256, intermediate_size=288)
    skeleton = open_source(save_checkpoint(model, tmp_path / "source")).skeleton()
    assert skeleton.placeholders
    names, seen = respelled(skeleton.model, list(SPELLINGS.values())), {}
    run = Streaming(skeleton, on_input=lambda matrix, x: seen.update({matrix.weight: (matrix.shape, x.shape[-1])}))
    assert_close(run.run(Batch.of(tokens(2, 5)))["logits"], model(tokens(2, 5)).logits)
    for name in names:
        weight = skeleton.weights[name]
        assert seen[weight] == (weight.shape, weight.shape[1]), name


def float_matrices(folder):
    tensors = graph_of(folder).graph.initializer
    return [each.name for each in tensors if each.data_type == 1 and "weight" in each.name and len(each.dims) > 1]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"quantize": "int4"}, {"dtype": "fp16"}])
def test_each_spelling_is_rounded_and_the_rest_is_named(options, out):
    model = tiny_model("llama", num_hidden_layers=2)
    names = respelled(model, [*SPELLINGS.values(), lambda x, w: x @ (2 * w).T / 2])
    result = exportkit.export(model, out, check=False, **options)
    assert_all_passed(exportkit.check(out, model, scenarios="second-turn"))
    assert [name for name in float_matrices(out) if not name.endswith(".scales")] == names[-1:]
    (note,) = (note for note in result.notes if note.startswith("Kept"))
    assert note.endswith(f"plain product or lookup: {names[-1]}.")


@pytest.mark.parametrize("options", [pytest.param({"quantize": "int4"}, marks=pytest.mark.slow), {"dtype": "fp16"}])
def test_falcons_products_are_rounded(options, out):
    exportkit.export(model := tiny_model("falcon", num_hidden_layers=1), out, check=False, **options)
    assert_all_passed(exportkit.check(out, model, scenarios="second-turn"))
    assert [name for name in float_matrices(out) if not name.endswith(".scales")] == []
    bits = [matrix.bits for name, matrix in Manifest.read(out).graph.quantized.items() if ".h.0." in name]
    assert bits.count(4) >= (3 if "quantize" in options else 0)


@pytest.mark.slow
@pytest.mark.parametrize(("options", "storage"), [({"quantize": "int4"}, "8 bits"), ({"dtype": "fp16"}, "fp32")])
def test_a_product_that_calibration_misses_is_named(options, storage, out):
    model = tiny_model("llama", num_hidden_layers=1)
    (name,) = respelled(model, [lambda x, w: x @ w.view(w.shape).T])
    notes = exportkit.export(model, out, check=False, **options).notes
    assert f"Kept in {storage}, because calibration saw no product with it: {name}." in notes


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain") / "out"
    return exportkit.export(tiny_model("llama", num_hidden_layers=1), folder, quantize="int4", check=False)


@pytest.mark.parametrize("mode", [torch.no_grad, pytest.param(torch.inference_mode, marks=pytest.mark.slow)])
def test_int4_is_the_same_in_any_mode_of_the_caller(mode, plain, tmp_path):
    with mode():
        model = tiny_model("llama", num_hidden_layers=1)
        inside = exportkit.export(model, tmp_path / "inside", quantize="int4", check=False)
        assert not torch.is_grad_enabled()
    assert contents(inside.path / "onnx") == contents(plain.path / "onnx")
