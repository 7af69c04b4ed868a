"""Refuse a TorchScript trace that holds for its own sizes only.

That tracer, behind torch.onnx.export(dynamo=False), unrolls Python loops and takes one side of each `if`. It warns
of some of those, and as loudly of harmless ones. So the step is traced twice more, at the caller's sizes and at others,
and the two graphs must be the same. That can rule a trace out, and never in: a branch beyond both sizes goes unseen.
"""

from __future__ import annotations

import itertools
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from exportkit.compat.tracer import torchscript_nodes, torchscript_paused
from exportkit.errors import ExportError

Tensors = tuple[torch.Tensor, ...]

_MORE_NEW, _MORE_PAST = 67, 131  # more than the usual chunk of 64, and no multiple of anything
_FRAME = re.compile(r"^(.+)\((\d+)\): ", re.MULTILINE)
_OURS = (Path(torch.__file__).parent, Path(__file__).parent.parent)


class _Operation(NamedTuple):
    kind: str
    operands: int
    constant: str


class _Step(torch.nn.Module):
    """The tracer finds the weights through a module."""

    def __init__(self, owner: torch.nn.Module, step: Callable[..., Tensors]) -> None:
        super().__init__()
        self.owner, self.forward = owner, step


def _constant(node: torch.Node) -> str:
    value = node.output().toIValue() if node.kind() == "prim::Constant" else None
    return str((value.shape, value.double().sum().item()) if isinstance(value, torch.Tensor) else value)


def _trace(module: _Step, inputs: Tensors) -> list[tuple[_Operation, str]]:
    """Each operation, with the Python stack that made it."""
    with warnings.catch_warnings(action="ignore"), torch.no_grad():  # the caller's own trace gives the same warnings
        return [
            (_Operation(node.kind(), node.inputsSize(), _constant(node)), str(node.sourceRange()))
            for node in torchscript_nodes(module, inputs)
        ]


def _place(stack: str) -> str:
    """The innermost line of the model's code."""
    lines = ((Path(file), line) for file, line in _FRAME.findall(stack))
    return next((f", near {file.name}:{line}" for file, line in lines if not any(map(file.is_relative_to, _OURS))), "")


def require_same_trace(
    owner: torch.nn.Module,
    step: Callable[..., Tensors],
    inputs: Tensors,
    example_inputs: Callable[[int, int, int], Tensors],
    limit: int | None,
) -> None:
    """For a `step` of `owner` that is being traced on these inputs. It takes at most `limit` tokens."""
    tokens, mask, *_ = inputs
    with torchscript_paused():
        (batch, new), past = tokens.shape[:2], mask.shape[1] - tokens.shape[1]
        longer = [new + _MORE_NEW, past + _MORE_PAST]
        if limit and sum(longer) > limit:
            longer = [limit // 3, limit // 2]
        traces = [
            _trace(_Step(owner, step), example_inputs(*each)) for each in ((batch, new, past), (batch + 1, *longer))
        ]
    for (ours, stack), (theirs, other_stack) in itertools.zip_longest(*traces, fillvalue=(None, "")):
        if ours != theirs:
            advice = "Export with dynamo=True, or with exportkit.export."
            if min(batch, new, past) < 2:
                advice = "Trace with at least two rows, two new tokens and two cached ones, as in example_inputs()."
            raise ExportError(
                f"TorchScript's tracer would bake in the sizes that it is given: the model runs other operations at "
                f"other sizes{_place(other_stack) or _place(stack)}. {advice}"
            )
