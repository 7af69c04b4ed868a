"""A runner for an exported folder, of either format."""

from __future__ import annotations

from pathlib import Path

from exportkit.contract.manifest import Manifest
from exportkit.contract.signature import DECODER, EMBED_TOKENS
from exportkit.errors import InputError
from exportkit.runtime.flat import FlatRunner, load_program
from exportkit.runtime.graph_file import GraphEdit
from exportkit.runtime.onnx import OnnxRunner
from exportkit.runtime.session import SessionSettings, open_session, require_onnxruntime


def open_folder(
    folder: Path, manifest: Manifest, settings: SessionSettings, *edits: GraphEdit
) -> OnnxRunner | FlatRunner:
    options = manifest.options
    files = {component: folder / component.file(options.format) for component in manifest.components}
    if options.format == "pt2":
        if not settings.is_cpu:
            raise InputError(f"Providers are onnxruntime's, and {folder} holds a .pt2 program. Name none.")
        lookup = load_program(files[EMBED_TOKENS]) if EMBED_TOKENS in files else None
        return FlatRunner(load_program(files[DECODER]), manifest.spec, options, lookup)
    require_onnxruntime(manifest.graph.min_onnxruntime)
    embedder = open_session(files[EMBED_TOKENS], SessionSettings(threads=1)) if EMBED_TOKENS in files else None
    return OnnxRunner(open_session(files[DECODER], settings, *edits), manifest, embedder)
