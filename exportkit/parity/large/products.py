"""Make the exact products of a quantized graph take their matrices a few rows at a time.

With exact activations, MatMulNBits dequantizes its whole matrix at each call, into gigabytes for a large head. At
8 bits, DequantizeLinear gives the same values in a fifth of the time. So the kernel keeps the first rows of each such
matrix, which show that it reads the layout as the check does, and the standard operator takes the others.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.external_data_helper import ExternalDataInfo

from exportkit.parity.large.weights import PRODUCT, dtype_of, is_mappable, setting
from exportkit.runtime.graph_file import graphs_in

_AT_ONCE = 2**20  # elements
_MOST_PARTS = 2**12  # of a whole graph, whose nodes take memory too. A larger one has larger parts
_LEAST_ELEMENTS = 2**16
_FIRST_ROWS = 8
_MIDDLE = 128  # the zero point of 8 bits, where none is stored
_PER_AXIS = 13  # the opset from which DequantizeLinear takes several scales


def _widened(name: str) -> onnx.NodeProto:
    return helper.make_node("Cast", [name], [f"{name} in fp32"], to=onnx.TensorProto.FLOAT)


class _Splitter:
    """For one product. Its new initializers go into its own graph."""

    def __init__(self, node: onnx.NodeProto, graph: onnx.GraphProto, stored: Sequence[onnx.TensorProto]) -> None:
        self._node, self._graph, self._stored = node, graph, stored
        self._height, self._width, self._block = (setting(node, name) for name in ("N", "K", "block_size"))
        self._widens = stored[1].name != node.input[2]  # its scales are cast first

    def _rows(self, tensor: onnx.TensorProto, rows: range, shape: Sequence[int] | None = None) -> str:
        """These rows of the codes, the scales or the zeros, as a tensor that lies at their place in the file."""
        place, row = ExternalDataInfo(tensor), math.prod(tensor.dims) // self._height
        own = [len(rows), *tensor.dims[1:]] if tensor.dims[0] == self._height else [len(rows) * row]
        name = f"{tensor.name} for {self._node.output[0]} from row {rows.start}"
        part = self._graph.initializer.add(name=name, data_type=tensor.data_type, dims=shape or own)
        size = row * dtype_of(tensor).itemsize
        offset = (place.offset or 0) + rows.start * size
        part.data_location = tensor.EXTERNAL
        for key, value in (("location", place.location), ("offset", offset), ("length", len(rows) * size)):
            part.external_data.add(key=key, value=str(value))
        return name

    def _constant(self, name: str, values: Sequence[int]) -> str:
        self._graph.initializer.append(numpy_helper.from_array(np.array(values, np.int64), name))
        return name

    def _by_kernel(self, rows: range, result: str) -> Iterator[onnx.NodeProto]:
        part = onnx.NodeProto()
        part.CopyFrom(self._node)
        part.name = part.output[0] = result
        part.input[1:] = [self._rows(tensor, rows) for tensor in self._stored]
        if self._widens:
            yield (cast := _widened(part.input[2]))
            part.input[2] = cast.output[0]
        next(attribute for attribute in part.attribute if attribute.name == "N").i = len(rows)
        yield part

    def _by_standard_operators(self, rows: range, result: str) -> Iterator[onnx.NodeProto]:
        count = len(rows) * self._width // self._block
        codes, scales, *zeros = self._stored
        inputs = [self._rows(codes, rows, [count, self._block]), self._rows(scales, rows, [count])]
        if self._widens:
            yield (cast := _widened(inputs[1]))
            inputs[1] = cast.output[0]
        if zeros:
            inputs.append(self._rows(zeros[0], rows, [count]))
        else:
            middle = numpy_helper.from_array(np.array([_MIDDLE], np.uint8))
            size = self._constant(f"{result} count", [count])
            yield helper.make_node("ConstantOfShape", [size], [f"{result} zeros"], value=middle)
            inputs.append(f"{result} zeros")
        yield helper.make_node("DequantizeLinear", inputs, [f"{result} blocks"], axis=0)
        shape = self._constant(f"{result} shape", [len(rows), self._width])
        yield helper.make_node("Reshape", [f"{result} blocks", shape], [f"{result} rows"])
        yield helper.make_node(
            "FusedMatMul", [self._node.input[0], f"{result} rows"], [result], domain=self._node.domain, transB=1
        )

    def nodes(self, opset: int, at_once: int) -> list[onnx.NodeProto]:
        codes, scales, *zeros = self._stored
        is_plain = (
            opset >= _PER_AXIS
            and setting(self._node, "bits") == 8
            and self._width % self._block == 0
            and (self._widens or scales.data_type == scales.FLOAT)
            and all(each.data_type == codes.UINT8 for each in zeros)
        )
        starts = range(_FIRST_ROWS if is_plain else 0, self._height, max(1, at_once // self._width))
        nodes, results = list[onnx.NodeProto](), list[str]()
        for start, stop in itertools.pairwise(sorted({0, *starts, self._height})):
            results.append(f"{self._node.output[0]} from row {start}")
            multiply = self._by_standard_operators if is_plain and start else self._by_kernel
            nodes += multiply(range(start, stop), results[-1])
        return [*nodes, helper.make_node("Concat", results, self._node.output, axis=-1)]


def _size(node: onnx.NodeProto) -> int:
    return setting(node, "N") * setting(node, "K") if node.op_type == PRODUCT else 0


def _folded_into(graph: onnx.GraphProto, stored: Mapping[str, onnx.TensorProto]) -> dict[str, onnx.TensorProto]:
    """The results that onnxruntime would fold, each with its tensor: reshaped codes, and scales that are widened."""
    return {
        node.output[0]: stored[node.input[0]]
        for node in graph.node
        if node.op_type == "Reshape" or (node.op_type == "Cast" and setting(node, "to") == onnx.TensorProto.FLOAT)
        if node.input[0] in stored
    }


def split_products(model: onnx.ModelProto) -> None:
    graphs = list(graphs_in(model.graph))
    outermost = {tensor.name: tensor for tensor in model.graph.initializer}
    folded = _folded_into(model.graph, outermost)
    opset = next((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), 0)
    at_once = max(_AT_ONCE, sum(_size(node) for graph in graphs for node in graph.node) // _MOST_PARTS)
    for graph in reversed(graphs):  # a node is copied with its subgraphs, so those come first
        own, nodes = {tensor.name: tensor for tensor in graph.initializer}, list[onnx.NodeProto]()
        for node in graph.node:
            is_large = _size(node) >= _LEAST_ELEMENTS
            tensors = (
                [own.get(name) or outermost.get(name) or folded.get(name) for name in node.input[1:]]
                if is_large
                else []
            )
            stored = [tensor for tensor in tensors if tensor and is_mappable(tensor)]
            nodes += (
                _Splitter(node, graph, stored).nodes(opset, at_once)
                if 2 <= len(stored) == len(tensors) <= 3
                else [node]
            )
        if len(nodes) > (count := len(graph.node)):
            graph.node.extend(nodes)
            del graph.node[:count]
    used = {name for graph in graphs_in(model.graph) for node in graph.node for name in node.input}
    unused = folded.keys() - used - {output.name for output in model.graph.output}
    for place in reversed(range(len(model.graph.node))):
        if model.graph.node[place].output[0] in unused:  # onnxruntime would run it all the same
            del model.graph.node[place]
