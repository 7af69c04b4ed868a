"""An exported folder's config.json and generation_config.json, which a user may have edited."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

import transformers
from pydantic import PositiveInt, TypeAdapter, ValidationError

from exportkit.compat.transformers import config_from_json, mark_as_final
from exportkit.contract.manifest import TRANSFORMERS_CONFIG
from exportkit.errors import InputError, brief
from exportkit.system.files import read_json

# transformers checks few of these when it reads them. The rest would fail inside generate(), or "false" count as true.
_SETTINGS: dict[str, tuple[Any, str]] = {
    "true or false": (bool, "do_sample renormalize_logits remove_invalid_values token_healing"),
    "a whole number from 1": (PositiveInt, "num_beams num_return_sequences max_new_tokens prefill_chunk_size"),
    "a number": (
        float,
        "max_length min_length min_new_tokens max_time temperature top_k top_p min_p typical_p epsilon_cutoff "
        "eta_cutoff repetition_penalty length_penalty no_repeat_ngram_size guidance_scale prompt_lookup_num_tokens",
    ),
    "a token id or a list of them": (
        int | list[int],
        "bos_token_id eos_token_id pad_token_id forced_bos_token_id forced_eos_token_id",
    ),
    "a list of token ids": (list[int], "suppress_tokens begin_suppress_tokens"),
    "a list of lists of token ids": (list[list[int]], "bad_words_ids"),
    "a string or a list of them": (str | list[str], "stop_strings"),
}


def read_config(folder: Path) -> transformers.PretrainedConfig:
    """Never custom code: for a type that transformers lacks, generation needs only the plain fields."""
    path = folder / "config.json"
    data = read_json(path)
    if data.get("configuration_files") == [TRANSFORMERS_CONFIG]:  # transformers' own way to point to another file
        data = read_json(path := folder / TRANSFORMERS_CONFIG)
    model_type = data.get("model_type")
    if isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING:
        kind = transformers.CONFIG_MAPPING[model_type]
        try:
            return config_from_json(kind, data)
        except Exception as error:  # custom code or another transformers may have written it, and the graph still runs
            warnings.warn(
                f"transformers {transformers.__version__} can't read {path} as a {model_type} config ({brief(error)}). "
                "The model's `config` has only its whole numbers, and `to_eager` does not know its kinds of layers.",
                stacklevel=4,
            )
    return transformers.PretrainedConfig(**{key: value for key, value in data.items() if type(value) is int})


def read_generation_config(folder: Path) -> transformers.GenerationConfig:
    path = folder / "generation_config.json"
    data = read_json(path)
    for meaning, (kind, names) in _SETTINGS.items():
        for name in names.split():
            try:
                if data.get(name) is not None:
                    TypeAdapter(kind).validate_python(data[name], strict=True)
            except ValidationError as error:
                raise InputError(
                    f"{path} sets {name} to {data[name]!r}, which must be {meaning}. Correct it."
                ) from error
    try:
        # The cache is always ours, whichever kind the file names.
        config = transformers.GenerationConfig.from_dict(data | {"cache_implementation": None})
    except (TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{path} has a bad setting ({brief(error)}). Correct it.") from error
    mark_as_final(config)
    return config
