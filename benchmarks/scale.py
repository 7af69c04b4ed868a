"""Time, memory and disk space of whole exports with their check, beside the estimates. Needs 30 GB of disk."""

import shutil
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path

from benchmarks.support import EXPORT, measured
from benchmarks.synthetic import llama, mixtral, synthesize
from exportkit.contract.options import GraphOptions
from exportkit.loading.source import open_source
from exportkit.pipeline.estimate import exporting

EXPERTS = mixtral(1024, 512, layers=12, experts=48, chosen=4)
CASES = {
    "4 layers": (llama(1024, 2816, 4, tied=False), None),
    "40 layers": (llama(1024, 2816, 40, tied=False), None),
    "experts": (EXPERTS, "int8"),
    "experts, int4": (EXPERTS, "int4"),
    "1.9B": (llama(4096, 14336, 4, tied=False), "int8"),
    "8B": (llama(4096, 14336, 32, tied=False), "int8"),
}


@contextmanager
def watching_disk(folder):
    """Gives a list of the bytes that are taken meanwhile, by all processes: temporary files have no name."""
    before, taken, done = shutil.disk_usage(folder).free, [0], threading.Event()

    def watch():
        while not done.wait(0.1):
            taken.append(before - shutil.disk_usage(folder).free)

    threading.Thread(target=watch).start()
    try:
        yield taken
    finally:
        done.set()


def exported(config, quantize):
    with tempfile.TemporaryDirectory() as scratch:
        parameters = synthesize(source := Path(scratch, "source"), config)
        estimate = exporting(open_source(source).sizes, [GraphOptions(quantize=quantize)], streams=True, check=True)
        options = ["--quantize", quantize] if quantize else []
        with watching_disk(scratch) as taken:
            seconds, memory = measured([*EXPORT, source, "-o", Path(scratch, "out"), *options])
    return {
        "parameters": parameters,
        "seconds": round(seconds),
        "memory": memory,
        "estimated memory": round(estimate.memory),
        "disk": max(taken),
        "estimated disk": round(estimate.disk),
    }


def run():
    return {"scale": {name: exported(*case) for name, case in CASES.items()}}
