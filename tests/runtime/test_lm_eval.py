"""A loaded export in lm-eval's HFLM. It has libraries of its own, so it runs in another process."""

import json
import os

import numpy as np
import pytest
from helpers import run_python, save_checkpoint

import exportkit
from benchmarks.peers import CACHE
from models.tiny import tiny_model

pytestmark = pytest.mark.interop

SCRIPT = """
import json, sys
import datasets, exportkit, lm_eval, pyarrow, transformers
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

checkpoint, folder = sys.argv[1:]
pairs = [("The sky is", " blue"), ("The sky is", " green"), ("", "No context"), ("A b c " * 20, "past the length")]
pairs += [("One token:", "a"), ("One token:", "b")]
texts = [("Short",), ("Several windows of text. " * 6,)]
stops = {"until": ["e", "%"], "max_gen_toks": 8}
prompts = [("Once upon", stops), ("A longer prompt than that", stops), ("Beams", stops | {"num_beams": 2})]
rows = [{"question": f"{n} and {n}?", "choices": [str(2 * n), "none", "a few"], "answer": 0} for n in range(6)]
task = {
    "task": "sums", "output_type": "multiple_choice", "test_split": "test",
    "custom_dataset": lambda **_: {"test": datasets.Dataset(pyarrow.Table.from_pylist(rows), fingerprint="sums")},
    "doc_to_text": "question", "doc_to_choice": "choices", "doc_to_target": "answer",
    "metric_list": [{"metric": "acc"}],
}

def results(model, batch_size):
    lm = HFLM(model, batch_size=batch_size, max_batch_size=4, max_length=48)
    found = {
        kind: getattr(lm, kind)([Instance(kind, {}, each, index) for index, each in enumerate(arguments)])
        for kind, arguments in (("loglikelihood", pairs), ("loglikelihood_rolling", texts), ("generate_until", prompts))
    }
    only_ours = TaskManager(include_defaults=False)
    samples = lm_eval.simple_evaluate(lm, tasks=[dict(task)], task_manager=only_ours)["samples"]["sums"]
    return found | {"task": [score for sample in samples for score, _ in sample["filtered_resps"]]}

eager = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, attn_implementation="eager")
models = (exportkit.load(folder, threads=1), eager)
print(json.dumps([[results(model, size) for model in models] for size in (1, 3, "auto")]))
"""


@pytest.mark.parametrize(
    ("model_type", "options"), [("llama", {}), ("gpt2", {}), ("qwen3_next", {}), ("mistral", {"format": "pt2"})]
)
def test_hflm_gives_eagers_results(model_type, options, tmp_path, out):
    checkpoint = save_checkpoint(tiny_model(model_type), tmp_path / "model")
    exportkit.export(checkpoint, out, check=False, **options)
    paths = [CACHE.parent, CACHE / "lm_eval"]
    offline = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hf")}
    done = run_python("-c", SCRIPT, checkpoint, out, env=offline)
    assert done.returncode == 0, done.stderr[-1500:]
    for ours, theirs in json.loads(done.stdout.splitlines()[-1]):
        assert ours.pop("generate_until") == theirs.pop("generate_until")
        assert len(ours["task"]) == 18
        for kind, expected in theirs.items():
            np.testing.assert_allclose(np.array(ours[kind], float), np.array(expected, float), rtol=1e-4)
