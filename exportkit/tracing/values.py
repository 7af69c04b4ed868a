"""Branches of a model's own code on a tensor's values. The trace takes one side, and the graph asserts that it holds.

The side is the one that a few real steps all take: padded ones, with several tokens onto a past. A branch on which they
disagree is refused. Like a branch on a size, one may also be a shortcut, which steps without padding or without a past
all take. There the graph keeps to its general path and asserts nothing, the check compares that path with the
shortcut, and the shortcut is traced as well, for its guards alone.

One kind of branch needs no assertion: in a loop over experts, the one that skips an expert without tokens. The source
shows that the skip does nothing else, so the graph does that expert's work on no rows. Real steps in which it skips
must show that this changes nothing.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import sympy
import torch
from torch.overrides import TorchFunctionMode

from exportkit.compat.torch import Args, Function, Kwargs
from exportkit.compat.tracer import assert_value
from exportkit.tracing.own_code import asker, is_own_code
from exportkit.tracing.places import Place

Tensor = torch.Tensor
Reads = dict[Place, set[Any]]  # the truth values or the numbers that each place got

_TRUTHS = ("__bool__", "__contains__", "is_nonzero", "equal", "allclose")
_NUMBERS = ("item", "tolist", "numpy")


class Kind(NamedTuple):
    """Of step. The general one has both."""

    is_padded: bool = True
    has_past: bool = True


class Varies(Exception):
    """Own code branches on a value, and no side can be taken for all steps."""


class NeedsSamples(Exception):
    """Own code reads a value, and no real step has been watched yet."""


def _read_by_own_code(func: Function) -> Place | None:
    if getattr(func, "__name__", "") not in (*_TRUTHS, *_NUMBERS) or torch.compiler.is_dynamo_compiling():
        return None
    frame = asker()
    return Place.of(frame) if frame and is_own_code(frame) else None


def _is_truth(func: Function, args: Args) -> bool:
    return func.__name__ in _TRUTHS or (func.__name__ == "item" and args[0].dtype == torch.bool)


class Reading(TorchFunctionMode):
    """Notes the values that own code reads in real steps."""

    def __init__(self, reads: Reads) -> None:
        super().__init__()
        self._reads = reads

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        place, result = _read_by_own_code(func), func(*args, **kwargs or {})
        if place:
            self._reads.setdefault(place, set()).update(np.ravel(result).tolist())
        return result


def _as_array(numbers: list[object]) -> np.ndarray:
    """Of these very objects."""
    array = np.empty(len(numbers), object)
    for index, number in enumerate(numbers):
        array[index] = number
    return array


class _Unskipped(int):
    """A count of 0 that passes for 1 in a test."""


for _name in ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__", "__bool__"):
    setattr(_Unskipped, _name, lambda _, *other, name=_name: getattr(1, name)(*other))


class NeverSkipping(TorchFunctionMode):
    """Makes a real step do what the graph does at these reads: the work for an expert without tokens."""

    def __init__(self, places: Collection[Place]) -> None:
        super().__init__()
        self._places = places

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        place, result = _read_by_own_code(func), func(*args, **kwargs or {})
        if place not in self._places:
            return result
        if _is_truth(func, args):
            return True
        counts: list[object] = [count or _Unskipped() for count in np.ravel(result).tolist()]
        return {"item": counts[0], "tolist": counts, "numpy": _as_array(counts)}[func.__name__]


@dataclass
class Branching:
    """What is known of one model's branches on values."""

    samples: dict[Kind, Reads] = field(default_factory=lambda: defaultdict(dict))
    asserted: dict[Place, list[Callable[[Any], bool]]] = field(default_factory=dict)  # by the general trace
    places: dict[str, bool] = field(default_factory=dict)  # of those branches, and whether each is a shortcut
    unpadded_differs: bool = False
    skips: dict[Place, Place] = field(default_factory=dict)  # the branches that the graph never skips at, by their read

    def values(self, kind: Kind, place: Place) -> set[Any]:
        """A patch may run a copy of a module, so a place without values of its own has those of all modules."""
        reads = self.samples[kind]
        return reads.get(place) or {value for other in reads if other[:2] == place[:2] for value in reads[other]}

    def admits(self, reads: Reads) -> bool:
        tests = ((test, reads.get(place, ())) for place, tests in self.asserted.items() for test in tests)
        return all(test(value) for test, values in tests for value in values)

    @property
    def notes(self) -> list[str]:
        return [
            f"The model branches on a tensor's value at {place}, and the graph raises where that goes the other way."
            for place, is_shortcut in self.places.items()
            if not is_shortcut
        ]


def _condition(name: str, args: Args, kwargs: Kwargs) -> Tensor:
    if name == "__contains__":
        return (args[0] == args[1]).any()
    if name == "equal":
        return (args[0] == args[1]).all()
    return torch.isclose(*args, **kwargs).all() if name == "allclose" else args[0].reshape(()).bool()


class Answering(TorchFunctionMode):
    """Makes own code take the sampled sides. With `is_traced`, each choice is asserted."""

    def __init__(self, branching: Branching, kind: Kind, mask: Tensor, new: int, is_traced: bool, is_general: bool):
        super().__init__()
        self._branching, self._kind, self._mask, self._new = branching, kind, mask, new
        self._is_traced, self._is_general = is_traced, is_general
        self.unanswered: Exception | None = None  # which the model may catch
        self._numbers: dict[sympy.Basic, Place] = {}  # by the tracer's symbol for one that was read

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        place, kwargs = _read_by_own_code(func), kwargs or {}
        if place is None or not (self._is_traced or self._branching.samples):
            return func(*args, **kwargs)
        if not _is_truth(func, args):
            return self._number(place, args[0], func) if self._is_traced else func(*args, **kwargs)
        try:
            return self._truth(place, _condition(func.__name__, args, kwargs))
        except (Varies, NeedsSamples) as error:
            self.unanswered = error
            raise

    def _sampled(self, place: Place) -> set[Any]:
        if not self._branching.samples:
            raise NeedsSamples
        return self._branching.values(self._kind, place)

    def _take(self, place: Place, test: Callable[[Any], bool], branch: Place) -> None:
        if self._is_general:
            self._branching.asserted.setdefault(place, []).append(test)
            self._branching.places.setdefault(str(branch), False)
        elif str(branch) not in self._branching.places:  # it lies in a shortcut, of which the graph has nothing
            raise Varies

    def _shortcuts(self, place: Place, answer: bool) -> Iterator[Tensor]:
        """For each kind of step that takes the other side: whether this step is one."""
        if self._branching.values(Kind(is_padded=False), place) == {not answer}:
            self._branching.unpadded_differs = True
            yield (self._mask != 0).all()
        if self._branching.values(Kind(has_past=False), place) == {not answer}:
            yield torch.full((), self._mask.shape[1]) == self._new

    def _truth(self, place: Place, condition: Tensor) -> bool:
        values = self._sampled(place)
        if len(values) != 1:
            if values and place.skips_empty_mask():
                self._branching.skips[place] = place
                return True
            raise Varies
        (answer,) = values
        if self._is_traced:
            self._take(place, lambda value: value == answer, place)
            holds = condition == answer
            for is_shortcut in self._shortcuts(place, answer):
                holds = holds | is_shortcut
                self._branching.places[str(place)] = True
            assert_value(holds, f"its branch at {place} to go as it was traced")
        return bool(answer)

    def _number(self, place: Place, tensor: Tensor, func: Function) -> object:
        """As the tracer's symbols. numpy can't have a traced tensor, but an array can hold those."""
        name = func.__name__
        if name != "item" and tensor.ndim != 1:
            return func(tensor)
        numbers = [tensor.item()] if name == "item" else tensor.tolist()
        self._numbers |= {each.node.expr: place for each in numbers if isinstance(each, torch.SymInt | torch.SymFloat)}
        if name != "numpy":
            return numbers[0] if name == "item" else numbers
        return _as_array(numbers)

    def settle(self, question: sympy.Basic, frame: FrameType) -> tuple[bool, bool]:
        """For a test of own code on a number that it read: the answer, and whether to assert it."""
        symbol, *others = question.free_symbols
        if others or isinstance(question, sympy.Expr):
            raise Varies

        def test(value: object) -> bool:
            return bool(question.xreplace({symbol: sympy.sympify(value)}))

        branch, place = Place.of(frame), self._numbers.get(symbol)
        if place is None:
            raise Varies
        values = self._sampled(place)
        if 0 in values and _is_zero_test(question, symbol) and branch.skips_when() == test(0):
            self._branching.skips[place] = branch
            return test(1), False
        answers = set(map(test, values))
        if len(answers) != 1:
            raise Varies
        (answer,) = answers
        self._take(place, lambda value: test(value) == answer, branch)
        return answer, True


def _is_zero_test(question: sympy.Basic, count: sympy.Symbol) -> bool:
    forms = (sympy.Eq(count, 0), sympy.Ne(count, 0), count > 0, count <= 0, count >= 1, count < 1)
    return bool(count.is_integer) and getattr(question, "canonical", None) in [each.canonical for each in forms]
