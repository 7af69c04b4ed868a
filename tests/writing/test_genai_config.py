"""What is written for onnxruntime-genai, and what the notes say. tests/targets/test_genai.py runs it in genai."""

import copy
import json
import shutil
from dataclasses import replace

import onnx
import pytest
import tokenizers
import transformers
from helpers import CHAT, copy_of, edit_json, tiny_tokenizer

from exportkit.contract.manifest import Manifest
from exportkit.contract.state import Slot
from exportkit.loading.source import open_source
from exportkit.writing.genai.config import write_genai_config
from exportkit.writing.tokenizer import write_tokenizer
from exportkit.writing.transformers_js import with_aliases

TEMPLATES = {"default": CHAT, "tool_use": "tools: " + CHAT}


def read(path):
    return json.loads(path.read_bytes())


@pytest.fixture
def write(exported, out):
    """Writes the config of a tiny Llama with other settings or another spec. Returns it, or None, and the notes."""
    model, folder = exported("llama")
    shutil.copytree(folder / "onnx", out / "onnx")

    def write(settings=None, checkpoint=None, options=None, **spec):
        manifest, source = Manifest.read(folder), open_source(checkpoint or model)
        manifest.spec = replace(manifest.spec, **spec)
        manifest.options = replace(manifest.options, **options or {})
        source.generation_config = copy.deepcopy(source.generation_config)
        vars(source.generation_config).update(settings or {})
        write_tokenizer(source, out)
        notes = write_genai_config(source, manifest, out)
        path = out / "genai_config.json"
        return read(path) if path.exists() else None, notes

    return write


def attention(layer, key=16, value=16):
    return Slot(layer, "key", (2, None, key)), Slot(layer, "value", (2, None, value))


def convolution(layer, width=64, name="conv_state"):
    return Slot(layer, name, (width, 4))


def recurrent(layer):
    return Slot(layer, "recurrent_state", (4, 8, 8))


def save_graph(folder, nodes, *ports):
    graph = onnx.helper.make_graph(nodes, "g", *([*map(onnx.helper.make_empty_tensor_value_info, p)] for p in ports))
    onnx.save(onnx.helper.make_model(graph), folder / "onnx" / "model.onnx")


def test_a_plain_model_gets_transformers_defaults_and_no_note(write):
    config, notes = write()
    assert notes == []
    expected = {"top_k": 50, "top_p": 1.0, "early_stopping": False, "num_beams": 1, "do_sample": False}
    assert config["search"].items() >= (expected | {"max_length": 512, "past_present_share_buffer": True}).items()


def test_layers_may_differ_in_shape(write):
    config, notes = write(slots=(*attention(0), *attention(2, 32, 32)))
    assert (config["model"]["type"], notes) == ("decoder", [])


def test_convolutions_alone_get_genais_cache_for_them_and_refuse_padding(write):
    config, (note,) = write(slots=(convolution(0), *attention(1)))
    model = config["model"]
    assert (model["type"], model["decoder"]["layer_types"]) == ("lfm2", ["conv", "full_attention"])
    assert model["decoder"]["inputs"]["past_conv_names"] == "past_key_values.%d.conv_state"
    assert model["pad_token_id"] == model["vocab_size"]
    assert "one prompt at a time" in note


def test_a_variant_is_named_by_its_own_file_and_states(write, out):
    (out / "onnx" / "model.onnx").rename(out / "onnx" / "model_fp16.onnx")
    slots = with_aliases((*attention(0), convolution(1)))
    decoder = write(options={"target": "web", "variant": "fp16", "dtype": "fp16"}, slots=slots)[0]["model"]["decoder"]
    assert decoder["filename"] == "onnx/model_fp16.onnx"
    assert decoder["inputs"]["past_conv_names"] == "past_conv.%d"
    assert decoder["outputs"]["present_conv_names"] == "present_conv.%d"


def test_a_graph_that_reads_no_positions_is_noted(write, out):
    save_graph(out, [onnx.helper.make_node("Shape", ["position_ids"], ["logits"])], ["position_ids"], ["logits"])
    (note,) = write()[1]
    assert "ignores position_ids" in note


OBSTACLES = {
    "the shape of its keys": attention(0, value=8),
    "no state like past_key_values.0.conv_state_1": (convolution(0), convolution(0, name="conv_state_1")),
    "no state like past_key_values.0.compressed_state": (*attention(0), Slot(0, "compressed_state", (None, 8))),
    "every layer's conv_state one shape": (convolution(0), convolution(1, 32)),
    "the axes of past_key_values.0.conv_state": (Slot(0, "conv_state", (2, 8, 4)),),
    "in the same layers": (*attention(0), recurrent(1)),
    "either a conv_state, or keys": (*attention(0), convolution(0)),
    "in one type": (*attention(0), *(replace(slot, dtype="float16") for slot in attention(1))),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_a_cache_that_genai_cannot_drive_gets_a_reason_and_no_config(reason, write):
    config, (note,) = write(slots=OBSTACLES[reason])
    assert config is None
    assert reason in note


def test_other_inputs_and_formats_get_no_config(write):
    assert write(options={"format": "pt2"}) == (None, [])
    config, (note,) = write(options={"inputs_embeds": True})
    assert config is None
    assert "takes embeddings" in note


@pytest.mark.parametrize("first_read", ["before", "any time"])
def test_a_recurrent_state_must_be_read_before_it_is_overwritten(first_read, write, out):
    slots = (convolution(0), recurrent(0))
    node = onnx.helper.make_node
    nodes = [
        node("Add", [slots[0].past] * 2, [slots[0].present]),
        node("Identity", [slots[1].past], ["view"]),
        node("Exp", ["view"], ["logits"]),
        node("Mul", [slots[1].past, "logits" if first_read == "before" else "view"], [slots[1].present]),
    ]
    save_graph(out, nodes, [slot.past for slot in slots], ["logits", *(slot.present for slot in slots)])
    config, notes = write({"num_beams": 2}, slots=slots)
    if first_read == "before":
        assert config["search"]["num_beams"] == 1
        assert "num_beams=2" in notes[0]
        assert "beam search is wrong" in notes[-1]
    else:
        assert config is None
        assert "over past_key_values.0.recurrent_state" in notes[0]


@pytest.mark.parametrize(
    ("spec", "settings", "expected", "noted"),
    [
        ({"context_length": 131072}, {}, (131072, 8192, True), None),
        ({"context_length": 131072}, {"max_length": 9000}, (131072, 9000, False), None),
        ({"context_length": 131072}, {"max_length": 300}, (131072, 300, True), None),
        ({"context_length": 131072}, {"max_length": 20}, (131072, 8192, True), None),
        ({"context_length": 131072}, {"num_beams": 2, "max_length": 9000}, (131072, 8192, True), "max_length is 8192"),
        ({"context_length": 131072, "refill_at": 4096}, {}, (4096, 4096, True), "ends at 4096"),
        ({"context_length": None}, {}, (2**20, 8192, True), None),
        ({"max_positions": 100}, {"max_length": 300}, (100, 100, True), None),
        ({"thresholds": {"sliding-window": 64}}, {}, (512, 512, True), "Beyond 64 tokens"),
        ({"thresholds": {"sliding-window": 512}}, {}, (512, 512, True), None),
    ],
)
def test_lengths(spec, settings, expected, noted, write):
    config, notes = write(settings, **spec)
    search = config["search"]
    assert (config["model"]["context_length"], search["max_length"], search["past_present_share_buffer"]) == expected
    assert noted in notes[-1] if noted else notes == []


@pytest.mark.parametrize(
    ("settings", "expected", "noted"),
    [
        ({"min_length": 9, "no_repeat_ngram_size": 2}, {"min_length": 9, "no_repeat_ngram_size": 2}, None),
        ({"do_sample": True, "top_k": 0}, {"top_k": 128, "top_p": 1.0}, None),
        ({"do_sample": True, "top_k": 999}, {"top_k": 128}, None),
        ({"do_sample": True, "top_p": 0.0}, {"top_k": 1}, None),
        ({"typical_p": 1.0, "suppress_tokens": [], "cache_implementation": "static"}, {}, None),
        ({"num_beams": 3, "length_penalty": 2.0}, {"num_beams": 3, "length_penalty": 2.0}, "counts the prompt"),
        ({"num_beams": 3, "do_sample": True}, {"num_beams": 1, "do_sample": True}, "num_beams=3"),
        ({"num_beams": 3, "early_stopping": "never"}, {"early_stopping": False}, "early_stopping='never'"),
        ({"do_sample": True, "num_return_sequences": 2}, {"num_return_sequences": 1}, "num_return_sequences=2"),
        ({"do_sample": True, "min_p": 0.1, "forced_bos_token_id": 0}, {}, "min_p=0.1, forced_bos_token_id=0"),
        ({"max_new_tokens": 5, "max_length": 30}, {"max_length": 512}, "max_new_tokens=5"),
        ({"eos_token_id": []}, {}, "stops at token 0"),
    ],
)
def test_a_generation_setting_is_carried_or_named(settings, expected, noted, write):
    config, notes = write(settings)
    assert config["search"].items() >= expected.items()
    assert noted in notes[0] if noted else notes == []


@pytest.mark.parametrize(
    ("settings", "added", "rows", "expected"),
    [
        ({"pad_token_id": 1}, None, 128, 1),
        ({"pad_token_id": 2}, None, 128, 0),  # the tokenizer's own
        ({"pad_token_id": 40}, None, 128, 0),  # a letter, in which a prompt may end
        ({"eos_token_id": [2, 0]}, "<|reserved_7|>", 128, 103),
        ({"eos_token_id": [2, 0]}, "<|assistant|>", 128, 127),
        ({"eos_token_id": [2, 0]}, None, 103, -1),
    ],
)
def test_padding_is_an_id_in_which_no_prompt_ends(settings, added, rows, expected, write, checkpoint, tmp_path):
    source, tokenizer = copy_of(checkpoint, tmp_path), tiny_tokenizer()
    tokenizer.add_tokens([added] if added else [], special_tokens=True)
    tokenizer.save_pretrained(source)
    config, notes = write(settings, source, token_count=rows)
    assert (config["model"]["pad_token_id"], notes) == (expected, [])


def test_padding_is_not_eos_without_a_tokenizer_either(write):
    assert write({"pad_token_id": 2})[0]["model"]["pad_token_id"] == -1


@pytest.mark.parametrize("as_files", [False, True])
def test_every_chat_template_is_kept(as_files, write, checkpoint, tmp_path, out):
    source, listed = copy_of(checkpoint, tmp_path), [{"name": n, "template": text} for n, text in TEMPLATES.items()]
    if as_files:
        tokenizer = tiny_tokenizer()
        tokenizer.chat_template = TEMPLATES
        tokenizer.save_pretrained(source)
    else:
        (source / "chat_template.jinja").unlink(missing_ok=True)
        edit_json(source / "tokenizer_config.json", chat_template=listed)
    assert write(checkpoint=source)[1] == []
    shutil.copy(source / "config.json", out)
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == TEMPLATES
    assert read(out / "tokenizer_config.json")["chat_template"] == listed
    assert read(out / "tokenizer_module.json")["chat_template"] == CHAT


def test_a_tokenizer_that_genai_would_misread_is_named(write, checkpoint, tmp_path):
    source, tokenizer = copy_of(checkpoint, tmp_path), tiny_tokenizer()
    core = tokenizer.backend_tokenizer
    core.pre_tokenizer = tokenizers.pre_tokenizers.Punctuation()
    core.normalizer = tokenizers.normalizers.Sequence([tokenizers.normalizers.Lowercase()])
    core.post_processor = tokenizers.processors.TemplateProcessing("<s> <s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save_pretrained(source)
    edit_json(source / "tokenizer_config.json", tokenizer_class="BloomTokenizerFast")
    (note,) = write(checkpoint=source)[1]
    assert all(flaw in note for flaw in ("Punctuation", "Lowercase", "other special tokens", "BloomTokenizerFast"))


def test_llamas_way_of_marking_spaces_is_named(write, checkpoint, tmp_path):
    source, tokenizer = copy_of(checkpoint, tmp_path), tiny_tokenizer()
    tokenizer.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.save_pretrained(source)
    (note,) = write(checkpoint=source)[1]
    assert "marks spaces in another way" in note
