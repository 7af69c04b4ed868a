"""What transformers 4 had and 5 has not, and the private names through which code for 4 is made to load on 5."""

from __future__ import annotations

import functools
from typing import TypedDict

import torch
import transformers

TIED_KEYS, ALL_TIED_KEYS = "_tied_weights_keys", "all_tied_weights_keys"

# The attributes that every config had, with their defaults.
CONFIG_DEFAULTS: dict[str, object] = {
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id", "sep_token_id", "decoder_start_token_id")),
    **dict.fromkeys(("torchscript", "use_bfloat16", "is_decoder", "add_cross_attention", "tie_encoder_decoder"), False),
    **dict.fromkeys(("temperature", "top_p", "typical_p", "repetition_penalty", "length_penalty"), 1.0),
    **{"max_length": 20, "min_length": 0, "top_k": 50, "num_beams": 1, "do_sample": False},
    **{"tie_word_embeddings": True, "pruned_heads": {}, "cross_attention_hidden_size": None},
}


class LossKwargs(TypedDict, total=False):
    num_items_in_batch: int | None


# Removed names that code uses while it is imported or run. Any other `is_..._available` is false.
REMOVED_NAMES: dict[str, object] = {
    **dict.fromkeys(("is_torch_fx_available", "is_torch_sdpa_available", "is_torch_compile_available"), lambda: True),
    **dict.fromkeys(("is_torchdynamo_available", "is_safetensors_available"), lambda: True),
    **{f"is_torch_greater_or_equal_than_{version}": True for version in ("1_12", "1_13", "2_0", "2_1", "2_2", "2_3")},
    "LossKwargs": LossKwargs,
    "cached_property": functools.cached_property,
    "isin_mps_friendly": torch.isin,
}
# Where a name that another module no longer passes on is defined.
HOMES = ("", ".utils", ".utils.import_utils", ".pytorch_utils", ".activations", ".initialization")


def dropped_by_configs() -> set[str]:
    """The settings that a config of transformers 5 takes and does not keep."""
    return set(transformers.GenerationConfig._get_default_generation_params())


def is_complete(config: transformers.PretrainedConfig) -> bool:
    """Whether transformers 5 has put the config's RoPE settings into its own form."""
    return vars(config).get("_post_init_done", False)


def mark_as_initialized(module: torch.nn.Module) -> None:
    """transformers 5 then calls no `_init_weights` on it."""
    vars(module)["_is_hf_initialized"] = True
