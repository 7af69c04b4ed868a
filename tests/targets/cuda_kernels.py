"""The part of onnxruntime 1.32's CUDA kernels that decoders use, and the nodes of a graph that it leaves out.

onnxruntime lists its kernels in docs/OperatorKernels.md. This table agrees with the registry from which that page is
written, `get_all_opkernel_def()` of onnxruntime-gpu 1.32.0.
"""

import onnx
import onnxruntime
from helpers import graph_of

_ANY = "bool double float float16 int32 int64 uint8"
_TABLE = {  # by the types of the data: each operator, with the opset in which the kernel's version of it came
    _ANY: "Cast-21 Concat-13 Expand-13 Gather-13 GatherElements-13 Identity-21 Reshape-21 ScatterElements-18 Shape-21 "
    "Size-21 Slice-13 Split-18 Squeeze-21 Transpose-21 Trilu-14 Unsqueeze-21",
    "double float float16 int32 int64 uint8": "Abs-13 Add-14 Div-14 Mul-14 ReduceMax-20 Sub-14 TopK-11 Where-16",
    "bool double float float16 int32 int64": "Equal-19",
    "double float float16 int32 int64": "CumSum-14 Greater-13 GreaterOrEqual-16 Less-13 LessOrEqual-16 Max-13 Min-13 "
    "Mod-13 Neg-13 Pow-15 ReduceSum-13 Tile-13",
    "double float float16 int64 uint8": "Clip-13",
    "double float float16 int32": "ReduceMean-18",
    "double float int32 int64": "Range-11",
    "double float float16": "Conv-11 Cos-7 Erf-13 Exp-13 Floor-13 Gelu-20 Gemm-13 LayerNormalization-17 Log-13 "
    "MatMul-13 Reciprocal-13 Relu-14 Sigmoid-13 SimplifiedLayerNormalization-1 Sin-7 Softmax-13 Softplus-1 Sqrt-13 "
    "Tanh-13",
    "float float16": "LinearAttention-1 MatMulNBits-1 RotaryEmbedding-1 SkipSimplifiedLayerNormalization-1",
    "float16": "GroupQueryAttention-1",
    "bool": "And-7 If-21 Not-1 Or-7",
    "int64": "Loop-21",
    "sequence": "ConcatFromSequence-11 SequenceEmpty-11",
}
KERNELS = {
    (kernel, dtype) for types, kernels in _TABLE.items() for kernel in kernels.split() for dtype in types.split()
}


def _types(model):
    """Of every value, as onnxruntime infers them."""
    known = {output.name for output in model.graph.output}
    made = (name for node in model.graph.node for name in node.output if name and name not in known)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in made)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    types = {
        each.name: "sequence" if each.type.startswith("seq") else each.type.removeprefix("tensor(").removesuffix(")")
        for each in (*session.get_inputs(), *session.get_outputs())
    }
    return types | {
        each.name: onnx.TensorProto.DataType.Name(each.data_type).lower() for each in model.graph.initializer
    }


def without_kernel(folder):
    """The (operator-version, type) of each node that CUDA can't take. The bodies of loops and branches are left out."""
    model = graph_of(folder, weights=True)
    types, opsets = _types(model), {each.domain: each.version for each in model.opset_import}

    def needs(node):
        is_standard = not node.domain and onnx.defs.has(node.op_type)
        version = onnx.defs.get_schema(node.op_type, opsets[""]).since_version if is_standard else 1
        data = node.input[1] if node.op_type == "Where" else [*node.input, *node.output][0]
        return f"{node.op_type}-{version}", types[data]

    return set(map(needs, model.graph.node)) - KERNELS
