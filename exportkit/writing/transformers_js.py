"""What transformers.js 4.3 needs of a config and of the states' names, and whether it can run a graph at all.

It takes each state's shape from the graph, but the states' names from the config's `model_type`. For a decoder, that
type decides nothing else. So a model that it does not know goes by the name of one that it does: `llama` has keys and
values in every layer, and `falcon_h1` has `past_conv.N` and `past_ssm.N` besides. A name that the graph lacks is
skipped. transformers still gets the model's own config, through `configuration_files`.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any

from exportkit.contract.manifest import TRANSFORMERS_CONFIG
from exportkit.contract.options import GraphOptions
from exportkit.contract.spec import DecoderSpec
from exportkit.contract.state import CONVOLUTION, Slot
from exportkit.writing import transformers_js_parts as parts

# The types for which it feeds keys and values to every layer, by the field in which it looks for their count.
_KNOWN_TYPES = {
    "n_layer": "bloom codegen gpt2 gpt_bigcode gptj jais",
    "n_layers": "mpt",
    "num_layers": "exaone gpt_neo",
    "num_hidden_layers": (
        "afmoe apertus arcee cohere cohere2 deepseek_v3 ernie4_5 falcon gemma gemma2 gemma3_text glm gpt_neox gpt_oss "
        "granite helium hrm_text hunyuan_v1_dense llama llama4_text ministral ministral3 mistral mistral4 mobilellm "
        "modernbert-decoder nanochat olmo olmo2 olmo3 opt phi phi3 qwen2 qwen2_moe qwen3 qwen3_moe smollm3 solar_open "
        "stablelm starcoder2 vaultgemma youtu"
    ),
}
_LAYER_FIELD = {model_type: field for field, types in _KNOWN_TYPES.items() for model_type in types.split()}
_MISLEADING = ("architectures", "layer_types", "layers_block_type", "multi_query", "is_encoder_decoder")


def _has_keys(slots: tuple[Slot, ...]) -> bool:
    return any(slot.role.is_attention for slot in slots)


def with_aliases(slots: tuple[Slot, ...]) -> tuple[Slot, ...]:
    """Under its names. A layer's further states of one kind are numbered on past the last layer."""
    if not _has_keys(slots):
        return slots
    layers, seen, named = max(slot.layer for slot in slots) + 1, Counter[tuple[str, int]](), []
    for slot in slots:
        kind = "conv" if slot.role is CONVOLUTION else "ssm"
        if not slot.role.is_attention:
            slot = replace(slot, alias=f"{kind}.{slot.layer + layers * seen[kind, slot.layer]}")
            seen[kind, slot.layer] += 1
        named.append(slot)
    return tuple(named)


def why_it_cannot_run(config: dict[str, Any], spec: DecoderSpec, options: GraphOptions) -> str | None:
    if options.has_parts:
        return parts.why_it_cannot_run(config, spec)
    if not options.generates:
        return None
    if options.inputs_embeds:
        return "it feeds token ids. Export without --inputs-embeds"
    if not _has_keys(spec.slots):
        return "it takes the cache's length from the keys, and this model has none. Use onnxruntime-web directly"
    if not all(slot.alias or slot.role.is_attention for slot in spec.slots):
        return "it has other names for this model's states. Export with --variant, which gives them those"
    return None


def stand_in(config: dict[str, Any], spec: DecoderSpec) -> dict[str, Any] | None:
    """A config under which it feeds these states, if the model's own is none."""
    if spec.encoder:
        changes = parts.changes(config, spec)
        kept = {key: value for key, value in config.items() if "model_type" not in changes or key != "architectures"}
        return kept | changes | {"configuration_files": [TRANSFORMERS_CONFIG]} if changes else None
    count = 1 + max(int(slot.alias.split(".")[1]) if slot.alias else slot.layer for slot in spec.slots)
    field = _LAYER_FIELD.get(config.get("model_type", ""))
    is_multimodal = str(config.get("architectures")).count("ForConditionalGeneration")  # it would look for other files
    if spec.is_plain and field and config.get(field, 0) >= count and not (config.get("multi_query") or is_multimodal):
        return None
    return {key: value for key, value in config.items() if key not in _MISLEADING} | {
        "model_type": "llama" if spec.is_plain else "falcon_h1",
        "num_hidden_layers": count,
        "configuration_files": [TRANSFORMERS_CONFIG],
    }
