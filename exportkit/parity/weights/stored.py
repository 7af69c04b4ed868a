"""The quantized matrices in an ONNX file, read as onnxruntime's kernels read them, and how well they fit a weight.

This shares no code with the quantizer, whose work it judges. It follows the schemas of MatMulNBits, MatMulBnb4 and
GatherBlockQuantized. A misreading can't pass: eager is given these values, and must then agree with the kernels.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import onnx_ir as ir
import torch
from torch.nn import functional

from exportkit.errors import InputError, brief

Tensor = torch.Tensor
Use = Literal["product", "lookup", "both"]
_HALF_A_STEP = 0.501
_PACKED_BITS = (2, 4, 8)
_SIGNED_ZERO = 8  # added to int4 codes, to read them as unsigned ones
_AT_ONCE = 2**18  # elements
_OTHER_QUANTIZATION = (
    *("QuantizeLinear", "DequantizeLinear", "DynamicQuantize", "MatMulInteger", "QLinear", "QGemm", "QAttention"),
    *("QOrdered", "QMoE", "MatMulBnb4", "MatMulFpQ4", "MatMulNBits", "GatherBlockQuantized"),
)
_RMS_NORMS = {"SimplifiedLayerNormalization": 1, "SkipSimplifiedLayerNormalization": 2}  # with their weight's place
_FP4 = (0.0, 0.0625, 8.0, 12.0, 4.0, 6.0, 2.0, 3.0)  # in twelfths. The highest bit is the sign
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_LEVELS = {0: tuple(each / sign for sign in (12, -12) for each in _FP4), 1: _NF4}  # by MatMulBnb4's quant_type


class Fit(NamedTuple):
    """Of stored rows to a weight's, row by row."""

    drift: Tensor  # the root mean square of the error, over that of the steps
    nearest: Tensor  # whether every value has its nearest code
    first_nearest: Tensor  # whether the first one has
    error: Tensor  # the sum of the squared errors
    energy: Tensor  # and of the weight's squares


@dataclass(frozen=True)
class Codes:
    """A matrix in memory. A value is (code - zero) * scale, or with `levels`, levels[code] * scale."""

    packed: Tensor  # uint8 [rows, bytes], low bits first
    packed_bits: int
    bits: int
    block: int
    scales: Tensor  # [rows, blocks], in the graph's own precision
    zeros: Tensor  # [rows, blocks]
    levels: Tensor | None = None
    order: Tensor | None = None  # the matrix's column for each place in a row of codes
    is_exact: bool = False  # no code counts as nearest unless each value of its row is the weight's own
    factors: Tensor | None = None  # that each input is multiplied by first, and so each column in effect

    def _blocks(self, rows: slice) -> tuple[Tensor, Tensor, Tensor]:
        """Codes and values [rows, blocks, block], and scales [rows, blocks, 1]."""
        scales, codes = self.scales[rows, :, None].float(), _unpacked(self.packed[rows], self.packed_bits)
        codes = _in_blocks(codes, scales.shape[1], self.block)
        zeros = self.zeros[rows, :, None].float()
        numbers = codes.float().sub_(zeros) if self.levels is None else self.levels[codes.int()]
        return codes, numbers.mul_(scales), scales

    def values(self, rows: slice, width: int) -> Tensor:
        values = self._blocks(rows)[1].flatten(1)
        values = values[:, :width] if self.order is None else values.index_select(1, self.order.argsort()[:width])
        return values if self.factors is None else values * self.factors[:width]

    def fit(self, start: int, weights: Tensor) -> Fit:
        """Of the rows from `start` on."""
        fits = [self._fit(slice(start + rows.start, start + rows.stop), weights[rows]) for rows in runs(*weights.shape)]
        return Fit(*map(torch.cat, zip(*fits, strict=True)))

    def _fit(self, rows: slice, weights: Tensor) -> Fit:
        codes, values, scales = self._blocks(rows)
        weights = weights if self.factors is None else weights / self.factors
        weights = weights if self.order is None else weights.index_select(1, self.order)
        errors = _in_blocks(weights - values.flatten(1)[:, : weights.shape[1]], *codes.shape[1:])
        kind, steps = torch.finfo(self.scales.dtype), scales.abs()
        # A quantizer may pick the codes first, and round the scale to the graph's precision after.
        allowed = steps * _HALF_A_STEP + 2**self.bits * kind.eps * (steps + kind.tiny)
        upwards = errors * torch.where(scales < 0, -1.0, 1.0)
        nearest = ((upwards <= allowed) | (codes == 2**self.bits - 1)) & ((upwards >= -allowed) | (codes == 0))
        error = errors.square().sum((1, 2))
        drift = (error / (steps.square().sum((1, 2)) * self.block).clamp(min=1e-36)).sqrt()
        if self.is_exact:
            is_equal = (errors == 0).flatten(1).all(1)
            return Fit(drift, is_equal, is_equal, error, weights.square().sum(1))
        return Fit(drift, nearest.flatten(1).all(1), nearest[:, 0, 0], error, weights.square().sum(1))


def runs(count: int, width: int) -> Iterator[slice]:
    """Runs of rows that fit the processor's cache."""
    step = max(1, _AT_ONCE // width)
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def _in_blocks(values: Tensor, count: int, block: int) -> Tensor:
    missing = count * block - values.shape[1]
    return (functional.pad(values, (0, missing)) if missing else values).unflatten(1, (count, block))


def _unpacked(packed: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return packed
    return torch.stack([(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], dim=-1).flatten(1)


def _loaded(tensor: ir.TensorProtocol, count: int, rows: slice = slice(None)) -> Tensor:
    """A copy of some of its `count` rows. Tensors of 4-bit types come unpacked and unsigned."""
    array = np.array(tensor.numpy().reshape(count, -1)[rows])
    if tensor.dtype.bitwidth == 4:
        offset = _SIGNED_ZERO if tensor.dtype == ir.DataType.INT4 else 0
        array = (array.astype(np.int8) + offset).astype(np.uint8)
    if isinstance(tensor, ir.ExternalTensor):
        tensor.release()
    return torch.from_numpy(array)


@dataclass(frozen=True, eq=False)
class StoredMatrix:
    """[outputs, inputs] of a product, or a table, whose leading axes all count as rows. Only `load` reads it."""

    name: str
    use: Use
    rows: int
    width: int | None  # a table's is known only to the block
    bits: int
    block: int
    codes: ir.TensorProtocol
    scales: ir.TensorProtocol
    zeros: ir.TensorProtocol | None
    levels: tuple[float, ...] | None = None  # with them, a byte has its first code in the high bits
    order: ir.TensorProtocol | None = None
    is_exact: bool = False  # it is said to be carried over from the checkpoint
    factors: ir.TensorProtocol | None = None

    def takes_width(self, width: int) -> bool:
        return width == self.width if self.width else math.ceil(width / self.block) * self.rows == self.scales.size

    def load(self, rows: slice = slice(None)) -> Codes:
        packed_bits = self.bits if self.codes.dtype == ir.DataType.UINT8 else 8
        scales = _loaded(self.scales, self.rows, rows)
        if self.zeros is None:
            middle = 0 if self.codes.dtype == ir.DataType.UINT4 else 2 ** (self.bits - 1)
            zeros = torch.tensor(middle).expand(scales.shape)
        else:
            zeros = _loaded(self.zeros, self.rows, rows)
            if self.zeros.dtype == ir.DataType.UINT8:
                zeros = _unpacked(zeros, self.bits)[:, : scales.shape[1]]
        codes, levels = _loaded(self.codes, self.rows, rows), None
        if self.levels:
            codes, levels = codes << 4 | codes >> 4, torch.tensor(self.levels, dtype=torch.float32)
        order = None if self.order is None else _loaded(self.order, 1)[0]
        factors = None if self.factors is None else _loaded(self.factors, 1)[0].float()
        return Codes(codes, packed_bits, self.bits, self.block, scales, zeros, levels, order, self.is_exact, factors)


@dataclass
class Contents:
    matrices: list[StoredMatrix]
    unread: list[str]  # the types of the operators that quantize in some other way


def _constant(value: ir.Value | None) -> ir.TensorProtocol | None:
    """Looks through a reshape: a lookup may read the blocks of the product that it is tied to.

    And through a cast to fp32, which changes no value of the fp16 scales that it widens.
    """
    if value is not None and (node := value.producer()) is not None:
        widens = node.op_type == "Cast" and node.attributes.get_int("to") == ir.DataType.FLOAT
        if widens or node.op_type == "Reshape":
            return _constant(node.inputs[0])
    return None if value is None else ir.convenience.get_const_tensor(value)


def _own_order(node: ir.Node) -> ir.TensorProtocol | None:
    """We reorder a product's inputs by a Gather on `<name>.order`. Any other Gather is a part of the model."""
    gather = node.inputs[0].producer() if node.inputs[0] else None
    order = _constant(gather.inputs[1]) if gather and gather.op_type == "Gather" else None
    if order is None or not str(order.name).endswith(".order"):
        return None
    places = _loaded(order, 1)[0].sort().values.long()
    return order if torch.equal(places, torch.arange(node.attributes.get_int("K", 0))) else None


def _own_factors(node: ir.Node) -> ir.TensorProtocol | None:
    """We smooth a product's inputs by a Mul with `<name>.factors`, of themselves or of the weight of their norm.

    Any other Mul is a part of the model.
    """
    product = node.inputs[0].producer() if node.inputs[0] else None
    if product and product.op_type in _RMS_NORMS and node.inputs[0] is product.outputs[0]:
        weight = (*product.inputs, None, None)[_RMS_NORMS[product.op_type]]
        product = weight.producer() if weight else None
    operands = map(_constant, product.inputs) if product and product.op_type == "Mul" else ()
    factors = next((each for each in operands if each is not None and str(each.name).endswith(".factors")), None)
    return factors if factors is not None and factors.size == node.attributes.get_int("K", 0) else None


def _own_levels(node: ir.Node) -> StoredMatrix | None:
    """We write MatMulBnb4 only with a checkpoint's own codes. Another tool's rounding to these levels is not judged."""
    setting, (codes, scales) = node.attributes.get_int, map(_constant, node.inputs[1:3])
    rows, width, block = setting("N", 0), setting("K", 0), setting("block_size", 0)
    if codes is None or scales is None or not str(codes.name).endswith(".codes") or min(rows, width, block) < 1:
        return None
    levels = _LEVELS.get(setting("quant_type", -1))
    if levels is None or width % block or not setting("transB", 1):
        return None
    return StoredMatrix(str(codes.name), "product", rows, width, 4, block, codes, scales, None, levels, is_exact=True)


def _kernel_matrix(node: ir.Node) -> StoredMatrix | None:
    """None for the forms that are not read: weights that are computed, reordered, prepacked, or of floating point."""
    is_table, setting = node.op_type == "GatherBlockQuantized", node.attributes.get_int
    first, second, scale_input, zero_input, groups = (*node.inputs, None, None)[:5]
    data = first if is_table else second
    codes, scales, zeros = _constant(data), _constant(scale_input), _constant(zero_input)
    if codes is None or scales is None or (zeros is None) != (zero_input is None) or groups is not None:
        return None
    bits, block = setting("bits", 4) if codes.dtype == ir.DataType.UINT8 else 4, setting("block_size", 128)
    readable = (
        codes.dtype in (ir.DataType.UINT8, ir.DataType.UINT4, ir.DataType.INT4)
        and scales.dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16)
        and bits in _PACKED_BITS
        and min(codes.size, block, setting("N", 1), setting("K", 1)) > 0
        and not setting("weight_prepacked", 0)
        and (setting("gather_axis", 0), setting("quantize_axis", 1)) in ((0, 1), (0, -1))
    )
    if not readable:
        return None
    rows = codes.shape.numpy()[0] if is_table else setting("N", 0)
    use: Use = "lookup" if is_table else "product"
    matrix = StoredMatrix(str(codes.name), use, rows, setting("K"), bits, block, codes, scales, zeros)
    return matrix if is_table else replace(matrix, order=_own_order(node), factors=_own_factors(node))


def _own_table(node: ir.Node) -> StoredMatrix | None:
    """Our lookups are spelled in standard operators, on `<name>.codes` [..., blocks, block] and `<name>.scales`."""
    data = node.inputs[0]
    if data is None or data.graph is None or not data.is_initializer() or not str(data.name).endswith(".codes"):
        return None
    codes, name = _constant(data), str(data.name).removesuffix(".codes")
    scales, factors = (_constant(data.graph.initializers.get(f"{name}.{each}")) for each in ("scales", "factors"))
    if codes is None or scales is None or codes.dtype != ir.DataType.UINT8 or len(codes.shape) < 3:
        return None
    *rows, _, block = codes.shape.numpy()
    width = None if factors is None else factors.size
    return StoredMatrix(
        str(data.name), "lookup", math.prod(rows), width, 8, block, codes, scales, None, factors=factors
    )


def _graph(file: Path) -> ir.Graph:
    try:
        return ir.load(file, format="protobuf").graph
    except ir.serde.SerdeError as error:
        reason = brief(error.__cause__ or error)
        raise InputError(f"{file} is no valid ONNX graph ({reason}). Copy or export it again.") from error


def read_contents(files: Iterable[Path]) -> Contents:
    """The quantized matrices of these graphs, in the order of their nodes."""
    matrices: dict[tuple[Path, str], StoredMatrix] = {}
    unread: set[str] = set()
    for file in files:
        for node in ir.traversal.RecursiveGraphIterator(_graph(file)):
            matrix = None
            if node.op_type in ("MatMulNBits", "GatherBlockQuantized"):
                matrix = _kernel_matrix(node)
            elif node.op_type == "MatMulBnb4":
                matrix = _own_levels(node)
            elif node.op_type == "Gather":
                matrix = _own_table(node)
            if matrix:
                earlier = matrices.setdefault((file, matrix.name), matrix)
                if earlier.use != matrix.use:
                    matrices[file, matrix.name] = replace(earlier, use="both", width=earlier.width or matrix.width)
            elif node.op_type.startswith(_OTHER_QUANTIZATION):
                unread.add(node.op_type)
    return Contents(list(matrices.values()), sorted(unread))
