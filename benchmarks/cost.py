"""Whole-process time and memory of exporting and of checking SmolLM2."""

import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.peers import checkpoint, command
from benchmarks.support import EXPORT, compile_package, in_turns, measured, ours, summary


def run():
    compile_package()
    with tempfile.TemporaryDirectory() as scratch:
        source, out, peaks = checkpoint(), Path(scratch, "out"), {}
        commands = {
            "exportkit --no-check": [*EXPORT, source, "-o", out, "--no-check"],
            "builder": command("builder", source, out),
            "mobius": command("mobius", source, out),
            "exportkit check": [sys.executable, "-m", "exportkit", "check", ours()],
        }

        def timing(name):
            seconds, peaks[name] = measured(commands[name])
            shutil.rmtree(out, ignore_errors=True)
            return seconds

        found = summary(in_turns({name: lambda name=name: timing(name) for name in commands}, 5), "builder")
    return {"cost": {name: row | {"peak": peaks[name]} for name, row in found.items()}}
