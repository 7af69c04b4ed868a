"""What a release promised still holds: its folders open, and programs written against it run.

tests/released/write.py says where the records come from, and how to add a release.
"""

import json
import tarfile

import pytest
import torch
import transformers
from helpers import ROOT, assert_all_passed, cli, copy_of, graph_of, needs_v5, save_checkpoint, slow_if
from released.interface import describe
from released.write import EXPORTS

import exportkit
from exportkit.cli.streaming import MAX_NEW_TOKENS
from exportkit.targets import TARGETS
from models.tiny import tiny_model

RELEASED = ROOT / "tests" / "released"
QUICK = ("ort", "int4")
pytestmark = needs_v5  # the source checkpoints are in its format


def mostly_slow(names):
    return slow_if(names, lambda name: name not in QUICK)


@pytest.fixture(scope="module", params=[path.name.removesuffix(".tar.xz") for path in RELEASED.glob("*.tar.xz")])
def release(request, tmp_path_factory):
    """A release's folders, unpacked. They may not be changed."""
    root = tmp_path_factory.mktemp("released") / request.param
    with tarfile.open(RELEASED / f"{request.param}.tar.xz") as archive:
        archive.extractall(root, filter="data")
    return root


def record_of(release, name):
    record = json.loads((release / "record.json").read_text())
    if name not in record:
        pytest.skip(f"{release.name} had no such export")
    return record[name] | {"source": release / "sources" / record[name]["source"]}


def generated(folder, record):
    prompt = {name: torch.tensor(rows) for name, rows in record["prompt"].items()}
    return exportkit.load(folder).generate(**prompt, max_new_tokens=8, do_sample=False).tolist()


def signature_of(folder):
    """The names, types and axes of a graph's inputs and outputs, in order."""
    graph = graph_of(folder).graph
    return [[(each.name, each.type) for each in values] for values in (graph.input, graph.output)]


@pytest.mark.parametrize("name", EXPORTS)
def test_a_released_folder_generates_the_same_tokens(name, release):
    record = record_of(release, name)
    assert generated(release / name, record) == record["tokens"]


@pytest.mark.parametrize("name", mostly_slow(EXPORTS))
def test_a_released_folder_passes_the_check(name, release):
    report = exportkit.check(release / name, record_of(release, name)["source"])
    assert report.passed, report.verdict
    then = json.loads((release / name / "parity.json").read_text())
    passed = {each.name for each in report.scenarios if each.status == "passed"}
    assert {each["name"] for each in then["scenarios"] if each["status"] == "passed"} <= passed


@pytest.mark.parametrize("name", mostly_slow(EXPORTS))
def test_force_replaces_a_released_folder_with_one_of_the_same_signature(name, release, tmp_path):
    record, folder = record_of(release, name), copy_of(release / name, tmp_path)
    with pytest.raises(exportkit.InputError, match="--force"):
        exportkit.export(record["source"], folder, **record["options"])
    exported = exportkit.export(record["source"], folder, check=False, force=True, **record["options"])
    then = {path.relative_to(release / name).as_posix() for path in (release / name).rglob("*") if path.is_file()}
    assert then - set(exported.files) == {"parity.json"}
    assert not (folder / "parity.json").exists()
    if name != "pt2":
        assert signature_of(folder) == signature_of(release / name)
    if "quantize" not in record["options"]:  # a better rounding may pick other tokens
        assert generated(folder, record) == record["tokens"]


def breaks(kind, then, now):
    """Whether an entry of the interface changed so that an old program could notice."""
    if kind == "function":
        placed = [[each for each in version if "POSITIONAL" in each[1]] for version in (then, now)]
        added = [each for each in now if each not in then and not each[1].startswith("VAR")]
        lost = [each for each in then if each not in now]
        return bool(lost) or placed[1][: len(placed[0])] != placed[0] or any(each[2] == "required" for each in added)
    if kind == "flag":
        is_narrower = now["required"] > then["required"] or not set(then["choices"]) <= set(now["choices"])
        kept = ("repeats", "switch") if then["required"] else ("repeats", "switch", "default")
        return is_narrower or any(now[name] != then[name] for name in kept)
    return then != now


def test_names_signatures_and_flags_are_kept(release):
    then, now = json.loads((RELEASED / f"{release.name}.json").read_text()), describe(exportkit.load(release / "ort"))
    assert [name for name in then if name not in now] == []
    # `dtype` is left to the target, and each released one takes fp32.
    assert {TARGETS[name].default_dtype for name in ("ort", "web", "portable")} == {"fp32"}
    then["flag: export --dtype"]["default"] = None
    next(each for each in then["function: exportkit:export"] if each[0] == "dtype")[2] = "None"
    # `--max-new-tokens` is left to the task, and text generation takes the released number.
    assert then["flag: generate --max-new-tokens"]["default"] == MAX_NEW_TOKENS
    then["flag: generate --max-new-tokens"]["default"] = None
    assert {name: now[name] for name in then if breaks(name.split(":")[0], then[name], now[name])} == {}
    added = [name for name in now if name.startswith("flag") and name not in then and now[name]["required"]]
    assert [name for name in added if f"flag: {name.split()[1]} --verbose" in then] == []


def test_results_keep_their_attributes_and_json_keys(release, tmp_path):
    source = release / "sources" / "llama"
    exported = exportkit.export(source, tmp_path / "out", check=False)
    assert (exported.path, exported.report, exported.notes) == (tmp_path / "out", None, [])
    assert exported.fusions["attention"] == 2
    assert exported.files["config.json"] == (tmp_path / "out" / "config.json").stat().st_size

    report = exportkit.check(release / "int8", source, scenarios="decode")
    assert_all_passed(report)
    assert (bool(report), report.verdict, report.failures, report.prompts) == (True, "PASSED: 1 passed", [], [])
    then, now = json.loads((release / "int8" / "parity.json").read_text()), json.loads(report.to_json())
    assert set(then) <= set(now)
    assert set(then["scenarios"][0]) <= set(now["scenarios"][0])

    other = transformers.AutoModelForCausalLM.from_pretrained(source)
    other.model.layers[1].self_attn.v_proj.weight.data *= 2
    (failure,) = exportkit.check(release / "ort", other, scenarios="decode").failures
    assert (failure.name, failure.status, failure.divergence.layer) == ("decode", "failed", 1)
    assert failure.error > 0.01
    assert failure.divergence.step in failure.explanation and failure.divergence.tensor in failure.explanation
    assert "decode" in failure.replay
    assert failure.stage is None or failure.stage in failure.explanation


def test_errors_keep_their_base_and_exit_status():
    errors = (exportkit.ParityError, exportkit.InputError, exportkit.ExportError)
    assert [error.exit_status for error in errors] == [1, 2, 3]
    assert all(issubclass(error, exportkit.ExportkitError) for error in errors)


@pytest.mark.slow
def test_the_commands_keep_their_exit_statuses(release, tmp_path):
    source, check = release / "sources" / "llama", ["check", release / "ort", "--scenario", "decode", "--model"]
    other = transformers.AutoModelForCausalLM.from_pretrained(source)
    other.lm_head.weight.data *= 2
    other.save_pretrained(tmp_path / "other")
    no_cache = save_checkpoint(tiny_model("openai-gpt"), tmp_path / "no-cache")
    assert cli(*check, source).returncode == 0
    assert cli(*check, tmp_path / "other").returncode == 1
    assert cli("export", source, "-o", release / "ort").returncode == 2
    assert cli("export", no_cache, "-o", tmp_path / "out").returncode == 3
