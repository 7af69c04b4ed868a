"""Timing in turns, so that a noisy machine treats every side alike."""

import compileall
import functools
import itertools
import statistics
import subprocess
import sys
import time

import numpy as np
import onnxruntime

from benchmarks.peers import CACHE, ROOT, SMOLLM2, checkpoint

THREADS = 2
SESSIONS = 3
EXPORT = [sys.executable, "-m", "exportkit", "export"]

# A child's peak starts at its parent's size, so a small process stands in between.
_MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def in_turns(sides, rounds):
    """For each side, the seconds that its function returned in each round. The order alternates."""
    found = {name: [] for name in sides}
    for turn in range(rounds):
        for name in list(sides)[:: -1 if turn % 2 else 1]:
            found[name].append(sides[name]())
    return found


def settle(seconds=0.05):
    """Let the last side's threads stop spinning."""
    time.sleep(seconds)


def rotating(functions):
    """Calls each in its turn. Where a session's weights land in memory moves its speed by 3%, so sides have several."""
    turns = itertools.cycle(functions)
    return lambda: next(turns)()


def summary(seconds, base):
    """Each side's median, and the median of its ratios to `base` within a round."""
    return {
        name: {
            "seconds": statistics.median(times),
            "ratio": statistics.median(each / other for each, other in zip(times, seconds[base], strict=True)),
        }
        for name, times in seconds.items()
    }


def measured(command):
    """The seconds and the peak resident bytes of a whole process."""
    done = subprocess.run([sys.executable, "-c", _MEASURE, *command], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stderr[-2000:]}")
    seconds, peak = done.stdout.split()
    return float(seconds), int(peak) * (1 if sys.platform == "darwin" else 1024)


def compile_package():
    """As pip does for each installed tool. Without bytecode, a checkout would be compiled anew in each process."""
    compileall.compile_dir(ROOT / "exportkit", quiet=1)


@functools.cache
def ours(*options, hub_id=SMOLLM2):
    """A fresh export with these options."""
    folder = CACHE / "ours" / "".join([hub_id.partition("/")[2], *options])
    measured([*EXPORT, checkpoint(hub_id), "-o", folder, "--no-check", "--force", *options])
    return folder


def graph_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("model.onnx*"))


class Loop:
    """The same plain onnxruntime loop for any SmolLM2 graph, with one buffer as past and present."""

    def __init__(self, folder, capacity=2304):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = THREADS, 3
        self.session = onnxruntime.InferenceSession(str(next(folder.rglob("model.onnx"))), options)
        self.names = [each.name for each in self.session.get_inputs()]
        self.binding, self.buffers = self.session.io_binding(), []
        self.binding.bind_output("logits")
        for name in (name for name in self.names if name.startswith("past")):
            self.buffers.append(onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros((1, 3, capacity, 64), np.float32)))
            self.binding.bind_ortvalue_input(name, self.buffers[-1])
            self.binding.bind_ortvalue_output(name.replace("past_key_values", "present"), self.buffers[-1])

    def run(self, ids, past=0):
        total = past + ids.shape[1]
        feed = {"input_ids": ids, "attention_mask": np.ones((1, total)), "position_ids": np.arange(past, total)[None]}
        for name in feed.keys() & self.names:
            self.binding.bind_cpu_input(name, feed[name].astype(np.int64))
        self.binding.bind_output("logits")
        self.session.run_with_iobinding(self.binding)

    def logits(self, ids):
        self.run(ids)
        return self.binding.get_outputs()[0].numpy()

    def seconds(self, new, past, steps=1):
        """The median time of a step."""
        settle()
        times = []
        for step in range(steps):
            start = time.perf_counter()
            self.run(np.arange(100, 100 + new)[None], past + step)
            times.append(time.perf_counter() - start)
        return statistics.median(times)
