"""Lower single operator calls, or a small function of tensors, and run the result in onnxruntime."""

import operator
from collections import namedtuple

import onnx_ir as ir
import onnxruntime
import sympy
import torch
from onnx_ir.tensor_adapters import from_torch_dtype
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from exportkit.lowering.aten.promotion import SHORT_FLOATS
from exportkit.lowering.emitter import FLOAT, Emitter, dims, typed
from exportkit.lowering.graph import extracted
from exportkit.lowering.operators import lower_operator
from exportkit.tracing import mutation

Call = namedtuple("Call", "target args kwargs result")


def _copied(tree):
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.resolve_conj().clone(), tree)


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, target, types, args=(), kwargs=None):
        before = _copied((args, kwargs or {}))
        result = target(*args, **kwargs or {})
        self.calls.append(Call(target, *before, _copied(result)))
        return result


def calls_of(function, *args, **kwargs):
    """The operators that a function calls. In inference mode they are those that torch.export records."""
    with torch.inference_mode(), _Recorder() as recorder:
        function(*args, **kwargs)
    return recorder.calls


def wide(dtype):
    return FLOAT if dtype in SHORT_FLOATS else dtype


def as_array(tensor):
    """As the graphs here take and return it: complex numbers as pairs, and 16-bit floats as fp32."""
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return (tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor).resolve_neg().numpy().copy()


class Graph:
    def __init__(self):
        self.g = Emitter(ir.Graph([], [], nodes=[], name="test"))
        self.outputs, self.feeds = [], {}

    def input(self, tensor, shape):
        dtype = from_torch_dtype(tensor.dtype.to_real() if tensor.is_complex() else tensor.dtype)
        value = self.g.input(self.g.name("input"), wide(dtype), (*shape, *[2] * tensor.is_complex()))
        self.feeds[value.name] = as_array(tensor)
        return self.g.cast(value, dtype)

    def output(self, value):
        value = self.g.cast(value, wide(value.dtype))
        node = ir.node("Identity", [value], name=self.g.name("Identity"), graph=self.g.graph)
        node.outputs[0].name = self.g.name("output")
        self.outputs.append(typed(node.outputs[0], value.dtype, dims(value)))

    def add(self, call):
        graph, env = torch.fx.Graph(), {}

        def placeholder(tensor):
            node = graph.placeholder("x")
            node.meta["val"], env[node] = tensor, self.input(tensor, tensor.shape)
            return node

        node = graph.call_function(call.target, *pytree.tree_map_only(torch.Tensor, placeholder, call[1:3]))
        node.meta["val"] = call.result
        for value in pytree.tree_leaves(lower_operator(self.g, node, env, lambda size: size)):
            self.output(value)

    def serialized(self):
        proto = ir.to_proto(extracted(self.outputs, "test", list(self.g.graph.inputs)))
        del proto.graph.value_info[:]
        return proto.SerializeToString()

    def session(self):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        return onnxruntime.InferenceSession(self.serialized(), options)


class _Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def lowered(function, *examples, free=()):
    """`function` as a function that runs in onnxruntime. The axes in `free` may then have any size."""
    shapes = tuple(dict.fromkeys(free, torch.export.Dim.DYNAMIC) for _ in examples)
    program = mutation.functional(torch.export.export(_Module(function), examples, dynamic_shapes=(shapes,)))
    graph, env, inputs = Graph(), {}, iter(examples)

    def size_of(size):
        expr = size.node.expr if isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool) else size
        return int(expr) if isinstance(expr, sympy.Integer) else expr

    for node in program.graph.nodes:
        traced = node.meta.get("val")
        if node.op == "placeholder":
            env[node] = graph.input(next(inputs), [size_of(size) for size in traced.shape])
            for axis in free:
                graph.g.define(size_of(traced.shape[axis]), env[node], axis)
        elif node.op == "output":
            for each in node.args[0]:
                graph.output(env[each])
        elif node.target is operator.getitem:
            env[node] = env[node.args[0]][node.args[1]]
        elif isinstance(traced, torch.Tensor | list | tuple):
            env[node] = lower_operator(graph.g, node, env, size_of)
        else:
            env[node] = size_of(traced)
    session = graph.session()
    return lambda *tensors: session.run(None, dict(zip(graph.feeds, map(as_array, tensors), strict=True)))
