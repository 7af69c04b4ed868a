"""The files beside the graph, which transformers and the other runtimes read."""

from __future__ import annotations

import json
import shutil
from pathlib import Path

from exportkit.compat.transformers import PRIVATE_SETTINGS
from exportkit.contract.manifest import Manifest
from exportkit.contract.options import GraphOptions
from exportkit.contract.signature import DECODER, LOGITS
from exportkit.loading.source import Source
from exportkit.loading.tokenizer import has_tokenizer, load_tokenizer
from exportkit.system.files import plain_bytes, plain_json, read_json

_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "tokenizer.model", "chat_template.jinja"),
)
_UNLIMITED_CONTEXT = 4096  # for a config that names no length: genai needs one, and allocates it


def _public(data: object) -> object:
    if isinstance(data, dict):
        return {key: _public(value) for key, value in data.items() if key not in PRIVATE_SETTINGS}
    return data


def write_json(path: Path, data: dict[str, object]) -> None:
    path.write_bytes(json.dumps(_public(data), indent=2, ensure_ascii=False).encode() + b"\n")


def write_tokenizer(source: Source, folder: Path) -> None:
    origin, settings = source.tokenizer_folder, folder / "tokenizer_config.json"
    if origin is None or not has_tokenizer(origin):
        return
    known = read_json(origin / settings.name) if (origin / settings.name).is_file() else {}
    if (origin / "tokenizer.json").is_file() and "tokenizer_class" in known and "auto_map" not in known:
        for name in _TOKENIZER_FILES:
            if (origin / name).is_file():
                if name.endswith(".json"):
                    read_json(origin / name)
                    (folder / name).write_bytes(plain_bytes(origin / name))
                else:
                    shutil.copyfile(origin / name, folder / name)
    else:
        with plain_json(origin) as plain:  # saving copies from the files that were loaded
            if (tokenizer := load_tokenizer(plain, source.trust_remote_code)) is not None:
                tokenizer.save_pretrained(folder)
    data = read_json(settings)
    if (folder / "chat_template.jinja").is_file():  # transformers.js reads the template only from here
        data["chat_template"] = (folder / "chat_template.jinja").read_text(encoding="utf-8")
    write_json(settings, data)


def write_configs(source: Source, options: GraphOptions, folder: Path) -> None:
    config = json.loads(source.config.get_text_config().to_json_string(use_diff=False))
    config.pop("auto_map", None)  # the graph replaces the model's code
    if options.format == "onnx":
        config["transformers.js_config"] = {"use_external_data_format": True, "dtype": "fp32"}
    write_json(folder / "config.json", config)
    write_json(folder / "generation_config.json", json.loads(source.generation_config.to_json_string()))


def write_genai_config(source: Source, manifest: Manifest, folder: Path) -> None:
    """Only for graphs that onnxruntime-genai can feed: token ids in, and keys and values of one shape."""
    options, spec = manifest.options, manifest.spec
    shapes = {slot.shape for slot in spec.slots}
    if options.format != "onnx" or options.inputs_embeds or not spec.is_plain or len(shapes) != 1:
        return
    config, generation = source.config.get_text_config(), source.generation_config
    ((kv_heads, _, head_size),) = shapes
    # genai neither recomputes the cache at a RoPE switch nor stops at a table's end, so its context ends there
    context = min(
        filter(
            None, [getattr(config, "max_position_embeddings", None) or _UNLIMITED_CONTEXT, spec.limit, spec.refill_at]
        )
    )
    tokens = {name: getattr(generation, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    tokens = {name: getattr(config, name, None) if token is None else token for name, token in tokens.items()}
    if tokens["pad_token_id"] is None:
        stops = tokens["eos_token_id"]
        tokens["pad_token_id"] = next(iter(stops), None) if isinstance(stops, list) else stops
    sampling = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty")
    decoder: dict[str, object] = {
        "filename": DECODER.file("onnx"),
        "session_options": {"provider_options": []},
        "hidden_size": spec.embedding_size,
        "head_size": head_size,
        "num_attention_heads": getattr(config, "num_attention_heads", kv_heads),
        "num_key_value_heads": kv_heads,
        "num_hidden_layers": len(spec.slots) // 2,
        "inputs": {port.name: port.name for port in manifest.components[DECODER].inputs if not port.slot},
        "outputs": {LOGITS: LOGITS},
    }
    model = {"type": "decoder", "vocab_size": spec.vocab_size, "context_length": context, "decoder": decoder}
    search = {name: value for name in sampling if (value := getattr(generation, name, None)) is not None}
    search |= {"max_length": context, "past_present_share_buffer": manifest.graph.shares_buffer}
    model |= {name: token for name, token in tokens.items() if token is not None}
    write_json(folder / "genai_config.json", {"model": model, "search": search})
