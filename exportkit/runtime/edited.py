"""An export whose ONNX graph its user has rewritten. What the manifest says of the old graph no longer holds."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from exportkit.contract.manifest import Manifest
from exportkit.contract.signature import DECODER, EMBED_TOKENS, LAST_HIDDEN_STATE, LOGITS, Signature
from exportkit.errors import InputError
from exportkit.runtime.graph_file import Declared, graphs_in, read_graph


def _require_weights(graph: onnx.GraphProto, path: Path) -> None:
    tensors = (tensor for each in graphs_in(graph) for tensor in each.initializer)
    for info in map(ExternalDataInfo, filter(uses_external_data, tensors)):
        data = path.parent / info.location
        if not data.is_file() or data.stat().st_size < (info.offset or 0) + (info.length or 0):
            problem = "is truncated" if data.is_file() else "is missing"
            raise InputError(f"{data} {problem}, and {path.name} reads it. Copy the folder again, or save it again.")


def _inputs(graph: onnx.GraphProto) -> dict[str, onnx.ValueInfoProto]:
    constants = {tensor.name for tensor in graph.initializer}
    return {info.name: info for info in graph.input if info.name not in constants}


def _require_names(signature: Signature, graph: onnx.GraphProto, path: Path, optional: set[str]) -> None:
    inputs, outputs = set(_inputs(graph)), {info.name for info in graph.output}
    fed, read = set(signature.input_names), set(signature.output_names) - optional
    problems = [f"no input {name}" for name in sorted(fed - inputs)]
    problems += [f"no output {name}" for name in sorted(read - outputs)]
    problems += [f"a new input, {name}" for name in sorted(inputs - fed)]
    if problems:
        raise InputError(
            f"{path} was changed after the export, and has {problems[0]}. Keep the exported inputs and outputs, or "
            "export the model again."
        )


def as_edited(folder: Path, manifest: Manifest) -> Manifest:
    """The manifest, with what can be read from the graph as it is now, and without the claims that can't."""
    graphs = {path: read_graph(path).graph for path in manifest.onnx_graphs(folder)}
    for path, each in graphs.items():
        _require_weights(each, path)
    manifest.verify_settings(folder)
    graph = graphs[folder / manifest.file(DECODER)]
    inputs, outputs = _inputs(graph), {info.name: info for info in graph.output}
    generates = manifest.options.generates
    for component, signature in manifest.components.items():
        if component != EMBED_TOKENS:
            optional = {LAST_HIDDEN_STATE} if component == DECODER and generates else set()
            _require_names(signature, graphs[path := folder / manifest.file(component)], path, optional)
    slots = tuple(replace(slot, dtype=Declared.of(inputs[slot.past]).dtype.name) for slot in manifest.spec.slots)
    is_half = any(slot.dtype == np.float16 for slot in slots) or any(
        tensor.data_type == onnx.TensorProto.FLOAT16 and len(tensor.dims) > 1
        for each in graphs.values()
        for tensor in each.initializer
    )
    options = replace(
        manifest.options,
        dtype="fp16" if is_half else "fp32",
        quantize=None,
        max_kl=None,
        logits="last" if generates and Declared.of(outputs[LOGITS]).shape[1:2] == (1,) else "all",
        hidden_states=manifest.options.hidden_states and LAST_HIDDEN_STATE in outputs,
    )
    facts = replace(manifest.graph, shares_buffer=False, quantized={})
    return replace(manifest, options=options, spec=replace(manifest.spec, slots=slots), graph=facts)
