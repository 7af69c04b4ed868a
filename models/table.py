"""The support tables in docs/models.md, from the zoo's results."""

import re
import textwrap
from collections import Counter, defaultdict
from typing import get_args

import transformers
from transformers.models.auto import modeling_auto

from exportkit.contract.options import TEXT_GENERATION, Task
from models.tiny import types

VARIANTS = {  # the options of each column
    "ort": {},
    "web": {"target": "web"},
    "portable": {"target": "portable"},
    "fp16": {"dtype": "fp16"},
    "int8": {"quantize": "int8"},
}
MARKER = "<!-- `make zoo` writes the rest of this page. -->"
_LONGEST_REASON = 260  # characters

# Listed as causal language models, but they are parts of speech, music or draft models, or permutation models.
NO_TEXT_DECODERS = {"gemma4_assistant", "gemma4_unified_assistant", "moshi", "musicgen", "musicgen_melody"}
NO_TEXT_DECODERS |= {"bert-generation", "moss_transcribe_diarize", "trocr", "whisper", "xlnet"}


def untried():
    """Decoder-only types of the installed transformers that types.tsv lacks."""
    others = {
        *modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        *NO_TEXT_DECODERS,
    }
    names = set(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) - others - set(types())
    return sorted(name for name in names if not transformers.CONFIG_MAPPING[name].sub_configs)


def _fused(result):
    if "fusions" not in result:
        return "-"
    has_kernel = any("attention" in name for name in result["fusions"])
    return ("partly" if "Standard" in result["reason"] else "yes") if has_kernel else "no"


def _escaped(text):
    return re.sub(r"([|<*])", r"\\\1", text).strip()


def _write_section(task, lines, page):
    """Each task has one after the marker, in the order of the tasks."""
    head, _, rest = page.read_text(encoding="utf-8").partition(MARKER)
    sections = dict(re.findall(r"^## (\S+)\n\n(.*?)\n*(?=^## |\Z)", rest, re.DOTALL | re.MULTILINE))
    sections[task] = "\n".join(lines)
    parts = (f"\n## {name}\n\n{sections[name]}\n" for name in get_args(Task) if name in sections)
    page.write_text(f"{head}{MARKER}\n" + "".join(parts), encoding="utf-8")


def write_task_table(task, results, page):
    """Types with the same verdict and notes share a row."""
    rows = defaultdict(list)
    for name, each in results.items():
        reason = textwrap.shorten(each["reason"], _LONGEST_REASON, placeholder=" ...")
        rows[each["verdict"], _fused(each), _escaped(reason)].append(name)
    counts = Counter(each["verdict"] for each in results.values())
    published = counts["passes"] + counts["partly checked"]
    lines = [
        f"{published} of {len(results)} types pass on transformers {transformers.__version__}, with the",
        f"default options: {counts['passes']} in every scenario, {counts['partly checked']} in those that can be run.",
        "",
        "| types | verdict | fused attention | notes |",
        "| --- | --- | --- | --- |",
        *(f"| {', '.join(names)} | {' | '.join(cells)} |" for cells, names in sorted(rows.items(), key=_best_first)),
    ]
    _write_section(task, lines, page)


def _best_first(row):
    (verdict, _, _), names = row
    return not verdict.startswith("pa"), verdict != "passes", verdict, -len(names), names


def _row(name, family, by_variant):
    default, fused = by_variant["ort"], _fused(by_variant["ort"])
    reasons = [default["reason"]]
    reasons += [
        f"{variant}: {each['reason']}"
        for variant, each in by_variant.items()
        if each["verdict"] not in (default["verdict"], "passes")
    ]
    reason = _escaped(" ".join(reasons))
    return f"| {name} | {family} | {' | '.join(each['verdict'] for each in by_variant.values())} | {fused} | {reason} |"


def write_table(results, seeds, page):
    rows = types()
    usable = [name for name, row in rows.items() if row["eager_is_a_reference"] == "yes"]
    hybrids = [name for name in usable if rows[name]["family"] == "hybrid"]

    def passing(names, variant):
        return sum(results[name, variant]["verdict"] == "passes" for name in names)

    fused = sum(_fused(results[name, "ort"]) in ("yes", "partly") for name in usable)
    lines = [
        f"transformers {transformers.__version__} has {len(rows)} decoder-only types. For {len(usable)}, eager agrees",
        "with itself and can be the reference."
        + (f" Seeds checked: {seeds} on `ort`, and 1 on the others." if seeds > 1 else " One seed was checked."),
        "fp16 and int8 are on the default target.",
        "",
        "| variant | pass every scenario | of the hybrid and recurrent ones |",
        "| --- | --- | --- |",
        *(
            f"| {t} | {passing(usable, t)} of {len(usable)} | {passing(hybrids, t)} of {len(hybrids)} |"
            for t in VARIANTS
        ),
        "",
        f"{fused} of the {len(usable)} get fused attention on the default target.",
        "",
        f"| type | family | {' | '.join(VARIANTS)} | fused attention | notes |",
        "| --- " * (len(VARIANTS) + 4) + "|",
        *(
            _row(name, row["family"], {variant: results[name, variant] for variant in VARIANTS})
            for name, row in rows.items()
        ),
        *(f"| {name} | | {'untried | ' * len(VARIANTS)}- | Not in models/types.tsv. |" for name in untried()),
    ]
    _write_section(TEXT_GENERATION, lines, page)
