"""SmolLM2 in other people's runtimes, by the manual's own examples, and other exporters' graphs in our check."""

import ast
import subprocess

import pytest
import torch
import transformers
from helpers import assert_all_passed, examples, run_python

import exportkit
from benchmarks import peers

pytestmark = pytest.mark.interop
PROMPTS = ["The capital of France is", "Once"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A working directory with the folders that the examples name."""
    home = tmp_path_factory.mktemp("interop")
    exportkit.export(peers.SMOLLM2, home / "out" / "smollm2", check=False)
    exportkit.export(peers.SMOLLM2, home / "out" / "smollm2-web", target="web")
    (home / "node_modules").symlink_to(peers.CACHE / "node" / "node_modules")
    return home


@pytest.fixture(scope="module")
def answers():
    tokenizer = transformers.AutoTokenizer.from_pretrained(peers.checkpoint())
    model = transformers.AutoModelForCausalLM.from_pretrained(peers.checkpoint(), dtype=torch.float32)
    prompts = [tokenizer(prompt, return_tensors="pt").input_ids for prompt in PROMPTS]
    return [tokenizer.decode(model.generate(ids, max_new_tokens=12)[0, ids.shape[1] :]) for ids in prompts]


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("runtime", ["optimum", "@huggingface/transformers"])
def test_a_runtime_gives_eagers_tokens(runtime, count, home, answers):
    (code,) = (each for each in examples("docs/runtimes.md") + examples("docs/browser.md", "js") if runtime in each)
    code = code if count == 2 else code.replace(', "Once"', "")
    if runtime.startswith("@"):
        done = subprocess.run(["node", "--input-type=module", "-e", code], cwd=home, capture_output=True, text=True)
    else:
        done = run_python("-c", code, cwd=home, env=peers.optimum_environment() if runtime == "optimum" else {})
    assert done.returncode == 0, done.stderr
    assert [ast.literal_eval(line) for line in done.stdout.splitlines()] == answers[:count]


def results(tool):
    return {each.name: each for each in exportkit.check(peers.exported(tool), peers.SMOLLM2).scenarios}


def test_optimums_graph_passes_everything():
    assert_all_passed(exportkit.check(peers.exported("optimum"), peers.SMOLLM2))


@pytest.mark.parametrize("tool", ["builder", "mobius"])
def test_hand_built_graphs_are_right_only_when_padded_right(tool):
    found = results(tool)
    failed = {name for name, each in found.items() if each.status != "passed"}
    assert failed == {"left-pad-row0", "left-pad-row1", "left-pad-far", "second-turn-batch", "second-turn-padded"}
    assert found["left-pad-row1"].steps[0].errors["logits"] > 0.3
    assert "raised" in found["second-turn-batch"].reason


@pytest.mark.parametrize("tool", ["builder-int8", "builder-int4", "builder-int4-mixed"])
def test_the_builders_quantized_graphs_are_as_right_as_its_fp32_one(tool):
    report = exportkit.check(peers.exported(tool), peers.SMOLLM2)
    failed = {each.name for each in report.scenarios if each.status != "passed"}
    assert failed == {each.name for each in results("builder").values() if each.status != "passed"}
    assert 0 < report.quality.kl < (0.02 if tool == "builder-int8" else 1)


def test_transformers_exporters_takes_row_0s_positions_for_all():
    found = results("exporters")
    assert found["left-pad-row0"].divergence.step == "step 0 (prefill)"
    assert "wrong rows: 1" in found["left-pad-row0"].reason
    assert {found[name].status for name in ("decode", "long-prompt", "second-turn-batch", "reorder")} == {"passed"}
