"""Export and check a tiny model of every decoder type, and write the support table.

    python -m models.zoo                             every type in every variant, then docs/models.md
    python -m models.zoo llama gpt2 --variant ort    some of them, and no table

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
from pathlib import Path

import torch
import transformers

import exportkit
from exportkit.compat.transformers import versions
from exportkit.contract.options import GraphOptions
from exportkit.loading.source import open_source
from exportkit.lowering import verifier
from exportkit.pipeline.build import build
from exportkit.pipeline.check import check_new_export, require_passed
from exportkit.pipeline.products import Job
from exportkit.pipeline.stages import TRACED, run_stages
from models.table import VARIANTS, write_table
from models.tiny import tiny_model, types

ROOT = Path(__file__).parent.parent


def fingerprint():
    files = [*(ROOT / "exportkit").rglob("*.py"), *(ROOT / "models").glob("*.toml"), ROOT / "models" / "tiny.py"]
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
    scenarios = [scenario for report in reports for scenario in report.scenarios]
    not_run = {each.name: each.reason for each in scenarios if each.status == "not run"}
    alarms = [f"{each.name}: {each.explanation}" for report in reports for each in report.failures]
    left_out = f"Not run: {', '.join(not_run)} ({next(iter(not_run.values()))})." if not_run else ""
    return {
        "verdict": "fails on another seed" if alarms else "partly checked" if not_run else "passes",
        "reason": " ".join([*alarms[:1], left_out, *manifest.graph.notes]).strip(),
        "fusions": manifest.graph.fusions,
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


def _start_worker():
    verifier.between_passes = True
    gc.set_threshold(100_000, 50)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*")
    parser.add_argument("--variant", action="append", choices=list(VARIANTS))
    parser.add_argument("--seeds", type=int, default=1, help="seeds to check on the default variant")
    arguments = parser.parse_args()
    variants = arguments.variant or VARIANTS
    store = ROOT / "out" / "zoo" / "-".join([fingerprint(), str(arguments.seeds), *variants])
    store.mkdir(parents=True, exist_ok=True)
    files = {name: store / f"{name}.json" for name in arguments.types or types()}

    with ProcessPoolExecutor(os.cpu_count(), multiprocessing.get_context("spawn"), _start_worker) as pool:
        waiting = {
            pool.submit(try_type, name, variants, arguments.seeds): name for name in files if not files[name].exists()
        }
        for done in as_completed(waiting):
            name = waiting[done]
            if done.exception():  # not one of exportkit's own errors, so a fault to fix and no verdict to keep
                print(name, "CRASHED", str(done.exception().__cause__ or done.exception())[-700:], flush=True)
                continue
            files[name].with_suffix(".part").write_text(json.dumps(done.result()), encoding="utf-8")
            files[name].with_suffix(".part").replace(files[name])
            print(name, *(f"{variant}: {each['verdict']}." for variant, each in done.result().items()), flush=True)

    if not all(file.exists() for file in files.values()):
        sys.exit(1)
    if not arguments.types and not arguments.variant:
        found = {name: json.loads(file.read_text(encoding="utf-8")) for name, file in files.items()}
        write_table(
            {(name, t): found[name][t] for name in found for t in variants},
            arguments.seeds,
            ROOT / "docs" / "models.md",
        )


if __name__ == "__main__":
    main()
