"""Run several functions in turns, so that they can share the costly calls that they have in common.

Each runs in a thread, but only one at a time, and until it comes to a `shared_call`. When all are waiting, the call
that is first in turn is made once for all that wait for it. So the order of events is the same in every run.
"""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

Given = TypeVar("Given")
Result = TypeVar("Result")

_local = threading.local()


class _Cancelled(BaseException):
    """Unwinds a thread after another one has failed."""


@dataclass(frozen=True)
class _Call:
    key: Hashable
    turn: tuple[int, ...]
    function: Callable[[list[Any]], Sequence[Any]]
    given: object


class _Worker(threading.Thread):
    def __init__(self, task: Callable[[], object]) -> None:
        super().__init__(daemon=True)
        self._task = task
        self._may_run, self._has_stopped = threading.Semaphore(0), threading.Semaphore(0)
        self._is_cancelled = False
        self.call: _Call | None = None
        self.result: Any = None  # of its call, and at last of its task
        self.error: BaseException | None = None

    def _await_turn(self) -> None:
        if not self._is_cancelled:
            self._may_run.acquire()
        if self._is_cancelled:
            raise _Cancelled

    def run(self) -> None:
        _local.worker = self
        try:
            self._await_turn()
            self.result = self._task()
        except BaseException as error:
            self.error = error
        self._has_stopped.release()

    def wait_for(self, call: _Call) -> Any:
        self.call = call
        self._has_stopped.release()
        self._await_turn()
        result, self.result = self.result, None
        return result

    def resume(self, result: object = None) -> None:
        """Returns when the thread has ended, or waits again."""
        self.call, self.result = None, result
        self._may_run.release()
        self._has_stopped.acquire()
        if self.error:
            raise self.error

    def cancel(self) -> None:
        self._is_cancelled = True
        self._may_run.release()
        self.join()


def shared_call(
    key: Hashable, turn: tuple[int, ...], function: Callable[[list[Given]], Sequence[Result]], given: Given
) -> Result:
    """`function` gets what each caller with this `key` has given, and returns a result for each."""
    worker: _Worker | None = getattr(_local, "worker", None)
    return worker.wait_for(_Call(key, turn, function, given)) if worker else function([given])[0]


def in_lockstep(tasks: Sequence[Callable[[], Result]], leader: int = 0) -> list[Result]:
    """Only the `leader` among the tasks sees the caller's context variables, and so it alone reports progress."""
    context, workers = contextvars.copy_context(), list[_Worker]()
    try:
        for number, task in enumerate(tasks):
            worker = _Worker((lambda task=task: context.run(task)) if number == leader else task)  # type: ignore[misc]
            worker.start()
            workers.append(worker)
            worker.resume()
        while calls := {worker: worker.call for worker in workers if worker.call}:
            first = min(calls.values(), key=lambda call: call.turn)
            alike = {worker: call.given for worker, call in calls.items() if call.key == first.key}
            for worker, result in zip(alike, first.function(list(alike.values())), strict=True):
                worker.resume(result)
        return [worker.result for worker in workers]
    finally:
        for worker in workers:
            worker.cancel()
