"""Find by value which of a model's rows another tool's quantized matrix holds.

Tools rename weights, pack several into one matrix, and split or regroup packed ones, so the unit is a run of rows. The
first columns of a few rows pick the place where a run starts. That is only a guess: the run counts as far as its whole
rows then fit. The graph's wiring plays no part, so a matrix in the wrong place is left for the scenarios to find.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field

import torch

from exportkit.loading.lazy import loaded
from exportkit.parity.weights.readback import Placement, as_rows, close_rows, likeness, use_by
from exportkit.parity.weights.stored import Codes, Fit, StoredMatrix, Use, runs

Tensor = torch.Tensor
_COLUMNS = 32
_WINDOWS = (8, 1)  # rows that pick a place. One alone may be zero, or have a twin
_SHORTLIST = 16


@dataclass
class Matches:
    placements: list[Placement] = field(default_factory=list)
    near: list[str] = field(default_factory=list)  # parameters to which the codes are close, but not the nearest
    unmatched: list[str] = field(default_factory=list)  # the graph's names for matrices that the model lacks


@dataclass(frozen=True)
class _Candidate:
    name: str
    transposed: bool
    rows: Tensor
    use: Use
    expert: tuple[int, int] | None = None


class _Index:
    """The first columns of every row of one width in the model, one parameter below the other."""

    def __init__(self, candidates: list[_Candidate]) -> None:
        self._candidates = candidates
        self._starts = [0, *itertools.accumulate(len(each.rows) for each in candidates)]
        self._heads = torch.cat([loaded(each.rows[:, :_COLUMNS]) for each in candidates])
        self._squares = self._heads.square().sum(1)
        self._taken: set[tuple[int, Use]] = set()

    def _at(self, place: int) -> tuple[_Candidate, int]:
        index = bisect.bisect_right(self._starts, place) - 1
        return self._candidates[index], place - self._starts[index]

    def _closest(self, window: Tensor, use: Use) -> int:
        """Among equal weights: one of the same use that no other matrix has taken, and then the first."""
        count = len(self._heads) - len(window) + 1
        distances = self._squares - 2 * (window @ self._heads.T)  # but for the window's own squares
        rough = torch.stack([each[row : row + count] for row, each in enumerate(distances)]).sum(0)

        def rank(place: int) -> tuple[float, bool, bool, int]:
            distance = float((self._heads[place : place + len(window)] - window).square().sum())
            return distance, self._at(place)[0].use != use, (place, use) in self._taken, place

        return min(rough.topk(min(_SHORTLIST, count), largest=False).indices.tolist(), key=rank)

    def run_from(self, matrix: StoredMatrix, codes: Codes, start: int) -> tuple[Placement, Fit] | None:
        for size in _WINDOWS:
            window = codes.values(slice(start, start + min(size, len(self._heads))), self._heads.shape[1])
            candidate, offset = self._at(place := self._closest(window, matrix.use))
            fit = _fitting_start(codes, start, candidate.rows[offset:][: matrix.rows - start])
            if len(fit.drift) and likeness(fit, matrix.bits) != "unlike":
                self._taken.add((place, matrix.use))
                where = (candidate.name, candidate.transposed, offset, candidate.expert)
                return Placement(matrix, start, len(fit.drift), *where), fit
        return None


def _fitting_start(codes: Codes, start: int, weights: Tensor) -> Fit:
    """The fit of the rows before the first that is another's."""
    fits = []
    for rows in runs(*weights.shape):
        fit = codes.fit(start + rows.start, loaded(weights[rows]))
        count = int(close_rows(fit).cumprod(0).sum())
        fits.append([each[:count] for each in fit])
        if count < len(fit.drift):
            break
    return Fit(*map(torch.cat, zip(*fits, strict=True)))


def _expert_counts(name: str, parameter: Tensor, widths: Set[int]) -> list[int]:
    """Into how many matrices [inputs, outputs] a parameter may part. A flat stack does not show that."""
    if parameter.ndim == 3:
        return [len(parameter)] if parameter.shape[1] in widths else []
    is_flat_stack = parameter.ndim == 2 and "expert" in name and not name.endswith("weight")
    return [len(parameter) // width for width in sorted(widths) if is_flat_stack and len(parameter) % width == 0]


def _candidates(model: torch.nn.Module, widths: Set[int]) -> Iterator[_Candidate]:
    """`widths` are those of the graph's products."""
    for name, parameter in model.named_parameters():
        if parameter.ndim >= 2 and parameter.numel():
            use = use_by(model.get_submodule(name.rpartition(".")[0]))
            yield _Candidate(name, False, as_rows(parameter, False), use)
            if parameter.ndim == 2 and use == "product":
                yield _Candidate(name, True, as_rows(parameter, True), use)
            for count in _expert_counts(name, parameter, widths):
                for expert in ((index, count) for index in range(count)):
                    yield _Candidate(name, True, as_rows(parameter, True, expert), use, expert)


def match(model: torch.nn.Module, matrices: Sequence[StoredMatrix]) -> Matches:
    candidates, matches = list(_candidates(model, {each.width for each in matrices if each.width})), Matches()
    widths = sorted({each.rows.shape[1] for each in candidates})
    indexes = {
        width: _Index([each for each in candidates if each.rows.shape[1] == width])
        for width in widths
        if any(matrix.takes_width(width) for matrix in matrices)
    }
    for matrix in matrices:
        codes, start = matrix.load(), 0
        while start < matrix.rows:
            tries = (
                index.run_from(matrix, codes, start) for width, index in indexes.items() if matrix.takes_width(width)
            )
            if (run := next(filter(None, tries), None)) is None:
                matches.unmatched.append(matrix.name)
                break
            placement, fit = run
            matches.placements.append(placement)
            if likeness(fit, matrix.bits) == "near" and placement.parameter not in matches.near:
                matches.near.append(placement.parameter)
            start += placement.count
    return matches
