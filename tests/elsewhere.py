"""Call the `step` that an example of the manual makes, in a process of its own: a runtime may abort or never return."""

import contextlib
import multiprocessing
import os
import subprocess
import sys

import numpy as np
import torch
from helpers import assert_close
from sized import Eager, logits_after

from benchmarks.peers import CACHE
from exportkit.contract.manifest import Manifest

_SERVE = """
import multiprocessing.connection, sys, numpy
pipe, names = multiprocessing.connection.Connection(int(sys.argv[1])), {}
try:
    exec(sys.argv[2], names)
    torch = names.get("torch")
    while True:
        outputs = names["step"](*map(torch.tensor if torch else numpy.asarray, pipe.recv()))
        pipe.send([each.detach().numpy() if torch else each for each in outputs])
except Exception as error:
    pipe.send(f"{type(error).__name__}: {error}")
"""
# As (rows, the calls' lengths, padding): a padded prompt, decode steps and a second turn; then one token from nothing.
CALLS = [(3, [19, 1, 1, 6, 1], 4), (1, [1, 1, 40], 0)]


class Raised(Exception):
    """In the other process, which then ends."""


class Stepper:
    """A runner for `logits_after`."""

    def __init__(self, step, folder):
        self.step, self.slots = step, Manifest.read(folder).spec.slots

    def empty(self, batch):
        return [torch.zeros(slot.layout.sized(batch, 0)) for slot in self.slots]

    def __call__(self, ids, mask, positions, past):
        logits, *present = self.step(*(each.contiguous() for each in (ids, mask, positions, *past)))
        return logits.detach(), present


@contextlib.contextmanager
def stepping(code, folder, cwd, package=None):
    """`package` is a folder in .cache, from `make interop`."""
    ours, theirs = multiprocessing.Pipe()
    env = os.environ | {"RUST_BACKTRACE": "0"} | ({"PYTHONPATH": str(CACHE / package)} if package else {})
    command = [sys.executable, "-c", _SERVE, str(theirs.fileno()), code]

    def step(*inputs):
        with contextlib.suppress(BrokenPipeError):  # the example has failed, and its error is waiting
            ours.send([each.numpy() for each in inputs])
        assert ours.poll(600), "the runtime does not answer"
        if isinstance(answer := ours.recv(), str):
            raise Raised(answer)
        return [torch.from_numpy(np.array(each)) for each in answer]

    with ours, subprocess.Popen(command, env=env, cwd=cwd, pass_fds=[theirs.fileno()]) as process:
        theirs.close()
        try:
            yield Stepper(step, folder)
        finally:
            process.kill()


def assert_steps_like_eager(runner, model):
    for call in CALLS:
        assert_close(logits_after(runner, *call), logits_after(Eager(model), *call))
