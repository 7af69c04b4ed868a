"""Refuse a model whose stored numbers are codes for its weights, and not the weights.

transformers casts whatever it finds under a weight's name to fp32, and drops a scale that no module asks for. The
reference would then be as wrong as the graph. fp8 with no scale is only a narrow float, and a cast reads it rightly.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

import torch

from exportkit.compat.torch import own_tensors
from exportkit.errors import InputError
from exportkit.loading.stored import Header
from exportkit.loading.unused import OLD_BUFFERS

_SETTINGS = ("quantization_config", "compression_config")
_SCALE = re.compile(r"scal(e|ing)|absmax|zero_point|^SCB$")


def _refusal(name: str, evidence: str) -> InputError:
    return InputError(
        f"{name} is already quantized, {evidence}, which exportkit can't read. "
        "Export the unquantized checkpoint, with --quantize int8 or int4."
    )


def refuse_quantized_config(name: str, config: Mapping[str, object]) -> None:
    """`config` is plain data. Its sub-configs count too."""
    for key, value in config.items():
        if key in _SETTINGS and value:
            settings = value if isinstance(value, dict) else getattr(value, "__dict__", {})
            method = settings.get("quant_method", "bitsandbytes" if "load_in_4bit" in settings else "an unnamed method")
            raise _refusal(name, f"with {getattr(method, 'value', method)}")
        if isinstance(value, dict):
            refuse_quantized_config(name, value)


def _leaf(key: str) -> str:
    return key.rpartition(".")[2]


def find_codes(stored: Mapping[str, Header], model: torch.nn.Module) -> str | None:
    """Words for a stored tensor that loading into `model` would misread. Custom code may decode its own."""
    tensors = model.state_dict()
    floats = {_leaf(key) for key, tensor in tensors.items() if tensor.is_floating_point()}
    integers = {_leaf(key) for key, tensor in tensors.items() if not tensor.is_floating_point()}
    scales = [key for key in stored if _SCALE.search(_leaf(key)) and _leaf(key) not in floats | integers]
    for key, header in stored.items():
        if len(header.shape) < 2 or OLD_BUFFERS.search(key):
            continue
        is_weight = _leaf(key) in floats or "weight" in _leaf(key) or bool(scales)
        if header.is_integer and is_weight and _leaf(key) not in integers:
            return f"with {key} stored as {header.dtype}"
        if header.is_narrow_float and scales:
            return f"with {key} stored as {header.dtype} and scales such as {scales[0]}"
    return None


def refuse_quantized_weights(name: str, stored: Mapping[str, Header], model: torch.nn.Module) -> None:
    if evidence := find_codes(stored, model):
        raise _refusal(name, evidence)


def refuse_quantized_modules(name: str, model: torch.nn.Module) -> None:
    """For a live model. Its own classes may decode their weights in `forward`; torch's and transformers' never do."""
    for path, module in model.named_modules():
        origin, weight = type(module).forward.__module__, getattr(module, "weight", None)
        if origin.startswith("torch.ao.nn.quantized."):
            raise _refusal(name, f"with torch.ao in {path}")
        if not (origin.startswith(("torch.", "transformers.")) and isinstance(weight, torch.Tensor)):
            continue
        has_scale = any(map(_SCALE.search, [*vars(module), *own_tensors(module)]))
        if not weight.is_floating_point() or (weight.element_size() == 1 and has_scale):
            raise _refusal(name, f"with {path}.weight stored as {weight.dtype}")
