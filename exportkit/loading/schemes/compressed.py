"""compressed-tensors, as llm-compressor saves it.

`weight` holds int8 or FP8 numbers. Or `weight_packed` holds each row's codes end to end: integers, raised to be
unsigned, in int32 words, or 4-bit floats in bytes. Packed zero points run down the outputs instead. `weight_scale` has
a value for each block, and NVFP4 divides it by `weight_global_scale`.
"""

from __future__ import annotations

import torch

from exportkit.loading.schemes import tables
from exportkit.loading.schemes.compressed_groups import Groups, Weights
from exportkit.loading.schemes.integers import INDICES, regrouped
from exportkit.loading.schemes.matrices import Integers, Scaled
from exportkit.loading.schemes.scheme import Scheme
from exportkit.loading.schemes.settings import Settings
from exportkit.loading.schemes.tensors import FLOATS, FP8, Tensors
from exportkit.loading.stored import FP32, StoredTensor

_READ = ("config_groups", "format", "ignore", "kv_cache_scheme", "sparsity_config")
_HARMLESS = ("quantization_status", "global_compression_ratio", "version", "run_compressed", "dequantize")


class CompressedTensors(Scheme):
    name = "compressed-tensors"
    companions = r"_(packed|zero_point|g_idx|global_scale)$|weight_(scale|shape)$"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings.refuse_any(*settings.unknown((*_READ, *_HARMLESS)))
        sparsity = settings.within(settings.values.get("sparsity_config") or {}, "sparsity_config")
        if sparsity.values.get("format", "dense") != "dense":  # dense weights hold their zeros as any others
            raise settings.refusal(f"the sparsity format {sparsity.values['format']}")
        self._groups = Groups(settings)
        self.has_codes = bool(self._groups.kinds)
        if self._groups.rounds_activations:
            self.unrounded.add("activations")
        if settings.values.get("kv_cache_scheme"):
            self.unrounded.add("KV cache")

    def read(self, tensors: Tensors) -> None:
        for path in dict.fromkeys(tensors.stems(".weight_packed") + tensors.stems(".weight_scale")):
            weights = self._groups.weights_of(path, tensors.module(path))
            if weights is None:
                raise tensors.damaged(f"{path} has codes or scales, and is in no config group for weights")
            if (plain := tensors.unread.get(f"{path}.weight")) and plain.dtype in FLOATS:
                raise self.settings.refusal(f"scales that were never applied to {plain.key}")
            tensors.put((_floats if weights.is_float else _integers)(f"{path}.weight", weights, tensors))
        self.unrounded |= tensors.drop_run_time_scales()


def _block(shape: tuple[int, ...], weights: Weights) -> tuple[int, int]:
    return weights.height or shape[0], min(weights.width or shape[1], shape[1])


def _grids(shape: tuple[int, ...], weights: Weights) -> list[tuple[int, ...]]:
    """The shapes that scales and zero points may have."""
    rows, columns = map(tables.count, shape, _block(shape, weights))
    return [(rows, columns), *([(rows,)] if columns == 1 else []), *([()] if rows == columns == 1 else [])]


def _drop_idle_zeros(key: str, tensors: Tensors) -> None:
    """Early versions saved zero points for symmetric weights too."""
    zeros = tensors.unread.pop(f"{key}_zero_point", None)
    if zeros and zeros.part(()).float().any():
        raise tensors.damaged(f"{zeros.key} is not 0, though its weights are symmetric")


def _floats(key: str, weights: Weights, tensors: Tensors) -> Scaled:
    if weights.bits == 4:
        codes = tensors.take(f"{key}_packed", ["U8"], (None, None))
        shape, numbers = (codes.shape[0], 2 * codes.shape[1]), tables.fp4(tables.stored(codes))
    else:
        codes = tensors.take(key, FP8, (None, None))
        shape, numbers = (codes.shape[0], codes.shape[1]), tables.stored(codes)
    height, width = _block(shape, weights)
    dtypes = (*FLOATS, "F8_E4M3") if weights.has_global_scale else (*FLOATS, "U8", "F8_E8M0")
    scales = tables.shared(tensors.take(f"{key}_scale", dtypes, *_grids(shape, weights)), height)
    if weights.has_global_scale:
        divisor = tensors.take(f"{key}_global_scale", FLOATS, (1,), ()).load()
        scales = tables.mapped(scales, lambda each: each / divisor)
    _drop_idle_zeros(key, tensors)
    return Scaled(shape, FP32, key, numbers, scales, width)


def _unsigned(signed: tables.Table, key: str, bits: int, tensors: Tensors) -> tables.Table:
    def raised(values: torch.Tensor) -> torch.Tensor:
        values = values.to(torch.int16) + 2 ** (bits - 1)
        if values.min() < 0 or values.max() >= 2**bits:
            raise tensors.damaged(f"{key} holds numbers that need more than {bits} bits")
        return values.to(torch.uint8)

    return tables.mapped(signed, raised)


def _codes(key: str, bits: int, tensors: Tensors) -> tuple[tuple[int, ...], tables.Table]:
    if f"{key}_packed" not in tensors.unread:
        codes = tensors.take(key, ["I8"], (None, None))
        return codes.shape, _unsigned(tables.stored(codes), key, bits, tensors)
    outputs, inputs = tensors.take(f"{key}_shape", INDICES, (2,)).part(()).tolist()
    words = tensors.take(f"{key}_packed", ["I32"], (outputs, tables.count(inputs * bits, 32)))
    return (outputs, inputs), tables.unpacked(tables.stored(words), bits)


def _zeros(key: str, shape: tuple[int, ...], weights: Weights, tensors: Tensors) -> tables.Table:
    if weights.is_symmetric:
        _drop_idle_zeros(key, tensors)
        return tables.constant(2 ** (weights.bits - 1))
    key, grids = f"{key}_zero_point", _grids(shape, weights)
    if key in tensors.unread and tensors.unread[key].dtype == "I32" and weights.height == 1:
        words = tensors.take(key, ["I32"], (tables.count(shape[0] * weights.bits, 32), grids[0][1]))
        return tables.transposed(tables.unpacked(tables.transposed(tables.stored(words)), weights.bits))
    zeros = tables.shared(tensors.take(key, ["I8"], *grids), _block(shape, weights)[0])
    return _unsigned(zeros, key, weights.bits, tensors)


def _groups(key: str, inputs: int, weights: Weights, tensors: Tensors) -> StoredTensor | None:
    if not (weights.has_order or f"{key}_g_idx" in tensors.unread):
        return None
    groups = tensors.take(f"{key}_g_idx", INDICES, (inputs,))
    return None if (groups.part(()) == -1).all() else groups  # as it is before calibration sets it


def _integers(key: str, weights: Weights, tensors: Tensors) -> Scaled:
    shape, codes = _codes(key, weights.bits, tensors)
    height, width = _block(shape, weights)
    scales = tables.shared(tensors.take(f"{key}_scale", FLOATS, *_grids(shape, weights)), height)
    zeros = _zeros(key, shape, weights, tensors)
    matrix = Integers(shape, FP32, key, codes, scales, width, zeros, scheme=CompressedTensors.name, bits=weights.bits)
    groups = _groups(key, shape[1], weights, tensors)
    return regrouped(matrix, groups, tensors) if groups else matrix
