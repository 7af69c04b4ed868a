"""transformers' private names, and every probe of which version is installed."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import transformers
from packaging.version import Version
from transformers import cache_utils, modeling_utils
from transformers.modeling_outputs import CausalLMOutputWithPast

# The packages whose code runs in a stock model. Any other is the model's own. `kernels` wraps transformers 5's layers.
LIBRARIES = ("torch", "transformers", "kernels", "peft", "exportkit", "contextlib", "functools")
CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
CACHE_NAME = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
DTYPE_ARGUMENT = "dtype" if Version(transformers.__version__) >= Version("4.56") else "torch_dtype"

CACHE_HAS_LAYERS = hasattr(cache_utils, "DynamicLayer")
RUNS_LOADING_HOOKS = hasattr(modeling_utils, "_load_state_dict_into_model")
CACHE_IS_MODULE = issubclass(cache_utils.Cache, torch.nn.Module)
CACHE_HAS_LINEAR_LAYERS = hasattr(cache_utils, "LinearAttentionLayer")
CACHE_HAS_COMPRESSED_LAYERS = hasattr(cache_utils, "DynamicCompressedLayer")
CACHE_LACKS_LEGACY_METHODS = not hasattr(cache_utils.DynamicCache, "get_usable_length")
HAS_MASK_CONVERTER = importlib.util.find_spec("transformers.modeling_attn_mask_utils") is not None
HAS_MASKING_UTILS = importlib.util.find_spec("transformers.masking_utils") is not None
IS_V5 = Version(transformers.__version__).major >= 5
SPLITS_WHOLE_MODELS = Version(transformers.__version__).release >= (5, 27)  # their parts have common names from then on
INITIALIZE_UNLOADED = "_initialize_missing_keys"  # the step of transformers 5's loading that runs `_init_weights`
VMAP_EXPANSION = "_vmap_expansion_sdpa" if IS_V5 else "_vmap_for_bhqkv"
MAKE_CAUSAL_MASK, IGNORE_CAUSAL_MASK = "_make_causal_mask", "_ignore_causal_mask_sdpa"  # of AttentionMaskConverter
OUTPUT_LENGTHS, SPLIT_INTO_BLOCKS, CAST_ROUTER = (
    "_get_feat_extract_output_lengths",
    "_split_into_blocks",
    "_cast_classifier",
)
GLOBAL_BLOCK_IDS, SUMS_OF_BLOCKS = "_make_global_fixed_block_ids", "_create_global_aggregates"
STEPS_OF_GENERATE = ("generate", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
PRIVATE_SETTINGS = ("_name_or_path", "name_or_path", "token", "use_auth_token", "_commit_hash")  # in a saved config

# Attributes of a cache or of its layers.
COUNTERS = ("cumulative_length", "cumulative_length_linear", "_seen_tokens")
WINDOW_TENSOR, USER_DEFINED = "_sliding_window_tensor", "_is_user_defined"

_ATTENTION_FUNCTIONS = "transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS"
_EXPERTS_FUNCTIONS = "transformers.integrations.moe.ALL_EXPERTS_FUNCTIONS"


def versions() -> dict[str, str]:
    installed = {"torch": str(torch.__version__), "transformers": transformers.__version__}
    for name in ("exportkit", "onnx-ir", "onnxruntime"):
        try:
            installed[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return installed


def was_loaded(tensor: torch.Tensor) -> bool:
    """Whether transformers 5 took a parameter or buffer from the checkpoint, or will tie it to one that it took."""
    return getattr(tensor, "_is_hf_initialized", False)


def count_tokens(cache: cache_utils.DynamicCache, count: int) -> None:
    """transformers 4.47 counts a cache's tokens apart from its tensors."""
    cache._seen_tokens = cache._seen_tokens + count


def config_from_json(
    kind: type[transformers.PretrainedConfig], data: Mapping[str, object]
) -> transformers.PretrainedConfig:
    """transformers 5 writes infinity and NaN as tagged objects."""
    return kind(**getattr(kind, "_decode_special_floats", dict)(data))


def mark_as_final(settings: transformers.GenerationConfig) -> None:
    """Keep transformers 4 from deriving these settings again from the model's config."""
    settings._from_model_config = False


def is_stock_tokenizer(tokenizer: transformers.PreTrainedTokenizerBase) -> bool:
    """Whether it hands texts and ids to the `tokenizers` library as they are. Its class may only set that up."""
    base = transformers.PreTrainedTokenizerFast
    if not isinstance(tokenizer, base) or tokenizer.split_special_tokens:
        return False
    own = (name for kind in type(tokenizer).__mro__ if kind not in base.__mro__ for name in vars(kind))
    return not any(re.search("encod|decod|call|chat|clean|pad$|switch_to", name) for name in own)


def cache_argument(model: torch.nn.Module) -> str:
    """The name under which this model's forward takes its cache."""
    parameters = inspect.signature(type(model).forward).parameters
    return next((name for name in CACHE_NAMES if name in parameters), CACHE_NAME)


def returned_cache(output: Mapping[str, object]) -> transformers.Cache | None:
    """The cache in a model's output, without touching a deprecated spelling."""
    return next((value for name, value in output.items() if name in CACHE_NAMES), None)


def positions_for_generation(model: transformers.PreTrainedModel, inputs: dict[str, Any]) -> torch.Tensor:
    """The position_ids that generate() makes for a processor's inputs."""
    others = {name: value for name, value in inputs.items() if name != "input_ids"}
    return model._prepare_position_ids_for_generation(inputs["input_ids"], others)


def wrap_positions_for_generation(kind: Any, wrapper: Callable[..., torch.Tensor]) -> None:
    """Have generate() of this class ask `wrapper(model, own, ids, arguments)`, where it asked `own(ids, arguments)`."""
    own = kind._prepare_position_ids_for_generation
    kind._prepare_position_ids_for_generation = lambda model, *given: wrapper(model, partial(own, model), *given)


def new_cache(config: transformers.PretrainedConfig) -> transformers.Cache:
    """The empty cache that transformers would make for this config."""
    return cache_utils.DynamicCache(config=config) if CACHE_HAS_LAYERS else cache_utils.DynamicCache()


def starting_cache(model: torch.nn.Module) -> transformers.Cache | None:
    """None where the model makes its own. Given none, transformers 4.47 falls back to deprecated tuples."""
    takes_one = CACHE_IS_MODULE and getattr(model, "_supports_cache_class", False)
    return cache_utils.DynamicCache() if takes_one else None


def rope_settings(config: transformers.PretrainedConfig) -> list[dict[str, Any]]:
    """The RoPE settings of each kind of layer, each with a `rope_type`."""
    settings = getattr(config, "rope_parameters" if IS_V5 else "rope_scaling", None) or {}
    nested = [value for value in settings.values() if isinstance(value, dict)]
    return [{"rope_type": each.get("type", "default"), **each} for each in nested or [settings]]


def longrope_switch(config: transformers.PretrainedConfig, settings: Mapping[str, Any]) -> int:
    """The length after which LongRoPE takes its long factors."""
    name = "original_max_position_embeddings"
    stated = settings.get(name) if IS_V5 else None
    return int(stated or getattr(config, name, None) or config.max_position_embeddings)


def rope_frequencies(module: Any, length: object, layer_type: str | None) -> torch.Tensor:
    """The inverse frequencies that a rotary module would switch to at `length`."""
    if not IS_V5:
        return module.rope_init_fn(module.config, module.inv_freq.device, seq_len=length)[0]
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    kind = module.rope_type if layer_type is None else module.rope_type[layer_type]
    return ROPE_INIT_FUNCTIONS[kind](module.config, seq_len=length, layer_type=layer_type)[0]


def _is_users_function(table: str, name: object) -> bool:
    """Whether someone else than transformers, or a kernel from the Hub, is registered there under this name."""
    module, _, attribute = table.rpartition(".")
    functions = getattr(sys.modules.get(module), attribute, {})
    if not isinstance(name, str) or "/" in name or name not in functions:
        return False
    return not str(getattr(functions[name], "__module__", "")).startswith("transformers.")


def plain_attention(config: transformers.PretrainedConfig) -> str:
    """transformers' implementations all stand for "eager". A function of the user's own is a part of the model."""
    name = config._attn_implementation
    return name if _is_users_function(_ATTENTION_FUNCTIONS, name) else "eager"


def use_eager_code(model: torch.nn.Module) -> None:
    """Make a model that we own run its plain PyTorch attention and experts, or the user's own functions."""
    for module in model.modules():
        config: transformers.PretrainedConfig = getattr(module, "config", None)
        if isinstance(config, transformers.PretrainedConfig):
            config._attn_implementation_internal = plain_attention(config)  # the setter would reach the sub-configs
            experts = getattr(config, "_experts_implementation", "eager")
            if experts != "eager" and not _is_users_function(_EXPERTS_FUNCTIONS, experts):
                config._experts_implementation = "eager"
