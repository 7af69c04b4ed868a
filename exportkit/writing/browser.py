"""Finish a folder for a web page: the config for transformers.js, and the module that replays the recorded steps."""

from __future__ import annotations

from importlib import resources
from pathlib import Path

from exportkit.contract.manifest import TRANSFORMERS_CONFIG, Manifest
from exportkit.contract.options import TEXT_GENERATION
from exportkit.contract.signature import DECODER, data_file
from exportkit.system.files import read_json
from exportkit.system.resources import size_text
from exportkit.writing.configs import write_json
from exportkit.writing.transformers_js import stand_in, why_it_cannot_run
from exportkit.writing.transformers_js_parts import limits

MODULE = "verify.mjs"
_LARGEST_ARRAY = 2 * 10**9  # bytes. transformers.js reads each file into one, and Chromium's end just below 2 GiB
_WASM_MEMORY = 2**32
_MOST_DATA_FILES = 100  # that transformers.js asks for


def _data_files(manifest: Manifest) -> dict[str, int]:
    """How many each graph has, by the name of its file."""
    files = {Path(manifest.file(each)).name: data_file(manifest.options, 0, each) for each in manifest.components}
    if not manifest.options.has_parts:  # a lookup has none of its own
        files = {Path(manifest.file(DECODER)).name: data_file(manifest.options, 0)}
    return {graph: sum(name.startswith(first) for name in manifest.graph_files) for graph, first in files.items()}


def _size_problem(manifest: Manifest) -> str | None:
    sizes = [digest.size for digest in manifest.graph_files.values()]
    if max(sizes) > _LARGEST_ARRAY:
        return f"No browser can load one of its tensors, of {size_text(max(sizes))}."
    if max(_data_files(manifest).values()) > _MOST_DATA_FILES:
        return f"transformers.js loads at most {_MOST_DATA_FILES} data files."
    if sum(sizes) > _WASM_MEMORY:
        return f"Its {size_text(sum(sizes))} are more than WASM's memory holds, so a page can't fall back to that."
    return None


def write_for_browsers(manifest: Manifest, folder: Path) -> None:
    """What a browser can't do goes into the manifest's notes."""
    config, variants = read_json(folder / "config.json"), manifest.variants
    counts = {graph: count for each in variants for graph, count in _data_files(each).items()}
    config["transformers.js_config"] = {
        "use_external_data_format": True if set(counts.values()) == {1} else counts,
        "dtype": manifest.options.variant or "fp32",  # which is how it picks the file
    }
    for each in variants:
        if problem := _size_problem(each):
            each.graph.notes.append(f"{problem} Export a smaller --variant, such as q4f16.")
        if reason := why_it_cannot_run(config, each.spec, each.options):
            each.graph.notes.append(f"transformers.js can't run this graph: {reason}.")
    if switch := manifest.spec.refill_at:
        manifest.other_notes.append(
            f"In transformers.js, keep a sequence within {switch} tokens: past those, this model computes its cache "
            "again with other RoPE frequencies, and transformers.js goes on with the old one."
        )
    runs = not why_it_cannot_run(config, manifest.spec, manifest.options)
    if runs and manifest.options.has_parts:
        manifest.other_notes += limits(manifest.spec)
    if runs and (other := stand_in(config, manifest.spec)):
        write_json(folder / TRANSFORMERS_CONFIG, config)
        config = other
    write_json(folder / "config.json", config)
    if manifest.options.task != TEXT_GENERATION or not manifest.options.inputs_embeds:
        (folder / MODULE).write_bytes(resources.files(__package__).joinpath(MODULE).read_bytes())
