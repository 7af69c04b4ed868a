"""The files beside the graph, which transformers and the other runtimes read."""

from __future__ import annotations

import json
from pathlib import Path

from exportkit.compat.transformers import PRIVATE_SETTINGS
from exportkit.contract.options import TEXT_GENERATION, GraphOptions
from exportkit.loading.source import Source


def _public(data: object) -> object:
    if isinstance(data, dict):
        return {key: _public(value) for key, value in data.items() if key not in PRIVATE_SETTINGS}
    return data


def write_json(path: Path, data: dict[str, object]) -> None:
    path.write_bytes(json.dumps(_public(data), indent=2, ensure_ascii=False).encode() + b"\n")


def write_configs(source: Source, options: GraphOptions, folder: Path) -> None:
    described = source.config.get_text_config() if options.task == TEXT_GENERATION else source.config
    config = json.loads(described.to_json_string(use_diff=False))
    if options.has_parts:  # `load` takes this class's way of generating
        config["architectures"] = [source.model_class.__name__]
    config.pop("auto_map", None)  # the graph replaces the model's code
    if options.format == "onnx":
        config["transformers.js_config"] = {"use_external_data_format": True, "dtype": "fp32"}
    write_json(folder / "config.json", config)
    if options.generates:
        write_json(folder / "generation_config.json", json.loads(source.generation_config.to_json_string()))
