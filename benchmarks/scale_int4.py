"""Time and memory of int4, with its calibration, on the largest synthetic checkpoint."""

import tempfile
from pathlib import Path

from benchmarks.scale import SIZES, synthesize
from benchmarks.support import EXPORT, measured


def run():
    with tempfile.TemporaryDirectory() as scratch:
        synthesize(source := Path(scratch, "source"), *SIZES["3B"])
        command = [*EXPORT, source, "-o", Path(scratch, "out"), "--no-check", "--quantize", "int4"]
        return {"scale, int4": {"3B": measured(command)}}
