"""torch's private names for tracing: operators and their schemas, symbolic sizes, and exported programs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.experimental import _config
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy import functions
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.reference import PythonReferenceAnalysis
from torch.utils._sympy.value_ranges import ValueRanges

Operator = torch._ops.OpOverload
FloorDiv = functions.FloorDiv  # `//` in the expression of a size
Symbolic = torch.SymInt | torch.SymFloat | torch.SymBool

assume = torch._check  # a fact about sizes, for the tracer
ASSERT_SCALAR = torch.ops.aten._assert_scalar.default
ASSERT_VALUE = torch.ops.aten._assert_async.msg
RANGE_CONSTRAINTS = "torch.export._trace:_get_range_constraints"
# The functions that choose how a result lies in memory, or between a view and a copy.
ABOUT_STRIDES = (
    "is_contiguous_for_memory_format",
    "is_non_overlapping_and_dense_or_false",
    "matmul",
    "check_contiguous_sizes_strides",
    "should_swap",
    "_reshape_view_helper",
)
ABOUT_LAYOUT = (*ABOUT_STRIDES, "suggest_memory_format", "_view_unbacked_meta")


def without_result_cache() -> AbstractContextManager[object]:
    """The tracer checks each result that it caches, at a cost that only a repeated layer wins back."""
    return torch._dynamo.config.patch(fake_tensor_cache_enabled=False)


@contextmanager
def without_stack_traces() -> Iterator[None]:
    """On the nodes of a trace. Errors have their own."""
    before = torch.fx.config.do_not_emit_stack_traces
    try:
        torch.fx.config.do_not_emit_stack_traces = True
        yield
    finally:
        torch.fx.config.do_not_emit_stack_traces = before


def operator_of(node: torch.fx.Node) -> Operator:
    assert isinstance(node.target, Operator)
    return node.target


def schema_of(operator: Operator) -> torch.FunctionSchema:
    return operator._schema


def decomposition(operator: Operator) -> Callable[..., object] | None:
    """The operator in terms of others, if torch defines it that way."""
    if not operator._can_decompose():
        return None
    return partial(operator._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd)


def scan(
    step: Callable[[torch.Tensor, list[torch.Tensor]], tuple[torch.Tensor, torch.Tensor]],
    state: torch.Tensor,
    inputs: list[torch.Tensor],
) -> tuple[torch.Tensor, torch.Tensor]:
    """A loop over the inputs' first axis that traces at any length."""
    from torch._higher_order_ops.scan import scan

    return scan(step, state, inputs)


@contextmanager
def torchscript_paused() -> Iterator[None]:
    """Meanwhile, TorchScript's running trace records nothing, and another may be made."""
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def torchscript_nodes(module: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> Iterator[torch.Node]:
    """The trace that torch.onnx.export starts from with dynamo=False. The nodes last as long as the iterator."""
    graph, _ = torch.jit._get_trace_graph(module, inputs)
    yield from graph.nodes()


def assert_value(condition: torch.Tensor, message: str) -> None:
    """An assertion on data that a trace keeps."""
    ASSERT_VALUE(condition, message)


def unscripted(function: object) -> object:
    """The Python function that `torch.jit.script` compiled, or None."""
    return getattr(function, "_torchdynamo_inline", None)


def first_expression(size: Symbolic) -> sympy.Basic:
    """A size as it was made, before the tracer replaced its symbols by others that it found equal."""
    return size.node._expr


def on_replacement(shape_env: ShapeEnv, watch: Callable[[sympy.Symbol, sympy.Expr], None]) -> None:
    """Call `watch` before the tracer replaces a symbol by a value. Only the first watcher counts."""
    if "_set_replacement" in vars(shape_env):
        return
    replace = shape_env._set_replacement

    def watched(symbol: sympy.Symbol, value: sympy.Expr, reason: str) -> None:
        watch(symbol, value)
        replace(symbol, value, reason)

    vars(shape_env)["_set_replacement"] = watched


def is_known_true(shape_env: ShapeEnv, condition: sympy.Basic) -> bool:
    """Whether a condition follows from what a trace has assumed. Asking adds no guard."""
    return shape_env._maybe_evaluate_static(condition, axioms=shape_env.get_axioms()) is sympy.true


class _InPython(PythonReferenceAnalysis):
    @staticmethod
    def int_truediv(a: int, b: int) -> float:
        return a / b


def evaluated(expression: sympy.Basic, sizes: dict[sympy.Symbol, int]) -> object:
    """An expression's value, as Python computes it from these sizes, which may be traced ones."""
    return sympy_interp(_InPython, sizes, expression)


def no_special_sizes() -> AbstractContextManager[Any]:
    """Meanwhile, the tracer takes a sample size of 0 or 1 for a size like any other."""
    return _config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


@contextmanager
def keeping_module_stack() -> Iterator[None]:
    """The tracer does not notice that a module's call has ended if it ends by an exception."""
    tracing = get_proxy_mode()
    stack = tracing.tracer.module_stack if tracing else {}
    depth = len(stack)
    yield
    while len(stack) > depth:
        stack.popitem()


@contextmanager
def faking(traced: Any) -> Iterator[None]:
    """Meanwhile, operators give only shapes and types, as in the trace that this value is from."""
    with traced.fake_mode, enable_python_dispatcher():
        yield


def traced_node(tensor: torch.Tensor) -> torch.fx.Node:
    """The node of the running trace that stands for this tensor."""
    tracing = get_proxy_mode()
    assert tracing is not None
    return tracing.tracer.tensor_tracker[tensor].proxy.node


def size_range(lowest: int, highest: int | None = None) -> ValueRanges[sympy.Expr]:
    return ValueRanges(lowest, int_oo if highest is None else highest)


def drop_input_guards(program: torch.export.ExportedProgram) -> None:
    """The conditions on its inputs that a program would test in Python, before its graph runs."""
    program._guards_code = []
