"""A spread of the zoo, and the general mechanisms behind it."""

import onnx
import pytest
from helpers import assert_all_passed, assert_close, operators, tokens

import exportkit
from models import table
from models.tiny import tiny_config, tiny_model, types

ATTENTION, SCAN, EXPERTS = "attention", "recurrent scan", "loop over chosen experts"
SPREAD = {
    "gemma2": {ATTENTION: 3},  # soft cap, mixed windows
    "gpt_oss": {ATTENTION: 3, EXPERTS: 6},  # sinks
    "bloom": {ATTENTION: 3},  # ALiBi, and attention of its own
    "mpt": {},
    "gptj": {ATTENTION: 3, "rotation": 6},  # partial, interleaved
    "llama4_text": {ATTENTION: 3, EXPERTS: 6},  # chunked
    "gemma4_text": {ATTENTION: 2},  # shared keys and values
    "deepseek_v2": {EXPERTS: 4},  # latent
    "qwen3_next": {SCAN: 1, ATTENTION: 2},
    "falcon_h1": {SCAN: 3, ATTENTION: 3},
    "lfm2": {ATTENTION: 1},
    "inkling2_text": {},  # torch compares strides while it is traced
}


@pytest.mark.parametrize("model_type", SPREAD)
def test_a_family_passes_with_its_fusions(model_type, out):
    result = exportkit.export(tiny_model(model_type), out)
    assert_all_passed(result.report)
    assert {name: result.fusions.get(name) for name in SPREAD[model_type]} == SPREAD[model_type]


def test_a_hybrid_with_experts_in_standard_onnx(out):
    assert_all_passed(exportkit.export(tiny_model("granitemoehybrid"), out, target="portable").report)
    onnx.checker.check_model(str(out / "onnx" / "model.onnx"), full_check=True)


def test_a_scan_in_a_pt2_program(out):
    assert_all_passed(exportkit.export(tiny_model("mamba2", num_hidden_layers=1), out, format="pt2").report)


def test_a_scan_is_right_at_any_length(exported):
    model, folder = exported("qwen3_next")
    lm = exportkit.load(folder)
    for length in (5, 64, 65, 200):
        assert_close(lm(tokens(1, length)).logits, model(tokens(1, length)).logits)


def test_an_unfused_layer_says_why(out):
    result = exportkit.export(tiny_model("llama", head_dim=12), out)
    assert result.notes == ["Standard operators in attention layers 0, 1, 2: its head size, 12, is no multiple of 8."]


def test_attention_that_looks_ahead_is_never_fused_as_causal(out):
    result = exportkit.export(tiny_model("llama", num_hidden_layers=1, is_causal=False), out, check=False)
    assert "not known to be causal" in result.notes[0]


def test_the_graph_does_not_grow_with_the_experts(tmp_path):
    sizes = [
        operators(
            exportkit.export(tiny_model("mixtral", num_local_experts=count), tmp_path / str(count), check=False).path
        )
        for count in (4, 32)
    ]
    assert sizes[0] == sizes[1]
    assert sizes[0]["Loop"] == 6


def test_an_operator_outside_our_table_goes_through_torch_onnx(out):
    assert_all_passed(exportkit.export(tiny_model("llama", hidden_act="mish"), out).report)


def test_writes_through_a_view_are_kept(out):
    def halve_some(_, args, output):
        output[..., :8].mul_(0.5)

    model = tiny_model("llama", num_hidden_layers=1)
    model.model.layers[0].mlp.register_forward_hook(halve_some)
    assert_all_passed(exportkit.export(model, out).report)


@pytest.mark.parametrize(
    ("model_type", "reason"), [("openai-gpt", "returns no cache"), ("qwen4_text", "one entry per token")]
)
def test_a_refusal_gives_the_true_reason(model_type, reason, out):
    with pytest.raises(exportkit.ExportError, match=reason):
        exportkit.export(tiny_model(model_type), out)


def test_every_type_has_a_config_and_a_new_one_shows_as_untried(monkeypatch):
    assert all(tiny_config(name).get_text_config().vocab_size == 128 for name in types())
    assert table.untried() == []
    monkeypatch.setattr(table, "types", lambda: {name: row for name, row in types().items() if name != "olmo"})
    assert table.untried() == ["olmo"]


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
