"""Put a graph's rounded weights into an eager model, so that any difference left between the two is one of logic.

A weight that the model has left in its file stays out of memory: its rounded values are read from the graph's files.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from exportkit.loading import arranged
from exportkit.loading.lazy import LazyWeight
from exportkit.loading.stored import FP32, Index, StoredTensor
from exportkit.parity.weights.readback import Placement, use_by
from exportkit.parity.weights.stored import StoredMatrix, Use

Tensor = torch.Tensor


@dataclass(frozen=True, eq=False)
class _Held(StoredTensor):
    tensor: Tensor

    def part(self, index: Index) -> Tensor:
        return self.tensor[index]


@dataclass(frozen=True, eq=False)
class _Decoded(StoredTensor):
    """The rows of a graph's matrix from `start` on."""

    matrix: StoredMatrix
    start: int

    def part(self, index: Index) -> Tensor:
        rows, width = range(self.start, self.start + self.shape[0])[index[0] if index else slice(None)], self.shape[1]
        values = self.matrix.load(slice(rows.start, rows.stop)).values(slice(None), width)
        return values[(slice(None), *index[1:])]


def _with_rows(matrix: StoredTensor, placements: Sequence[Placement]) -> StoredTensor:
    """Where two placements overlap, the one that starts first counts."""
    parts, done, (height, width) = list[StoredTensor](), 0, matrix.shape
    for each in sorted(placements, key=lambda each: each.offset):
        if each.offset > done:
            parts.append(arranged.narrowed(matrix, 0, done, each.offset - done))
        skipped = max(done - each.offset, 0)
        if skipped < each.count:
            parts.append(_Decoded((each.count - skipped, width), FP32, matrix.key, each.matrix, each.start + skipped))
            done = each.offset + each.count
    if done < height:
        parts.append(arranged.narrowed(matrix, 0, done, height - done))
    return arranged.joined(parts, 0)


def _rounded(weight: StoredTensor, placements: Sequence[Placement]) -> StoredTensor:
    rows = arranged.reshaped(weight, (math.prod(weight.shape[:-1]), weight.shape[-1]))
    by_count: dict[int, dict[int, list[Placement]]] = defaultdict(lambda: defaultdict(list))
    for each in placements:
        index, count = each.expert or (0, 1)
        by_count[count][index].append(each)
    for count, by_expert in by_count.items():
        height, matrices = rows.shape[0] // count, []
        for index in range(count):
            matrix = arranged.narrowed(rows, 0, index * height, height)
            matrix = _with_rows(matrix, [each for each in by_expert[index] if not each.transposed])
            turned = [each for each in by_expert[index] if each.transposed]
            matrices.append(arranged.transposed(_with_rows(arranged.transposed(matrix, 0, 1), turned), 0, 1))
        rows = arranged.joined(matrices, 0)
    return arranged.reshaped(rows, weight.shape)


def _replacement(original: Tensor, placements: Sequence[Placement]) -> Tensor:
    if isinstance(original, LazyWeight):
        return LazyWeight.of(_rounded(original.source, placements))
    held = _Held(tuple(original.shape), FP32, placements[0].parameter, original.detach())
    return _rounded(held, placements).load().contiguous()


def install(model: torch.nn.Module, placements: Sequence[Placement]) -> None:
    """Replace the parameters, without writing to tensors that the model may share with the caller's.

    A graph may round a tied weight for its product and not for its lookup, and the two uses are then untied.
    """
    names = {name: id(parameter) for name, parameter in model.named_parameters(remove_duplicate=False)}
    owners = defaultdict(list)
    for name, key in names.items():
        path, _, attribute = name.rpartition(".")
        owners[key].append((model.get_submodule(path), attribute))
    by_use: dict[tuple[int, Use], list[Placement]] = defaultdict(list)
    for each in placements:
        by_use[names[each.parameter], each.matrix.use].append(each)
    for (key, use), own in by_use.items():
        holders = [pair for pair in owners[key] if use_by(pair[0]) == use] or owners[key]
        rounded = torch.nn.Parameter(_replacement(getattr(*holders[0]), own), requires_grad=False)
        for module, attribute in holders:
            setattr(module, attribute, rounded)
