"""Put a graph's rounded weights into an eager model, so that any difference left between the two is one of logic.

That makes the graph its own reference, unless each stored row is first confirmed to be a rounding of the row that it
replaces. At 8 bits, every value must have its nearest code. Below that, quantizers such as GPTQ pass each column's
error on to the later ones. Nothing is passed on to the first column, so it must still have its nearest codes, which
pins the scales and the zeros. What is passed on is made of errors of half a step, so the rest stays within a step of
the weight on average, where the rows of another weight lie several steps away.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

import torch

from exportkit.contract.manifest import QuantizedMatrix
from exportkit.errors import InputError
from exportkit.parity.weights.stored import Codes, Fit, StoredMatrix, Use, runs

Tensor = torch.Tensor
Likeness = Literal["rounded", "near", "unlike"]
# In steps. Plain rounding gives 0.29, and rows of another weight about 5. GPTQ gives up to 0.55 over a matrix of
# SmolLM2-135M or pythia-70m, and 1.4 in their worst row.
_MOST_DRIFT, _MOST_IN_A_ROW = 1.0, 3.0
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


def _with_codes(placements: Sequence[Placement]) -> Iterator[tuple[Placement, Codes]]:
    for matrix, group in groupby(placements, lambda each: each.matrix):
        codes = matrix.load()
        yield from ((each, codes) for each in group)


def misfits(model: torch.nn.Module, placements: Sequence[Placement]) -> list[str]:
    """The parameters whose stored rows are no rounding of theirs."""
    names = []
    for each, codes in _with_codes(placements):
        weights = as_rows(model.get_parameter(each.parameter), each.transposed, each.expert)[each.offset :]
        if likeness(codes.fit(each.start, weights[: each.count]), codes.bits) != "rounded":
            names.append(each.parameter)
    return list(dict.fromkeys(names))


def install(model: torch.nn.Module, placements: Sequence[Placement]) -> None:
    """Replace the parameters, without writing to tensors that the model may share with the caller's.

    A graph may round a tied weight for its product and not for its lookup, and the two uses are then untied.
    """
    names = {name: id(parameter) for name, parameter in model.named_parameters(remove_duplicate=False)}
    owners = defaultdict(list)
    for name, key in names.items():
        path, _, attribute = name.rpartition(".")
        owners[key].append((model.get_submodule(path), attribute))
    copies: dict[tuple[int, Use], Tensor] = {}
    for each, codes in _with_codes(placements):
        holders = owners[names[each.parameter]]
        holders = [pair for pair in holders if use_by(pair[0]) == each.matrix.use] or holders
        if (use := (names[each.parameter], each.matrix.use)) not in copies:
            original = getattr(*holders[0])
            copies[use] = original.detach().clone(memory_format=torch.contiguous_format)
            for module, attribute in holders:
                setattr(module, attribute, torch.nn.Parameter(copies[use], requires_grad=False))
        target = as_rows(copies[use], each.transposed, each.expert)[each.offset :]
        for rows in runs(each.count, target.shape[1]):
            target[rows] = codes.values(slice(each.start + rows.start, each.start + rows.stop), target.shape[1])
