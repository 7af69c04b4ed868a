"""Tell a model's own code, such as a hook or a checkpoint's Python files, from that of the libraries."""

from __future__ import annotations

import itertools
import sys
import traceback
from collections.abc import Iterator
from types import FrameType

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode

from exportkit.compat.torch import Args, Function, Kwargs
from exportkit.compat.transformers import LIBRARIES

_MARK = "made by own code"


def callers() -> Iterator[FrameType]:
    """The frames above the one that asks, innermost first."""
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(2)))


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def package_of(frame: FrameType) -> str:
    return module_of(frame).partition(".")[0]


def is_own_code(frame: FrameType) -> bool:
    return package_of(frame) not in LIBRARIES


def asker() -> FrameType | None:
    """Inside a TorchFunctionMode: the frame that made the call, past torch and our other modes."""
    frames = itertools.dropwhile(lambda frame: frame.f_code.co_name != "__torch_function__", callers())
    for frame in frames:
        is_mode = package_of(frame) == "exportkit" and frame.f_code.co_name == "__torch_function__"
        if package_of(frame) != "torch" and not is_mode:
            return frame
    return None


def made_by_own_code(node: torch.fx.Node) -> bool:
    return _MARK in node.meta


class MarkingOwnCode(TorchFunctionMode):
    """While tracing: marks the nodes that own code asks for, and notes whether any has run."""

    def __init__(self) -> None:
        super().__init__()
        self.has_run = False
        self.unanswered: Exception | None = None  # raised where own code needed a tensor's value
        self._outermost = sys._getframe(1)

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if torch.compiler.is_dynamo_compiling():  # it reads the body of a scan or a cond, and can't follow frames
            return func(*args, **(kwargs or {}))
        frames = list(itertools.takewhile(lambda frame: frame is not self._outermost, callers()))
        self.has_run |= any(map(is_own_code, frames))
        frame, tracing = asker(), get_proxy_mode()
        if frame is None or not is_own_code(frame) or tracing is None:
            return func(*args, **(kwargs or {}))
        nodes = tracing.tracer.graph.nodes
        before = len(nodes)
        try:
            result = func(*args, **(kwargs or {}))
        except GuardOnDataDependentSymNode as error:
            self.unanswered = error
            raise
        for node in itertools.islice(reversed(nodes), len(nodes) - before):
            node.meta[_MARK] = True
        return result
