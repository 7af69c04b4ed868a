"""Tiny random models of any transformers decoder type: general shrinking plus short overrides."""

import csv
import inspect
import shutil
import tomllib
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

HERE = Path(__file__).parent
LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_blocks")
SPECIAL_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


class Unbuilt(Exception):
    """A type of which there is no tiny model. The message says why."""


def _table(name: str) -> dict[str, Any]:
    return tomllib.loads((HERE / name).read_text(encoding="utf-8"))


def types() -> dict[str, dict[str, str]]:
    """The rows of types.tsv, by model type."""
    with (HERE / "types.tsv").open(encoding="utf-8") as file:
        return {row["type"]: row for row in csv.DictReader(file, delimiter="\t")}


def _few_layers(defaults: dict[str, Any]) -> dict[str, Any]:
    """One layer of each kind, and the last kind repeated so that a trace can be reused."""
    counts = [name for name in LAYER_COUNTS if isinstance(defaults.get(name), int)]
    if not counts:
        return {}
    depth = defaults[counts[0]]
    per_layer = {
        name: value
        for name, value in defaults.items()
        if isinstance(value, list) and len(value) == depth and len(set(map(str, value))) < max(depth, 5)
    }
    kinds = [str([value[layer] for value in per_layer.values()]) for layer in range(depth)]
    keep = sorted({kinds.index(kind) for kind in kinds})
    keep += keep[-1:] * max(1, 3 - len(keep))
    return dict.fromkeys(counts, len(keep)) | {name: [value[i] for i in keep] for name, value in per_layer.items()}


def tiny_config(model_type: str, **settings: Any) -> Any:
    """A config of `model_type` that builds in milliseconds. `settings` override everything else."""
    default = transformers.AutoConfig.for_model(model_type)
    accepted = inspect.signature(type(default).__init__).parameters
    defaults = {name: value for name, value in default.to_dict().items() if name in accepted}
    fields = _few_layers(defaults)
    for size, names in _table("shrink.toml")["values"].items():
        fields |= {name: int(size) for name in names if isinstance(defaults.get(name), int) and defaults[name]}
    fields |= {name: token for name, token in SPECIAL_TOKENS.items() if name in defaults}
    if "kv_lora_rank" in defaults:  # latent attention has no grouped heads
        fields["num_key_value_heads"] = fields["num_attention_heads"]
    overrides = _table("overrides.toml").get(model_type, {})
    fields |= {name: None if value == "none" else value for name, value in overrides.items()}
    return type(default)(**fields | settings)


def randomize(model: torch.nn.Module, seed: int = 0) -> None:
    """Weights large enough for attention to be sharp, and norms that are not the identity."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point():
                noise = 0.2 * torch.randn(parameter.shape, generator=generator)
                parameter.copy_(noise if parameter.ndim > 1 or not parameter.any() else parameter * (1 + noise))


def tiny_model(model_type: str, seed: int = 0, **settings: Any) -> Any:
    """A seeded tiny causal language model in eval mode, with eager attention."""
    torch.manual_seed(seed)
    config = tiny_config(model_type, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    randomize(model, seed)
    for name, table in model.named_buffers():
        if name.endswith("tid2eid"):  # each token's experts, which a checkpoint would bring
            table.copy_(torch.rand(len(table), config.num_local_experts).topk(table.shape[1]).indices)
    return model.float().eval()


def save_custom_decoder(folder: Path) -> Path:
    """The custom-code decoder, with seeded weights, as a checkpoint that needs --trust-remote-code."""
    shutil.copytree(HERE / "custom_decoder", folder, ignore=shutil.ignore_patterns("__pycache__"))
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
    model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=True)
    randomize(model)
    save_file(model.state_dict(), folder / "model.safetensors", metadata={"format": "pt"})
    return folder
