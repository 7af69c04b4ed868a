"""torch's type promotion, and its arithmetic in 16-bit floats.

For bf16 and fp16, torch rounds the operands to that type, computes in fp32, and rounds the result once. The graph
does the same with casts, so it needs no 16-bit kernel and gives the same bits.
"""

from __future__ import annotations

from functools import reduce
from typing import Any

import onnx_ir as ir
import sympy
import torch
from onnx_ir.tensor_adapters import from_torch_dtype, to_torch_dtype

from exportkit.lowering.aten.table import Result
from exportkit.lowering.emitter import BOOL, DOUBLE, FLOAT, INT64, Emitter, Value, dims

SHORT_FLOATS = (ir.DataType.BFLOAT16, ir.DataType.FLOAT16)
_KEEP_A_SCALAR = ("mul", "multiply", "div", "true_divide", "floor_divide")  # in fp32, if it is the second operand
_NUMBERS: dict[ir.DataType | None, float] = {BOOL: True, INT64: 1, DOUBLE: 1.0}


def promoted(g: Emitter, *operands: object) -> ir.DataType:
    """Within a category, tensors with axes outrank those with none, and those outrank numbers and sizes."""

    def common(tensors: list[Value]) -> torch.dtype:
        return reduce(torch.promote_types, (to_torch_dtype(each.dtype or FLOAT) for each in tensors), torch.bool)

    tensors = [each for each in operands if isinstance(each, Value)]
    numbers = [each for each in operands if isinstance(each, int | float)]
    numbers += [_NUMBERS[g.size(each).dtype] for each in operands if isinstance(each, sympy.Basic)]
    without_axes = common([each for each in tensors if not dims(each)])
    for number in numbers:
        without_axes = torch.result_type(torch.empty((), dtype=without_axes), number)
    with_axes = torch.empty(1, dtype=common([each for each in tensors if dims(each)]))
    return from_torch_dtype(torch.result_type(with_axes, torch.empty((), dtype=without_axes)))


def is_one_number(operand: object) -> bool:
    return not isinstance(operand, Value) or set(dims(operand)) <= {1}


def wide_result(result: Result) -> Result:
    return result._replace(dtype=FLOAT, short=result.dtype) if result.dtype in SHORT_FLOATS else result


def widened(g: Emitter, argument: object) -> object:
    """An argument with fp32 in place of each 16-bit float."""
    if isinstance(argument, list):
        return [widened(g, each) for each in argument]
    if isinstance(argument, torch.dtype):
        return torch.float32 if argument in (torch.bfloat16, torch.float16) else argument
    return g.cast(argument, FLOAT) if isinstance(argument, Value) and argument.dtype in SHORT_FLOATS else argument


def rounded(g: Emitter, name: str, operands: list[Any], dtype: ir.DataType, numbers: bool) -> list[Any]:
    """The operands of an elementwise operator, as its kernel for a 16-bit float receives them."""

    def received(index: int, operand: Any) -> Any:
        is_tensor = isinstance(operand, Value)
        if index == 1 and name in _KEEP_A_SCALAR and is_one_number(operand):
            return operand
        is_number = numbers and index < 2 and isinstance(operand, int | float | sympy.Basic)
        return g.cast(g.cast(operand, FLOAT), dtype) if is_number or (is_tensor and operand.dtype != BOOL) else operand

    return [received(index, operand) for index, operand in enumerate(operands)]
