"""Run a model only as far as the call of one of its modules."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch


class _Reached(BaseException):
    """Passes through a model's own `except Exception`."""


def arguments_of(module: torch.nn.Module, run: Callable[[], object]) -> dict[str, Any] | None:
    """By name: what `run` first passes to the module, which does not run. None if it is never called."""
    order, thread = list(inspect.signature(module.forward).parameters), threading.get_ident()

    def stop(_: object, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        if threading.get_ident() == thread:
            raise _Reached(dict(zip(order, args, strict=False)) | kwargs)

    try:
        with module.register_forward_pre_hook(stop, with_kwargs=True):
            run()
    except _Reached as reached:
        return reached.args[0]
    return None
