"""Give a finished graph its public names and shapes, and write it with its weights."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from exportkit.contract.signature import ONNX_DATA, components
from exportkit.lowering.emitter import FLOAT, Value, dims, typed
from exportkit.lowering.graph import Graph, extracted
from exportkit.targets import group_query_attention as gqa

_INLINE = 1024  # bytes; onnxruntime's shape inference can't read external constants
_PAGE = 4096  # a tensor that starts on one can be mapped instead of copied
_MAPPED = 16 * _PAGE  # bytes; a smaller tensor is not worth the padding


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
    facts.shares_buffer = bool(spec.growing) and all(
        [user.op_type for user in graph.inputs[slot.past].consumers()] == [gqa.OP_TYPE]
        and not graph.output(slot.present).uses()
        for slot in spec.growing
    )
    facts.min_onnxruntime = graph.target.onnxruntime_for(node.op_type for node in graph.g.graph)
    slots = (replace(slot, dtype=(graph.inputs[slot.past].dtype or FLOAT).numpy().name) for slot in spec.slots)
    graph.spec = replace(spec, slots=tuple(slots))


def _write_weights(initializers: Iterable[Value], path: Path) -> None:
    """One file for all components, which `ir.save` can't write: it would store a tied table once for each."""
    tensors = {
        value: tensor for value in initializers if (tensor := value.const_value) is not None and tensor.nbytes > _INLINE
    }
    # The small ones lie unpadded. With the widest types first, each still starts on a multiple of its type's size.
    small = [value for value, tensor in tensors.items() if tensor.nbytes <= _MAPPED]
    small.sort(key=lambda value: -tensors[value].dtype.itemsize)
    ordered = list(dict.fromkeys([*small, *tensors]))
    path.parent.mkdir(exist_ok=True)
    stored = ir.external_data.convert_tensors_to_external(
        [tensors[value] for value in ordered], path.parent, path.name, alignment=_PAGE, align_threshold=_MAPPED
    )
    for value, tensor in zip(ordered, stored, strict=True):
        value.const_value = tensor


def write_onnx(graph: Graph, folder: Path) -> None:
    _describe(graph)
    outputs = _public_outputs(graph)
    models = {
        component: extracted(
            [outputs[name] for name in signature.output_names],
            component.name,
            [graph.inputs[name] for name in signature.input_names],
        )
        for component, signature in components(graph.spec, graph.options).items()
    }
    initializers = (value for model in models.values() for value in model.graph.initializers.values())
    _write_weights(initializers, folder / ONNX_DATA)
    for component, model in models.items():
        proto = ir.to_proto(model)
        del proto.graph.value_info[:]
        (folder / component.file("onnx")).write_bytes(proto.SerializeToString())
