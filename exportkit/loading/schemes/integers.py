"""Make a matrix of integer codes, whose columns may have been grouped out of order."""

from __future__ import annotations

import torch

from exportkit.loading.schemes.matrices import Integers, Scaled
from exportkit.loading.schemes.tables import count
from exportkit.loading.schemes.tensors import Tensors
from exportkit.loading.stored import StoredTensor

INDICES = ("I32", "I64")


def regrouped(matrix: Integers, groups: StoredTensor, tensors: Tensors) -> Scaled:
    """`groups` is act-order's g_idx. Blocks of unequal sizes can be read, but have no `Coding`."""
    values, columns = groups.part(()).long(), matrix.shape[1]
    if values.min() < 0 or values.max() >= count(columns, matrix.block):
        raise tensors.damaged(f"{groups.key} names a group that has no scales")
    in_order = torch.arange(columns) // matrix.block
    if torch.equal(values, in_order):
        return matrix
    fields = (matrix.shape, matrix.dtype, matrix.key, matrix.numbers, matrix.scales, matrix.block, matrix.zeros, groups)
    if torch.equal(values.sort().values, in_order):
        return Integers(*fields, scheme=matrix.scheme, bits=matrix.bits)
    return Scaled(*fields)
