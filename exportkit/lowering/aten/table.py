"""The table of translations. Each takes the emitter, the traced result, then the operator's arguments in order."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import onnx_ir as ir

from exportkit.lowering.emitter import Dims

Translation = TypeVar("Translation", bound=Callable[..., Any])

OPERATORS: dict[str, Callable[..., Any]] = {}


class Result(NamedTuple):
    """What tracing says that an operator returns. A complex tensor is a real one with a last axis of 2."""

    dims: Dims
    dtype: ir.DataType
    is_complex: bool = False


def translates(*names: str) -> Callable[[Translation], Translation]:
    """Register for `name`, or `name.overload`. A translation returns None for a case that it leaves to torch.onnx."""

    def register(function: Translation) -> Translation:
        OPERATORS.update(dict.fromkeys(names, function))
        return function

    return register
