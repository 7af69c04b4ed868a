"""Read a config, and refuse at once what is no exportable decoder."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import partial

import transformers
from transformers.models.auto import modeling_auto

from exportkit.errors import InputError, brief
from exportkit.loading.checkpoint import ADAPTER_CONFIG, Checkpoint
from exportkit.loading.custom import as_in_transformers_4, why_it_fails
from exportkit.loading.quantized import SETTINGS
from exportkit.loading.schemes import declared_scheme
from exportkit.system.files import plain_json, read_json

# Each lies well above the largest published model. docs/cli.md lists them.
LIMITS = {
    r"num_hidden_layers|n_layers?|num_layers|num_blocks": 1024,
    r"hidden_size|n_embd|d_model|head_dim": 2**17,
    r"\w*intermediate_size|n_inner|ffn_dim": 2**21,
    r"num_attention_heads|num_key_value_heads|n_heads?": 2**12,
    r"num_experts|num_local_experts|n_routed_experts": 2**21,
    r"vocab_size": 2**23,
    r"max_position_embeddings|n_positions": 2**30,
}


def _numbers(data: dict[str, object]) -> Iterator[tuple[str, float]]:
    for name, value in data.items():
        if isinstance(value, dict):
            yield from _numbers(value)
        elif isinstance(value, int | float):
            yield name, value


def _drop_quantization(fields: dict[str, object]) -> None:
    for name, value in list(fields.items()):
        if name in SETTINGS:
            del fields[name]
        elif isinstance(value, dict | transformers.PretrainedConfig):
            _drop_quantization(value if isinstance(value, dict) else vars(value))


def read_config(checkpoint: Checkpoint, trust_remote_code: bool) -> transformers.PretrainedConfig:
    """That of the plain model, even where the checkpoint is quantized."""
    path = checkpoint.folder / "config.json"
    if not path.is_file():
        if (checkpoint.folder / ADAPTER_CONFIG).is_file():
            raise InputError(f"{checkpoint.name} is an adapter. Pass its base model, and this as --adapter.")
        if named := ", ".join(sorted(each.parent.name for each in checkpoint.folder.glob(f"*/{ADAPTER_CONFIG}"))):
            raise InputError(f"{checkpoint.name} has its adapters in subfolders: {named}. Pass one of those.")
        if any(checkpoint.folder.glob("*.gguf")) or "gguf" in (checkpoint.hub_id or "").lower():
            raise InputError(f"{checkpoint.name} is GGUF, which exportkit can't read. Export the original checkpoint.")
        raise InputError(f"{checkpoint.name} has no config.json. Pass a folder written by save_pretrained().")
    data = read_json(path)
    for name, value in _numbers(data):
        for pattern, limit in LIMITS.items():
            if value > limit and re.fullmatch(pattern, name):
                raise InputError(f"{path} sets {name} to {value:,}, over the limit of {limit:,}. Correct the config.")
    declared_scheme(checkpoint)
    model_type = data.get("model_type")
    if not (isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING):
        if "auto_map" not in data:
            raise InputError(
                f"{path} has model_type {model_type!r}, which transformers {transformers.__version__} does not know. "
                "Correct the config, or upgrade transformers."
            )
        if not trust_remote_code:
            raise InputError(f"{checkpoint.name} has its own model code. Read it, then pass --trust-remote-code.")
    has_code = trust_remote_code and "auto_map" in data
    try:
        with plain_json(checkpoint.folder) as folder:
            load = partial(transformers.AutoConfig.from_pretrained, folder, trust_remote_code=trust_remote_code)
            config = as_in_transformers_4(load) if has_code else load()
    except Exception as error:
        if has_code:
            problem = why_it_fails(error, data.get("transformers_version"))
            raise InputError(f"The code of {checkpoint.name} can't read its config: {problem}") from error
        raise InputError(f"{path} is no valid {model_type} config ({brief(error)}). Correct it.") from error
    _drop_quantization(vars(config))
    config.name_or_path = checkpoint.folder  # where its custom code is
    return config


def auto_class(
    name: str, config: transformers.PretrainedConfig, trust_remote_code: bool
) -> type[transformers.AutoModel]:
    """The transformers Auto class that builds this config's decoder."""
    kind = config.model_type
    if getattr(config, "is_encoder_decoder", False):
        what = "an encoder-decoder"
    elif kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False):
        what = "an encoder"
    elif kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or (
        trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    ):
        return transformers.AutoModelForCausalLM
    elif kind in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return transformers.AutoModelForImageTextToText
    else:
        what = "no language model"
    raise InputError(
        f"{name} ({kind}) is {what}. exportkit takes decoder-only language models, such as Llama or GPT-2."
    )
