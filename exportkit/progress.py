"""Long steps announce themselves here. The CLI shows them; in the API they are log records."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

log = logging.getLogger("exportkit")

_EVERY = 10.0  # seconds


def duration_text(seconds: float) -> str:
    if seconds >= 90 * 60:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 60:.0f} min" if seconds >= 90 else f"{seconds:.0f} s"


class _Meter:
    def __init__(self, message: str, total: float) -> None:
        self._message, self._total, self._done = message, total, 0.0
        self._reports = [(time.monotonic(), 0.0)]

    def advance(self, amount: float) -> None:
        self._done += amount
        now = time.monotonic()
        if now - self._reports[-1][0] < _EVERY or not self._reports[-1][1] < self._done < self._total:
            return
        then, done_then = self._reports[len(self._reports) // 2]  # the pace of the later half is the better guide
        left = (self._total - self._done) * (now - then) / (self._done - done_then)
        self._reports.append((now, self._done))
        log.info(f"{self._message}: {self._done / self._total:.0%}, about {duration_text(left)} left")


_meter: ContextVar[_Meter | None] = ContextVar("meter", default=None)


def step(message: str) -> None:
    log.info(message)


@contextmanager
def long_step(message: str, total: float) -> Iterator[None]:
    """A step that tells now and then how much of `total` has been done, and the time that is left."""
    step(message)
    token = _meter.set(_Meter(message, total))
    try:
        yield
    finally:
        _meter.reset(token)


def advance(amount: float = 1) -> None:
    """Count this much as done in the long step that is running, if there is one."""
    if meter := _meter.get():
        meter.advance(amount)
