"""GPTQ, as AutoGPTQ, optimum and GPTQModel save it.

`qweight` is [inputs * bits / 32, outputs], `qzeros` [groups, outputs * bits / 32] and `scales` [groups, outputs].
`g_idx` gives each input's group. The first format stores each zero point less one, and gptq_v2 stores it as it is.
"""

from __future__ import annotations

import torch

from exportkit.loading.schemes import tables
from exportkit.loading.schemes.gptq_family import GptqFamily
from exportkit.loading.schemes.integers import INDICES, regrouped
from exportkit.loading.schemes.matrices import Integers
from exportkit.loading.schemes.settings import FORMATS, Settings
from exportkit.loading.schemes.tensors import FLOATS, Tensors
from exportkit.loading.stored import FP32, StoredTensor


class Gptq(GptqFamily):
    name = "GPTQ"

    def check(self, settings: Settings) -> None:
        super().check(settings)
        settings.choice("bits", (2, 3, 4, 8))
        settings.size("group_size", 128)
        _is_first_format(settings)

    def read(self, tensors: Tensors) -> None:
        wrapped = [path for path in tensors.stems(".qweight") if self._read(path, tensors)]
        if wrapped:
            self.doubts.append(
                f"{len(wrapped)} of the GPTQ matrices, such as {wrapped[0]}, have zero points of 0, which AutoGPTQ "
                "saves wrongly. They were read as GPTQModel reads them, and other runtimes differ there."
            )

    def _read(self, path: str, tensors: Tensors) -> bool:
        """Returns whether libraries disagree on its zero points."""
        settings = self.settings_of(path)
        bits, size = settings.values["bits"], settings.size("group_size", 128)
        words = tensors.take(f"{path}.qweight", ["I32"], (None, None))
        outputs, inputs, groups = words.shape[1], words.shape[0] * 32 // bits, None
        if f"{path}.g_idx" in tensors.unread or (settings.values.get("desc_act") and size):
            groups = tensors.take(f"{path}.g_idx", INDICES, (inputs,))
        block = min(size or inputs, inputs)
        blocks = tables.count(inputs, block)
        scales = tensors.take(f"{path}.scales", FLOATS, (blocks, outputs))
        zeros = tensors.take(f"{path}.qzeros", ["I32"], (blocks, tables.count(outputs * bits, 32)))
        matrix = Integers(
            (outputs, inputs),
            FP32,
            f"{path}.weight",
            tables.unpacked(tables.transposed(tables.stored(words)), bits),
            tables.transposed(tables.stored(scales)),
            block,
            tables.transposed(_zero_points(zeros, bits, _is_first_format(settings))),
            scheme=self.name,
            bits=bits,
        )
        tensors.put_linear(path, regrouped(matrix, groups, tensors) if groups else matrix)
        _drop_idle_bias(path, tensors)
        if settings.values.get("sym", True):
            _refuse_other_format(matrix, tensors)
            return False
        is_doubtful = _is_first_format(settings) and "gptqmodel" not in str(settings.values.get("meta")).lower()
        return is_doubtful and bool((tables.split(zeros.part(()), bits) == 2**bits - 1).any())


def _is_first_format(settings: Settings) -> bool:
    formats = {settings.choice(name, ("gptq", "gptq_v2")) for name in FORMATS if settings.values.get(name)}
    if len(formats) > 1:
        raise settings.refusal("a format and a checkpoint_format that differ")
    return "gptq_v2" not in formats


def _zero_points(zeros: StoredTensor, bits: int, is_first_format: bool) -> tables.Table:
    """GPTQModel subtracts the ones from a whole word, so a field borrows from the next. With 3 bits, none does."""
    words = tables.stored(zeros)
    if not is_first_format:
        return tables.unpacked(words, bits)
    if bits == 3:
        return tables.mapped(tables.unpacked(words, bits), lambda fields: (fields + 1) % 8)
    ones = sum(1 << shift for shift in range(0, 32, bits))
    return tables.unpacked(tables.mapped(words, lambda each: (each.long() + ones).to(torch.int32)), bits)


def _refuse_other_format(matrix: Integers, tensors: Tensors) -> None:
    """Symmetric zero points lie in the middle. If all are one off, the settings name the wrong format."""
    assert matrix.zeros
    found = matrix.zeros(slice(0, matrix.shape[0]), slice(0, 1)).unique().tolist()
    if len(found) == 1 and abs(found[0] - 2 ** (matrix.bits - 1)) == 1:
        raise tensors.damaged(
            f"the zero points of {matrix.key} are all {found[0]}, though it is symmetric",
            "Correct its checkpoint_format, which is gptq or gptq_v2.",
        )


def _drop_idle_bias(path: str, tensors: Tensors) -> None:
    """AutoGPTQ once saved a bias of zeros for each layer that has none."""
    bias = tensors.unread.get(f"{path}.bias")
    if bias and getattr(tensors.module(path), "bias", None) is None and not bias.part(()).any():
        del tensors.unread[bias.key]
