"""Every entry of the operator tables gives what torch gives, on torch's own OpInfo samples and in every type."""

import contextlib
import functools
import itertools
import pickle
import random
import warnings

import numpy as np
import pytest
import torch
from helpers import run_python
from lowered import Graph, as_array, calls_of
from torch.utils import _pytree as pytree

from benchmarks.peers import CACHE
from exportkit.errors import ExportError
from exportkit.lowering import fallback
from exportkit.lowering.aten import OPERATORS
from exportkit.lowering.aten.complex import COMPLEX_OPERATORS
from exportkit.lowering.aten.table import entry

aten = torch.ops.aten
FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
REAL = (*FLOATS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
COMPLEX = (torch.complex64, torch.complex128)
# `linear_scan` is no operator of torch's, and a pass replaces its node: the recurrent families test it.
ENTRIES = sorted({*OPERATORS, *COMPLEX_OPERATORS} - {"linear_scan"})
NO_KERNEL = {(name, torch.float64) for name in ("erf", "gelu", "conv1d.default")}
NO_KERNEL |= {("conv1d.default", torch.int64)}
# Two roundings of a 16-bit float. A double can't be held to its last digits, since ONNX's attributes are fp32.
TOLERANCES = {torch.bfloat16: 2**-6, torch.float16: 2**-9, torch.float32: 1e-5, torch.float64: 1e-10}
UNSET = ("empty", "empty_like", "new_empty")

# The OpInfos whose samples reach an entry of another name.
OPINFOS = {
    "__and__": "bitwise_and",
    "__or__": "bitwise_or",
    "__xor__": "bitwise_xor",
    "_conj": "conj",
    "_softmax": "softmax",
    "_unsafe_view": "view",
    "index": "__getitem__",
    "linalg_vector_norm": "vector_norm",
    "log_sigmoid": "logsigmoid",
    "numpy_T": "T",
    "zero": "zero_",
}
# How to call such an entry on a sample, where the OpInfo's own function calls another.
CALLERS = {
    "__and__": (lambda x, y: aten.__and__(x, y), lambda x, y: aten.__iand__(x, y)),
    "__or__": (lambda x, y: aten.__or__(x, y), lambda x, y: aten.__ior__(x, y)),
    "__xor__": (lambda x, y: aten.__xor__(x, y), lambda x, y: aten.__ixor__(x, y)),
    "_conj": (aten._conj,),
    "_softmax": (lambda x, axis, *_, **__: aten._softmax(x, axis, False),),
    "_unsafe_view": (aten._unsafe_view,),
}
# Samples for what has no OpInfo, and for cases that the OpInfo leaves out. `x(*shape)` makes a tensor.
OWN = {
    "_is_all_true": lambda x: [aten._is_all_true(each) for each in (x(2, 3).bool(), torch.tensor([True, False]))],
    "alias": lambda x: [aten.alias(x(2, 3)), aten.alias(x())],
    "conj": lambda x: [aten.conj(x(2, 3))],
    "contiguous": lambda x: [aten.contiguous(x(2, 3).T)],
    "embedding": lambda x: [aten.embedding(x(5, 3), torch.tensor([[4, 0]]))],
    "einsum": lambda x: [torch.einsum(each, x(2, 1, 3), x(4, 3)) for each in ("...j,...j", "bAj,aj", "bij,ij->bi")],
    "detach": lambda x: [aten.detach(x(2, 3))],
    "lift_fresh_copy": lambda x: [aten.lift_fresh_copy(x(2, 3))],
    "_to_copy": lambda x: [aten._to_copy(x(2, 3).abs(), dtype=dtype) for dtype in REAL + COMPLEX],
    "to": lambda x: [aten.to(x(2, 3), dtype) for dtype in (*FLOATS, *COMPLEX, torch.int64, torch.bool)],
    "type_as": lambda x: [x(2, 3).type_as(torch.ones(1)), torch.ones(2).type_as(x(3))],
    "copy": lambda x: [x(2, 3).copy_(x(3)), x(2, 3).copy_(torch.ones(())), aten.copy(x(2), x(2))],
    "dropout": lambda x: [aten.dropout(x(2, 3), 0.5, False), aten.dropout(x(2, 3), 0.0, True)],
    "index_select": lambda x: [x(3, 4).index_select(-1, torch.tensor(2))],
    "tensor_split.indices": lambda x: [x(6, 2).tensor_split([4, 2, 9]), x(2, 6).tensor_split([-2, 1], -1)],
    "norm.ScalarOpt_dim": lambda x: [aten.norm.ScalarOpt_dim(x(3, 4), order, [-1], order == 1) for order in (1, 2)],
    "std.dim": lambda x: [aten.std.dim(x(3, 4), axes, fair) for axes in ([-1], [0, 1], None) for fair in (True, False)],
    "where.Scalar": lambda x: [aten.where.Scalar(x(4).bool(), *pair) for pair in ((1, 2), (0.5, 2), (True, False))],
    "where.ScalarSelf": lambda x: [aten.where.ScalarSelf(torch.tensor([True, False]), n, x(3, 2)) for n in (1, 0.3)],
    "where.ScalarOther": lambda x: [aten.where.ScalarOther(torch.tensor([True, False]), x(3, 2), n) for n in (1, 0.3)],
    "arange.default": lambda x: [torch.arange(end, dtype=x().dtype) for end in (0, 5, 4.5)],
    "arange.start": lambda x: [aten.arange.start(start, 7, dtype=x().dtype) for start in (2, 7)],
    "sort.default": lambda x: [aten.sort.default(x(3, 20), axis, down) for axis in (0, -1) for down in (True, False)],
    "argsort.default": lambda x: [aten.argsort.default(x(3, 9), -1, down) for down in (True, False)],
    "max.other": lambda x: [torch.max(x(3, 1), x(4))],
    "min.other": lambda x: [torch.min(x(3, 1), x(4))],
    "any": lambda x: [aten.any.dims(x(2, 3), [])],
    "all": lambda x: [aten.all.dims(x(2, 3), [])],
}


@functools.cache
def opinfos():
    """By name. The import takes seconds, so only a worker that runs these tests pays for it."""
    from torch.testing._internal.common_methods_invocations import op_db

    found = {}
    for info in op_db:
        if not info.name.startswith(("masked.", "special.", "fft.")) and info.name not in ("linalg.norm",):
            for variant in (info, *info.aliases):
                found.setdefault(variant.name.split(".")[-1], []).append((info, variant))
    return found


def calls(name, dtype, limit):
    """The calls of one entry on tensors of one type: all of them, or a seeded choice."""
    torch.default_generator.manual_seed(0)
    choice, jobs = random.Random(f"{name} {dtype}"), []
    for info, variant in opinfos().get(OPINFOS.get(name, name.split(".")[0]), ()):
        if dtype in info.supported_dtypes("cpu"):
            samples = info.sample_inputs_func(info, "cpu", dtype, False)  # `sample_inputs` walks the stack, slowly
            functions = CALLERS.get(name, (variant.op, variant.inplace_variant))
            jobs += [(function, sample) for sample in samples for function in functions if function]
    choice.shuffle(jobs)

    def recorded(function, *args, **kwargs):
        with contextlib.suppress(RuntimeError, TypeError, IndexError):  # torch has no such call, as in place into ints
            return [call for call in calls_of(function, *args, **kwargs) if entry(call.target) == name]
        return []

    def copy(x):
        return x.clone() if isinstance(x, torch.Tensor) else x

    found = (recorded(function, copy(each.input), *each.args, **each.kwargs) for function, each in jobs)
    chosen = list(itertools.islice(itertools.chain.from_iterable(found), limit))
    if name in OWN:
        chosen += recorded(OWN[name], lambda *shape: torch.testing.make_tensor(shape, dtype=dtype, device="cpu"))
    return chosen


def describe(call):
    shown = pytree.tree_map_only(torch.Tensor, lambda x: f"{x.dtype}{list(x.shape)}", (call.args, call.kwargs))
    return f"{call.target}{shown}"


def assert_agrees(name, call, arrays):
    results = pytree.tree_leaves(call.result)
    operands = [each for each in pytree.tree_leaves(call.args) if isinstance(each, torch.Tensor)]
    if name in ("topk", "argsort.default") or (name.startswith("sort") and not call.kwargs.get("stable")):
        # The order of equal values is open, so compare the values that the indices pick.
        axis = {each.name: value for each, value in zip(call.target._schema.arguments, call.args, strict=False)}
        axis = (axis | call.kwargs).get("dim", -1)
        arrays = [*arrays[:-1], as_array(operands[0].gather(axis, torch.from_numpy(arrays[-1])))]
        results = [*results[:-1], operands[0].gather(axis, results[-1])]
    for actual, result in zip(arrays, results, strict=True):
        expected = as_array(result)
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), describe(call)
        if name in UNSET:
            continue
        is_float = result.is_floating_point() or result.is_complex()
        if not is_float:
            np.testing.assert_array_equal(actual, expected, err_msg=describe(call))
            continue
        tolerance = TOLERANCES[result.dtype.to_real()]
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(actual, expected, tolerance, tolerance * scale, err_msg=describe(call))


class LeftToTorchOnnx(Exception):
    pass


@pytest.fixture(autouse=True)
def _only_the_table(monkeypatch):
    def leave(*_):
        raise LeftToTorchOnnx

    monkeypatch.setattr(fallback, "splice", leave)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def graphs(name, limit):
    """Graphs that hold many calls each, with those calls."""
    dtypes = REAL + COMPLEX * (name in COMPLEX_OPERATORS)
    graph, held, reached = Graph(), [], set()
    for dtype, call in ((each, call) for each in dtypes for call in calls(name, each, limit)):
        tensors = [each for each in pytree.tree_leaves(call[1:]) if isinstance(each, torch.Tensor)]
        is_complex = any(each.is_complex() for each in tensors)
        if any(each.dtype not in REAL + COMPLEX for each in tensors):
            continue
        if name not in (COMPLEX_OPERATORS if is_complex else OPERATORS):
            continue
        try:
            graph.add(call)
        except LeftToTorchOnnx:
            continue
        except ExportError as error:
            assert str(call.target) in str(error)
            assert is_complex or (name, dtype) in NO_KERNEL, describe(call)
            continue
        held.append(call)
        reached.add(is_complex)
        if len(held) == 50:
            yield graph, held
            graph, held = Graph(), []
    if held:
        yield graph, held
    assert (False in reached, True in reached) == (name in OPERATORS, name in COMPLEX_OPERATORS), "no sample reaches it"


def assert_all_agree(name, held, arrays):
    arrays = iter(arrays)
    for call in held:
        assert_agrees(name, call, [next(arrays) for _ in pytree.tree_leaves(call.result)])


@pytest.mark.parametrize("limit", [2, pytest.param(None, marks=pytest.mark.slow)], ids=["some", "all"])
@pytest.mark.parametrize("name", ENTRIES)
def test_an_operator_agrees_with_torch(name, limit):
    for graph, held in graphs(name, limit):
        assert_all_agree(name, held, graph.session().run(None, graph.feeds))


RUN_ALL = """
import pickle, sys, numpy as np, onnxruntime
def run(model, feeds):
    arrays = onnxruntime.InferenceSession(model).run(None, {name: np.ndarray(*each) for name, each in feeds.items()})
    return [(each.shape, each.dtype.name, each.tobytes()) for each in arrays]
onnxruntime.set_default_logger_severity(4)
with open(sys.argv[1], "rb") as given, open(sys.argv[2], "wb") as results:
    pickle.dump([run(*job) for job in pickle.load(given)], results)
print(onnxruntime.__version__)
"""


@pytest.mark.interop
def test_every_operator_agrees_with_torch_in_the_oldest_onnxruntime(tmp_path):
    """Arrays travel as bytes, since the two processes have different versions of numpy."""
    cases, jobs = [], []
    for name in ENTRIES:
        for graph, held in graphs(name, 8):
            cases.append((name, held))
            feeds = {key: (each.shape, each.dtype.name, each.tobytes()) for key, each in graph.feeds.items()}
            jobs.append((graph.serialized(), feeds))
    (tmp_path / "jobs").write_bytes(pickle.dumps(jobs))
    oldest = {"PYTHONPATH": str(CACHE / "onnxruntime-1.18")}
    done = run_python("-c", RUN_ALL, tmp_path / "jobs", tmp_path / "results", env=oldest)
    assert done.stdout.strip() == "1.18.0", done.stderr
    for (name, held), arrays in zip(cases, pickle.loads((tmp_path / "results").read_bytes()), strict=True):
        assert_all_agree(name, held, [np.ndarray(*each).copy() for each in arrays])
