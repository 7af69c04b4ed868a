"""Say where in the model a trace failed, instead of showing the tracer's frames."""

from __future__ import annotations

import linecache
import traceback
from pathlib import Path

import torch

from exportkit.errors import ExportError, brief

_NOT_THE_MODEL = ("torch.", "exportkit.", "transformers.utils.", "transformers.modeling_layers", "contextlib", "sympy")


def explained(error: BaseException, model: torch.nn.Module) -> ExportError:
    names = {id(module): name for name, module in model.named_modules()}
    place, module = "", ""
    cause: BaseException | None = error
    while cause is not None and not place:
        for frame, line in traceback.walk_tb(cause.__traceback__):
            owner = frame.f_locals.get("self")
            if id(owner) in names:
                module = f" in {names[id(owner)] or 'the model'} ({type(owner).__name__})"
            if module and not frame.f_globals.get("__name__", "").startswith(_NOT_THE_MODEL):
                file = frame.f_code.co_filename
                place = f", at {Path(file).name}:{line}\n    {linecache.getline(file, line).strip()}"
        cause = cause.__cause__ or cause.__context__
    if "DataDependent" in type(error).__name__:
        problem = "This line depends on a tensor's values. Rewrite it with tensor operations, such as torch.where."
    elif "Constraints violated" in str(error) or "specialized" in str(error):
        problem = "The model fixes a batch size or a length, as a Python loop over tokens does. It needs a patch."
    else:
        problem = brief(error)
    return ExportError(f"Tracing failed{module}{place}\n{problem}")
