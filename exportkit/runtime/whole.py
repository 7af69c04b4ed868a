"""Open an export that has an encoder before its decoder."""

from __future__ import annotations

from pathlib import Path

import transformers

from exportkit.contract.manifest import Manifest
from exportkit.runtime.encoder_decoder import EncoderDecoderShell
from exportkit.runtime.graph_file import GraphEdit
from exportkit.runtime.prompted import PromptedShell
from exportkit.runtime.session import SessionSettings
from exportkit.runtime.verify import require_verified


def open_whole(
    folder: Path, manifest: Manifest, settings: SessionSettings, *edits: GraphEdit
) -> transformers.PreTrainedModel:
    shell = EncoderDecoderShell if manifest.spec.read_only else PromptedShell
    return shell.open(folder, manifest, settings, *edits)


def load_whole(
    folder: Path, manifest: Manifest, settings: SessionSettings, verify: bool
) -> transformers.PreTrainedModel:
    model = open_whole(folder, manifest, settings)
    if verify and not settings.is_cpu:
        sessions = model.runner.session, model.runner.embedder, model.encoder_runner.session
        require_verified(folder, manifest, settings, *sessions)
    return model
