"""One checkpoint of 100M to 200M random weights for each family, with the proportions of its published models."""

import shutil

import tokenizers
import torch
import transformers

from benchmarks.peers import CACHE

VOCABULARY = 32_000
_COMMON = {"vocab_size": VOCABULARY, "hidden_size": 768, "num_hidden_layers": 12, "max_position_embeddings": 4096}
_COMMON |= {"intermediate_size": 2560, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_GROUPED = {"num_attention_heads": 12, "num_key_value_heads": 4}
_GEMMA = {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256, "sliding_window": 512}

FAMILIES = {
    "qwen3": _GROUPED | {"head_dim": 128, "tie_word_embeddings": True},
    "gemma3_text": _GEMMA,
    "gemma4_text": _GEMMA  # its last 6 layers share the keys of earlier ones
    | {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 4, "num_kv_shared_layers": 6}
    | {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 64},
    "deepseek_v3": {"num_attention_heads": 12, "num_key_value_heads": 12, "q_lora_rank": 384, "kv_lora_rank": 256}
    | {"first_k_dense_replace": 12},  # no experts, so that this times latent attention
    "phi": {"num_attention_heads": 12, "num_key_value_heads": 12, "intermediate_size": 3072},  # partial rotation
    "qwen3_5_text": {"num_attention_heads": 6, "num_key_value_heads": 2, "tie_word_embeddings": True}
    | {"linear_num_key_heads": 8, "linear_num_value_heads": 16}
    | {"rope_parameters": {"partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10], "mrope_interleaved": True}},
    "lfm2": _GROUPED | {"layer_types": ["conv", "conv", "full_attention"] * 4, "intermediate_size": 4608},
    "bamba": _GROUPED  # Mamba 2
    | {"attn_layer_indices": [3, 7, 11], "mamba_n_heads": 24, "mamba_d_head": 64, "mamba_d_state": 128}
    | {"intermediate_size": 2048},
    "qwen3_moe": _GROUPED
    | {"num_hidden_layers": 4, "num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 256}
    | {"head_dim": 64, "norm_topk_prob": True, "tie_word_embeddings": True},
    "mixtral": _GROUPED
    | {"num_hidden_layers": 4, "num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 2048}
    | {"tie_word_embeddings": True},
}


def _save_tokenizer(folder):
    """The builder needs one."""
    words = tokenizers.models.WordLevel({f"w{number}": number for number in range(VOCABULARY)}, unk_token="w3")
    special = {"pad_token": "w0", "bos_token": "w1", "eos_token": "w2"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words), **special).save_pretrained(
        folder
    )


def _kept(folder, make_model):
    if not folder.exists():
        partial = folder.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        make_model().save_pretrained(partial)
        _save_tokenizer(partial)
        partial.rename(folder)
    return folder


def checkpoint(family):
    """Made once. Delete its parent folder, which also holds the peers' exports, after changing a family."""

    def make():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **_COMMON | FAMILIES[family])
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        for vector in (each for each in model.parameters() if each.ndim == 1):
            vector.data += 0.1 * torch.randn_like(vector)  # so that a lost norm or bias shows
        if family == "gemma4_text":  # its scores have no other scale, and such sharp attention magnifies any rounding
            for layer in model.model.layers:
                layer.self_attn.q_norm.weight.data /= 16
        return model

    return _kept(CACHE / "families" / family / "checkpoint", make)


def builder_checkpoint(family):
    """The builder takes Qwen3.5 only as it is published, beside a vision tower, which it leaves out."""
    source = checkpoint(family)

    def with_tower():
        text = transformers.AutoModelForCausalLM.from_pretrained(source)
        tower = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2}
        config = transformers.Qwen3_5Config(text_config=text.config, vision_config=tower, tie_word_embeddings=True)
        model = transformers.Qwen3_5ForConditionalGeneration(config)
        model.model.language_model, model.lm_head = text.model, text.lm_head
        return model

    return _kept(source.with_name("with-tower"), with_tower) if family == "qwen3_5_text" else source
