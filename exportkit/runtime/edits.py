"""Read an ONNX graph, and change it in memory for a check."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from exportkit.errors import InputError, brief
from exportkit.files import require_inside

if TYPE_CHECKING:
    import onnx

GraphEdit = Callable[["onnx.ModelProto"], None]


def read_graph(path: Path) -> onnx.ModelProto:
    """A graph without its external weights."""
    import onnx  # takes a second, and most checks never need it

    try:
        model = onnx.load(str(path), load_external_data=False)
    except Exception as error:
        raise InputError(f"{path} is no readable ONNX file ({brief(error)}). Copy or export it again.") from error
    for tensor in model.graph.initializer:
        for entry in tensor.external_data:
            if entry.key == "location":
                require_inside(entry.value, path)
    return model


def expose_sums(model: onnx.ModelProto) -> None:
    """Make every sum an output. The residual stream is among them, whichever tool built the graph."""
    known = {output.name for output in model.graph.output}
    for node in model.graph.node:
        names = node.output[:1] if node.op_type == "Add" else node.output[3:] if node.op_type.startswith("Skip") else []
        for name in names:
            if name and name not in known:
                model.graph.output.add(name=name)


def exact_activations(model: onnx.ModelProto) -> None:
    """Make quantized products round nothing but their weights."""
    graphs = [model.graph]
    while graphs:
        for attribute in (each for node in graphs.pop().node for each in node.attribute):
            if attribute.name == "accuracy_level":
                attribute.i = 1
            elif attribute.HasField("g"):
                graphs.append(attribute.g)
