"""The checkpoints that people really have, and the broken ones."""

import json
import os
import socket

import peft
import pytest
import torch
import transformers
from helpers import assert_all_passed, assert_close, cli, contents, copy_of, edit_json, save_checkpoint, tokens
from safetensors.torch import load_file, save_file

import exportkit
from exportkit import InputError
from exportkit.loading.checkpoint_source import CheckpointSource
from exportkit.loading.source import open_source
from exportkit.loading.tokenizer import load_tokenizer
from exportkit.system import resources
from models.tiny import randomize, save_custom_decoder, tiny_config, tiny_model

IDS = tokens(2, 6)
WIDE = {"num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 512, "vocab_size": 512}


def assert_exports_as(model, source, out, **options):
    exportkit.export(source, out, check=False, **options)
    assert_close(exportkit.load(out)(IDS).logits, model.float()(IDS).logits)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sharded_half_precision_streams_and_is_upcast(dtype, tmp_path, out):
    model = tiny_model("llama", **WIDE)
    model.load_state_dict({name: (each / 4).to(dtype).float() for name, each in model.state_dict().items()})
    tiny_model("llama", **WIDE).config.save_pretrained(tmp_path / "source")
    weights = {name: each.to(dtype) for name, each in model.state_dict().items()}
    model.save_pretrained(tmp_path / "source", state_dict=weights, max_shard_size="500kB")
    assert len(list((tmp_path / "source").glob("*.safetensors"))) > 2
    skeleton = open_source(tmp_path / "source").skeleton()
    assert not skeleton.model.lm_head.weight.any()
    assert_exports_as(model, tmp_path / "source", out)
    assert "upcast" in json.loads((out / "exportkit.json").read_text())["graph"]["notes"][0]


def test_every_matrix_of_the_tests_own_checkpoint_streams(checkpoint):
    skeleton = open_source(checkpoint).skeleton()
    matrices = {name: each for name, each in tiny_model("llama").named_parameters() if each.ndim == 2}
    assert len(skeleton.placeholders) == len(matrices)
    for name, matrix in matrices.items():
        assert not skeleton.model.get_parameter(name).any()
        assert torch.equal(skeleton.weights[name].read(), matrix)


@pytest.mark.parametrize("options", [{}, {"dtype": "fp16"}, {"quantize": "int8"}, {"quantize": "int4"}], ids=str)
def test_streaming_writes_what_the_whole_model_gives(options, tmp_path, monkeypatch):
    model = tiny_model("llama", num_hidden_layers=1)
    model.save_pretrained(tmp_path / "source")
    monkeypatch.setattr(CheckpointSource, "merged", lambda _: pytest.fail("the checkpoint was loaded whole"))
    streamed, whole = (
        exportkit.export(source, tmp_path / name, check=False, **options).path / "onnx" / "model.onnx_data"
        for name, source in (("streamed", tmp_path / "source"), ("whole", model))
    )
    assert streamed.read_bytes() == whole.read_bytes()


def test_pytorch_model_bin(tmp_path, out):
    model = tiny_model("gpt2")
    model.config.save_pretrained(tmp_path / "source")
    torch.save(model.state_dict(), tmp_path / "source" / "pytorch_model.bin")
    assert_exports_as(model, tmp_path / "source", out)


def test_names_that_transformers_renames_or_merges(tmp_path, out):
    model = tiny_model("mixtral", num_hidden_layers=1, hidden_size=256, intermediate_size=256, num_local_experts=4)
    model.save_pretrained(tmp_path / "source")
    assert any(".w1." in name for name in load_file(tmp_path / "source" / "model.safetensors"))
    assert_exports_as(model, tmp_path / "source", out)


def test_a_config_saved_by_transformers_4_and_added_tokens(tmp_path, out):
    model = tiny_model("llama", rope_theta=500.0, rope_scaling={"rope_type": "linear", "factor": 2.0})
    model.resize_token_embeddings(131)
    model.save_pretrained(source := tmp_path / "source")
    old = {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 2.0}, "torch_dtype": "float32"}
    config = {
        key: value
        for key, value in json.loads((source / "config.json").read_text()).items()
        if key not in ("rope_parameters", "dtype")
    }
    (source / "config.json").write_text(json.dumps(config | old))
    assert_exports_as(model, source, out)


@pytest.mark.parametrize("form", ["wrapped", "merged", "folder"])
def test_an_adapter_is_applied(form, checkpoint, tmp_path, out):
    settings = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(tiny_model("llama"), settings).eval()
    expected = adapted(IDS).logits.detach()
    assert (expected - tiny_model("llama")(IDS).logits).abs().max() > 0.1
    adapted.save_pretrained(tmp_path / "adapter")
    source = checkpoint if form == "folder" else adapted.merge_and_unload() if form == "merged" else adapted
    assert exportkit.export(source, out, adapter=tmp_path / "adapter" if form == "folder" else None).report.passed
    assert_close(exportkit.load(out)(IDS).logits, expected)
    assert form == "merged" or torch.equal(adapted(IDS).logits, expected)


@pytest.mark.slow
def test_a_multimodal_checkpoint_gives_its_text_decoder(tmp_path, out):
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 28,
        "patch_size": 14,
    }
    config = transformers.Gemma3Config(
        text_config=tiny_config("gemma3_text").to_dict(), vision_config=vision, mm_tokens_per_image=4
    )
    randomize(model := transformers.Gemma3ForConditionalGeneration(config))
    model.save_pretrained(tmp_path / "source")
    result = exportkit.export(tmp_path / "source", out)
    assert_all_passed(result.report)
    assert "Only the text decoder" in result.notes[0]
    assert b"vision" not in (out / "onnx" / "model.onnx").read_bytes()


@pytest.mark.slow
def test_ordinary_paths_and_the_same_bytes_each_time(checkpoint, folder, tmp_path):
    """A read-only snapshot of links, named by its config.json, under a home with a space and an accent."""
    snapshot = tmp_path / "the café" / "snapshot"
    snapshot.mkdir(parents=True)
    for file in checkpoint.iterdir():
        (snapshot / file.name).symlink_to(file)
    snapshot.chmod(0o555)
    environment = {
        "HOME": str(snapshot.parent),
        "NO_COLOR": "1",
        "LC_ALL": "C",
        "PYTHONUTF8": "0",
        "PYTHONCOERCECLOCALE": "0",
    }
    done = cli("export", "~/snapshot/config.json", "-o", "~/new földer/", env=environment | {"HF_TOKEN": "hf_secret"})
    assert done.returncode == 0, done.stderr
    assert all(word in done.stdout for word in ("onnx/model.onnx_data", "attention x3", "PASSED"))
    assert all(line.startswith("[") for line in done.stderr.splitlines())
    assert "\x1b" not in done.stdout
    ours, before = contents(snapshot.parent / "new földer"), contents(folder)
    assert all(ours[name] == before[name] for name in ("onnx/model.onnx", "onnx/model.onnx_data"))
    assert not any(b"hf_secret" in content for content in ours.values())
    assert exportkit.check(snapshot.parent / "new földer", checkpoint, scenarios="empty-past").passed


@pytest.mark.parametrize(("options", "name"), [({}, "onnx/model.onnx"), ({"format": "pt2"}, "model.pt2")])
@pytest.mark.slow
def test_no_source_path_reaches_a_graph(options, name, exported):
    content = (exported("llama", **options)[1] / name).read_bytes()
    assert not any(text in content for text in (b"site-packages", b".py", os.getcwd().encode(), b"pytest-"))


def drop_a_weight(source):
    weights = load_file(source / "model.safetensors")
    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file(weights, source / "model.safetensors")


def pickled_object(source):
    (source / "model.safetensors").unlink()
    torch.save({"weights": torch.zeros(200_000), "more": socket.AddressFamily.AF_INET}, source / "pytorch_model.bin")


def write(name, content):
    return lambda source: (source / name).write_bytes(content)


def configure(**changes):
    return lambda source: edit_json(source / "config.json", **changes)


def sharded(shard):
    def change(source):
        (source / "model.safetensors").unlink()
        (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": shard}}))

    return change


BROKEN = {
    "has no config.json": lambda source: [file.unlink() for file in source.iterdir()],
    "can't be read as JSON": write("config.json", b'{"model_type": '),
    "must hold a JSON object": write("config.json", b"[]"),
    "does not know": configure(model_type="imaginary"),
    "no valid llama config": configure(hidden_size="wide"),
    "over the limit of 1,024": configure(num_hidden_layers=10**6),
    "its config describes": configure(num_hidden_layers=100),
    "wrong shape": configure(intermediate_size=32),
    "already quantized, with hqq": configure(quantization_config={"quant_method": "hqq"}),
    "GPTQ, but it holds no codes": configure(quantization_config={"quant_method": "gptq", "bits": 4}),
    "is an encoder\\.": write("config.json", b'{"model_type": "bert"}'),
    "is no language model": write("config.json", b'{"model_type": "vit"}'),
    "truncated or damaged": lambda source: os.truncate(source / "model.safetensors", 50_000),
    "Git LFS pointer": write("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n"),
    "is GGUF": lambda source: (source / "model.safetensors").rename(source / "model.gguf"),
    "shard .* is missing": sharded("model-00001-of-00002.safetensors"),
    "points outside its folder": sharded("../elsewhere.safetensors"),
    "missing weights: model.layers.1.mlp.up_proj.weight": drop_a_weight,
    "holds more than weights": pickled_object,
    "temperature must be a number": write("generation_config.json", b'{"temperature": "hot"}'),
    "eos_token_id must be a token id": write("generation_config.json", b'{"eos_token_id": ["</s>"]}'),
    "generation_config.json is invalid .*max_new_tokens": write("generation_config.json", b'{"max_new_tokens": -1}'),
    "tokenizer_config.json can't be read": write("tokenizer_config.json", b"{"),
    "tokenizer.json can't be read": lambda source: os.truncate(source / "tokenizer.json", 100),
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_checkpoint_is_bad_input_and_leaves_nothing(message, checkpoint, tmp_path, out):
    BROKEN[message](source := copy_of(checkpoint, tmp_path))
    with pytest.raises(InputError, match=message):
        exportkit.export(source, out / "deeper")
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(("rows", "message"), [(0, "is missing"), (95, r"is \[95, 64\], .* \[96, 64\]")])
def test_the_expert_that_cannot_be_stacked_is_named(rows, message, tmp_path, out):
    tiny_model("mixtral", num_hidden_layers=1).save_pretrained(source := tmp_path / "source")
    weights, key = load_file(source / "model.safetensors"), "model.layers.0.block_sparse_moe.experts.0.w1.weight"
    cut = weights.pop(key)[:rows]
    save_file(weights | ({key: cut} if rows else {}), source / "model.safetensors")
    with pytest.raises(InputError, match=f"{key} {message}"):
        exportkit.export(source, out)


def with_marks(folder, encoding):
    for path in folder.glob("*.json"):
        path.write_bytes(path.read_text(encoding="utf-8").encode(encoding))
    return folder


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_in_every_json_file(encoding, checkpoint, tmp_path, out):
    settings = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    model = tiny_model("llama", num_hidden_layers=1)
    save_checkpoint(model, source := tmp_path / "source", max_shard_size="100kB")
    edit_json(source / "generation_config.json", temperature="0.5", do_sample=True)
    (adapted := peft.get_peft_model(model, settings).eval()).save_pretrained(tmp_path / "adapter")
    before = contents(with_marks(source, encoding))
    assert_exports_as(adapted, source, out, adapter=with_marks(tmp_path / "adapter", encoding))
    assert contents(source) == before
    assert transformers.GenerationConfig.from_pretrained(out).temperature == 0.5
    expected = transformers.AutoTokenizer.from_pretrained(checkpoint)("Hi").input_ids
    assert transformers.AutoTokenizer.from_pretrained(out)("Hi").input_ids == expected
    assert load_tokenizer(with_marks(out, encoding))("Hi").input_ids == expected


def test_a_byte_order_mark_beside_custom_code_and_pickled_weights(tmp_path):
    source = save_custom_decoder(tmp_path / "source")
    weights = load_file(source / "model.safetensors")
    torch.save(weights, source / "pytorch_model.bin")
    (source / "model.safetensors").unlink()
    model = open_source(with_marks(source, "utf-8-sig"), trust_remote_code=True).eager()
    torch.testing.assert_close(dict(model.state_dict()), weights, rtol=0, atol=0)


def test_a_live_model_that_is_no_decoder(out):
    with pytest.raises(InputError, match="AutoModelForCausalLM"):
        exportkit.export(torch.nn.Linear(2, 2), out)
    with pytest.raises(InputError, match="AutoModelForCausalLM"):
        exportkit.export(tiny_model("llama").model, out, task="text-generation")


def test_a_check_that_cannot_fit_says_so_first(checkpoint, out, monkeypatch):
    monkeypatch.setattr(resources, "available_memory", lambda: 1000)
    with pytest.raises(InputError, match=r"needs about .* --no-check"):
        exportkit.export(checkpoint, out)


def test_a_named_weights_file_is_never_swapped_for_its_neighbour(checkpoint, tmp_path, out):
    source = copy_of(checkpoint, tmp_path)
    save_file(tiny_model("llama", seed=1).state_dict(), source / "finetuned.safetensors")
    with pytest.raises(InputError, match="a model is a folder"):
        exportkit.export(source / "finetuned.safetensors", out)


def test_weights_that_the_config_leaves_out_are_named(checkpoint, tmp_path, out):
    configure(num_hidden_layers=1)(source := copy_of(checkpoint, tmp_path))
    (note,) = exportkit.export(source, out, check=False).notes
    assert "does not use 18 of the checkpoint's tensors, such as model.layers.1." in note
    assert "sets fewer layers than are stored" in note


def test_a_live_model_says_whose_tokenizer_it_ships(checkpoint, out):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    assert "pass yours as `tokenizer=`" in exportkit.export(model, out, check=False).notes[-1]


def test_a_disabled_adapter_stays_out(out):
    settings = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(tiny_model("llama"), settings)
    with adapted.disable_adapter():
        assert_exports_as(tiny_model("llama"), adapted, out)


def test_an_adapter_that_cannot_be_merged_is_refused(out):
    settings = peft.LoraConfig(r=2, target_modules=["q_proj"], alora_invocation_tokens=[3], task_type="CAUSAL_LM")
    with pytest.raises(InputError, match="can't be merged into the weights"):
        exportkit.export(peft.get_peft_model(tiny_model("llama"), settings), out)
    assert not out.exists()


def test_an_export_and_a_checkpoint_are_told_apart(checkpoint, folder, out):
    with pytest.raises(InputError, match="is an export, not a checkpoint"):
        exportkit.export(folder, out)
    with pytest.raises(InputError, match="a checkpoint goes in --model"):
        exportkit.check(checkpoint)


def test_arguments_of_the_wrong_type(checkpoint, folder, out):
    for flag in ("force", "trust_remote_code", "hidden_states"):
        with pytest.raises(InputError, match=f"`{flag}` must be True or False"):
            exportkit.export(checkpoint, out, **{flag: "false"})
    for name, value in (("scenarios", 3), ("prompts", [[1, 2]])):
        with pytest.raises(InputError, match=f"`{name}` takes strings"):
            exportkit.check(folder, **{name: value})
    with pytest.raises(InputError, match=r"got LlamaForCausalLM\. Check the order"):
        exportkit.export(out, tiny_model("llama"))


def test_the_callers_torch_settings_stay_out_and_come_back(out):
    with torch.inference_mode():
        model = tiny_model("llama", num_hidden_layers=1)
        torch.set_default_dtype(torch.float64)
        try:
            with torch.autocast("cpu", dtype=torch.bfloat16):
                assert_all_passed(exportkit.export(model, out).report)
                assert torch.is_autocast_enabled("cpu")
            assert torch.get_default_dtype() == torch.float64
        finally:
            torch.set_default_dtype(torch.float32)
