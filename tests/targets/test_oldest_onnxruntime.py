"""A graph runs in the oldest onnxruntime that its manifest names."""

import numpy as np
import pytest
import torch
from helpers import assert_close, run_python, tokens

import exportkit
from benchmarks.peers import CACHE
from exportkit.contract.manifest import Manifest

pytestmark = pytest.mark.interop

PREFILL_THEN_DECODE = """
import sys, numpy as np, onnxruntime
graph, given, result = sys.argv[1:]
ids, mask = np.load(given).values()
session = onnxruntime.InferenceSession(graph)
states = session.get_inputs()[3:]
types = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
past = [np.zeros([2, *(n if isinstance(n, int) else 0 for n in each.shape[1:])], types[each.type]) for each in states]
for start, end in ((0, 9), (9, 10)):
    feed = [ids[:, start:end], mask[:, :end], (mask.cumsum(1) - 1).clip(0)[:, start:end], *past]
    logits, *past = session.run(None, {each.name: array for each, array in zip(session.get_inputs(), feed)})
np.save(result, logits)
print(onnxruntime.__version__)
"""
FAMILIES = ("llama", "gpt2", "gemma2", "gpt_oss", "qwen3_next")
CASES = [(name, {"target": target}) for name in FAMILIES for target in ("web", "portable")]
CASES += [("llama", {"target": "web", "quantize": bits}) for bits in ("int8", "int4")]
CASES += [("llama", {"target": target, "dtype": "fp16"}) for target in ("web", "portable")]
CASES += [("glm", {"target": "web"})]  # it turns a part of each head
CASES += [("minicpm3", {"target": "ort", **more}) for more in ({}, {"quantize": "int8"})]  # it needs no newer kernel


@pytest.mark.parametrize(("model_type", "options"), CASES, ids=str)
def test_the_oldest_onnxruntime_agrees_with_the_newest(model_type, options, exported, tmp_path):
    _, folder = exported(model_type, **options)
    oldest = Manifest.read(folder).graph.min_onnxruntime
    ids, mask = tokens(2, 10), torch.tensor([[0] * 3 + [1] * 7, [1] * 10])
    np.savez(given := tmp_path / "given.npz", ids, mask)
    arguments = [folder / "onnx" / "model.onnx", given, result := tmp_path / "logits.npy"]
    done = run_python("-c", PREFILL_THEN_DECODE, *arguments, env={"PYTHONPATH": str(CACHE / f"onnxruntime-{oldest}")})
    assert done.stdout.strip() == f"{oldest}.0", done.stderr
    expected = exportkit.load(folder)(ids, mask).logits[:, -1:]
    if options.keys() == {"target"}:
        assert_close(np.load(result), expected)
    else:  # kernels of different ages round activations differently
        assert np.abs(np.load(result) - expected.numpy()).max() < 0.05 * expected.abs().max()
