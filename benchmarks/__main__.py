"""Run benchmarks, keep their results in out/benchmarks.json, and draw the chart in docs/."""

import importlib
import json
import sys

from matplotlib import pyplot

from benchmarks.peers import ROOT

NAMES = ("speed", "families", "generation", "whole", "cost", "quantization", "experts", "caches", "devices")
NAMES += ("quality", "scale", "scale_int4")
RESULTS = ROOT / "out" / "benchmarks.json"
OURS, THEIRS = "#1f6fb2", "#9aa4ae"


def draw(results):
    figure, (left, right) = pyplot.subplots(1, 2, figsize=(10, 3.4), layout="constrained")
    bars = {
        f"{name}, {task}": 1 / row["ratio"]
        for task in ("decode after 128", "decode after 2048", "first of 2048")
        for name, row in results[task].items()
        if name != "builder"
    }
    drawn = left.barh(list(bars), list(bars.values()), color=[OURS if "exportkit" in name else THEIRS for name in bars])
    left.bar_label(drawn, fmt="%.2f", label_type="center", color="white")
    left.axvline(1, color="black", linewidth=0.8)
    left.set(title="fp32 speed (builder = 1)", ylim=left.get_ylim()[::-1])
    for name, row in results["quantization"].items():
        if "kl" in row:
            point = row["bytes"] / 2**20, row["kl"]
            right.plot(*point, "o", color=OURS if "exportkit" in name else THEIRS)
            right.annotate(name, point, (6, 2), textcoords="offset points")
    right.set(title="Quantized: lower and smaller is better", xlabel="MiB", ylabel="KL", yscale="log", xlim=(60, 340))
    right.margins(y=0.12)
    figure.savefig(ROOT / "docs" / "benchmarks.png", dpi=110)


def main():
    if unknown := set(sys.argv[1:]) - set(NAMES):
        sys.exit(f"No benchmark is named {unknown.pop()}. There are: {', '.join(NAMES)}.")
    RESULTS.parent.mkdir(exist_ok=True)
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for name in sys.argv[1:] or NAMES:
        found = importlib.import_module(f"benchmarks.{name}").run()
        for title, rows in found.items():
            print(title, *(f"  {key}: {json.dumps(row)}" for key, row in rows.items()), sep="\n", flush=True)
        results |= found
        RESULTS.write_text(json.dumps(results, indent=1))
    if {"first of 2048", "quantization"} <= results.keys():
        draw(results)


main()
