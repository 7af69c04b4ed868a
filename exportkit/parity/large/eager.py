"""The reference for a model whose weights stay in their files."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial

from exportkit import progress
from exportkit.loading.live import eager_copy
from exportkit.parity.eager import EagerRunner, Result
from exportkit.system.lockstep import in_lockstep
from exportkit.system.resources import release_freed_memory
from exportkit.system.spill import Spill


class LockstepEager(EagerRunner):
    """Plays all its tasks together, so that each matrix is read once for a step of all of them."""

    def _alone(self, spill: Spill, task: Callable[[EagerRunner], Result]) -> Result:
        """On modules of its own, since a pass hooks them, and may leave state on them."""
        twin = EagerRunner(eager_copy(self._pristine), self.probed, self._with_hidden)
        with spill.taking():
            return task(twin)

    def play(
        self, message: str, tasks: Sequence[Callable[[EagerRunner], Result]], passes: Sequence[int]
    ) -> list[Result]:
        leader = max(range(len(passes)), key=passes.__getitem__, default=0)
        # The threads could not have the libraries in another state than this one has them.
        with progress.long_step(message, max(passes, default=0)), self.probed.libraries(), closing(Spill()) as spill:
            results = in_lockstep([partial(self._alone, spill, task) for task in tasks], leader)
        release_freed_memory()
        return results
