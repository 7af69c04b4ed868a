"""Confirm that a graph's rounded weights are the model's, before eager is given them.

That makes the graph its own reference, unless each stored row is first confirmed to be a rounding of the row that it
replaces. At 8 bits, every value must have its nearest code. Below that, quantizers such as GPTQ pass each column's
error on to the later ones. Nothing is passed on to the first column, so it must still have its nearest codes, which
pins the scales and the zeros. What is passed on is made of errors of half a step, so the rest stays within a step of
the weight on average, where the rows of another weight lie several steps away.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch

from exportkit import progress
from exportkit.contract.manifest import QuantizedMatrix
from exportkit.errors import InputError
from exportkit.loading.lazy import loaded
from exportkit.loading.stored import row_chunks
from exportkit.parity.weights.stored import Fit, StoredMatrix, Use

Tensor = torch.Tensor
Likeness = Literal["rounded", "near", "unlike"]
# In steps. Plain rounding gives 0.29, and rows of another weight about 5. GPTQ gives up to 0.55 over a matrix of
# SmolLM2-135M or pythia-70m, and 1.4 in their worst row.
_MOST_DRIFT, _MOST_IN_A_ROW = 1.0, 3.0
_AT_ONCE = 2**20  # elements
_MOST_ERROR = 0.6  # of the weight's norm. Steps so coarse that anything lies within one confirm nothing


@dataclass(frozen=True)
class Placement:
    """A run of a stored matrix's rows, and the rows of a parameter that it stands for."""

    matrix: StoredMatrix
    start: int
    count: int
    parameter: str
    transposed: bool
    offset: int = 0  # in the parameter, or in the expert's matrix
    expert: tuple[int, int] | None = None  # as in `Rows`


def as_rows(parameter: Tensor, transposed: bool, expert: tuple[int, int] | None = None) -> Tensor:
    """A view as [outputs, inputs]. An expert's matrix is one of as many equal runs of the parameter's rows."""
    if expert:
        parameter = parameter.detach().flatten(0, -2).tensor_split(expert[1])[expert[0]]
    return parameter.detach().T if transposed else parameter.detach().flatten(0, -2)


def use_by(module: torch.nn.Module) -> Use:
    return "lookup" if isinstance(module, torch.nn.Embedding) else "product"


def close_rows(fit: Fit) -> Tensor:
    """Which rows may be the weight's. One that has drifted far must at least start right."""
    return fit.drift <= torch.where(fit.first_nearest, _MOST_IN_A_ROW, _MOST_DRIFT)


def likeness(fit: Fit, bits: int) -> Likeness:
    close = close_rows(fit).all() and fit.drift.mean() <= _MOST_DRIFT
    if not (close and fit.error.sum() <= _MOST_ERROR**2 * fit.energy.sum()):
        return "unlike"
    return "rounded" if (fit.nearest if bits == 8 else fit.first_nearest).all() else "near"


def as_listed(
    model: torch.nn.Module, matrices: Sequence[StoredMatrix], listed: dict[str, QuantizedMatrix]
) -> list[Placement]:
    """Where the manifest says that each matrix belongs."""
    parameters, placements = dict(model.named_parameters(remove_duplicate=False)), []
    for matrix in matrices:
        start, entry = 0, listed.get(matrix.name.removesuffix(".codes"))
        matrix = replace(matrix, is_exact=True) if entry and entry.scheme else matrix
        for part in entry.parts if entry else ():
            if part.parameter not in parameters:
                raise InputError(
                    f"The graph holds {part.parameter}, which this model lacks. Pass the one that was exported."
                )
            count, width = as_rows(parameters[part.parameter], part.transposed, part.expert).shape
            stored = matrix.rows if matrix.use == "lookup" else part.count
            if count != stored or not matrix.takes_width(width):
                raise InputError(f"The graph's {part.parameter} has another shape. Pass the model that was exported.")
            placements.append(Placement(matrix, start, count, part.parameter, part.transposed, expert=part.expert))
            start += count
    return placements


def _fit(each: Placement, parameter: Tensor) -> Fit:
    weights, fits = as_rows(parameter, each.transposed, each.expert)[each.offset :][: each.count], []
    for rows in row_chunks(tuple(weights.shape), _AT_ONCE):
        codes = each.matrix.load(slice(each.start + rows.start, each.start + rows.stop))
        fits.append(codes.fit(0, loaded(weights[rows])))
        progress.advance(rows.stop - rows.start)
    return Fit(*map(torch.cat, zip(*fits, strict=True)))


def misfits(model: torch.nn.Module, placements: Sequence[Placement]) -> list[str]:
    """The parameters whose stored rows are no rounding of theirs."""
    with progress.long_step("Reading the stored weights back", sum(each.count for each in placements)):
        fits = ((each, _fit(each, model.get_parameter(each.parameter))) for each in placements)
        return list(dict.fromkeys(each.parameter for each, fit in fits if likeness(fit, each.matrix.bits) != "rounded"))
