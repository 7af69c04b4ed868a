"""A runner for an exported folder, of either format."""

from __future__ import annotations

from pathlib import Path

from exportkit.contract.manifest import Manifest
from exportkit.runtime.flat import FlatRunner, open_programs
from exportkit.runtime.graph_file import GraphEdit
from exportkit.runtime.onnx import OnnxRunner
from exportkit.runtime.session import SessionSettings, open_sessions


def open_folder(
    folder: Path, manifest: Manifest, settings: SessionSettings, *edits: GraphEdit
) -> OnnxRunner | FlatRunner:
    if manifest.options.format == "pt2":
        program, lookup = open_programs(folder, manifest, settings)
        return FlatRunner(program, manifest.spec, manifest.options, lookup)
    session, embedder = open_sessions(folder, manifest, settings, *edits)
    return OnnxRunner(session, manifest, embedder)
