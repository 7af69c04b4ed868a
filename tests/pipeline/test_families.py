"""A spread of the zoo, and the general mechanisms behind it."""

import onnx
import pytest
import torch
from helpers import assert_all_passed, assert_close, operators, save_checkpoint, slow_if, tokens

import exportkit
from models import table
from models.tiny import tiny_config, tiny_model, types

KINDS = ("attention", "rotation", "RMS norm", "residual sum with norm", "packed projections")
KINDS += ("loop over chosen experts", "recurrent scan")
SPREAD = {  # how often each kind of fusion applies
    "gemma2": (3, 6, 13, 6, 6, 0, 0),  # soft cap, mixed windows
    "gpt_oss": (3, 6, 7, 6, 3, 6, 0),  # sinks
    "bloom": (3, 0, 0, 0, 0, 0, 0),  # ALiBi, and attention of its own
    "mpt": (3, 0, 0, 0, 0, 0, 0),  # a stored ALiBi table, which limits the length
    "gptj": (3, 6, 0, 0, 3, 0, 0),  # partial, interleaved
    "llama4_text": (3, 0, 11, 6, 6, 6, 0),  # chunked
    "qwen3_next": (2, 4, 14, 6, 6, 6, 1),
    "gemma4_text": (4, 6, 30, 4, 6, 0, 0),  # shared keys and values
    "deepseek_v2": (0, 0, 13, 6, 6, 4, 0),
    "deepseek_v3": (0, 6, 13, 6, 6, 4, 0),  # a rotation that unzips its pairs
    "falcon_h1": (3, 6, 7, 6, 6, 0, 3),
    "lfm2": (1, 2, 9, 6, 4, 0, 0),
    "inkling2_text": (0, 0, 21, 0, 7, 6, 0),  # torch compares strides while it is traced
}
CONVOLUTIONS = {"qwen3_next": 1, "falcon_h1": 3, "lfm2": 2, "inkling2_text": 8}
LATENT = {"deepseek_v2": 3, "deepseek_v3": 3}  # layers
QUICK = ("gemma2", "gpt_oss", "bloom", "qwen3_next", "lfm2")


@pytest.mark.parametrize("model_type", slow_if(SPREAD, lambda name: name not in QUICK))
def test_a_family_passes_with_its_fusions(model_type, out):
    result = exportkit.export(tiny_model(model_type), out)
    assert_all_passed(result.report)
    expected = dict(zip(KINDS, SPREAD[model_type], strict=True)) | {"causal convolution": CONVOLUTIONS.get(model_type)}
    expected["latent attention"] = LATENT.get(model_type)
    assert result.fusions == {kind: count for kind, count in expected.items() if count}
    nodes = operators(out)
    nodes["GroupQueryAttention"] += 2 if model_type == "gemma4_text" else 0  # those in the branches of an If
    assert [nodes[name] for name in ("GroupQueryAttention", "Loop", "LinearAttention")] == [
        result.fusions.get(kind, 0) for kind in ("attention", "loop over chosen experts", "recurrent scan")
    ]


@pytest.mark.slow
def test_a_hybrid_with_experts_in_standard_onnx(out):
    assert_all_passed(exportkit.export(tiny_model("granitemoehybrid"), out, target="portable").report)
    onnx.checker.check_model(str(out / "onnx" / "model.onnx"), full_check=True)


@pytest.mark.slow
def test_a_scan_in_a_pt2_program(out):
    assert_all_passed(exportkit.export(tiny_model("mamba2", num_hidden_layers=1), out, format="pt2").report)


@pytest.mark.slow
def test_a_scan_is_right_at_any_length(exported):
    model, folder = exported("qwen3_next")
    lm = exportkit.load(folder)
    for length in (5, 64, 65, 200):
        assert_close(lm(tokens(1, length)).logits, model(tokens(1, length)).logits)


@pytest.mark.slow
def test_an_unfused_layer_says_why(out):
    result = exportkit.export(tiny_model("llama", head_dim=12), out)
    assert result.notes == ["Standard operators in attention layers 0, 1, 2: its head size, 12, is no multiple of 8."]


def test_attention_that_looks_ahead_is_never_fused_as_causal(out):
    result = exportkit.export(tiny_model("llama", num_hidden_layers=1, is_causal=False), out, check=False)
    assert "not known to be causal" in result.notes[0]


@pytest.mark.slow
def test_the_graph_does_not_grow_with_the_experts(tmp_path):
    sizes = [
        operators(
            exportkit.export(tiny_model("mixtral", num_local_experts=count), tmp_path / str(count), check=False).path
        )
        for count in (4, 32)
    ]
    assert sizes[0] == sizes[1]
    assert sizes[0]["Loop"] == 6


@pytest.mark.slow
def test_an_operator_outside_our_table_goes_through_torch_onnx(out):
    assert_all_passed(exportkit.export(tiny_model("llama", hidden_act="mish"), out).report)


@pytest.mark.slow
def test_writes_through_a_view_are_kept(out):
    def halve_some(_, args, output):
        output[..., :8].mul_(0.5)

    model = tiny_model("llama", num_hidden_layers=1)
    model.model.layers[0].mlp.register_forward_hook(halve_some)
    assert_all_passed(exportkit.export(model, out).report)


def test_a_refusal_gives_the_true_reason(out):
    with pytest.raises(exportkit.ExportError, match="returns no cache"):
        exportkit.export(tiny_model("openai-gpt"), out)


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [
        ("gemma3n_text", "answers differently from embeddings"),
        ("gemma4_text", "can't run on embeddings alone"),
        ("deepseek_v4", "can't run on embeddings alone"),
    ],
)
@pytest.mark.parametrize("saved", [False, True])
def test_a_model_that_needs_its_ids_is_refused_embeddings_unchecked_too(model_type, reason, saved, out, tmp_path):
    model = tiny_model(model_type)
    source = save_checkpoint(model, tmp_path / "source") if saved else model
    with pytest.raises(exportkit.ExportError, match=f"{reason}.*without --inputs-embeds"):
        exportkit.export(source, out, inputs_embeds=True, check=False)


@pytest.mark.parametrize("kind", slow_if(["longrope", "yarn"], lambda kind: kind == "yarn"))
def test_phimoe_switches_its_scale(kind, out):
    factors = {"short_factor": [1 + n / 4 for n in range(8)], "long_factor": [2.0 + n for n in range(8)]}
    rope = {"rope_type": kind, "rope_theta": 1e4, "original_max_position_embeddings": 8, "factor": 64.0}
    rope |= {"short_mscale": 1.1, "long_mscale": 1.4} | (factors if kind == "longrope" else {})
    model = tiny_model("phimoe", num_hidden_layers=1, rope_parameters=rope)
    report = exportkit.export(model, out).report
    assert_all_passed(report)
    assert "rope-switch" in [each.name for each in report.scenarios]
    options = {"max_new_tokens": 8, "min_new_tokens": 8}
    assert torch.equal(exportkit.load(out).generate(tokens(1, 5), **options), model.generate(tokens(1, 5), **options))


def test_every_type_has_a_config_and_a_new_one_shows_as_untried(monkeypatch):
    assert all(tiny_config(name).get_text_config().vocab_size == 128 for name in types())
    assert table.untried() == []
    monkeypatch.setattr(table, "types", lambda: {name: row for name, row in types().items() if name != "olmo"})
    assert table.untried() == ["olmo"]


@pytest.mark.slow
def test_layers_add_no_shape_arithmetic(tmp_path):
    few, many = (
        operators(exportkit.export(tiny_model("llama", num_hidden_layers=n), tmp_path / str(n), check=False).path)
        for n in (2, 12)
    )
    assert {name: count // 10 for name, count in (many - few).items()} == {
        "GroupQueryAttention": 1,
        "MatMul": 4,
        "Mul": 2,
        "Sigmoid": 1,
        "SkipSimplifiedLayerNormalization": 2,
        "Split": 1,
    }
