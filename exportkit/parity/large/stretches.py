"""Run a quantized graph as it ships, a stretch of layers at a time.

The kernels that round activations work only on weights that they have packed into memory of their own. From mapped
weights onnxruntime would quietly take an exact kernel, and flatter the graph. So each stretch is a session, which is
opened, run and closed again. It has the graph's own nodes, and is fed what the stretches before it have computed.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import onnx
from onnxruntime import InferenceSession

from exportkit import progress
from exportkit.parity.large.weights import PRODUCT, setting
from exportkit.runtime.graph_file import subgraphs
from exportkit.system.lockstep import shared_call
from exportkit.system.resources import fits_comfortably, release_freed_memory

Arrays = dict[str, np.ndarray]
Open = Callable[[onnx.ModelProto], InferenceSession]
_INT8_ACTIVATIONS = 4
_PATIENCE = 8  # passes. A text that is fed a token at a time takes hundreds, so the graph is then held if it fits


def _with_inner(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    yield node
    for graph in subgraphs(node):
        yield from graph.node


def packed_bytes(nodes: Iterable[onnx.NodeProto]) -> int:
    """Of the products that round their activations."""
    products = (each for node in nodes for each in _with_inner(node) if each.op_type == PRODUCT)
    return sum(
        setting(each, "N") * setting(each, "K") * (setting(each, "bits") or 4) // 8
        for each in products
        if setting(each, "accuracy_level") == _INT8_ACTIVATIONS
    )


def _read_by(nodes: Iterable[onnx.NodeProto]) -> set[str]:
    return {name for node in nodes for each in _with_inner(node) for name in each.input if name}


@dataclass(frozen=True)
class _Stretch:
    nodes: list[onnx.NodeProto]
    read: set[str]
    outputs: list[str]  # that the graph returns, or a later stretch reads
    needed_later: set[str]


def _stretches(graph: onnx.GraphProto, most: int) -> list[_Stretch]:
    runs, size = [list[onnx.NodeProto]()], 0
    # Such as an empty sequence, which can't be fed, or a weight's cast, which must be folded beside its product.
    stored, needed = {tensor.name for tensor in graph.initializer}, {output.name for output in graph.output}
    is_constant = [
        stored.issuperset(node.input) and needed.isdisjoint(node.output) and not any(subgraphs(node))
        for node in graph.node
    ]
    constants = list(itertools.compress(graph.node, is_constant))
    for node in (node for node, skipped in zip(graph.node, is_constant, strict=True) if not skipped):
        own = packed_bytes([node])
        if own and size and size + own > most:
            runs.append([])
            size = 0
        runs[-1].append(node)
        size += own
    stretches = []
    for nodes in reversed(runs):
        read, outputs = _read_by(nodes), [name for node in nodes for name in node.output if name in needed]
        own_constants = [node for node in constants if read.intersection(node.output)]
        stretches.append(_Stretch([*own_constants, *nodes], read | _read_by(own_constants), outputs, needed))
        needed = needed | read
    return stretches[::-1]


class StretchedSession:
    """Stands for an InferenceSession. Calls that run in lockstep share the opening of each stretch."""

    def __init__(self, model: onnx.ModelProto, unpacked: InferenceSession, open_packed: Open, most: int) -> None:
        """`unpacked` is the whole graph, which describes it. A stretch packs at most `most` bytes, or one node's."""
        self._model, self._open_packed, self._stretches = model, open_packed, _stretches(model.graph, most)
        self.get_inputs, self.get_outputs = unpacked.get_inputs, unpacked.get_outputs
        self.get_providers = unpacked.get_providers
        self._openings, self._fits = 0, fits_comfortably(packed_bytes(model.graph.node))

    def _model_of(self, stretch: _Stretch, given: Arrays) -> onnx.ModelProto:
        whole = self._model
        model = onnx.ModelProto(ir_version=whole.ir_version, opset_import=whole.opset_import, functions=whole.functions)
        model.graph.node.extend(stretch.nodes)
        model.graph.initializer.extend(each for each in whole.graph.initializer if each.name in stretch.read)
        for name in sorted(stretch.read & given.keys()):
            kind = onnx.helper.np_dtype_to_tensor_dtype(given[name].dtype)
            model.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, [None] * given[name].ndim))
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in stretch.outputs)
        return model

    def _run_stretch(self, stretch: _Stretch, calls: list[Arrays]) -> list[Arrays | Exception]:
        release_freed_memory()
        self._openings += 1
        session, results = self._open_packed(self._model_of(stretch, calls[0])), list[Arrays | Exception]()
        for given in calls:
            try:
                made = session.run(None, {name: given[name] for name in stretch.read & given.keys()})
            except Exception as error:  # of this call alone
                results.append(error)
                continue
            values = given | {name: np.array(each) for name, each in zip(stretch.outputs, made, strict=True)}
            results.append({name: each for name, each in values.items() if name in stretch.needed_later})
        return results

    def run(self, names: Sequence[str] | None, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        if self._openings == _PATIENCE * len(self._stretches) and self._fits:
            progress.advance()
            return self._whole.run(names, inputs)
        values = dict(inputs)
        for number, stretch in enumerate(self._stretches):
            result = shared_call((id(self), number), (number,), partial(self._run_stretch, stretch), values)
            if isinstance(result, Exception):
                raise result
            values = result
            progress.advance(1 / len(self._stretches))
        return [values[name] for name in names or [output.name for output in self._model.graph.output]]

    @cached_property
    def _whole(self) -> InferenceSession:
        return self._open_packed(self._model)

    def __getattr__(self, name: str) -> Any:
        """Whatever else a session does, such as binding buffers, takes the whole graph."""
        return getattr(self._whole, name)
