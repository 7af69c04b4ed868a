"""A place in a model's own code, and what its source shows about a branch there."""

from __future__ import annotations

import ast
import itertools
import linecache
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch


class _Skip(NamedTuple):
    """An `if` in a loop, with nothing to do on one side."""

    test: ast.expr
    when: bool  # the test's value on that side
    work: list[ast.stmt]  # of the other


def _mask_of(test: ast.expr, is_negated: bool) -> ast.expr | None:
    """If the whole test is `mask.any()`, or its negation where that is asked for: the mask."""
    match test:
        case ast.UnaryOp(ast.Not(), operand):
            return _mask_of(operand, not is_negated)
        case ast.Call(ast.Attribute(truth, "item"), []):
            return _mask_of(truth, is_negated)
        case ast.Call(ast.Attribute(mask, "any"), [], []) | ast.Call(
            ast.Attribute(ast.Name("torch"), "any"), [mask], []
        ):
            return None if is_negated else mask
    return None


class Place(NamedTuple):
    file: str
    span: tuple[int | None, ...]  # the first and last line and column of the expression
    module: int  # the id of the module whose method it is, since each layer may answer differently

    @classmethod
    def of(cls, frame: FrameType) -> Place:
        span = next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
        owner = frame.f_locals.get("self")
        return cls(frame.f_code.co_filename, span, id(owner) if isinstance(owner, torch.nn.Module) else 0)

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.span[0]}"

    def _skip(self) -> _Skip | None:
        tree = ast.parse("".join(linecache.getlines(self.file)))
        for loop in (node for node in ast.walk(tree) if isinstance(node, ast.For)):
            for index, node in enumerate(loop.body):
                if isinstance(node, ast.If) and node.lineno == self.span[0] and not node.orelse:
                    continues = isinstance(node.body[0], ast.Continue)
                    return _Skip(node.test, continues, loop.body[index + 1 :] if continues else node.body)
        return None

    def skips_when(self) -> bool | None:
        """The value on which a loop skips its work, if this is such a test, with one condition."""
        skip = self._skip()
        return None if skip is None or isinstance(skip.test, ast.BoolOp) else skip.when

    def skips_empty_mask(self) -> bool:
        """Whether this asks only if a mask has any rows, and if it has none, skips work that uses that mask."""
        skip = self._skip()
        if skip is None or (mask := _mask_of(skip.test, skip.when)) is None:
            return False
        return any(ast.unparse(node) == ast.unparse(mask) for statement in skip.work for node in ast.walk(statement))
