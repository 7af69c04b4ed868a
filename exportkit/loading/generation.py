"""Read generation settings. transformers takes values of any type, and fails on them only in `generate`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import transformers
from pydantic import TypeAdapter, ValidationError

from exportkit.errors import InputError, brief
from exportkit.system.files import read_json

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


def read_generation_config(path: Path) -> transformers.GenerationConfig:
    """A value that can only mean one thing, such as "0.7" for a temperature, is converted."""
    data = read_json(path)
    for description, (kind, names) in _KINDS.items():
        for name in names.split():
            if data.get(name) is None:
                continue
            try:
                data[name] = TypeAdapter(kind).validate_python(data[name])
            except ValidationError as error:
                raise InputError(
                    f"{path} is invalid: {name} must be {description}, not {data[name]!r}. Correct it."
                ) from error
    try:
        return transformers.GenerationConfig.from_dict(data)
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is invalid ({brief(error)}). Correct it.") from error
