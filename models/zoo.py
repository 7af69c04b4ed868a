"""Export and check a tiny model of every type, and write the support tables.

    python -m models.zoo                                every type of every task, then docs/models.md
    python -m models.zoo --task text2text-generation    every type of one task, and its table
    python -m models.zoo llama gpt2 --variant ort       some types, and no table

Results are kept in out/zoo under a hash of the code, so an interrupted run goes on where it stopped.
"""

import argparse
import gc
import hashlib
import json
import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial
from pathlib import Path
from typing import get_args

import torch
import transformers

import exportkit
from exportkit.compat.transformers import versions
from exportkit.contract.options import TEXT_GENERATION, GraphOptions, Task
from exportkit.loading.source import open_source
from exportkit.lowering import verifier
from exportkit.pipeline.build import build
from exportkit.pipeline.check import check_new_export, require_passed
from exportkit.pipeline.products import Job
from exportkit.pipeline.stages import TRACED, run_stages
from models.table import VARIANTS, write_table, write_task_table
from models.tasks import export_tiny, task_types
from models.tiny import Unbuilt, tiny_model

ROOT = Path(__file__).parent.parent


def fingerprint():
    files = [*(ROOT / "exportkit").rglob("*.py"), *(ROOT / "models").glob("*.toml"), *(ROOT / "models").glob("*.py")]
    files.remove(ROOT / "models" / "table.py")
    content = b"".join(path.read_bytes() for path in sorted(files)) + repr(versions()).encode()
    return hashlib.sha256(content).hexdigest()[:12]


def refusal(error):
    return {"verdict": f"exit {error.exit_status}", "reason": " ".join(str(error).split())}


def try_variant(model, job, traced, seeds):
    """The verdict on one export. Further seeds check the same export on other tokens."""
    start = time.monotonic()
    try:
        manifest = build(job, traced)
        require_passed(report := check_new_export(job.source, job.folder, manifest))
    except exportkit.ExportkitError as error:
        return refusal(error)
    reports = [report, *(exportkit.check(job.folder, model, seed=seed) for seed in range(1, seeds))]
    return verdict(reports, manifest.graph.notes, manifest.graph.fusions, start)


def verdict(reports, notes, fusions, start):
    scenarios = [scenario for report in reports for scenario in report.scenarios]
    not_run = {each.name: each.reason for each in scenarios if each.status == "not run"}
    alarms = [f"{each.name}: {each.explanation}" for report in reports for each in report.failures]
    left_out = f"Not run: {', '.join(not_run)} ({next(iter(not_run.values()))})." if not_run else ""
    return {
        "verdict": "fails on another seed" if alarms else "partly checked" if not_run else "passes",
        "reason": " ".join([*alarms[:1], left_out, *notes]).strip(),
        "fusions": fusions,
        "error": max(each.error or 0 for each in scenarios),
        "seconds": round(time.monotonic() - start, 1),
    }


def try_type(model_type, variants, seeds):
    """Tracing is most of the cost and is the same for every variant, so they share one trace."""
    model, verdicts = tiny_model(model_type), {}
    with tempfile.TemporaryDirectory() as scratch:
        try:
            source = open_source(model)
            traced = run_stages(Job(source, GraphOptions(), Path(scratch)), until=TRACED)
        except exportkit.ExportkitError as error:
            return dict.fromkeys(variants, refusal(error))
        for variant in variants:
            job = Job(source, GraphOptions(**VARIANTS[variant]), Path(tempfile.mkdtemp(dir=scratch)))
            verdicts[variant] = try_variant(model, job, traced, seeds if variant == "ort" else 1)
    return verdicts


def try_task(task, model_type):
    """The verdict on one type of another task than text generation, as a user would export it."""
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        try:
            _, _, exported = export_tiny(task, model_type, Path(scratch) / "export")
        except Unbuilt as reason:
            return {"ort": {"verdict": "untried", "reason": str(reason)}}
        except exportkit.ExportkitError as error:
            return {"ort": refusal(error) | {"seconds": round(time.monotonic() - start, 1)}}
    return {"ort": verdict([exported.report], exported.notes, exported.fusions, start)}


def _start_worker():
    verifier.between_passes = True
    gc.set_threshold(100_000, 50)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)


def _results(store, names, job):
    """What `job(name)` gives for each name, kept in the store."""
    store.mkdir(parents=True, exist_ok=True)
    files = {name: store / f"{name}.json" for name in names}
    with ProcessPoolExecutor(os.cpu_count(), multiprocessing.get_context("spawn"), _start_worker) as pool:
        waiting = {pool.submit(job, name): name for name in files if not files[name].exists()}
        for done in as_completed(waiting):
            name = waiting[done]
            if done.exception():  # not one of exportkit's own errors, so a fault to fix and no verdict to keep
                print(name, "CRASHED", str(done.exception().__cause__ or done.exception())[-700:], flush=True)
                continue
            files[name].with_suffix(".part").write_text(json.dumps(done.result()), encoding="utf-8")
            files[name].with_suffix(".part").replace(files[name])
            print(name, *(f"{variant}: {each['verdict']}." for variant, each in done.result().items()), flush=True)
    return {name: json.loads(file.read_text(encoding="utf-8")) for name, file in files.items() if file.exists()}


def _run_task(task, arguments):
    """Returns whether every type has a verdict."""
    names, page = arguments.types or task_types(task), ROOT / "docs" / "models.md"
    if task != TEXT_GENERATION:
        found = _results(ROOT / "out" / "zoo" / f"{fingerprint()}-{task}", names, partial(try_task, task))
        if len(found) == len(names) and not arguments.types:
            write_task_table(task, {name: each["ort"] for name, each in found.items()}, page)
        return len(found) == len(names)
    variants = arguments.variant or VARIANTS
    store = ROOT / "out" / "zoo" / "-".join([fingerprint(), str(arguments.seeds), *variants])
    found = _results(store, names, partial(try_type, variants=variants, seeds=arguments.seeds))
    if len(found) == len(names) and not arguments.types and not arguments.variant:
        write_table({(name, t): found[name][t] for name in found for t in variants}, arguments.seeds, page)
    return len(found) == len(names)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*")
    parser.add_argument("--task", action="append", choices=get_args(Task))
    parser.add_argument("--variant", action="append", choices=list(VARIANTS), help="for text-generation")
    parser.add_argument("--seeds", type=int, default=1, help="seeds to check on its default variant")
    arguments = parser.parse_args()
    tasks = arguments.task or ([TEXT_GENERATION] if arguments.types or arguments.variant else get_args(Task))
    are_complete = [_run_task(task, arguments) for task in tasks]
    if not all(are_complete):
        sys.exit(1)


if __name__ == "__main__":
    main()
