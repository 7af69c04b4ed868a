"""Time and memory of int4, with its calibration and without the check, on a synthetic checkpoint of 3B."""

import tempfile
from pathlib import Path

from benchmarks.support import EXPORT, measured
from benchmarks.synthetic import llama, synthesize


def run():
    with tempfile.TemporaryDirectory() as scratch:
        synthesize(source := Path(scratch, "source"), llama(3072, 8192, 27))
        command = [*EXPORT, source, "-o", Path(scratch, "out"), "--no-check", "--quantize", "int4"]
        return {"scale, int4": {"3B": measured(command)}}
