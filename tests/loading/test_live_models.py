"""What a user has done to a live model reaches both the reference and the graph, or is refused."""

from functools import partial

import peft
import pytest
import torch
import transformers
from helpers import assert_close, edit_json, tokens
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, eager_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

import exportkit
from exportkit.loading.source import open_source
from models.tiny import tiny_model

IDS = tokens(2, 6)
WRAPPINGS = [lambda hook: hook, partial, torch.no_grad()]


def small():
    return tiny_model("llama", num_hidden_layers=1)


def adapted():
    return peft.get_peft_model(small(), peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)).eval()


def assert_copied(given, model):
    source = open_source(given)
    for copy in (source.eager(), source.merged()):
        assert_close(copy(IDS).logits, model(IDS).logits)


def test_a_registered_attention_function_is_kept(tmp_path, out, monkeypatch):
    def sharp(*tensors, scaling, **others):
        return modeling_llama.eager_attention_forward(*tensors, scaling=scaling * 2, **others)

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sharp", sharp)
    monkeypatch.setitem(ALL_MASK_ATTENTION_FUNCTIONS._global_mapping, "sharp", eager_mask)
    model = small()
    model.set_attn_implementation("sharp")
    assert_close(exportkit.load(exportkit.export(model, out, check=False).path)(IDS).logits, model(IDS).logits)
    model.save_pretrained(tmp_path / "source")
    edit_json(tmp_path / "source" / "config.json", attn_implementation="sharp")
    assert_copied(tmp_path / "source", model)


@pytest.mark.parametrize("wrap", WRAPPINGS)
@pytest.mark.parametrize("look_up", [lambda table, key: table.get(key, 0), lambda table, key: table[key]])
def test_a_hook_that_looks_its_module_up_is_refused(look_up, wrap, out):
    model = small()
    steering = {model.model.layers[0].mlp: 3.0}
    model.model.layers[0].mlp.register_forward_hook(wrap(lambda module, _, output: output + look_up(steering, module)))
    with pytest.raises(exportkit.InputError, match="acts differently on a copy of its module"):
        exportkit.export(model, out)


def test_a_hook_that_keeps_its_data_on_the_module_leaves_the_callers_alone():
    model = small()
    mlp = model.model.layers[0].mlp
    mlp.register_forward_hook(lambda module, _, output: setattr(module, "seen", output))
    open_source(model)
    assert not hasattr(mlp, "seen")


@pytest.mark.parametrize("wrap", [adapted, lambda: torch.compile(small(), backend="eager")])
def test_a_hook_on_a_wrapper_is_kept(wrap):
    def halve(module, args, output):
        output["logits"] = output["logits"] / 2

    model = wrap()
    model.register_forward_hook(halve)
    with torch.compiler.set_stance("force_eager"):
        assert_copied(model, model)


@pytest.mark.parametrize("part", ["q_proj", "q_proj.base_layer", "q_proj.lora_B.default"])
@pytest.mark.parametrize("wrap", WRAPPINGS)
def test_a_hook_on_an_adapted_module_outlives_the_merge(part, wrap):
    model = adapted()
    hooked = model.get_base_model().get_submodule(f"model.layers.0.self_attn.{part}")
    hooked.register_forward_hook(wrap(lambda module, args, output: output * 2))
    assert_copied(model, model)


def test_a_models_own_steps_of_generate_are_noted():
    class Own(transformers.LlamaForCausalLM):
        def prepare_inputs_for_generation(self, *args, **kwargs):
            return super().prepare_inputs_for_generation(*args, **kwargs) | {"position_ids": None}

    model = small()
    assert open_source(model).notes == []
    model.__class__ = Own
    assert "its own prepare_inputs_for_generation, which no graph holds" in open_source(model).notes[0]
