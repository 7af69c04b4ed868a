"""The pass that stores weights in blocks: MatMulNBits for products, and a dequantizing lookup for tables."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from exportkit.contract.manifest import QuantizedMatrix, Rows
from exportkit.loading.weights import Matrix, Storage, Weight
from exportkit.lowering.emitter import FLOAT, HALF, INT64, MICROSOFT, Dims, Emitter, Value, dims
from exportkit.lowering.graph import Graph
from exportkit.lowering.nodes import Linear
from exportkit.lowering.passes.experts import expert_products
from exportkit.lowering.passes.storage import packed_name
from exportkit.lowering.tensors import StreamedTensor, weight_of
from exportkit.precision.blocks import BLOCK, Blocks, to_8_bits
from exportkit.precision.branches import branch_by_expert
from exportkit.precision.calibrate import Calibration
from exportkit.precision.carried import Carried, Form
from exportkit.precision.half import to_half
from exportkit.precision.smoothing import FACTORS, Smoothing
from exportkit.precision.stacks import Expert, experts_of, whole
from exportkit.precision.uses import lookups, replace_lookups

_UINT8 = ir.DataType.UINT8
_EXACT_ACTIVATIONS, _INT8_ACTIVATIONS = 1, 4  # MatMulNBits' accuracy_level. The second has the fast kernels
_QUANT_TYPES = {"fp4": 0, "nf4": 1}  # of MatMulBnb4
_IN_BLOCKS = (Storage.INT4, Storage.INT8)

Matrices = tuple[Matrix, ...]  # one below the other


def _rows(matrix: Matrix) -> Rows:
    weight = matrix.weight
    expert = (weight.source.index, weight.source.count) if isinstance(weight, Expert) else None
    return Rows(whole(weight).name, matrix.shape[0], matrix.transposed, expert)


class _Stored(NamedTuple):
    form: Form
    codes: Value
    scales: Value
    zeros: Value | None
    order: Value | None
    factors: Value | None  # on the inputs, where the matrix is smoothed
    is_half: bool  # its product runs in fp16


def _widened_on_loading(g: Emitter, codes: Value, scales: Value) -> tuple[Value, Value]:
    """The kernel takes scales of its activations' type, and onnxruntime's constant folding casts them once.

    Where folding is off, the kernel would pack constant codes without their scales, and give zeros. So the codes need
    folding as well. It then packs nothing, and is slow but right.
    """
    assert codes.shape is not None
    return g.node("Reshape", [codes, g.const(list(codes.shape.numpy()))], 1)[0], g.cast(scales, FLOAT)


@dataclass
class _Store:
    graph: Graph
    calibration: Calibration | None
    in_half: Set[Weight]
    carried: Mapping[Weight, Carried]
    _stored: dict[Matrices, _Stored] = field(default_factory=dict)
    _factors: dict[tuple[Smoothing, bool], Value] = field(default_factory=dict)

    def has(self, weight: Weight) -> bool:
        return self.graph.storage.get(weight) in _IN_BLOCKS

    def _blocks(self, matrix: Matrix) -> Iterable[Blocks]:
        weight, calibration = matrix.weight, self.calibration
        if weight in self.carried:
            return self.carried[weight].blocks()
        assert calibration is not None
        if self.graph.storage[weight] is Storage.INT4:
            return calibration.four_bit_blocks(weight)
        return (
            to_8_bits(calibration.smoothed(weight, run), weight in calibration.half_scales) for run in matrix.runs()
        )

    def _factors_of(self, weight: Weight, is_half: bool) -> Value | None:
        if not (smoothing := self.calibration and self.calibration.smoothing.get(weight)):
            return None
        if (key := (smoothing, is_half)) not in self._factors:
            name = smoothing.name + (".fp16" if (smoothing, not is_half) in self._factors else "")
            values = smoothing.factors.half() if is_half else smoothing.factors
            self._factors[key] = self.graph.g.initializer(name + FACTORS, ir.Tensor(values.numpy()))
        return self._factors[key]

    def stored(self, name: str, matrices: Matrices) -> _Stored:
        if matrices not in self._stored:
            self._stored[matrices] = self._initializers(name, matrices)
        return self._stored[matrices]

    def _initializers(self, name: str, matrices: Matrices) -> _Stored:
        graph, weights = self.graph, [matrix.weight for matrix in matrices]
        carried = [self.carried[weight] for weight in weights if weight in self.carried]
        form = carried[0].form if carried else Form(graph.storage[weights[0]].value, BLOCK)
        has_zeros = any(each.has_zeros for each in carried) if carried else form.bits == 4
        is_half = self.in_half >= set(map(whole, weights)) and all(each.fits_half for each in carried)
        has_half_scales = is_half or (self.calibration is not None and self.calibration.half_scales >= set(weights))
        rows = (sum(matrix.shape[0] for matrix in matrices), *matrices[0].shape[1:-1])

        def initializer(field: str, dtype: ir.DataType, *shape: int) -> Value:
            def chunks() -> Iterator[np.ndarray]:
                return (getattr(part, field).numpy() for matrix in matrices for part in self._blocks(matrix))

            sizes = (*rows, *shape) if form.levels == "integer" else (math.prod((*rows, *shape)),)
            return graph.g.initializer(f"{name}.{field}", StreamedTensor(chunks, dtype, sizes))

        graph.facts.quantized[name] = QuantizedMatrix(form.bits, form.block, list(map(_rows, matrices)), form.scheme)
        count = math.ceil(matrices[0].shape[-1] / form.block)
        order = np.frombuffer(form.order, np.int32) if form.order else None
        return _Stored(
            form,
            initializer("codes", _UINT8, count, form.block * form.bits // 8),
            initializer("scales", HALF if has_half_scales else FLOAT, count),
            initializer("zeros", _UINT8, math.ceil(count * form.bits / 8)) if has_zeros else None,
            None if order is None else graph.g.initializer(f"{name}.order", ir.Tensor(order)),
            self._factors_of(weights[0], is_half),
            is_half,
        )

    def product(self, g: Emitter, x: Value, name: str, matrices: Matrices, shape: Dims | None = None) -> Value:
        form, codes, scales, zeros, order, factors, is_half = self.stored(name, matrices)
        x = to_half(g, x) if is_half else x
        if factors:
            x = g.op("Mul", x, factors, shape=x.meta.get("dims"))
        if scales.dtype == HALF and not is_half:
            codes, scales = _widened_on_loading(g, codes, scales)
        if order:  # the kernel's own g_idx input would rule out its fast paths
            x = g.op("Gather", x, order, axis=-1, shape=x.meta.get("dims"))
        outputs = sum(matrix.shape[0] for matrix in matrices)
        emit = partial(g.op, shape=shape, K=matrices[0].shape[1], N=outputs, block_size=form.block)
        if form.levels != "integer":
            return emit(f"{MICROSOFT}::MatMulBnb4", x, codes, scales, quant_type=_QUANT_TYPES[form.levels])
        level = _INT8_ACTIVATIONS if self.graph.options.quantize else _EXACT_ACTIVATIONS
        product = emit(f"{MICROSOFT}::MatMulNBits", x, codes, scales, zeros, bits=form.bits, accuracy_level=level)
        return g.cast(product, FLOAT)

    def expert_product(self, experts: list[Expert], transposed: bool, g: Emitter, x: Value, index: int) -> Value:
        expert = experts[index]
        if self.has(expert):
            return self.product(g, x, expert.name, (Matrix(expert, transposed),))
        matrix = Matrix(expert, not transposed)
        tensor = StreamedTensor(lambda: (part.numpy() for _, part in matrix.chunks()), FLOAT, matrix.shape)
        return g.op("MatMul", x, g.initializer(expert.name + ("" if transposed else ".T"), tensor))


def _dequantized(stored: _Stored, width: int, g: Emitter, indices: Value) -> Value:
    codes, scales = stored.codes, stored.scales
    centred = g.math("Sub", g.op("Gather", codes, indices, axis=0), 128, dtype=FLOAT)
    scale = g.op("Unsqueeze", g.cast(g.op("Gather", scales, indices, axis=0), FLOAT), g.const([-1]))
    blocks = g.op("Mul", centred, scale)
    shape = g.op("Concat", g.op("Shape", blocks, end=-2, dtype=INT64), g.const([-1]), axis=0)
    rows = g.op("Reshape", blocks, shape)
    rows = g.op("Slice", rows, g.const([0]), g.const([width]), g.const([-1])) if width % BLOCK else rows
    return g.op("Mul", rows, g.cast(stored.factors, FLOAT)) if stored.factors else rows


def store_in_blocks(
    graph: Graph, calibration: Calibration | None, in_half: Set[Weight], carried: Mapping[Weight, Carried]
) -> bool:
    """For each weight whose storage is 4 or 8 bits. A tied table's blocks serve its lookup and its product.

    Those `in_half` get fp16 scales, and their products run in fp16. Those `carried` keep their checkpoint's codes.
    """
    store = _Store(graph, calibration, in_half, carried)
    for node in graph.nodes(Linear.OP_TYPE):
        linear, result = Linear.of(node), node.outputs[0]
        if graph.storage_of(linear.weights[0]) in _IN_BLOCKS:
            matrices = tuple(Matrix(weight_of(value), linear.transposed) for value in linear.weights)
            graph.replace(result, store.product(graph.g, linear.x, packed_name(linear.weights), matrices, dims(result)))
    for value in graph.weights():
        weight = weight_of(value)
        for product in expert_products(value):
            if any(map(store.has, experts := experts_of(weight, dims(value)[0]))):
                branch_by_expert(graph, product, partial(store.expert_product, experts, product.transposed))
        if lookups(value) and store.has(weight):
            stored = store.stored(weight.name, (Matrix(weight),))
            replace_lookups(graph, value, partial(_dequantized, stored, dims(value)[-1]))
    return True
