"""The browser's folder: its variants, its data files, and its config for transformers.js."""

import json

import onnx
import pytest
import transformers
from helpers import assert_all_passed, assert_close, copy_of, graph_of, rope_model, tokens

import exportkit
from exportkit.writing import onnx_files
from models.tiny import tiny_model

FILES = {"q4f16": "model_q4f16.onnx", "fp32": "model.onnx", "q8": "model_quantized.onnx"}


@pytest.fixture(scope="module")
def variants(checkpoint, tmp_path_factory):
    return exportkit.export(checkpoint, tmp_path_factory.mktemp("variants") / "out", target="web", variant=list(FILES))


def for_javascript(folder):
    return json.loads((folder / "config.json").read_text())["transformers.js_config"]


def test_each_variant_is_written_checked_and_recorded(variants):
    assert {name for name in variants.files if name.endswith(".onnx")} == {f"onnx/{name}" for name in FILES.values()}
    assert list(variants.reports) == list(FILES)
    for name, report in variants.reports.items():
        assert_all_passed(report)
        assert_all_passed(exportkit.verify(variants.path, variant=name))
        assert report.variant == name


def test_the_first_variant_is_the_default(variants):
    assert for_javascript(variants.path)["dtype"] == "q4f16"
    assert variants.report.variant == exportkit.verify(variants.path).variant == "q4f16"
    assert exportkit.check(variants.path, scenarios="one-token").variant == "q4f16"


def test_a_variant_is_chosen_by_its_name_or_its_file(variants, checkpoint):
    expected = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)(tokens(1, 5)).logits
    assert_close(exportkit.load(variants.path, variant="fp32")(tokens(1, 5)).logits, expected)
    assert exportkit.verify(variants.path / "onnx" / FILES["q8"]).variant == "q8"
    with pytest.raises(exportkit.InputError, match="no variant q4, but only q4f16, fp32, q8"):
        exportkit.load(variants.path, variant="q4")


def test_q4f16_multiplies_four_bits_in_fp16(variants):
    graph = onnx.load(variants.path / "onnx" / FILES["q4f16"], load_external_data=False).graph
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    products = [node for node in graph.node if node.op_type == "MatMulNBits"]
    assert {types[node.input[2]] for node in products} == {onnx.TensorProto.FLOAT16}
    assert 4 in {onnx.helper.get_node_attr_value(node, "bits") for node in products}


def test_damage_to_one_variant_is_found_when_it_is_opened(variants, tmp_path):
    copy = copy_of(variants.path, tmp_path)
    (copy / "onnx" / "model_quantized.onnx_data").write_bytes(b"cut short")
    report = exportkit.verify(copy)
    assert report.passed
    assert "Not replayed: fp32, q8. Verify each with --variant." in report.notes
    with pytest.raises(exportkit.InputError, match=r"model_quantized\.onnx_data"):
        exportkit.verify(copy, variant="q8")


def test_force_leaves_no_old_variant_behind(variants, checkpoint, tmp_path):
    copy = copy_of(variants.path, tmp_path)
    exportkit.export(checkpoint, copy, target="web", check=False, force=True)
    assert sorted(path.name for path in (copy / "onnx").iterdir()) == ["model.onnx", "model.onnx_data"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"variant": "q8"}, "Add --target web"),
        ({"target": "web", "variant": ["fp32", "bnb4"]}, "Choose from: fp32, fp16, q8, q4, q4f16"),
        ({"target": "web", "variant": "q8", "dtype": "fp16"}, "Drop --dtype"),
        ({"target": "web", "variant": "fp16", "max_kl": 0.1}, "Add --variant q8"),
    ],
)
def test_options_that_conflict_with_variants_are_refused(options, message, checkpoint, out):
    with pytest.raises(exportkit.InputError, match=message):
        exportkit.export(checkpoint, out, **options)
    assert not out.exists()


def test_data_files_are_split_and_counted(monkeypatch, out):
    monkeypatch.setattr(onnx_files, "_BROWSER_FILE", limit := 100_000)
    model = tiny_model("llama")
    files = exportkit.export(model, out, target="web", check=False).files
    sizes = {name: size for name, size in files.items() if "onnx_data" in name}
    assert set(sizes) == {"onnx/model.onnx_data", *(f"onnx/model.onnx_data_{n}" for n in range(1, len(sizes)))}
    assert len(sizes) > 2 and max(sizes.values()) <= limit
    assert for_javascript(out)["use_external_data_format"] == {"model.onnx": len(sizes)}
    assert_close(exportkit.load(out)(tokens(2, 5)).logits, model(tokens(2, 5)).logits)


def test_the_summary_says_where_transformers_js_would_keep_a_stale_cache(out):
    notes = exportkit.export(rope_model("long"), out, target="web", check=False).notes
    assert any(note.startswith("In transformers.js, keep a sequence within 8 tokens") for note in notes)


def test_a_hybrids_variant_has_the_names_of_transformers_js_and_stays_itself_in_python(exported):
    model, folder = exported("lfm2", target="web", variant="fp32")
    assert "past_conv.0" in [each.name for each in graph_of(folder).graph.input]
    assert transformers.AutoConfig.from_pretrained(folder).model_type == "lfm2"
    lm, ids = exportkit.load(folder), tokens(2, 5)
    assert lm.config.model_type == "lfm2"
    assert lm.generate(ids, max_new_tokens=5).tolist() == model.generate(ids, max_new_tokens=5).tolist()


@pytest.mark.parametrize(
    ("model_type", "options", "way_out"),
    [
        ("lfm2", {}, "Export with --variant"),
        ("llama", {"inputs_embeds": True}, "Export without --inputs-embeds"),
        pytest.param("mamba", {}, "Use onnxruntime-web directly", marks=pytest.mark.slow),
    ],
)
def test_the_summary_says_when_transformers_js_cannot_run_the_graph(model_type, options, way_out, out):
    notes = exportkit.export(tiny_model(model_type), out, target="web", check=False, **options).notes
    assert [way_out in note for note in notes if note.startswith("transformers.js can't run")] == [True]
