"""Give onnxruntime a graph's weights as views of its data files, mapped so that their pages do not pile up."""

from __future__ import annotations

import math
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx.external_data_helper import ExternalDataInfo

from exportkit.runtime.graph_file import graphs_in
from exportkit.system.mapped import mapped

PRODUCT = "MatMulNBits"
_LEAST = 2**12  # bytes
_NUMPY_HAS = (onnx.TensorProto.UINT8, onnx.TensorProto.INT8, onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT)


def setting(node: onnx.NodeProto, name: str) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), 0)


def is_mappable(tensor: onnx.TensorProto) -> bool:
    return tensor.data_location == tensor.EXTERNAL and tensor.data_type in _NUMPY_HAS


def dtype_of(tensor: onnx.TensorProto) -> np.dtype[np.generic]:
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type))


class MappedWeights:
    def __init__(self, path: Path) -> None:
        """`path` is the graph's."""
        self._path = path
        self._files: dict[str, np.ndarray] = {}

    def _array(self, tensor: onnx.TensorProto) -> np.ndarray:
        place, dtype = ExternalDataInfo(tensor), dtype_of(tensor)
        if (name := place.location) not in self._files:
            with (self._path.parent / name).open("rb") as file:
                self._files[name] = np.frombuffer(mapped(file), np.uint8)
        data = self._files[name][place.offset :][: math.prod(tensor.dims) * dtype.itemsize]
        return data.view(dtype).reshape(tensor.dims)

    def lend(self, model: onnx.ModelProto, options: onnxruntime.SessionOptions) -> list[onnxruntime.OrtValue]:
        """The result must outlive the session. onnxruntime reads the other weights by itself."""
        tensors = [tensor for graph in graphs_in(model.graph) for tensor in graph.initializer]
        counts, lent = Counter(tensor.name for tensor in tensors), []
        for tensor in tensors:
            is_unique = counts[tensor.name] == 1  # two branches may each have a tensor of one name
            if is_mappable(tensor) and is_unique and (array := self._array(tensor)).nbytes >= _LEAST:
                lent.append(onnxruntime.OrtValue.ortvalue_from_numpy(array))
                options.add_initializer(tensor.name, lent[-1])
        return lent
