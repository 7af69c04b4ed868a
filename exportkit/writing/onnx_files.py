"""Give a finished graph its public names and shapes, and write it with its weights."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from exportkit.contract.manifest import ONNX_DATA, ONNX_GRAPH, ONNX_LOOKUP
from exportkit.lowering.emitter import Value, dims, typed
from exportkit.lowering.graph import Graph, extracted

_INLINE = 1024  # bytes; onnxruntime's shape inference can't read external constants
_ALIGNMENT = 4096  # lets a runtime map the weights instead of copying them


def _public_outputs(graph: Graph) -> dict[str, Value]:
    outputs: dict[str, Value] = {}
    for name in graph.output_names:
        value = graph.output(name)
        shape = dims(value)
        if value.producer() is None or value in outputs.values():
            node = ir.node("Identity", [value], name=graph.g.name("Identity"), graph=graph.g.graph)
            value = typed(node.outputs[0], value.dtype, shape)
        value.name = name
        value.shape = ir.Shape([size if isinstance(size, int) else str(size) for size in shape])
        outputs[name] = value
    return outputs


def _describe(graph: Graph) -> None:
    """Record what a user of the graph needs to know about it."""
    facts, spec = graph.facts, graph.spec
    growing = [slot for slot in spec.slots if slot.axis]
    facts.shares_buffer = bool(growing) and all(
        [user.op_type for user in graph.past[slot.key].consumers()] == ["GroupQueryAttention"]
        and not graph.output(slot.present).uses()
        for slot in growing
    )
    slots = (replace(slot, dtype=graph.past[slot.key].dtype.numpy().name) for slot in spec.slots)  # type: ignore[union-attr]
    graph.spec = replace(spec, slots=tuple(slots))
    newest = graph.options.target == "ort" and graph.nodes("GroupQueryAttention", "LinearAttention")
    facts.min_onnxruntime = "1.32" if newest else "1.18" if graph.options.target == "portable" else "1.23"
    for reason, layers in graph.unfused.items():
        which = f"{'s' * (len(layers) > 1)} {', '.join(map(str, layers))}"
        facts.notes.append(f"Standard operators in attention layer{which}: {reason}.")


def write_onnx(graph: Graph, folder: Path) -> None:
    _describe(graph)
    outputs = _public_outputs(graph)
    lookup = outputs.pop("lookup", None)
    ids = graph.token_inputs[0]
    inputs = [value for value in graph.g.graph.inputs if lookup is None or value is not ids]
    models = {ONNX_GRAPH: extracted(list(outputs.values()), "decoder", inputs)}
    if lookup is not None:
        models[ONNX_LOOKUP] = extracted([lookup], "lookup", [ids])

    (folder / ONNX_DATA).parent.mkdir(exist_ok=True)
    weights = {value: None for model in models.values() for value in model.graph.initializers.values()}
    with (folder / ONNX_DATA).open("wb") as file:
        for value in weights:
            tensor: Any = value.const_value
            if tensor is not None and tensor.nbytes > _INLINE:
                file.write(bytes(-file.tell() % (_ALIGNMENT if tensor.nbytes > 16 * _ALIGNMENT else 64)))
                place = (Path(ONNX_DATA).name, file.tell(), tensor.nbytes)
                tensor.tofile(file)
                value.const_value = ir.ExternalTensor(
                    *place, tensor.dtype, shape=ir.Shape(tensor.shape), name=str(value.name)
                )
    for name, model in models.items():
        proto = ir.to_proto(model)
        del proto.graph.value_info[:]
        (folder / name).write_bytes(proto.SerializeToString())
