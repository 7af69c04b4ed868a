"""The types for which onnxruntime has a kernel, and the type that stands in where it has none.

A stand-in holds every value of the type that it replaces. Casting the result back wraps an integer around and makes
any nonzero number true, as torch's own kernel for the narrow type does. Nothing is ever computed in a narrower type.
"""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir
from packaging.version import Version

from exportkit.errors import ExportError

Kernels = Mapping[str, frozenset[ir.DataType]]


class NoKernel(ExportError):
    """onnxruntime can't run an operator on a type, nor on any wider one."""


def _table(operators_by_types: dict[str, str]) -> dict[str, frozenset[ir.DataType]]:
    return {
        op_type: frozenset(ir.DataType[name] for name in types.split())
        for types, op_types in operators_by_types.items()
        for op_type in op_types.split()
    }


# The CPU kernels of onnxruntime 1.18 at our opset, by the type of their data. Those that take any type are left out.
OLDEST: Kernels = _table(
    {
        "FLOAT": "Acos Acosh Asin Asinh Atan Atanh AveragePool Celu Conv ConvTranspose Cos Cosh Det Elu Erf Gelu "
        "GlobalAveragePool GlobalMaxPool HardSigmoid InstanceNormalization LeakyRelu LpPool PRelu Selu Sinh Softplus "
        "Softsign Tan ThresholdedRelu",
        "FLOAT DOUBLE": "BatchNormalization Ceil Exp Floor Gemm LayerNormalization Log LogSoftmax Reciprocal Round "
        "Sigmoid Sin Softmax Sqrt Sum Tanh",
        "FLOAT DOUBLE INT64 INT32": "Add CumSum Div Einsum EyeLike Greater GreaterOrEqual Less LessOrEqual MatMul Max "
        "Min Mul Pow Range ReduceLogSumExp ReduceSum ReduceSumSquare Sub TopK",
        "FLOAT INT64 INT32": "ReduceL1 ReduceL2 ReduceLogSum ReduceProd",
        "FLOAT DOUBLE INT32": "ArgMax ArgMin ReduceMean Relu",
        "FLOAT DOUBLE INT64": "Trilu Unique",
        "FLOAT DOUBLE INT64 INT32 BOOL": "Equal",
        "FLOAT DOUBLE INT64 INT32 INT8": "Neg",
        "FLOAT DOUBLE INT64 INT32 UINT8": "Where",
        "FLOAT DOUBLE INT64 INT32 INT8 UINT8": "Clip ReduceMax ReduceMin",
        "FLOAT DOUBLE INT64 INT32 INT8 UINT8 BOOL": "Pad",
        "FLOAT DOUBLE INT64 INT32 INT16 INT8 UINT8": "Abs Mod Sign",
        "FLOAT INT64 INT32 UINT8 BOOL": "NonZero",
    }
)
# What 1.23 adds for the types that have no stand-in.
RECENT: Kernels = {
    **OLDEST,
    **_table({"FLOAT DOUBLE INT64 INT32": "ArgMax ArgMin ReduceL1 ReduceL2 ReduceLogSum ReduceMean ReduceProd"}),
}
# Their result is a boolean or an index, whatever the type of their data.
FIXED_RESULT = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "ArgMax", "ArgMin", "NonZero")

_WIDER = {
    **dict.fromkeys((ir.DataType[name] for name in ("BOOL", "UINT8", "INT8", "INT16", "UINT16")), ir.DataType.INT32),
    ir.DataType.INT32: ir.DataType.INT64,
    ir.DataType.UINT32: ir.DataType.INT64,
    ir.DataType.BFLOAT16: ir.DataType.FLOAT,
}


def available_from(onnxruntime_version: str) -> Kernels:
    return RECENT if Version(onnxruntime_version) >= Version("1.23") else OLDEST


def first_operand(op_type: str) -> int:
    """The index of the input whose type selects the kernel."""
    return 1 if op_type == "Where" else 0


def computing_type(kernels: Kernels, op_type: str, dtype: ir.DataType) -> ir.DataType:
    """`dtype` or its stand-in. onnxruntime widens fp16 by itself."""
    wide = dtype
    while op_type in kernels and wide not in kernels[op_type] and wide != ir.DataType.FLOAT16:
        if wide not in _WIDER:
            raise NoKernel(f"onnxruntime has no {op_type} for {dtype.numpy().name}")
        wide = _WIDER[wide]
    return wide
