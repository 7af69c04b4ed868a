"""A plain onnxruntime loop for any tool's fp32 decoder, which reads the graph's inputs to feed it."""

import json
import re
import statistics
import time

import numpy as np
import onnxruntime

from benchmarks.support import settle

CAPACITY = 1088
_TYPES = {"tensor(float)": np.float32, "tensor(int64)": np.int64, "tensor(int32)": np.int32, "tensor(bool)": np.bool_}
_PAST = re.compile(r"^past(_key_values|_states)?")


def _value(array):
    return onnxruntime.OrtValue.ortvalue_from_numpy(array)


class State:
    def __init__(self, declared, folder):
        self.past, self.present, self.dtype = declared.name, _PAST.sub("present", declared.name), _TYPES[declared.type]
        self.sizes = [1, *declared.shape[1:]] if declared.shape else []
        if "kv_cache_dim" in self.sizes:  # the builder's name for the size of a head
            decoder = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]
            self.sizes[self.sizes.index("kv_cache_dim")] = decoder["head_size"]
        self.kind = "fixed" if all(isinstance(size, int) for size in self.sizes) else "growing"

    def filled(self, length, value):
        return _value(np.full([size if isinstance(size, int) else length for size in self.sizes], value, self.dtype))


class AnyLoop:
    """One row. Each state of a kind in `in_place` has one buffer as its past and its present."""

    def __init__(self, folder, threads, in_place=("growing", "fixed")):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        self.session = onnxruntime.InferenceSession(str(next(folder.rglob("model.onnx"))), options)
        self.clock = time.process_time if threads == 1 else time.perf_counter  # the first serves on a busy machine too
        self.states = [State(each, folder) for each in self.session.get_inputs() if _PAST.match(each.name)]
        self.inputs = [each for each in self.session.get_inputs() if not _PAST.match(each.name)]
        self.in_place = in_place
        self.start()

    def start(self, past=0):
        """With a `past`, the state is made up, and serves only for timing."""
        self.past, self.binding, self.held = past, self.session.io_binding(), {}
        self.moving = [state for state in self.states if state.kind not in self.in_place]
        for name in ("logits", *(state.present for state in self.moving)):
            self.binding.bind_output(name)
        for state in self.states:
            self.held[state] = state.filled(past if state in self.moving else CAPACITY, 0.01 if past else 0)
            if state not in self.moving:
                self.binding.bind_ortvalue_input(state.past, self.held[state])
                self.binding.bind_ortvalue_output(state.present, self.held[state])

    def run(self, ids):
        """The logits of the tokens that follow what it has seen, as an OrtValue."""
        total = self.past + len(ids)
        feed = {"input_ids": ids, "attention_mask": np.ones(total), "position_ids": np.arange(self.past, total)}
        for each in self.inputs:
            rows = (3, 1, 1) if len(each.shape) == 3 else (1, 1)  # positions in time, height and width
            self.binding.bind_cpu_input(each.name, np.tile(feed[each.name].astype(_TYPES[each.type]), rows))
        self.binding.bind_output("logits")
        for state in self.moving:
            self.binding.bind_ortvalue_input(state.past, self.held[state])
            self.binding.bind_output(state.present)
        self.session.run_with_iobinding(self.binding)
        outputs = self.binding.get_outputs()
        self.held.update(zip(self.moving, outputs[1:], strict=False))
        self.past = total
        return outputs[0]

    def last_logits(self, ids, prompt):
        """After the first `prompt` tokens, and after each later one."""
        self.start()
        return np.stack([self.run(part).numpy()[0, -1].copy() for part in np.split(ids, range(prompt, len(ids)))])

    def seconds(self, parts, past=0):
        """The median time of a step, with one for each of the `parts`."""
        self.start(past)
        settle()
        times = []
        for part in parts:
            start = self.clock()
            self.run(part)
            times.append(self.clock() - start)
        return statistics.median(times)
