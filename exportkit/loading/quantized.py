"""Refuse a model whose stored numbers are codes for its weights, where `schemes` has not read them.

transformers casts whatever it finds under a weight's name to fp32, and drops a scale that no module asks for. The
reference would then be as wrong as the graph. fp8 with no scale is only a narrow float, and a cast reads it rightly.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from exportkit.compat.torch import own_tensors
from exportkit.errors import InputError
from exportkit.loading.stored import Header, leaf
from exportkit.loading.unused import OLD_BUFFERS

SETTINGS = ("quantization_config", "compression_config")
WAY_OUT = "Export the unquantized checkpoint, with --quantize int8 or int4."
_FROM_FILES = "exportkit reads codes only from a checkpoint's files. Pass its folder or Hub id, not the loaded model."
_SCALE = re.compile(r"scal(e|ing)|absmax|zero_point|^SCB$")


def _live_refusal(name: str, evidence: str) -> InputError:
    return InputError(f"{name} is already quantized, {evidence}. {_FROM_FILES}")


def settings_within(config: Mapping[str, object]) -> Iterator[dict[str, Any]]:
    """`config` is plain data. Its sub-configs count too."""
    for key, value in config.items():
        if key in SETTINGS and value:
            yield value if isinstance(value, dict) else getattr(value, "__dict__", {})
        elif isinstance(value, dict):
            yield from settings_within(value)


def method_of(settings: Mapping[str, object]) -> str:
    is_bitsandbytes = "load_in_4bit" in settings or "load_in_8bit" in settings
    method = settings.get("quant_method", "bitsandbytes" if is_bitsandbytes else "an unnamed method")
    return str(getattr(method, "value", method)).lower()


def refuse_quantized_config(name: str, config: Mapping[str, object]) -> None:
    """For a live model."""
    for settings in settings_within(config):
        raise _live_refusal(name, f"with {method_of(settings)}")


def find_codes(stored: Mapping[str, Header], model: torch.nn.Module) -> str | None:
    """Words for a stored tensor that loading into `model` would misread. Custom code may decode its own."""
    tensors = model.state_dict()
    floats = {leaf(key) for key, tensor in tensors.items() if tensor.is_floating_point()}
    integers = {leaf(key) for key, tensor in tensors.items() if not tensor.is_floating_point()}
    scales = [key for key in stored if _SCALE.search(leaf(key)) and leaf(key) not in floats | integers]
    for key, header in stored.items():
        if len(header.shape) < 2 or OLD_BUFFERS.search(key):
            continue
        is_weight = leaf(key) in floats or "weight" in leaf(key) or bool(scales)
        if header.is_integer and is_weight and leaf(key) not in integers:
            return f"with {key} stored as {header.dtype}"
        if header.is_narrow_float and scales:
            return f"with {key} stored as {header.dtype} and scales such as {scales[0]}"
    return None


def refuse_quantized_weights(name: str, stored: Mapping[str, Header], model: torch.nn.Module) -> None:
    if evidence := find_codes(stored, model):
        raise InputError(f"{name} is already quantized, {evidence}, which exportkit can't read. {WAY_OUT}")


def refuse_quantized_modules(name: str, model: torch.nn.Module) -> None:
    """For a live model. Its own classes may decode their weights in `forward`; torch's and transformers' never do."""
    for path, module in model.named_modules():
        origin, weight = type(module).forward.__module__, getattr(module, "weight", None)
        if origin.startswith("torch.ao.nn.quantized."):
            raise InputError(f"{name} is already quantized, with torch.ao in {path}. Pass the model from before that.")
        if not (origin.startswith(("torch.", "transformers.")) and isinstance(weight, torch.Tensor)):
            continue
        has_scale = any(map(_SCALE.search, [*vars(module), *own_tensors(module)]))
        if not weight.is_floating_point() or (weight.element_size() == 1 and has_scale):
            raise _live_refusal(name, f"with {path}.weight stored as {weight.dtype}")
