"""Weights that stay in their files give the values of the model that transformers and peft load whole."""

import random

import peft
import pytest
import torch
import transformers
from helpers import assert_close

import exportkit
from exportkit.loading.checkpoint_source import CheckpointSource
from exportkit.loading.files import stored_tensors
from exportkit.loading.lazy import JoinableWeight, LazyWeight, WeightWritten
from exportkit.loading.source import open_source
from models.seq2seq import tiny_seq2seq_model, tiny_speech_model
from models.tiny import tiny_model

IDS = torch.arange(3, 15).view(2, 6)


@pytest.fixture
def never_whole(monkeypatch):
    monkeypatch.setattr(CheckpointSource, "_adapted", lambda _: pytest.fail("the checkpoint was loaded whole"))


def lazily(tensors, folder, kind=LazyWeight):
    torch.save(tensors, folder / "tensors.bin")
    return [kind.of(each) for each in stored_tensors([folder / "tensors.bin"]).values()]


def some_step(chance, shape):
    axis, other = chance.randrange(len(shape)), chance.randrange(len(shape))
    start = chance.randrange(shape[axis])
    steps = [
        lambda x: x.transpose(axis, other),
        lambda x: x.narrow(axis, start, shape[axis] - start),
        lambda x: x.chunk(2, axis)[-1],
        lambda x: torch.cat([x.narrow(axis, start, 1), x, x], axis - len(shape)),
        lambda x: torch.stack([x.transpose(axis, axis), x], axis),
        lambda x: x.reshape(shape[::-1]),
        lambda x: x.select(axis, start - shape[axis]) if len(shape) > 2 else x.unsqueeze(axis),
    ]
    return chance.choice(steps)


def test_any_part_of_any_arrangement_is_what_torch_gives(tmp_path):
    chance, values = random.Random(0), torch.randn(4, 6, 10).bfloat16()
    for _ in range(200):
        (lazy,), expected = lazily({"x": values}, tmp_path, JoinableWeight), values.float()
        for _ in range(4):
            step = some_step(chance, expected.shape)
            lazy, expected = step(lazy), step(expected)
        starts = [chance.randrange(size) for size in expected.shape[: chance.randint(1, expected.ndim)]]
        index = tuple(slice(start, start + chance.randint(1, 5)) for start in starts)
        assert torch.equal(lazy.source.read(index), expected[index])


def test_a_lazy_weight_computes_as_the_tensor_does_and_is_never_written(tmp_path):
    tensors = {"matrix": torch.randn(6, 4), "stack": torch.randn(3, 4, 5)}
    x, ids = torch.randn(3, 2, 4), torch.tensor([[2, 0], [2, 1]])
    uses = [
        lambda matrix, _: torch.nn.functional.linear(x, matrix, torch.ones(6)),
        lambda matrix, _: x @ matrix.T,
        lambda matrix, _: torch.addmm(torch.ones(6), x[0], matrix.T, alpha=2),
        lambda matrix, _: torch.nn.functional.embedding(ids, matrix),
        lambda matrix, _: matrix[-ids] * matrix[::2].norm(),
        lambda matrix, _: matrix.clone().mul_(2),
        lambda matrix, _: torch.cat([matrix[:2], matrix[2:]]).mul_(2),
        lambda _, stack: torch.bmm(x, stack),
        lambda _, stack: x[0] @ stack[ids[0, 0]] + stack[ids].sum(),
    ]
    lazy = lazily(tensors, tmp_path)
    for use in uses:
        torch.testing.assert_close(use(*lazy), use(*tensors.values()))
    with pytest.raises(WeightWritten):
        lazy[0].T[1].mul_(2)


def assert_streams_as(source, model):
    skeleton, expected = source.skeleton(), model.state_dict()
    for name in skeleton.model.state_dict():
        torch.testing.assert_close(skeleton.weights[name].read(), expected[name], rtol=1e-6, atol=1e-7)
    return skeleton


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "llama4_text", "gpt2"])
@pytest.mark.parametrize("is_pickled", [False, True])
def test_experts_and_pickles_stream(kind, is_pickled, tmp_path, never_whole):
    model = tiny_model(kind, hidden_size=64, intermediate_size=64, moe_intermediate_size=32)
    model.save_pretrained(tmp_path)
    if is_pickled:
        stored = stored_tensors([tmp_path / "model.safetensors"])
        torch.save({key: each.load() for key, each in stored.items()}, tmp_path / "pytorch_model.bin")
        (tmp_path / "model.safetensors").unlink()
    source = open_source(tmp_path)
    skeleton = assert_streams_as(source, model)
    assert not any(each.any() for each in skeleton.model.parameters() if each.ndim == 3)
    assert_close(source.lazy()(IDS).logits, model(IDS).logits)


def test_a_stack_knows_the_stored_matrices_in_it(tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path)
    stack = open_source(tmp_path).skeleton().weights["model.layers.0.mlp.experts.gate_up_proj"]
    assert [part.key.split("experts.")[1] for part in stack.parts[:3]] == ["0.w1.weight", "0.w3.weight", "1.w1.weight"]
    assert torch.equal(torch.cat([part.load() for part in stack.parts]), stack.read().flatten(0, 1))


def test_the_pickles_of_old_torch_are_loaded_whole(tmp_path, out):
    model = tiny_model("llama")
    model.config.save_pretrained(tmp_path / "source")
    torch.save(model.state_dict(), tmp_path / "source" / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    assert_close(open_source(tmp_path / "source").lazy()(IDS).logits, model(IDS).logits)


def test_a_pickle_of_an_offloaded_model_is_refused(tmp_path):
    with pytest.raises(exportkit.InputError, match="no plain values for head"):
        lazily({"head": torch.empty(4, 4, device="meta")}, tmp_path)


@pytest.mark.parametrize(("make", "kind"), [(tiny_seq2seq_model, "t5"), (tiny_speech_model, "whisper")])
def test_encoder_decoders_stream(make, kind, tmp_path, never_whole):
    (model := make(kind)[0]).save_pretrained(tmp_path)
    assert assert_streams_as(open_source(tmp_path), model).placeholders


ADAPTERS = {
    "lora": ("llama", {}, peft.LoraConfig(target_modules="all-linear")),
    "dora": ("llama", {}, peft.LoraConfig(target_modules=["q_proj", "down_proj"], use_dora=True)),
    "ia3": ("gpt2", {}, peft.IA3Config(fan_in_fan_out=True)),
    "head": ("llama", {}, peft.LoraConfig(target_modules=["v_proj"], modules_to_save=["lm_head"])),
    "tied": ("llama", {"tie_word_embeddings": True}, peft.LoraConfig(target_modules=["v_proj", "embed_tokens"])),
    "experts": ("mixtral", {}, peft.LoraConfig(target_modules=[], target_parameters=["gate_up_proj", "down_proj"])),
    "olora": ("llama", {}, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights="olora")),
}


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_is_merged_a_layer_at_a_time(name, tmp_path, out, never_whole):
    kind, settings, config = ADAPTERS[name]
    tiny_model(kind, **settings).save_pretrained(base := tmp_path / "base")
    tuned = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config).eval()
    with torch.no_grad():
        for parameter in (each for each in tuned.parameters() if each.requires_grad):
            parameter += 0.05 * torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0))
    tuned.save_pretrained(tmp_path / "adapter")
    source, expected = open_source(tmp_path / "adapter"), tuned(IDS).logits
    assert_close(source.lazy()(IDS).logits, expected)
    assert_close(source.lazy(merged=True)(IDS).logits, expected)
    skeleton = source.skeleton()
    assert not any("base_layer" in key for key in skeleton.weights)
    in_layers = [each for key, each in skeleton.model.named_parameters() if ".1." in key and each.numel() >= 4096]
    assert sum(bool(each.any()) for each in in_layers) == (name == "olora")  # which rewrites its base
    if name == "lora":
        exportkit.export(tmp_path / "adapter", out, check=False)
        assert_close(exportkit.load(out)(IDS).logits, expected)
