"""Read generation settings. transformers takes values of any type, and fails on them only in `generate`."""

from __future__ import annotations

import copy
import json
import os
from typing import Any

import numpy as np
import torch
import transformers
from pydantic import TypeAdapter, ValidationError

from exportkit.compat.torch import tree_map_only
from exportkit.contract.options import PathLike, as_path
from exportkit.errors import InputError, brief
from exportkit.loading.checkpoint import CONFIG, GENERATION_CONFIG, Checkpoint, find
from exportkit.system.files import read_json

_SPECIAL_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id")
_KINDS: dict[str, tuple[Any, str]] = {
    "a whole number": (
        int,
        "max_length max_new_tokens min_length min_new_tokens num_beams num_beam_groups num_return_sequences top_k "
        "no_repeat_ngram_size prompt_lookup_num_tokens bos_token_id pad_token_id forced_bos_token_id",
    ),
    "a number": (
        float,
        "temperature top_p min_p top_h typical_p epsilon_cutoff eta_cutoff repetition_penalty length_penalty "
        "diversity_penalty penalty_alpha guidance_scale max_time",
    ),
    "true or false": (
        bool,
        "do_sample use_cache renormalize_logits remove_invalid_values return_dict_in_generate output_scores "
        "output_logits output_attentions output_hidden_states",
    ),
    "a token id or a list of them": (int | list[int], "eos_token_id forced_eos_token_id"),
    "a list of token ids": (list[int], "suppress_tokens begin_suppress_tokens"),
    "a list of lists of token ids": (list[list[int]], "bad_words_ids"),
    "a string or a list of them": (str | list[str], "stop_strings"),
}


def _checked(data: dict[str, Any], where: object) -> transformers.GenerationConfig:
    """A value that can only mean one thing, such as "0.7" for a temperature, is converted."""
    for description, (kind, names) in _KINDS.items():
        for name in names.split():
            if data.get(name) is None:
                continue
            try:
                data[name] = TypeAdapter(kind).validate_python(data[name])
            except ValidationError as error:
                raise InputError(
                    f"{where} is invalid: {name} must be {description}, not {data[name]!r}. Correct it."
                ) from error
    try:
        return transformers.GenerationConfig.from_dict(data)
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{where} is invalid ({brief(error)}). Correct it.") from error


def _in_place_of(
    replaced: transformers.GenerationConfig, data: dict[str, Any], where: object
) -> transformers.GenerationConfig:
    """As in `generate`, special tokens that the new settings leave unset stay the model's."""
    return _checked(data | {name: getattr(replaced, name) for name in _SPECIAL_TOKENS if data.get(name) is None}, where)


def _from_model_config(checkpoint: Checkpoint, config: transformers.PretrainedConfig) -> transformers.GenerationConfig:
    """transformers 5 drops the sampling settings from a config that it reads, and takes them from the file."""
    try:
        data = json.loads(transformers.GenerationConfig.from_model_config(config).to_json_string())
    except (ValueError, TypeError) as error:
        raise InputError(
            f"{checkpoint.name} has invalid generation settings ({brief(error)}). Correct them."
        ) from error
    saved, names = read_json(checkpoint.folder / CONFIG), transformers.GenerationConfig().to_dict()
    return _checked(
        data | {name: saved[name] for name in names if saved.get(name) is not None}, checkpoint.folder / CONFIG
    )


def saved_generation_config(
    base: Checkpoint, config: transformers.PretrainedConfig, adapter: Checkpoint | None
) -> transformers.GenerationConfig:
    """The adapter's own, or else the model's."""
    path = base.folder / GENERATION_CONFIG
    settings = _checked(read_json(path), path) if path.is_file() else _from_model_config(base, config)
    if adapter and (path := adapter.folder / GENERATION_CONFIG).is_file():
        return _in_place_of(settings, read_json(path), path)
    return settings


def as_json_holds(settings: transformers.GenerationConfig) -> transformers.GenerationConfig:
    """A copy with plain numbers for those of numpy and torch, and with `sequence_bias` as a list."""
    plain = copy.copy(settings)
    if isinstance(bias := getattr(settings, "sequence_bias", None), dict):
        plain.sequence_bias = [[list(tokens), each] for tokens, each in bias.items()]
    vars(plain).update(tree_map_only((np.generic, np.ndarray, torch.Tensor), lambda each: each.tolist(), vars(plain)))
    return plain


def given_generation_config(
    given: PathLike | transformers.GenerationConfig, replaced: transformers.GenerationConfig
) -> transformers.GenerationConfig:
    """From the object, a JSON file of any name, or the folder or Hub id that holds one."""
    if isinstance(given, transformers.GenerationConfig):
        return _in_place_of(replaced, json.loads(as_json_holds(given).to_json_string()), "`generation_config`")
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"`generation_config` takes a path or a GenerationConfig, not {type(given).__name__}.")
    path = as_path(given)
    if not path.is_file() and path.suffix != ".json":
        path = find(given).folder / GENERATION_CONFIG
    if not path.is_file():
        raise InputError(f"{path} does not exist. Give --generation-config a JSON file, or a folder that holds one.")
    return _in_place_of(replaced, read_json(path), path)


def stop_tokens(settings: transformers.GenerationConfig) -> list[int]:
    tokens = settings.eos_token_id
    return [int(token) for token in (tokens if isinstance(tokens, list | tuple) else [tokens]) if token is not None]
