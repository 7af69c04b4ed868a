"""llama.cpp's quantizations of a checkpoint, made on demand and kept in .cache/gguf."""

import os
import statistics
import subprocess
import sys
import time

from benchmarks.peers import CACHE, checkpoint
from benchmarks.support import THREADS, settle
from exportkit.tasks import texts

_BINDING, _TOOLS = CACHE / "llama", CACHE / "llama.cpp" / "bin"
_CONVERT = CACHE / "llama-source" / "vendor" / "llama.cpp" / "convert_hf_to_gguf.py"
IMATRIX = ", imatrix"


def _made(path, command):
    """`command` gives the arguments that write a file."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        folders = [_BINDING, CACHE / "transformers-4.57.6"]  # the converter reads settings by their names there
        partial, environment = (
            path.with_stem("partial"),
            os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))},
        )
        done = subprocess.run(command(partial), env=environment, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise RuntimeError(f"Making {path} failed:\n{done.stderr[-3000:]}")
        partial.rename(path)
    return path


def _importance_matrix(lossless):
    """From all the text in exportkit's package, none of which the benchmarks judge on."""
    text = lossless.with_name("calibration.txt")
    text.write_text("\n".join(map(texts.read, ["calibration", *(f"held_out/{kind}" for kind in texts.KINDS)])), "utf-8")
    command = [_TOOLS / "llama-imatrix", "-m", lossless, "-f", text, "-c", "256", "--no-ppl", "-o"]
    return _made(lossless.with_name("imatrix.gguf"), lambda out: [*command, out])


def gguf(hub_id, kind):
    """`kind` is F16, or one of llama-quantize's types, with IMATRIX after it for an importance matrix."""
    convert = [sys.executable, _CONVERT, checkpoint(hub_id), "--outtype", "f16", "--outfile"]
    lossless = _made(CACHE / "gguf" / hub_id / "F16.gguf", lambda out: [*convert, out])
    options = ["--imatrix", _importance_matrix(lossless)] if kind.endswith(IMATRIX) else []
    command = [_TOOLS / "llama-quantize", *options, lossless]
    return _made(lossless.with_stem(kind), lambda out: [*command, out, kind.removesuffix(IMATRIX)])


def dequantized(model, path):
    """Give a Llama the file's weights. It then has the logits of a llama.cpp that does not round its activations."""
    sys.path.append(str(_CONVERT.parent / "gguf-py"))
    from gguf import MODEL_ARCH, GGUFReader, dequantize, get_tensor_name_map

    stored = {tensor.name: tensor for tensor in GGUFReader(path).tensors}
    names = get_tensor_name_map(MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        tensor = stored[names.get_name(name, try_suffixes=(".weight",))]
        values = dequantize(tensor.data, tensor.tensor_type)
        if "q_proj" in name or "k_proj" in name:  # the converter interleaves the halves of each head
            values = values.reshape(-1, model.config.head_dim // 2, 2, parameter.shape[1]).swapaxes(1, 2)
        parameter.data = parameter.new_tensor(values).reshape(parameter.shape)
    return model


class LlamaLoop:
    """As `support.Loop`, on a build for this machine's processor."""

    def __init__(self, path, all_logits=False):
        if str(_BINDING) not in sys.path:
            sys.path.append(str(_BINDING))
        from llama_cpp import Llama

        threads = {"n_threads": THREADS, "n_threads_batch": THREADS}
        self.model = Llama(str(path), n_ctx=1024, logits_all=all_logits, verbose=False, **threads)

    def logits(self, ids):
        self.model.reset()
        self.model.eval(ids[0].tolist())
        return self.model.scores[None, : ids.shape[1]].copy()

    def seconds(self, new, past, steps=1):
        """The median time of a step."""
        if self.model.n_tokens < past:
            self.model.eval(list(range(100, 100 + past)))
        self.model.n_tokens, times = past, []
        settle()
        for _ in range(steps):
            start = time.perf_counter()
            self.model.eval(list(range(100, 100 + new)))
            times.append(time.perf_counter() - start)
        return statistics.median(times)
