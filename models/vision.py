"""Tiny random vision-language models, each with its real processor class: general shrinking plus short recipes."""

import functools
import inspect
import re
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from models.processors import VOCABULARY, tiny_processor
from models.tiny import SPECIAL_TOKENS, Unbuilt, _few_layers, _table, randomize

TOKEN_FIELD = re.compile(r"(\w+)_token_(?:id|index)")


def vision_types() -> list[str]:
    return list(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)


def _merged(base: Any, changes: Any) -> Any:
    if not isinstance(changes, dict):
        return None if changes == "none" else changes
    base = base if isinstance(base, dict) else {}
    return base | {name: _merged(base.get(name), value) for name, value in changes.items()}


@functools.cache
def _recipes() -> dict[str, Any]:
    return _table("vision.toml")


def recipe(model_type: str) -> dict[str, Any]:
    """The entry of vision.toml for `model_type`, over the entry that it is `like`, over the general one."""
    table = _recipes()
    own = table["types"].get(model_type, {})
    plan = _merged(recipe(own["like"]) if "like" in own else table["general"], own)
    return plan | {"tokens": {name: token for name, token in plan["tokens"].items() if token}}


def _chosen(config: Any) -> dict[str, Any]:
    """The fields of `config` that its parent set to other values than its class would."""
    try:
        usual = type(config)().to_dict()
    except ValueError:
        return {}
    return {name: value for name, value in config.to_dict().items() if value != usual.get(name)}


def _with_ids(value: Any, ids: dict[str, int]) -> Any:
    if isinstance(value, list):
        return [_with_ids(each, ids) for each in value]
    return ids.get(value, value) if isinstance(value, str) and value.startswith("<") else value


def _shrunk(default: Any, changes: dict[str, Any], ids: dict[str, int], sizes: dict[str, int]) -> dict[str, Any]:
    """Arguments for a tiny config of the class of `default`, with those of its sub-configs inside."""
    accepted = inspect.signature(type(default).__init__).parameters
    defaults = {
        name: value
        for name, value in default.to_dict().items()
        if name in accepted or name in default.attribute_map.values()
    }
    fields = _chosen(default) | _few_layers(defaults)
    for name, value in defaults.items():
        if name in sizes and value and isinstance(value, int):
            fields[name] = sizes[name]
        elif name in ("image_size", "patch_size") and isinstance(value, list | tuple):
            fields[name] = [sizes[name]] * len(value)
        elif name in SPECIAL_TOKENS:
            fields[name] = SPECIAL_TOKENS[name]
        elif (match := TOKEN_FIELD.fullmatch(name)) and match[1] in ids:
            fields[name] = ids[match[1]]
        elif name == "vocabulary_map":
            fields[name] = ids
    if "kv_lora_rank" in defaults:  # latent attention has no grouped heads
        fields["num_key_value_heads"] = fields["num_attention_heads"]
    fields = _merged(fields, _table("overrides.toml").get(default.model_type, {}))
    for name, value in changes.items():
        if name == "rope_parameters":
            value = _merged(fields.get(name) or defaults.get(name), value)
        fields[name] = _with_ids(value, ids)
    for name, kind in default.sub_configs.items():
        part, part_changes = getattr(default, name, None), dict(changes.get(name) or {})
        if "model_type" in part_changes:
            part = transformers.AutoConfig.for_model(part_changes.pop("model_type"))
        elif part is None and changes.get(name) is not None:
            part = kind()
        if part is not None and changes.get(name, {}) is not None:
            fields[name] = _shrunk(part, part_changes, ids, sizes) | {"model_type": part.model_type}
    return fields


def tiny_vision_config(model_type: str, tokenizer: Any) -> Any:
    """A config of `model_type` that builds in milliseconds, and whose token ids are those of `tokenizer`."""
    plan = recipe(model_type)
    sizes = {name: int(size) for size, names in _table("shrink.toml")["values"].items() for name in names}
    sizes |= dict.fromkeys(["vocab_size", "unpadded_vocab_size", "vocab_size_per_layer_input"], VOCABULARY)
    ids = {name: tokenizer.convert_tokens_to_ids(token) for name, token in plan["tokens"].items()}
    ids |= tokenizer.get_added_vocab()
    default = transformers.AutoConfig.for_model(model_type)
    return type(default)(**_shrunk(default, plan.get("config", {}), ids, sizes | plan["sizes"]))


def tiny_vision_model(model_type: str, seed: int = 0) -> tuple[Any, Any]:
    """A seeded tiny model in eval mode, with eager attention, and its processor."""
    plan = recipe(model_type)
    if "unbuilt" in plan:
        raise Unbuilt(f"There is no tiny {model_type}: {plan['unbuilt']}.")
    processor = tiny_processor(model_type, plan)
    config = tiny_vision_config(model_type, processor.tokenizer)
    torch.manual_seed(seed)
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    randomize(model, seed)
    return model.float().eval(), processor
