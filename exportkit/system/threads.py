"""Limit torch's threads for a while, safely when several threads do so at once."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_lock = threading.Lock()
_inside: set[int] = set()
_usual = 0


@contextmanager
def torch_threads(count: int | None) -> Iterator[None]:
    global _usual
    me = threading.get_ident()
    if count is None or me in _inside:
        yield
        return
    with _lock:
        current = torch.get_num_threads()
        _usual = _usual if _inside else current  # a thread that starts meanwhile inherits the limit
        _inside.add(me)
        torch.set_num_threads(count)
    try:
        yield
    finally:
        with _lock:
            _inside.discard(me)
            torch.set_num_threads(_usual)
