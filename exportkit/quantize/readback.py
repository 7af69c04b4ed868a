"""Read a quantized graph's weights back into an eager model, for the strict half of its check."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

from exportkit.errors import InputError
from exportkit.loading.weights import row_chunks
from exportkit.manifest import ONNX_GRAPH, ONNX_LOOKUP, Manifest
from exportkit.quantize.blocks import Blocks, restored


def install_weights(model: Any, folder: Path, manifest: Manifest) -> None:
    """Replace the quantized parameters, without writing to tensors that the model may share with the caller's."""
    graphs = [ir.load(folder / name).graph for name in (ONNX_GRAPH, ONNX_LOOKUP) if name in manifest.graph_files]
    stored: dict[str, Any] = {name: value.const_value for graph in graphs for name, value in graph.initializers.items()}
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name, matrix in manifest.graph.quantized.items():
        tensors = [stored.get(f"{name}.{field}") for field in Blocks._fields]
        start = 0
        for part in matrix.parts:
            if part.parameter not in parameters:
                raise InputError(
                    f"The graph holds {part.parameter}, which this model lacks. Pass the one that was exported."
                )
            parameter = parameters[part.parameter]
            parameter.data = torch.empty_like(parameter)
            target = parameter.data.T if part.transposed else parameter.data
            for rows in row_chunks(tuple(target.shape)):
                span = slice(start + rows.start, start + rows.stop)
                blocks: Any = [None if each is None else torch.tensor(each.numpy()[span]) for each in tensors]
                target[rows] = restored(Blocks(*blocks), target.shape[-1])
            start += part.count
        for tensor in tensors:
            if isinstance(tensor, ir.ExternalTensor):
                tensor.release()
