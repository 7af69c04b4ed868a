"""Read an ONNX file without its weights. Importing onnx takes a second, so it waits until a file is read."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from exportkit.errors import InputError, brief
from exportkit.system.files import require_inside

if TYPE_CHECKING:
    import onnx

GraphEdit = Callable[["onnx.ModelProto"], None]


@dataclass(frozen=True)
class Declared:
    """An input or an output, as a file declares it."""

    name: str
    dtype: np.dtype[np.generic]
    shape: tuple[int | None, ...]  # None is an axis of any size

    @classmethod
    def of(cls, info: onnx.ValueInfoProto) -> Declared:
        import onnx

        kind = info.type.tensor_type
        sizes = (str(axis.dim_value) if axis.HasField("dim_value") else axis.dim_param for axis in kind.shape.dim)
        shape = tuple(int(size) if size.isdigit() else None for size in sizes)
        return cls(info.name, onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type), shape)


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    """At any depth."""
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield from graphs_in(attribute.g)


def graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Itself, and then those of its loops and branches."""
    yield graph
    for node in graph.node:
        yield from subgraphs(node)


def read_graph(path: Path, *edits: GraphEdit) -> onnx.ModelProto:
    """A graph without its external weights."""
    import onnx

    try:
        model = onnx.load(str(path), load_external_data=False)
    except Exception as error:
        raise InputError(f"{path} is no readable ONNX file ({brief(error)}). Copy or export it again.") from error
    for tensor in (tensor for graph in graphs_in(model.graph) for tensor in graph.initializer):
        for entry in tensor.external_data:
            if entry.key == "location":
                require_inside(entry.value, path)
    for edit in edits:
        edit(model)
    return model


def exact_activations(model: onnx.ModelProto) -> None:
    """Make quantized products round nothing but their weights."""
    for node in (node for graph in graphs_in(model.graph) for node in graph.node):
        for attribute in node.attribute:
            if attribute.name == "accuracy_level":
                attribute.i = 1
