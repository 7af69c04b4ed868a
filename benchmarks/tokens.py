"""Time the tokens of a `generate`. As a program, it does so for optimum, which needs an environment of its own."""

import json
import sys
import time

import onnxruntime
import torch
import transformers

NEW = 48


class Clock:
    """A logits processor that notes each greedy token, and when it was known."""

    def __init__(self):
        self.start, self.times, self.tokens = time.perf_counter(), [], []

    def __call__(self, _, scores):
        self.tokens.append(int(scores.numpy().argmax()))
        self.times.append(time.perf_counter())
        return scores

    def result(self):
        first, last = self.times[0], self.times[-1]
        return {"first": first - self.start, "step": (last - first) / (len(self.times) - 1), "tokens": self.tokens}


def timed(model, inputs):
    clock = Clock()
    model.generate(**inputs, logits_processor=[clock], min_new_tokens=NEW, max_new_tokens=NEW, do_sample=False)
    return clock.result()


def session_options(threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return options


def serve(kind, folder, inputs_file, threads):
    """One `generate` for each line of input. As in ours, torch has one thread beside onnxruntime's."""
    import optimum.onnxruntime

    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    # With its merged decoder, it gives flan-T5 an empty past of the wrong head size.
    settings = {"session_options": session_options(int(threads)), "use_merged": False}
    model = getattr(optimum.onnxruntime, kind).from_pretrained(folder, **settings)
    inputs = torch.load(inputs_file)
    for _ in sys.stdin:
        print(json.dumps(timed(model, inputs)), flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
