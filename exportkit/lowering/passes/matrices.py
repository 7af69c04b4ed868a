"""The values of a product's matrix, for a pass that computes with them in another way.

They are asked for as the product with the identity. So the weight is still read by nothing but products: it can get
any storage, is stored once, and has the same rounded values in both of its uses. Once it is stored, that product is
replaced by standard operators on constants, which onnxruntime computes once, as it loads the graph. It folds no
contributed operator, and no product in fp16. A product that is not replaced stays right, and is computed at each step.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from exportkit.lowering.emitter import FLOAT, INT32, Dims, Emitter, Value, dims, has_dims, made_by
from exportkit.lowering.graph import Graph
from exportkit.lowering.nodes import Linear
from exportkit.lowering.rules import Rule

_IS_IDENTITY = "is the identity"


def matrix_of(g: Emitter, linear: Linear) -> Value:
    """[inputs, outputs]"""
    width = dims(linear.x)[-1]
    identity = g.op("EyeLike", g.expand(g.const(0, FLOAT), (width, width)), shape=(width, width))
    identity.meta[_IS_IDENTITY] = True
    return replace(linear, x=identity).emit(g)


def _before_casts(value: Value) -> Value:
    while cast := made_by(value, "Cast"):
        value = cast.inputs[0]
    return value


def _is_identity(value: Value) -> bool:
    return _IS_IDENTITY in _before_casts(value).meta


def _shaped(g: Emitter, value: Value, shape: Dims) -> Value:
    return g.op("Reshape", value, g.const(shape), shape=shape)


def _unpacked(g: Emitter, packed: Value, bits: int, rows: int, count: int) -> Value:
    """The first `count` codes of each row. A byte has its first code in the lowest bits."""
    width, in_a_byte = -(-count * bits // 8), 8 // bits
    codes = g.cast(_shaped(g, packed, (rows, width, 1)), INT32)
    if in_a_byte > 1:
        places = g.const([2 ** (bits * place) for place in range(in_a_byte)], INT32)
        codes = g.math("Mod", g.math("Div", codes, places), 2**bits)
    return g.cast(g.slice(g.reshape(codes, (rows, width * in_a_byte)), 1, 0, count), FLOAT)


def _dequantized(g: Emitter, node: ir.Node) -> Value:
    """The [inputs, outputs] of a MatMulNBits node, as its schema defines them."""
    inputs, outputs, bits, block = (node.attributes[name].as_int() for name in ("K", "N", "bits", "block_size"))
    packed, scales, zeros = (*node.inputs, None)[1:4]
    assert packed is not None and scales is not None
    count = -(-inputs // block)
    by_block = (outputs, count, 1)
    codes = g.reshape(_unpacked(g, packed, bits, outputs, count * block), (outputs, count, block))
    if zeros is not None and zeros.dtype == ir.DataType.UINT8:
        zeros = _unpacked(g, zeros, bits, outputs, count)
    centred = g.math("Sub", codes, 2 ** (bits - 1) if zeros is None else _shaped(g, zeros, by_block))
    values = g.flatten(g.math("Mul", centred, _shaped(g, scales, by_block)), 1)
    return g.swap(g.slice(values, 1, 0, inputs), 0, 1)


def _with_identity(node: ir.Node) -> Iterator[ir.Node]:
    """A product whose matrix has its columns in an order of its own takes the identity's in that order."""
    x, has_more = node.inputs[0], any(each is not None for each in node.inputs[4:])
    reordered = made_by(x, "Gather") if node.op_type == "MatMulNBits" else None
    if x is not None and _is_identity(reordered.inputs[0] if reordered else x) and not has_more:
        yield node


def _to_matrix(graph: Graph, node: ir.Node) -> None:
    g, (x, matrix), (result,) = graph.g, node.inputs[:2], node.outputs
    assert x is not None and matrix is not None and has_dims(x)
    if node.op_type == "MatMulNBits":
        matrix = _dequantized(g, node)
    if not _is_identity(x):
        matrix = g.op("MatMul", g.cast(x, FLOAT), matrix, shape=dims(matrix))
    graph.replace(result, g.cast(matrix, result.dtype or FLOAT))


read_matrices = Rule(name="matrices", op_types=("MatMul", "MatMulNBits"), pattern=_with_identity, rewrite=_to_matrix)
