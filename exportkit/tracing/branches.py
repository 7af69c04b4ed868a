"""Turn the branches that a trace took on sizes into the guards that the graph asserts.

A trace holds one side of each Python branch. Every question that the model's code asks about a size is noted with its
answer, also where the tracer knew the answer and made no guard of its own. The answer is then proved for all sizes, or
it becomes a guard. torch's own guards are treated alike, but for those about strides, which a graph does not have.

The tracer takes each size to be at least 2. An answer that is false only below that marks a shortcut, such as a step
for single tokens. The graph takes the general path there, and the check compares it with the shortcut. That sample
speaks for all lengths only if the shortcut does not branch again, so one in a model's own code is traced as well, for
its guards alone.
"""

from __future__ import annotations

import bisect
import itertools
import os
from collections.abc import Callable, Iterable, Set
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple, TypeAlias

import sympy
import z3
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from exportkit.compat.tracer import ABOUT_STRIDES
from exportkit.contract.axes import BATCH, PAST, SEQUENCE, TOTAL
from exportkit.contract.guards import Guard
from exportkit.errors import ExportError
from exportkit.tracing.own_code import callers, is_own_code, module_of, package_of
from exportkit.tracing.sizes import B, S, Sizes, T
from exportkit.tracing.solver import LARGEST_SIZE, Inexpressible, Solver, Term, as_expression

Condition: TypeAlias = sympy.logic.boolalg.Boolean

_SYMBOLIC_PLUMBING = {
    "torch",
    *(f"torch.fx.experimental.{name}" for name in ("symbolic_shapes", "sym_node", "recording")),
}
_ORDINARY_BATCH, _ORDINARY_TOTAL = 3, 100  # a graph that raised at sizes up to these would be of no use


@dataclass(frozen=True)
class Branch:
    condition: Condition  # true on the side that was traced
    place: str
    in_own_code: bool

    def in_terms_of(self, sizes: Sizes) -> Branch:
        return Branch(sizes.rewrite(self.condition), self.place, self.in_own_code)


# Asked whether there is a past, sympy answers by itself that sizes are positive. So any own code may have asked.
HAS_PAST = Branch(T > S, "", in_own_code=True)


class Region(NamedTuple):
    """Sizes that the tracer treats alike. None stands for any size from 2 on."""

    batch: int | None = None
    new: int | None = None
    past: int | None = None

    @property
    def fixed(self) -> list[Condition]:
        return [sympy.Eq(size, value) for size, value in zip((B, S, T - S), self, strict=True) if value is not None]

    @property
    def free(self) -> list[Condition]:
        return [size >= 2 for size, value in zip((B, S, T - S), self, strict=True) if value is None]

    @property
    def described(self) -> str:
        names = (BATCH, SEQUENCE, PAST)
        fixed = [f"{name} is {value}" for name, value in zip(names, self, strict=True) if value is not None]
        return f" where {' and '.join(fixed)}" if fixed else ""

    def narrowed(self, condition: Condition) -> Condition:
        return condition.xreplace({size: sympy.Integer(1) for size, value in ((B, self.batch), (S, self.new)) if value})

    def generalises(self, other: Region) -> bool:
        return all(mine in (None, theirs) for mine, theirs in zip(self, other, strict=True))


class BranchLog:
    """Listens to one trace."""

    def __init__(self) -> None:
        self._branches: dict[Branch, None] = {}
        self.unanswered: Exception | None = None  # raised where own code needed a number that the tracer lacks
        self.on_branch: Callable[[Branch], None] = lambda _: None  # hears of each branch once

    def note(self, condition: Condition, frame: FrameType, in_own_code: bool) -> None:
        place = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
        if (branch := Branch(condition, place, in_own_code)) not in self._branches:
            self._branches[branch] = None
            self.on_branch(branch)

    def listen(self, shape_env: Any, settle: Callable[[sympy.Basic, FrameType], tuple[bool, bool]]) -> None:
        """`settle` answers a question of own code about data, and says whether the program must assert the answer."""
        evaluate = shape_env.evaluate_expr

        def noted(question: sympy.Basic, *args: object, **kwargs: object) -> sympy.Basic:
            guards_before = len(shape_env.guards)
            asker = next(frame for frame in callers() if module_of(frame) not in _SYMBOLIC_PLUMBING)
            try:
                try:
                    answer = evaluate(question, *args, **kwargs)
                except GuardOnDataDependentSymNode:
                    if not is_own_code(asker):
                        raise
                    holds, is_asserted = settle(question, asker)
                    if is_asserted:
                        shape_env.guard_or_defer_runtime_assert(as_condition(question, holds), "a branch")
                    return sympy.sympify(holds)
            except Exception as error:
                self.unanswered = error if is_own_code(asker) else self.unanswered
                raise
            if package_of(asker) != "torch":
                self.note(as_condition(question, answer), asker, is_own_code(asker))
            elif len(shape_env.guards) > guards_before:
                frames = list(callers())
                if not any(package_of(each) == "torch" and each.f_code.co_name in ABOUT_STRIDES for each in frames):
                    model = next((each for each in frames if package_of(each) not in ("torch", "exportkit")), asker)
                    self.note(as_condition(question, answer), model, in_own_code=False)
            return answer

        shape_env.evaluate_expr = noted

    def branches(self, sizes: Sizes, symbols: Set[sympy.Symbol] = frozenset({B, S, T})) -> list[Branch]:
        """Those on the sizes of a call. One on a size that depends on data is an assertion in the program."""
        named = (each.in_terms_of(sizes) for each in self._branches)
        return [each for each in dict.fromkeys(named) if each.condition.free_symbols <= symbols]


def as_condition(question: sympy.Basic, answer: sympy.Basic) -> Condition:
    if isinstance(question, sympy.Expr):
        return sympy.Eq(question, answer)
    return question if answer else sympy.Not(question)


def _always(solver: Solver, condition: Condition, premises: list[Condition]) -> bool:
    if condition == sympy.true or condition in premises:
        return True
    known = []
    for premise in premises:
        with suppress(Inexpressible):
            known.append(solver.term(premise))
    try:
        return solver.proves(solver.term(condition), *known)
    except Inexpressible:
        return False


def unproved(branches: Iterable[Branch]) -> list[Branch]:
    """Those that may go the other way at some sizes from 2 on."""
    solver, by_condition = Solver(), {each.condition: each for each in branches}
    return [
        branch
        for condition, branch in by_condition.items()
        if not _always(solver, condition, [size >= 2 for size in condition.free_symbols])
    ]


def _longest(solver: Solver, admitted: Term) -> int | None:
    longest = bisect.bisect_left(
        range(LARGEST_SIZE), True, key=lambda size: solver.proves(solver.total <= size, admitted)
    )
    return longest if longest < LARGEST_SIZE else None


def _plainest(solver: Solver, condition: Condition) -> Condition:
    """A limit on the total length as such. Slicing a table gives one the form `T == min(T, 512)`."""
    with suppress(Inexpressible):
        longest = _longest(solver, solver.term(condition)) if condition.free_symbols == {T} else None
        if longest and _always(solver, condition, [T <= longest]):
            return T <= longest
    return condition


def one_sided(text: str, place: str) -> ExportError:
    """The refusal of a branch whose other side is needed too."""
    return ExportError(
        f"The model branches on a size ({text}) at {place}, and a graph can hold only one side. "
        "Rewrite the branch with tensor operations, such as torch.where."
    )


def _guard(condition: Condition, text: str, place: str) -> Guard:
    refusal = one_sided(text, place)
    try:
        guard = Guard(as_expression(condition), text, place)
    except Inexpressible as error:
        raise refusal from error
    lengths = itertools.combinations_with_replacement(range(1, _ORDINARY_TOTAL + 1), 2)
    for (new, total), batch in itertools.product(lengths, range(1, _ORDINARY_BATCH + 1)):
        if not guard.holds({BATCH: batch, SEQUENCE: new, TOTAL: total}):
            raise refusal
    return guard


def _corners() -> list[Region]:
    """Where a size is below 2, the widest regions first. A region of one size is left out: the check runs it."""
    regions = itertools.starmap(Region, itertools.product((None, 1), (None, 1), (None, 0, 1)))
    return sorted((each for each in regions if each.fixed and each.free), key=lambda each: len(each.fixed))


def establish_guards(branches: list[Branch], trace_in: Callable[[Region], list[Branch]]) -> tuple[Guard, ...]:
    """`branches` are those of the general trace. Raises if one of them cuts out ordinary sizes."""
    solver = Solver()
    guards: dict[Condition, Guard] = {}
    shortcuts: dict[
        Region, list[Condition]
    ] = {}  # by traced region: what own code found, and may not find in a corner of it

    def take(region: Region, taken: list[Branch]) -> None:
        shortcuts[region] = []
        for branch in taken:
            inside = region.fixed + region.free
            if _always(solver, branch.condition, inside):
                shortcuts[region] += [branch.condition] if branch.in_own_code else []
            elif not _always(solver, branch.condition, [*inside, *guards]):
                plain = _plainest(solver, region.narrowed(branch.condition))
                condition = sympy.Or(*map(sympy.Not, region.fixed), plain)
                guards[condition] = _guard(condition, f"{plain}{region.described}", branch.place)

    def same_path(traced: Region, corner: Region) -> bool:
        premises = corner.fixed + corner.free
        return traced.generalises(corner) and all(_always(solver, each, premises) for each in shortcuts[traced])

    take(Region(), branches)
    for corner in _corners():
        if not any(same_path(traced, corner) for traced in shortcuts):
            take(corner, trace_in(corner))
    for condition in list(guards):
        if _always(solver, condition, [other for other in guards if other != condition]):
            del guards[condition]
    return tuple(guards.values())


def _conjunction(solver: Solver, guards: Iterable[Guard]) -> Term:
    """Of the guards that the solver can read."""
    terms = []
    for guard in guards:
        with suppress(Inexpressible):
            terms.append(solver.read(guard.condition))
    return z3.And(*terms, solver.context)


def longest_total(guards: tuple[Guard, ...]) -> int | None:
    """The total length beyond which the guards admit no call at all."""
    if not guards:
        return None
    solver = Solver()
    return _longest(solver, _conjunction(solver, guards))


def admit_parts(guards: tuple[Guard, ...]) -> bool:
    """Whether every part of an admitted call, some of its rows or a run of its tokens, is admitted too."""
    if not guards:
        return True
    solver = Solver()
    try:
        admitted = z3.And(*(solver.read(guard.condition) for guard in guards))
    except Inexpressible:
        return False
    batch, new, total = (solver.integer(f"part_{name}") for name in (BATCH, SEQUENCE, TOTAL))
    part = z3.substitute(admitted, (solver.batch, batch), (solver.new, new), (solver.total, total))
    inside = [
        batch >= 1,
        batch <= solver.batch,
        new >= 1,
        total <= solver.total,
        total - new >= solver.total - solver.new,
    ]
    return solver.proves(part, admitted, *inside)
