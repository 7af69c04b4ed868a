"""The reference is the user's model: a checkpoint is read rightly, or refused by name."""

import json

import peft
import pytest
import torch
import transformers
from helpers import assert_close, edit_json, needs_v5, tokens
from safetensors.torch import load_file, save_file

import exportkit
from exportkit import InputError
from exportkit.loading.source import open_source
from models.tiny import tiny_config, tiny_model

IDS = tokens(2, 6)
QUERY = "model.layers.0.self_attn.q_proj"


def small(**settings):
    return tiny_model("llama", num_hidden_layers=1, **settings)


def saved(model, folder, change=dict, pickled=False):
    """A checkpoint of `change(weights)`."""
    model.save_pretrained(folder)
    weights = {key: each.clone() for key, each in change(load_file(folder / "model.safetensors")).items()}
    (folder / "model.safetensors").unlink()
    if pickled:
        torch.save(weights, folder / "pytorch_model.bin")
    else:
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def assert_loads_as(source, model):
    """Both the reference, and the weights that would be written."""
    assert_close(source.eager()(IDS).logits, model(IDS).logits)
    skeleton = source.skeleton()
    values = {name: skeleton.weights[name].read() for name, _ in skeleton.model.named_parameters()}
    assert_close(torch.func.functional_call(skeleton.model, values, IDS).logits, model(IDS).logits)


def scaled(dtype, scale_name):
    def change(weights):
        for key in [key for key in weights if key.endswith("proj.weight")]:
            scale = weights[key].abs().max() / 100
            weights[key], weights[key.removesuffix("weight") + scale_name] = (weights[key] / scale).to(dtype), scale
        return weights

    return change


@pytest.mark.parametrize("pickled", [False, True])
@pytest.mark.parametrize(
    ("dtype", "scale_name"),
    [
        (torch.float8_e4m3fn, "weight_scale"),
        (torch.float8_e5m2, "weight_scale_inv"),
        (torch.int8, "SCB"),
        (torch.uint8, "s"),
    ],
)
def test_codes_with_scales_are_refused(dtype, scale_name, pickled, tmp_path, out):
    with pytest.raises(InputError, match=r"already quantized, with model\.layers\.0.* stored as"):
        exportkit.export(saved(small(), tmp_path / "source", scaled(dtype, scale_name), pickled), out)


@pytest.mark.parametrize(("dtype", "scale_name"), [(torch.float8_e4m3fn, "factor"), (torch.float16, "weight_scale")])
def test_no_other_scale_is_dropped_either(dtype, scale_name, tmp_path, out):
    with pytest.raises(InputError, match=f"{scale_name}, which LlamaForCausalLM would drop"):
        exportkit.export(saved(small(), tmp_path / "source", scaled(dtype, scale_name)), out)


def test_fp8_without_scales_is_only_a_narrow_float(tmp_path):
    model = small()
    folder = saved(
        model, tmp_path, lambda weights: {key: each.to(torch.float8_e4m3fn) for key, each in weights.items()}
    )
    model.load_state_dict(load_file(folder / "model.safetensors"))
    assert_loads_as(open_source(folder), model)


def test_quantization_settings_in_a_sub_config(tmp_path, out):
    nested = {"model_type": "gemma3", "text_config": {"quantization_config": {"quant_method": "aqlm"}}}
    (tmp_path / "source").mkdir()
    (tmp_path / "source" / "config.json").write_text(json.dumps(nested))
    model = small()
    model.config.decoder_settings = nested["text_config"]
    for source in (tmp_path / "source", model):
        with pytest.raises(InputError, match="already quantized, with aqlm"):
            exportkit.export(source, out)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
def test_a_live_model_of_codes_is_refused(dtype, out):
    layer = (model := small()).get_submodule(QUERY)
    layer.weight = torch.nn.Parameter((layer.weight * 100).to(dtype), requires_grad=False)
    layer.register_buffer("weight_scale", torch.tensor(0.01))
    with pytest.raises(InputError, match=f"already quantized, with {QUERY}.weight"):
        exportkit.export(model, out)


def test_a_live_model_that_lost_its_scales_is_told(tmp_path):
    folder = saved(small(), tmp_path, scaled(torch.float8_e4m3fn, "weight_scale"))
    assert "checkpoint is quantized" in open_source(transformers.AutoModelForCausalLM.from_pretrained(folder)).notes[0]


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("task", ["SequenceClassification", "TokenClassification", "QuestionAnswering"])
def test_a_model_for_another_task_is_refused(task, tied, tmp_path, out):
    model = getattr(transformers, f"LlamaFor{task}")(
        tiny_config("llama", num_hidden_layers=1, tie_word_embeddings=tied)
    )
    for source in (model, folder := saved(model, tmp_path / "source")):
        with pytest.raises(InputError, match=f"is a LlamaFor{task}, .* drop its trained head"):
            exportkit.export(source, out, task="text-generation" if task == "SequenceClassification" else None)
    for classes in (None, ["LlamaForCausalLM"]):
        edit_json(folder / "config.json", architectures=classes)
        with pytest.raises(InputError, match=r"head of another task|missing weights"):
            exportkit.export(folder, out)


def test_a_head_of_any_name_on_what_is_no_language_model(tmp_path, out):
    model = small(tie_word_embeddings=True)
    folder = saved(model.model, tmp_path / "source")
    assert_loads_as(open_source(folder), model)
    saved(model.model, folder, lambda weights: weights | {"rating.weight": torch.ones(1, 64)})
    with pytest.raises(InputError, match=r"rating\.weight, .* head of another task"):
        exportkit.export(folder, out)
    (folder / "modules.json").write_text("[]")
    with pytest.raises(InputError, match="sentence-transformers model, and exporting it as a language model"):
        exportkit.export(folder, out, task="text-generation")


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (f"{QUERY}.bias", "a bias that config.json turns off"),
        ("lm_head.bias", "part of a layer"),
        ("model.layers.0.self_attn.q_norm.weight", "part of a layer"),
        ("model.embed_positions.weight", "part of the decoder"),
        (f"{QUERY}.lora_A.default.weight", "never merged"),
        (f"{QUERY}.lora_A.draft.weight", "never merged"),
        ("model.layers.0.mlp.down_projector.weight", "part of a layer"),
        ("model.layers.0.mlp.revision_gate.weight", "part of a layer"),
        (f"base_model.model.{QUERY}.lora_B.weight", "never merged"),
    ],
)
def test_an_unused_tensor_that_the_logits_need_is_refused(key, message, tmp_path, out):
    with pytest.raises(InputError, match=f"holds {key}, .*{message}"):
        exportkit.export(saved(small(), tmp_path / "source", lambda weights: weights | {key: torch.ones(64)}), out)


@pytest.mark.parametrize(
    "key",
    [
        *("mtp.fc.weight", "model.mtp_layers.0.norm.weight", "model.layers.1.eh_proj.weight", "medusa_head.0.weight"),
        *("v_head.summary.weight", "model.vision_tower.patch.weight", "model.layers.0.self_attn.rope.inv_freq"),
        "model.layers.0.self_attn.masked_bias",
    ],
)
def test_an_unused_tensor_that_they_never_needed_is_a_note(key, tmp_path):
    source = open_source(saved(model := small(), tmp_path, lambda weights: weights | {key: torch.ones(64)}))
    assert_loads_as(source, model)
    (note,) = source.notes
    assert f"does not use 1 of the checkpoint's tensors, such as {key}." in note


def lora(model, **settings):
    settings = {"r": 2, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False} | settings
    return peft.get_peft_model(model, peft.LoraConfig(**settings)).eval()


def test_an_adapter_for_another_task_is_refused(tmp_path, out):
    base = saved(small(), tmp_path / "base")
    adapted = lora(transformers.AutoModelForSequenceClassification.from_pretrained(base), task_type="SEQ_CLS")
    adapted.save_pretrained(adapter := tmp_path / "adapter")
    for source, given in ((adapted, None), (base, adapter)):
        with pytest.raises(InputError, match="is a SEQ_CLS adapter"):
            exportkit.export(source, out, adapter=given, task="text-generation")
    edit_json(adapter / "adapter_config.json", task_type="CAUSAL_LM")
    with pytest.raises(InputError, match=r"score\.weight, which this model would drop"):
        exportkit.export(base, out, adapter=adapter)


def test_an_adapters_unused_tensor_is_an_error(tmp_path, out):
    lora(tiny_model("llama", num_hidden_layers=2)).save_pretrained(tmp_path / "adapter")
    with pytest.raises(InputError, match=r"layers\.1.*lora_A.* would drop"):
        exportkit.export(saved(small(), tmp_path / "base"), out, adapter=tmp_path / "adapter")


def test_an_adapters_own_embeddings_and_head_are_used(tmp_path):
    base, adapted = saved(small(), tmp_path / "base"), lora(small(), modules_to_save=["lm_head"], use_dora=True)
    with torch.no_grad():
        adapted.get_input_embeddings().weight.mul_(2)
        adapted.lm_head.weight.mul_(3)
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    assert_loads_as(open_source(base, adapter=tmp_path / "adapter"), adapted)


@pytest.mark.parametrize("pickled", [False, True])
def test_an_adapter_in_the_models_own_folder_is_applied_once(pickled, tmp_path):
    saved(small(), tmp_path, pickled=pickled)
    (adapted := lora(small())).save_pretrained(tmp_path)
    for adapter in (None, tmp_path):
        assert_loads_as(open_source(tmp_path, adapter=adapter), adapted)


CUSTOM = """
import os, types, torch, transformers

class Config(transformers.LlamaConfig):
    model_type = "custom"

class Model(transformers.LlamaForCausalLM):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        ramp = torch.arange(config.vocab_size) / 10
        {init}

    def forward(self, input_ids=None, attention_mask=None, position_ids=None, **rest):
        {before}
        output = super().forward(input_ids, attention_mask, position_ids, **rest)
        output["logits"] = output.logits + {offset}
        return output

    {method}
"""
RAMP = torch.arange(128) / 10


def custom(folder, init="pass", before="pass", offset="0", method=""):
    saved(small(), folder)
    (folder / "custom.py").write_text(CUSTOM.format(init=init, before=before, offset=offset, method=method))
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    edit_json(folder / "config.json", model_type="custom", auto_map=classes, architectures=["Model"])
    return folder


BUFFER = "self.register_buffer('ramp', ramp, persistent=False)"
COMPUTED = {
    "buffer": (BUFFER, "self.ramp"),
    "integers": ("self.lm_head.register_buffer('ramp', torch.arange(128), persistent=False)", "self.lm_head.ramp / 10"),
    "attribute": ("self.ramp = ramp", "self.ramp"),
    "nested": ("self.tables = types.SimpleNamespace(ramps=[ramp])", "self.tables.ramps[0]"),
    "on_a_weights_device": (BUFFER.replace(" ramp,", " ramp.to(self.lm_head.weight.device),"), "self.ramp"),
    "allowed_missing": (
        "self.register_buffer('ramp', ramp); self._keys_to_ignore_on_load_missing = {'ramp'}",
        "self.ramp",
    ),
}


@pytest.mark.parametrize("kind", COMPUTED)
def test_a_tensor_that_init_computes_keeps_its_values(kind, tmp_path):
    init, offset = COMPUTED[kind]
    source = open_source(custom(tmp_path / kind, init, offset=offset), trust_remote_code=True)
    assert_close(source.eager()(IDS).logits, small()(IDS).logits + RAMP)


@needs_v5
def test_computed_tensors_are_exported_and_no_weight_is_allocated_for_them(tmp_path, out):
    init = f"{BUFFER}; assert self.lm_head.weight.is_meta"
    folder = custom(tmp_path / "unallocated", init, offset="self.ramp")
    assert open_source(folder, trust_remote_code=True).skeleton().placeholders
    exportkit.export(folder, out, trust_remote_code=True, check=False)
    assert_close(exportkit.load(out)(IDS).logits, small()(IDS).logits + RAMP)


@needs_v5
def test_a_live_model_whose_buffer_is_unset_is_told(tmp_path):
    folder = custom(tmp_path / "live", BUFFER, offset="self.ramp")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    model.ramp.zero_()  # one of the things that unset memory may hold
    assert "The buffer ramp does not hold" in open_source(model).notes[0]
    model.ramp.copy_(RAMP)
    assert open_source(model).notes == []


def after_loading(edit):
    return {
        "method": "def eval(self):\n"
        "        if not hasattr(self, 'edited'):\n"
        f"            self.edited, weight = True, self.lm_head.weight.data; {edit}\n"
        "        return super().eval()"
    }


def on_first_use(edit):
    return {"before": f"if not hasattr(self, 'edited'): self.edited, weight = True, self.lm_head.weight.data; {edit}"}


# Each doubles the logits.
EDITS = {
    "in_place": after_loading("weight.mul_(2)"),
    "by_rows": after_loading("weight[:64] *= 2; weight[64:] *= 2"),
    "through_numpy": after_loading("weight.numpy()[:] *= 2"),
    "replaced": after_loading("self.lm_head.weight.data = 2 * weight"),
    "a_number": after_loading("self.gain = float(weight.abs().max() > 0)") | {"offset": "self.gain * output.logits"},
    "a_demand": after_loading("assert weight.any(); weight.mul_(2)"),
    "first_use": on_first_use("weight.mul_(2)"),
    "first_use_replaced": on_first_use("self.lm_head.weight = torch.nn.Parameter(2 * weight)"),
    "from_the_folder": {
        "offset": "self.gain * output.logits",
        "method": "@classmethod\n"
        "    def from_pretrained(cls, folder, **options):\n"
        "        cls.gain = float(os.path.exists(f'{folder}/custom.py'))\n"
        "        return super().from_pretrained(folder, **options)",
    },
}


@pytest.mark.parametrize("kind", EDITS)
def test_a_loader_that_uses_a_weight_gets_the_true_one(kind, tmp_path):
    skeleton = open_source(custom(tmp_path / kind, **EDITS[kind]), trust_remote_code=True).skeleton()
    assert not skeleton.placeholders
    assert_close(skeleton.model(IDS).logits, 2 * small()(IDS).logits)


@needs_v5
@pytest.mark.parametrize("factor", [1, 2])
def test_a_stored_head_is_tied_only_if_it_equals_the_embeddings(factor, tmp_path):
    def with_head(weights):
        return weights | {"lm_head.weight": factor * weights["model.embed_tokens.weight"]}

    source = open_source(saved(small(tie_word_embeddings=True), tmp_path, with_head))
    assert_loads_as(source, transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    skeleton = source.skeleton()
    assert skeleton.placeholders
    assert (skeleton.model.lm_head.weight is skeleton.model.model.embed_tokens.weight) == (factor == 1)


def test_the_config_may_name_the_weights(tmp_path):
    tuned, folder = small(seed=1), saved(small(), tmp_path / "source")
    (saved(tuned, tmp_path / "tuned") / "model.safetensors").rename(folder / "tuned.safetensors")
    edit_json(folder / "config.json", transformers_weights="tuned.safetensors")
    assert_loads_as(open_source(folder), tuned)
