"""A model's generation settings as genai takes them. What it can't follow is added to `notes`."""

from __future__ import annotations

from typing import Any

from exportkit.contract.manifest import Manifest
from exportkit.contract.spec import DecoderSpec
from exportkit.writing.genai.graph import reorders_beams

Settings = dict[str, Any]

_MOST_ALLOCATED = 8192  # tokens. genai allocates a shared buffer whole, for max_length
_UNSTATED_CONTEXT = 2**20  # genai needs a number, and allocates nothing for it
_PLACEHOLDER_LENGTH = 20  # transformers' default max_length, which older configs spell out
_MOST_BEAMS = 32

_CARRIED = {  # with transformers' defaults, of which genai's top_p and early_stopping differ
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "num_beams": 1,
    "num_return_sequences": 1,
    "length_penalty": 1.0,
    "early_stopping": False,
}
_LACKED = {  # what changes the tokens in transformers, with a value at which it does not
    **dict.fromkeys(("min_new_tokens", "min_p", "epsilon_cutoff", "eta_cutoff", "penalty_alpha"), 0),
    **dict.fromkeys(("diversity_penalty", "encoder_no_repeat_ngram_size", "renormalize_logits", "token_healing"), 0),
    **dict.fromkeys(("typical_p", "encoder_repetition_penalty", "guidance_scale", "num_beam_groups"), 1),
    **dict.fromkeys(("max_new_tokens", "max_time", "stop_strings", "top_h", "exponential_decay_length_penalty")),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "constraints")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "force_words_ids", "watermarking_config")),
    "dola_layers": None,
    "remove_invalid_values": False,
}


def _strategy(chosen: Settings, spec: DecoderSpec, notes: list[str]) -> Settings:
    search = {name: default if chosen.get(name) is None else chosen[name] for name, default in _CARRIED.items()}
    top_k = chosen.get("top_k", search["top_k"])  # in transformers 4, None turns it off
    # genai refuses a top_k beyond the vocabulary, and without one its top_p keeps too many tokens
    search["top_k"] = min(top_k or spec.vocab_size, spec.vocab_size)
    if search["top_p"] == 0:  # transformers then keeps the best token, and genai all
        search["top_k"] = 1

    left_out = [name for name, idle in _LACKED.items() if chosen.get(name) not in (None, idle, [])]

    def leave_out(name: str) -> None:
        left_out.append(name)
        search[name] = _CARRIED[name]

    if search["num_beams"] > 1:
        if search["do_sample"] or search["num_beams"] > _MOST_BEAMS or not reorders_beams(spec):
            leave_out("num_beams")
    if search["num_return_sequences"] > search["num_beams"]:
        leave_out("num_return_sequences")
    if not isinstance(search["early_stopping"], bool):
        leave_out("early_stopping")
    if left_out:
        listed = ", ".join(f"{name}={chosen[name]!r}" for name in left_out)
        notes.append(f"onnxruntime-genai can't follow these generation settings, and runs without them: {listed}.")
    if search["num_beams"] > 1:
        notes.append(
            "onnxruntime-genai may choose another beam than transformers: its length_penalty counts the prompt, "
            "and its other penalties come before the softmax."
        )
    return search


def _lengths(chosen: Settings, spec: DecoderSpec, beams: int, notes: list[str]) -> tuple[int, int]:
    """The most tokens that a program may ask for, and how many it gets if it does not ask."""
    context = min(filter(None, [spec.context_length or _UNSTATED_CONTEXT, spec.limit]))
    if spec.refill_at and spec.refill_at < context:
        context = spec.refill_at
        notes.append(f"onnxruntime-genai would keep its cache past the RoPE switch, so its context ends at {context}.")
    stated = chosen.get("max_length")
    if chosen.get("max_new_tokens") or stated == _PLACEHOLDER_LENGTH:
        stated = None
    length = min(context, stated or _MOST_ALLOCATED)
    if beams > 1 and length > _MOST_ALLOCATED:
        length = _MOST_ALLOCATED
        notes.append(f"onnxruntime-genai allocates max_length squared for each beam, so max_length is {length}.")
    return context, length


def describe_search(chosen: Settings, manifest: Manifest, notes: list[str]) -> tuple[Settings, int]:
    """The config's `search` and its `context_length`, from the generation settings that the model sets."""
    search = _strategy(chosen, manifest.spec, notes)
    context, length = _lengths(chosen, manifest.spec, search["num_beams"], notes)
    shares_buffer = manifest.graph.shares_buffer and length <= _MOST_ALLOCATED
    return search | {"max_length": length, "past_present_share_buffer": shares_buffer}, context
