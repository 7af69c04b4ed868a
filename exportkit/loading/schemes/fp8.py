"""FP8, as DeepSeek, transformers and AutoFP8 save it.

A value is its 8-bit float times a scale, whether that is called `weight_scale_inv` or `weight_scale`. A scale serves a
block of `weight_block_size`, a row, or the whole matrix. Stacked experts have their scales stacked too.
"""

from __future__ import annotations

from exportkit.loading.arranged import stacked, unstacked
from exportkit.loading.schemes import tables
from exportkit.loading.schemes.matrices import Scaled
from exportkit.loading.schemes.scheme import Scheme
from exportkit.loading.schemes.settings import Settings
from exportkit.loading.schemes.tensors import FLOATS, FP8, Tensors
from exportkit.loading.stored import FP32, StoredTensor

_READ = ("activation_scheme", "weight_block_size", "fmt", "scale_fmt", "expert_dtype", "kv_cache_scheme")
_HARMLESS = ("dequantize", "ignored_layers", "modules_to_convert", "modules_to_not_convert")
_HARMLESS_FLAGS = ("act_per_tensor", "weight_per_tensor")


class Fp8(Scheme):
    name = "FP8"
    companions = r"(_scale_inv|weight_scale(_2)?|weight_zero_point)$"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings.refuse_any(*settings.unknown((*_READ, *_HARMLESS, *_HARMLESS_FLAGS)))
        settings.choice("fmt", ("e4m3", "e5m2"), "e4m3")
        settings.choice("expert_dtype", ["fp8"], "fp8")
        settings.choice("activation_scheme", ("dynamic", "static"), "dynamic")
        is_power = settings.choice("scale_fmt", ("float", "ue8m0"), "float") == "ue8m0"
        self._scale_types = (*FLOATS, "F8_E8M0", *(["U8"] if is_power else []))
        self._block = settings.block("weight_block_size") if settings.values.get("weight_block_size") else None
        if "weight_block_size" not in settings.values:
            self._block = (128, 128)
        self.unrounded |= {"activations", *(["KV cache"] if settings.values.get("kv_cache_scheme") else [])}

    def read(self, tensors: Tensors) -> None:
        for key in [key for key, tensor in tensors.unread.items() if tensor.dtype in FP8]:
            names = [f"{key}_scale_inv", f"{key}_scale", key.removesuffix("weight") + "scale"]
            scales_key = next((name for name in names if name in tensors.unread), names[0])
            codes = tensors.take(key, FP8, (None, None), (None, None, None))
            *experts, outputs, inputs = codes.shape
            blocks = self._blocks(outputs, inputs)
            scales = tensors.take(scales_key, self._scale_types, *((*experts, *grid) for grid in blocks))
            block = blocks[scales.shape[len(experts) :]]
            if experts:
                pairs = zip(unstacked(codes), unstacked(scales), strict=True)
                tensors.put(stacked([_matrix(*pair, block) for pair in pairs], 0))
            else:
                tensors.put(_matrix(codes, scales, block))
        self.unrounded |= tensors.drop_run_time_scales()

    def _blocks(self, outputs: int, inputs: int) -> dict[tuple[int, ...], tuple[int, int]]:
        """What one scale serves, for each shape that the scales may have."""
        height, width = self._block or (1, inputs)
        grid = (tables.count(outputs, height), tables.count(inputs, width))
        return {grid: (height, width)} | dict.fromkeys([(), (1,), (1, 1)], (outputs, inputs))


def _matrix(codes: StoredTensor, scales: StoredTensor, block: tuple[int, int]) -> Scaled:
    return Scaled(codes.shape, FP32, codes.key, tables.stored(codes), tables.shared(scales, block[0]), block[1])
