"""A rounded graph is tied to the weights that it was made from."""

import copy
import json

import peft
import pytest
import torch
from helpers import copy_of, save_checkpoint

import exportkit
from exportkit.loading.fingerprints import changed_weights, fingerprints
from exportkit.loading.weights import Matrix, Skeleton
from exportkit.parity import checker
from exportkit.pipeline import blame
from exportkit.precision import blocks, calibrate, gptq, nbits
from models.tiny import tiny_model

KINDS = {"int8": {"quantize": "int8"}, "int4": {"quantize": "int4"}, "fp16": {"dtype": "fp16"}}
TUNED = "model.layers.0.mlp.up_proj.weight"
QUICK = {"scenarios": "empty-past"}


def small_model(**settings):
    return tiny_model("llama", num_hidden_layers=1, **settings)


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """Of a bf16 checkpoint."""
    root, model = tmp_path_factory.mktemp("tie"), small_model()
    for weight in model.parameters():
        weight.data = weight.data.bfloat16()
    source = save_checkpoint(model, root / "source")
    return model, {kind: exportkit.export(source, root / kind, check=False, **KINDS[kind]).path for kind in KINDS}


def tuned(model, by):
    model = copy.deepcopy(model).float()
    weight = model.get_parameter(TUNED).data
    weight += by * weight.std() * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    return model


@pytest.mark.parametrize("kind", KINDS)
def test_a_change_far_below_the_rounding_fails_by_name(kind, exports):
    model, folders = exports
    assert exportkit.check(folders[kind], model, **QUICK).passed  # live, where the export read a folder
    report = exportkit.check(folders[kind], tuned(model, 1e-5), **QUICK)
    (failure,) = report.failures
    assert not report.passed
    assert (failure.name, f"differs in {TUNED}, by" in failure.reason) == ("weights", True)
    assert "scenario" not in failure.replay


def test_a_fingerprint_sees_every_pattern_of_change_and_not_the_last_bit():
    torch.manual_seed(0)
    layer = torch.nn.Linear(96, 64, bias=False).requires_grad_(False)
    skeleton, weight = Skeleton(layer), layer.weight.clone()
    recorded = fingerprints(skeleton, skeleton.weights.values())

    def changed(values):
        layer.weight.copy_(values)
        return bool(changed_weights(Skeleton(layer), recorded)[0])

    one = torch.zeros_like(weight)
    one[40, 7] = 1e-3 * weight.std()
    assert all(map(changed, [weight + one, weight.flip(0), weight.flip(1), -weight, weight * 1.00001]))
    assert not changed(torch.nextafter(weight, torch.randn_like(weight)))
    assert changed_weights(Skeleton(layer), {"renamed": recorded["weight"]}) == ({}, [])
    layer.weight.copy_(-weight)
    assert changed_weights(Skeleton(layer), {"renamed": recorded["weight"]}) == ({}, ["renamed"])


def adapted(model, modules):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=modules, init_lora_weights=False)).eval()


@pytest.mark.slow
def test_an_adapter_merged_again_passes_and_its_base_fails(out):
    model = adapted(small_model(), ["q_proj", "down_proj"])
    exportkit.export(model, out, quantize="int8", check=False)
    assert exportkit.check(out, model, **QUICK).passed
    in_fp64 = copy.deepcopy(model).double().merge_and_unload().float()  # rounds as another CPU might
    assert exportkit.check(out, in_fp64, **QUICK).passed
    assert "_proj.weight and 1 more" in exportkit.check(out, small_model(), **QUICK).failures[0].reason


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", [{}, pytest.param({"format": "pt2"}, marks=pytest.mark.slow)], ids=str)
def test_an_fp32_export_is_tied_to_rows_that_no_scenario_reads(options, exported):
    model, folder = exported("llama", **options)
    model = copy.deepcopy(model)
    model.model.embed_tokens.weight.data[0, 0] += 1e-3
    (failure,) = exportkit.check(folder, model, **QUICK).failures
    assert "this model differs in model.embed_tokens.weight" in failure.reason


def test_an_adapter_inside_the_model_is_no_renamed_weight(exports):
    model = copy.deepcopy(exports[0]).float()
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["up_proj"]), model)
    model.model.layers[0].mlp.up_proj.lora_B["default"].weight.data.fill_(1e-4)
    (failure,) = exportkit.check(exports[1]["fp16"], model, **QUICK).failures
    assert f"differs in {TUNED}, by a shape or an adapter" in failure.reason


def test_a_merge_that_changes_the_model_is_no_reference(out):
    """LoRA on a tied head: merging it would move the embeddings too."""
    model = adapted(small_model(tie_word_embeddings=True), ["lm_head"])
    try:
        report = exportkit.export(model, out, quantize="int8").report
    except exportkit.ExportkitError as error:
        assert "adapter" in str(error)
    else:
        assert report.quality.kl < 0.01


FAULTS = {
    "reversed rows": lambda made: blocks.Blocks(*(None if each is None else each.flip(0) for each in made)),
    "wrong scales": lambda made: made._replace(scales=made.scales * 1.03),
    "a later block's codes reversed": lambda made: made._replace(
        codes=torch.cat([made.codes[:, :1], made.codes[:, 1:].flip(-1)], dim=1)
    ),
}


@pytest.mark.parametrize("kind", ["int8", pytest.param("int4", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "fault", [pytest.param(name, marks=[pytest.mark.slow] * bool(index)) for index, name in enumerate(FAULTS)]
)
def test_a_faulty_quantizer_is_not_its_own_reference(fault, kind, out, monkeypatch):
    def to_4_bits(*arguments):
        made, errors = gptq.to_4_bits(*arguments)
        return FAULTS[fault](made), errors

    if kind == "int8":
        monkeypatch.setattr(nbits, "to_8_bits", lambda *arguments: FAULTS[fault](blocks.to_8_bits(*arguments)))
    else:
        monkeypatch.setattr(calibrate, "to_4_bits", to_4_bits)
    exportkit.export(model := small_model(), out, quantize=kind, check=False)
    (failure,) = exportkit.check(out, model, **QUICK).failures
    assert "are no rounding of this model's weights" in failure.reason


@pytest.mark.slow
def test_two_swapped_matrices_are_not_published(out, monkeypatch):
    model = small_model()
    weights, names = Skeleton(model).weights, {"gate_proj": "up_proj", "up_proj": "gate_proj"}

    def swapped(matrix):
        return weights[".".join(names.get(part, part) for part in matrix.weight.name.split("."))].runs()

    monkeypatch.setattr(Matrix, "runs", swapped)
    with pytest.raises(exportkit.ParityError, match=r"codes stored for model.layers.0.mlp.\w+_proj.weight and 1 more"):
        exportkit.export(model, out, quantize="int8")
    assert not out.exists()


@pytest.mark.parametrize(("kind", "by"), [("int8", 1e-3), ("int4", 5e-2)])
def test_a_version_1_folder_is_tied_by_its_codes_and_says_so(kind, by, exports, tmp_path):
    model, folders = exports
    path = copy_of(folders[kind], tmp_path) / "exportkit.json"
    data = json.loads(path.read_text()) | {"format_version": 1}
    del data["weights"]
    path.write_text(json.dumps(data))
    report = exportkit.check(path.parent, model, **QUICK)
    assert report.passed
    assert any("no fingerprints" in note for note in report.notes)
    other = copy.deepcopy(model).float()
    for name, weight in other.named_parameters():
        weight.data *= 1 + by * name.endswith("proj.weight")
    assert "are no rounding" in exportkit.check(path.parent, other, **QUICK).failures[0].reason


def broken(*_, **__):
    raise OSError("out of order")


def test_a_kl_that_cannot_be_measured_fails(exports, monkeypatch):
    monkeypatch.setattr(checker, "measure", broken)
    report = exportkit.check(exports[1]["int8"], exports[0], **QUICK)
    assert [(each.name, each.status) for each in report.scenarios] == [("empty-past", "passed"), ("quality", "failed")]
    assert not report.passed


def test_a_failure_in_blame_keeps_the_report(exported, monkeypatch):
    monkeypatch.setattr(blame, "_new_export_passes", broken)
    report = exportkit.check(exported()[1], tiny_model("llama", seed=1), **QUICK)
    assert report.failures[-1].divergence
    assert "raised OSError: out of order" in report.notes[-1]
