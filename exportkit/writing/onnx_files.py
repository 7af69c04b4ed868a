"""Give a finished graph its public names and shapes, and write it with its weights."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from exportkit import progress
from exportkit.contract.axes import BATCH, TOTAL
from exportkit.contract.options import GraphOptions
from exportkit.contract.signature import DECODER, Component, data_file
from exportkit.lowering.emitter import FLOAT, Value, dims, typed
from exportkit.lowering.graph import Graph, extracted
from exportkit.lowering.passes.experts import EXPERT_BRANCH
from exportkit.lowering.tensors import StreamedTensor
from exportkit.runtime.graph_file import graphs_in
from exportkit.targets import group_query_attention as gqa
from exportkit.writing.inputs import keep_inputs_in_use
from exportkit.writing.transformers_js import with_aliases

_INLINE = 1024  # bytes; onnxruntime's shape inference can't read external constants
_PAGE = 4096  # a tensor that starts on one can be mapped instead of copied
_BROWSER_FILE = 2**30  # bytes; a page reads each data file into one array
_MAPPED = 16 * _PAGE  # bytes; a smaller tensor is not worth the padding


def _public_outputs(graph: Graph) -> dict[str, Value]:
    outputs: dict[str, Value] = {}
    named = (slot for slot in graph.spec.slots if slot.group > 1 or slot.capacity)
    declared = {slot.present: slot.layout.sized(BATCH, TOTAL) for slot in named}
    if graph.is_encoder:  # the arithmetic of its sizes would mean nothing to a reader
        declared = {port.name: port.axes for signature in graph.components.values() for port in signature.outputs}
    for name in graph.output_names:
        value = graph.output(name)
        shape = dims(value)
        if value.producer() is None or value in outputs.values():
            node = ir.node("Identity", [value], name=graph.g.name("Identity"), graph=graph.g.graph)
            value = typed(node.outputs[0], value.dtype, shape)
        value.name = name
        value.shape = ir.Shape([size if isinstance(size, int) else str(size) for size in declared.get(name, shape)])
        outputs[name] = value
    return outputs


def _reads_filled_slots(node: ir.Node, index: int) -> bool:
    """Any other reader of a state would take the buffer's length for the sequence's."""
    return node.op_type == gqa.OP_TYPE and index in (gqa.Input.PAST_KEY, gqa.Input.PAST_VALUE)


def _describe(graph: Graph) -> None:
    """Record what a user of the graph needs to know about it."""
    facts, spec = graph.facts, graph.spec
    is_appended_to = bool(spec.growing) and not spec.counts_tokens  # a longer buffer would count as a longer past
    facts.shares_buffer = is_appended_to and all(
        [user.op_type for user in graph.inputs[slot.past].consumers() if user.op_type != "Shape"] == [gqa.OP_TYPE]
        and all(_reads_filled_slots(*use) for use in graph.output(slot.present).uses())
        for slot in spec.growing
    )
    facts.min_onnxruntime = graph.target.onnxruntime_for(node.op_type for node in graph.g.graph)
    slots = (replace(slot, dtype=(graph.inputs[slot.past].dtype or FLOAT).numpy().name) for slot in spec.slots)
    graph.spec = replace(spec, slots=tuple(slots))


def _rename_states(graph: Graph) -> None:
    """For transformers.js. Only a variant gets its names, since those of a plain export are promised."""
    slots = with_aliases(graph.spec.slots)
    for old, new in zip(graph.spec.slots, slots, strict=True):
        graph.inputs[new.past] = graph.inputs.pop(old.past)
        graph.inputs[new.past].name = new.past
        graph.output_names[graph.output_names.index(old.present)] = new.present
    graph.spec = replace(graph.spec, slots=slots)


def _by_file(tensors: dict[Value, ir.TensorProtocol], most: float) -> Iterator[list[Value]]:
    """Runs of at most `most` bytes, padding included. A larger tensor has a file to itself."""
    run: list[Value] = []
    size = 0
    for value, tensor in tensors.items():
        if run and size + _PAGE + tensor.nbytes > most:
            yield run
            run, size = [], 0
        run.append(value)
        size += _PAGE + tensor.nbytes
    yield run


def _content(tensor: ir.TensorProtocol) -> tuple[object, ...]:
    digest = hashlib.sha256()
    for chunk in tensor.chunks() if isinstance(tensor, StreamedTensor) else [tensor.numpy()]:
        digest.update(np.ascontiguousarray(chunk).data)
    return tensor.dtype, tuple(tensor.shape), digest.digest()


def _repeats(tensors: dict[Value, ir.TensorProtocol]) -> dict[Value, Value]:
    """Each that has the name and the content of an earlier one, as a table has that two graphs read, with that one."""
    first: dict[str | None, Value] = {}
    return {
        value: earlier
        for value, tensor in tensors.items()
        if (earlier := first.setdefault(value.name, value)) is not value
        and _content(tensor) == _content(tensors[earlier])
    }


def _write_weights(models: Iterable[ir.Model], folder: Path, options: GraphOptions, owner: Component) -> None:
    """The same files for all these models, which `ir.save` can't write: it would store a tied table once for each."""
    values = (value for model in models for value in model.graph.initializers.values())
    tensors = {
        value: tensor for value in values if (tensor := value.const_value) is not None and tensor.nbytes > _INLINE
    }
    repeats = _repeats(tensors)
    # The small ones lie unpadded. With the widest types first, each still starts on a multiple of its type's size.
    small = [value for value, tensor in tensors.items() if tensor.nbytes <= _MAPPED]
    small.sort(key=lambda value: -tensors[value].dtype.itemsize)
    ordered = {value: tensors[value] for value in (*small, *tensors) if value not in repeats}
    for stale in folder.glob(f"{data_file(options, 0, owner)}_*"):  # of an earlier attempt at a KL budget
        stale.unlink()
    for number, run in enumerate(_by_file(ordered, _BROWSER_FILE if options.runs_on.for_browsers else math.inf)):
        path = folder / data_file(options, number, owner)
        path.parent.mkdir(exist_ok=True)
        stored = ir.external_data.convert_tensors_to_external(
            [tensors[value] for value in run], path.parent, path.name, alignment=_PAGE, align_threshold=_MAPPED
        )
        for value, tensor in zip(run, stored, strict=True):
            value.const_value = tensor
    for value, earlier in repeats.items():
        value.const_value = earlier.const_value


def _models(graph: Graph) -> dict[Component, ir.Model]:
    keep_inputs_in_use(graph)
    _describe(graph)
    if graph.options.variant and not graph.options.has_parts:
        _rename_states(graph)
    outputs = _public_outputs(graph)
    return {
        component: extracted(
            [outputs[name] for name in signature.output_names],
            component.name,
            [graph.inputs[name] for name in signature.input_names],
        )
        for component, signature in graph.components.items()
    }


def write_onnx(graphs: Sequence[Graph], folder: Path) -> None:
    options = graphs[0].options
    models = {component: model for graph in graphs for component, model in _models(graph).items()}
    tensors = (value.const_value for model in models.values() for value in model.graph.initializers.values())
    with progress.long_step("Writing the weights", sum(tensor.nbytes for tensor in tensors if tensor is not None)):
        if options.has_parts and options.runs_on.for_browsers:  # transformers.js fetches data by its graph's name
            for component, model in models.items():
                _write_model_apart(model, folder, options, component)
            return
        _write_weights(models.values(), folder, options, DECODER)
    for component, model in models.items():
        _write_graph(model, folder / component.file(options))


def _write_model_apart(model: ir.Model, folder: Path, options: GraphOptions, component: Component) -> None:
    held = {value: value.const_value for value in model.graph.initializers.values()}
    _write_weights([model], folder, options, component)
    _write_graph(model, folder / component.file(options))
    for value, tensor in held.items():  # the lookup may share it with the decoder
        value.const_value = tensor


def _move_constants_into_branches(graph: onnx.GraphProto) -> None:
    """onnxruntime repacks no constant that is declared further out than the next graph."""
    outermost, moved = {tensor.name: tensor for tensor in graph.initializer}, set()
    for scope in graphs_in(graph):
        if scope.name.startswith(EXPERT_BRANCH):
            own = sorted({name for node in scope.node for name in node.input if name in outermost})
            scope.initializer.extend(outermost[name] for name in own)
            moved.update(own)
    if moved:
        del graph.initializer[:]
        graph.initializer.extend(tensor for name, tensor in outermost.items() if name not in moved)


def _write_graph(model: ir.Model, path: Path) -> None:
    proto = ir.to_proto(model)
    del proto.graph.value_info[:]
    _move_constants_into_branches(proto.graph)
    path.write_bytes(proto.SerializeToString())
