"""Read a quantized checkpoint as the plain one that it stands for.

Each scheme turns the stored codes and scales of a matrix into one stored tensor, which dequantizes the part that is
read. The model is built without its quantization settings, so no library of theirs is needed.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch

from exportkit.loading.checkpoint import Checkpoint
from exportkit.loading.schemes.awq import Awq
from exportkit.loading.schemes.bitsandbytes import BitsAndBytes
from exportkit.loading.schemes.compressed import CompressedTensors
from exportkit.loading.schemes.fp8 import Fp8
from exportkit.loading.schemes.gptq import Gptq
from exportkit.loading.schemes.mxfp4 import Mxfp4
from exportkit.loading.schemes.scheme import Scheme
from exportkit.loading.schemes.settings import Settings, settings_beside, settings_in_config
from exportkit.loading.schemes.tensors import Tensors
from exportkit.loading.stored import StoredTensor

SCHEMES: dict[str, type[Scheme]] = {
    "awq": Awq,
    "bitsandbytes": BitsAndBytes,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "gptq": Gptq,
    "mxfp4": Mxfp4,
}


def _scheme(settings: Settings) -> Scheme:
    if settings.method not in SCHEMES:
        raise settings.refusal(known=list(SCHEMES))
    return SCHEMES[settings.method](settings)


def declared_scheme(checkpoint: Checkpoint) -> Scheme | None:
    """The one that config.json names. It is refused, if it must be, before any weight is downloaded."""
    settings = settings_in_config(checkpoint)
    return _scheme(settings) if settings else None


def dequantized(
    checkpoint: Checkpoint, stored: Mapping[str, StoredTensor], outline: torch.nn.Module
) -> tuple[dict[str, StoredTensor], list[str]]:
    """The plain checkpoint's tensors, and notes for the summary. Without notes, nothing was quantized."""
    scheme = declared_scheme(checkpoint)
    if scheme is None and any(key.endswith(".qweight") for key in stored):
        settings = settings_beside(checkpoint)
        scheme = _scheme(settings) if settings else None
    if scheme is None:
        return dict(stored), []
    tensors = Tensors(checkpoint.name, scheme.name, stored, outline)
    scheme.read(tensors)
    tensors.refuse_unread(scheme.companions)
    if scheme.has_codes and not tensors.matrices:
        raise tensors.damaged("it holds no codes", "If its weights are plain, remove its quantization_config.")
    return tensors.unread | tensors.matrices, scheme.notes()
