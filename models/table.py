"""The support table in docs/models.md, from the zoo's results."""

import re

import transformers
from transformers.models.auto import modeling_auto

from models.tiny import types

VARIANTS = {  # the options of each column
    "ort": {},
    "web": {"target": "web"},
    "portable": {"target": "portable"},
    "fp16": {"dtype": "fp16"},
    "int8": {"quantize": "int8"},
}
MARKER = "<!-- `make zoo` writes the rest of this page. -->"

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


def _row(name, family, by_variant):
    default = by_variant["ort"]
    fused = "-"
    if "fusions" in default:
        fused = ("partly" if "Standard" in default["reason"] else "yes") if "attention" in default["fusions"] else "no"
    reasons = [default["reason"]]
    reasons += [
        f"{variant}: {each['reason']}"
        for variant, each in by_variant.items()
        if each["verdict"] not in (default["verdict"], "passes")
    ]
    reason = re.sub(r"([|<*])", r"\\\1", " ".join(reasons)).strip()
    return f"| {name} | {family} | {' | '.join(each['verdict'] for each in by_variant.values())} | {fused} | {reason} |"


def write_table(results, seeds, page):
    rows = types()
    usable = [name for name, row in rows.items() if row["eager_is_a_reference"] == "yes"]
    hybrids = [name for name in usable if rows[name]["family"] == "hybrid"]

    def passing(names, variant):
        return sum(results[name, variant]["verdict"] == "passes" for name in names)

    fused = sum("attention" in results[name, "ort"].get("fusions", {}) for name in usable)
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
    head = page.read_text(encoding="utf-8").partition(MARKER)[0]
    page.write_text(f"{head}{MARKER}\n\n" + "\n".join(lines) + "\n", encoding="utf-8")
