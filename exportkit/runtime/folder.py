"""A runner for an exported folder, of either format."""

from __future__ import annotations

from pathlib import Path

from exportkit.contract.manifest import ONNX_GRAPH, ONNX_LOOKUP, PT2_GRAPH, PT2_LOOKUP, Manifest
from exportkit.errors import InputError
from exportkit.runtime.flat import FlatRunner, load_program
from exportkit.runtime.graph_file import GraphEdit
from exportkit.runtime.onnx import OnnxRunner
from exportkit.runtime.session import CPU, SessionSettings, open_session, require_onnxruntime


def open_folder(
    folder: Path, manifest: Manifest, settings: SessionSettings, *edits: GraphEdit
) -> OnnxRunner | FlatRunner:
    options = manifest.options
    if options.format == "pt2":
        if settings.names != [CPU]:
            raise InputError(f"`providers` are onnxruntime's, and {folder} holds a .pt2 program. Drop the argument.")
        lookup = load_program(folder / PT2_LOOKUP) if options.inputs_embeds else None
        return FlatRunner(load_program(folder / PT2_GRAPH), manifest.spec, options, lookup)
    require_onnxruntime(manifest.graph.min_onnxruntime)
    lookup = open_session(folder / ONNX_LOOKUP, SessionSettings(threads=1)) if options.inputs_embeds else None
    return OnnxRunner(open_session(folder / ONNX_GRAPH, settings, *edits), manifest, lookup)
