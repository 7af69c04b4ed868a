"""Rebuild the stages of an export, so that a failed check can say which one went wrong."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from exportkit.contract.options import GraphOptions
from exportkit.loading.source import Source
from exportkit.parity.sessions import for_checking
from exportkit.pipeline.build import build
from exportkit.runtime.flat import FlatRunner
from exportkit.runtime.folder import open_folder
from exportkit.runtime.runner import Runner
from exportkit.tasks.flat import FlatDecoder
from exportkit.tasks.probe import probe
from exportkit.tracing.program import trace_in_full
from exportkit.tracing.pt2 import deployable


def earlier_stages(source: Source, options: GraphOptions, scratch: Path) -> tuple[dict[str, Callable[[], Runner]], str]:
    """How to rebuild each stage before the last, and the name of the last."""

    plain = GraphOptions(
        logits=options.logits, inputs_embeds=options.inputs_embeds, hidden_states=options.hidden_states
    )

    def in_torch(traced: bool) -> Runner:
        model = source.whole()
        found = probe(model)
        module: Any = FlatDecoder._shaped(model, plain, found)
        if traced:
            module = deployable(trace_in_full(model, found, plain)).module()
        return FlatRunner(module, found.spec, plain, model.get_input_embeddings() if plain.inputs_embeds else None)

    def in_onnx(target: Any) -> Runner:
        folder = Path(tempfile.mkdtemp(dir=scratch))  # a stage is opened again for each draw of the tokens
        manifest = build(source, replace(plain, target=target), folder)
        return open_folder(folder, manifest, for_checking(source.parameter_count))

    stages: dict[str, Any] = {"patched eager": partial(in_torch, False), "traced program": partial(in_torch, True)}
    if options.format == "onnx":
        stages["standard ONNX"] = partial(in_onnx, "portable")
        if options.target != "portable":
            stages["fused ONNX"] = partial(in_onnx, options.target)
        if options.quantize or options.dtype != "fp32":
            stages["quantized" if options.quantize else options.dtype] = None
    last, _ = stages.popitem()
    return stages, last
