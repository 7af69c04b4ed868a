"""Say where in the model a trace failed, instead of showing the tracer's frames."""

from __future__ import annotations

import traceback
from types import FrameType

import sympy
import torch

from exportkit.compat.tracer import on_replacement
from exportkit.errors import ExportError, brief
from exportkit.system.own_code import last_users_line, quoted
from exportkit.tracing.values import Varies

_NOT_THE_MODEL = ("torch.", "exportkit.", "transformers.utils.", "transformers.modeling_layers", "contextlib", "sympy")


class _FixedSize(Exception):
    """The model turned a batch size or a length into a Python number."""


def _place(frames: list[tuple[FrameType, int]], model: torch.nn.Module) -> str:
    """The innermost module of the model among these frames, outermost first, and the last line of its code.

    A line that the user can edit goes before one of a library that it calls.
    """
    names = {id(module): name for name, module in model.named_modules()}
    module, inside = "", []
    for frame, line in frames:
        owner = frame.f_locals.get("self")
        if id(owner) in names:
            module = f" in {names[id(owner)] or 'the model'} ({type(owner).__name__})"
        if module and not f"{frame.f_globals.get('__name__')}.".startswith(_NOT_THE_MODEL):
            inside.append((frame, line))
    if not inside:
        return ""
    is_stock = str(inside[-1][0].f_globals.get("__name__")).startswith("transformers.models.")
    return module + (("" if is_stock else last_users_line(inside)) or quoted(*inside[-1]))


def refuse_fixed_sizes(sizes: list[torch.SymInt]) -> None:
    """Make the tracer fail on the line that fixes one of these sizes. By itself it notices only afterwards."""
    symbols = {symbol for size in sizes for symbol in size.node.expr.free_symbols}

    def watch(symbol: sympy.Symbol, value: sympy.Expr) -> None:
        if symbol in symbols and value.is_number:
            raise _FixedSize

    on_replacement(sizes[0].node.shape_env, watch)


def explained(error: BaseException, model: torch.nn.Module) -> ExportError:
    place = ""
    cause: BaseException | None = error
    while cause is not None and not place:
        place = _place(list(traceback.walk_tb(cause.__traceback__)), model)
        cause = cause.__cause__ or cause.__context__
    if "DataDependent" in type(error).__name__ or isinstance(error, Varies) or ".numpy()" in str(error):
        problem = "This line depends on a tensor's values. Rewrite it with tensor operations, such as torch.where."
    elif isinstance(error, _FixedSize) or "Constraints violated" in str(error):
        problem = (
            "The model fixes a batch size or a length, as a Python loop over tokens does, or int() of a size. "
            "Work on the whole tensor instead, and pass sizes on as they are."
        )
    else:
        problem = f"{brief(error).rstrip('.')}. Write this line with plain tensor operations."
    return ExportError(f"Tracing failed{place}\n{problem}")
