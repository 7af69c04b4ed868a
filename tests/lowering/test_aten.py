"""What torch's operator samples leave out: sizes that vary, extreme values, exact rounding, and the fallback."""

import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import sympy
import torch
import torch.nn.functional as F
from helpers import assert_all_passed, assert_close, operators, tokens
from lowered import Graph, as_array, calls_of, lowered
from torch.utils._sympy import functions

import exportkit
from exportkit.errors import ExportError
from models.tiny import tiny_model


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def compared(function, *args, rtol=0.0, atol=0.0):
    """Lower each call that `function` makes, and compare it with torch's result."""
    graph, calls = Graph(), [each for each in calls_of(function, *args) if isinstance(each.result, torch.Tensor)]
    for call in calls:
        graph.add(call)
    for call, actual in zip(calls, graph.session().run(None, graph.feeds), strict=True):
        message = f"{call.target}{call.args}"
        if rtol or atol:
            np.testing.assert_allclose(actual, as_array(call.result), rtol, atol, err_msg=message, strict=True)
        else:
            np.testing.assert_array_equal(actual, as_array(call.result), err_msg=message, strict=True)


def assert_right_at_other_sizes(function, sizes=((1, 1), (1, 2), (2, 5), (4, 4), (3, 29))):
    run = lowered(function, randn(3, 12, 8), free=(0, 1))
    for size in sizes:
        x = randn(*size, 8)
        for index, (actual, expected) in enumerate(zip(run(x), function(x.clone()), strict=True)):
            message = f"result {index} at {size}"
            np.testing.assert_allclose(actual, as_array(expected), 1e-5, 1e-5, err_msg=message, strict=True)


def test_writes_to_slices_that_cover_an_axis_or_nearly_do():
    def written(x, *places):
        result = torch.ones_like(x)
        for number, place in enumerate(places):
            result[..., place] = x[..., place] + number
        return result

    pairs = [(slice(3), slice(3, 8)), (slice(3), slice(4, 8)), (slice(3), slice(3, 7)), (slice(4), slice(3, 8))]
    pairs += [(slice(1, 4), slice(3, 8)), (slice(0, 6, 2), slice(3, 8)), (slice(-5), slice(-5, None))]
    assert_right_at_other_sizes(lambda x: [written(x, *pair) for pair in pairs])


def test_sizes_take_part_in_arithmetic_as_numbers():
    def function(x):
        batch, length, _ = x.shape
        places = torch.arange(length)
        return (
            *(places < length / 2, places == length / 2, places >= length // 2, places != length - 1),
            *(places * (length / 3), places + length * 0.5, places // length, places % batch, length - places),
            *(places * ((3 - length) // 2), places + (3 - length) % 4, places * (1 / length), places**batch),
            *(places.to(torch.int32) * length, places.bfloat16() * (length / 7), places.bfloat16() + length / 7),
            *(x * length**-0.5, x.double() * (length / 3), x * math.ceil(length / 3), x * torch.sym_max(batch, 2)),
            *(x.clamp(max=1 / length), x.masked_fill(x > 0, length), torch.full((batch,), length / 4)),
            *(torch.where(places < 2, length / 4, places), torch.arange(length, 2 * length), x.long().pow(2)),
        )

    assert_right_at_other_sizes(function)


def test_padding_between_transposes_survives_onnxruntimes_optimizer():
    assert_right_at_other_sizes(lambda x: (F.pad(x.mT, (3, 0)).mT,))
    assert_right_at_other_sizes(lambda x: (F.pad(x.mT, (x.shape[0], 1, 2, 0)).mT,))


def test_layouts_and_reductions_are_right_at_other_sizes():
    def function(x):
        batch, length, _ = x.shape
        square, places = x @ x.mT, torch.arange(length)
        return (
            *(x[:, -1], x[:, 1:], x[:, :-1], x[:, ::2], x.narrow(1, -length, length), x[:, length - 1], x[:, :0]),
            *(x.flatten(0, 1), x.reshape(-1, 2, 4), x.permute(-1, 0, 1), x.flip(-2), x.repeat(1, batch, 2)),
            *(x.repeat_interleave(2, -2), torch.cat([x, x[:, :0], x], -2), torch.stack([x, x], -2), *x.chunk(2, -1)),
            *(F.pad(x, (1, -1, length, 0), value=2.0), square.tril(length - 3), square.triu(1), x.diff(dim=1)),
            *(x.sum(1), x.mean((0, -2)), x.amax(-2), x.argmax(), x.cumsum(1), x.logsumexp(1), *x.cummax(1)),
            *(x[:, 1:].sum(1), (x[:, 1:] > 0).any(1), (x[:, 1:] > 0).all(1), x[:, 1:].mT @ x[:, 1:]),
            *(*x.sort(1), *x.topk(1, 1), x.softmax(1), x[:, places.flip(0)], x.gather(1, x.argsort(1))),
            *(x.index_add(1, places // 2, x), x.select_scatter(x[:, 0], 1, -1), F.one_hot(places % 3, 4)),
            *(torch.einsum("b...d,bsd->b...s", x, x), torch.searchsorted(places, places - 1, right=True)),
            *(F.layer_norm(square, (length,)), F.scaled_dot_product_attention(x, x, x, is_causal=True)),
        )

    assert_right_at_other_sizes(function)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_rounding_to_8_bits_is_exact_at_every_value_and_tie(dtype):
    values = torch.arange(256, dtype=torch.uint8).view(dtype).float()
    values = values[values.isfinite()].sort().values
    ties = (values[1:] + values[:-1]) / 2
    beyond = values[-1] * torch.tensor([1.01, 1.05, 1.1, -2, math.inf, math.nan])
    x = torch.cat([values, ties, ties.nextafter(values[1:]), ties.nextafter(values[:-1]), beyond])
    (actual,) = lowered(lambda x: (x.to(dtype).float(),), x, free=(0,))(x)
    np.testing.assert_array_equal(actual, x.to(dtype).float().numpy())


def test_copysign_sees_the_sign_of_a_zero():
    compared(torch.copysign, torch.ones(6), torch.tensor([0.0, -0.0, math.inf, -math.inf, 1e-45, -1e-45]))


def test_complex_numbers_are_right_at_other_sizes():
    def function(x):
        z = torch.view_as_complex(x.unflatten(-1, (4, 2)))
        turn, real = torch.polar(torch.ones(4), x[..., :4]), x[..., 4:]
        results = (z + 1, z + real, 2 - z, z * real, z * 1j, z / turn, real / turn, z.exp(), z.flip(-1), z.sum(-1))
        return (*results, torch.cat([z, real], -1), z[..., 1:], z.conj() * turn, z.abs(), z.imag, z.transpose(-1, 0))

    assert_right_at_other_sizes(function)


@pytest.mark.parametrize("function", [torch.log, torch.tan, torch.fft.fft, lambda z: z @ z.T, lambda z: z == z.T])
def test_other_operators_on_complex_numbers_are_refused_by_name(function):
    with pytest.raises(ExportError, match=r"uses aten\.\w+\.\w+ on complex numbers"):
        compared(function, torch.complex(randn(2, 2), randn(2, 2, seed=1)))


def test_arithmetic_on_sizes_is_that_of_python():
    a, b = sympy.symbols("a b", integer=True)
    ratio = functions.IntTrueDiv(a, b)
    cases = {
        functions.FloorDiv(a, b): lambda a, b: a // b,
        functions.PythonMod(a, b): lambda a, b: a % b,
        ratio: lambda a, b: a / b,
        functions.FloorToInt(ratio): lambda a, b: math.floor(a / b),
        functions.CeilToInt(ratio): lambda a, b: math.ceil(a / b),
        functions.TruncToInt(ratio): lambda a, b: int(a / b),
        functions.RoundToInt(ratio): lambda a, b: round(a / b),
        functions.TruncToInt(0.1 * functions.ToFloat(a)): lambda a, b: int(0.1 * a),
        functions.CeilToInt(functions.OpaqueUnaryFn_log2(abs(a))): lambda a, b: math.ceil(math.log2(abs(a))),
        sympy.floor(a / 2 + b / 3): lambda a, b: (3 * a + 2 * b) // 6,
        sympy.Ne(a, b) & ~((a > 0) & (b < 0)) | sympy.Eq(b, 7): lambda a, b: (a != b and not a > 0 > b) or b == 7,
        sympy.Piecewise((a, a < b), (2 * b, True)): lambda a, b: a if a < b else 2 * b,
        functions.Max(a, b, 3): lambda a, b: max(a, b, 3),
    }
    graph = Graph()
    for symbol in (a, b):
        value = graph.input(torch.tensor([1]), (1,))
        graph.g.symbols[symbol] = lambda value=value: value
    for expr in cases:
        graph.output(graph.g.size(expr))
    session = graph.session()
    for pair in itertools.product((-7, 5, 30, 2**24 + 1, 2**29), (-2, 2, 5, 7)):
        results = session.run(None, {name: np.array([size]) for name, size in zip(graph.feeds, pair, strict=True)})
        assert [each.item() for each in results] == [python(*pair) for python in cases.values()], pair


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_functions_keep_their_digits_near_zero_and_in_the_tails(dtype):
    sizes = torch.tensor([0, 1e-30, 1e-12, 1e-8, 1e-5, 1e-3, 0.3, 0.99, 5, 17, 20, 25, 80, 1e30, math.inf], dtype=dtype)
    for function in (torch.expm1, torch.log1p, torch.sigmoid, torch.tanh, F.softplus, F.logsigmoid):
        compared(function, torch.cat([sizes, -sizes]), rtol=2e-6)
    compared(lambda x: F.softplus(x, 2, 5), torch.cat([sizes, -sizes / 2]), rtol=2e-6)


def test_a_sigmoid_keeps_its_tail_unless_it_only_gates():
    def function(x):
        return x.sigmoid().log(), ((x + 1).sigmoid() * x.abs()).log(), (x + 2).sigmoid() * x + x

    x = torch.tensor([-60.0, -20.0, 3.0])
    np.testing.assert_allclose(lowered(function, x)(x), torch.stack(function(x)), rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_floor_division_and_remainder_of_floats_are_exact(dtype):
    def function(x, y):
        for divisor in (y, 0.1, -0.3):
            yield x // divisor, x % divisor, x.div(divisor, rounding_mode="trunc")

    left, right = torch.cartesian_prod(torch.arange(-20, 21) / 4, torch.tensor([0.1, -0.1, 0.3, 2, -3, 0])).to(dtype).T
    compared(lambda *args: list(function(*args)), left.contiguous(), right.contiguous())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_short_floats_are_rounded_as_torch_rounds_them(dtype):
    def function(x, counts, wide):
        for other in (x.flip(0), counts, 0.1, 1001, torch.tensor(0.1), wide):
            yield x + other, x - other, x * other, x / other, other - x, x < other, x == other, x.clone().mul_(other)
        yield counts.to(dtype), wide.to(dtype), wide.double().to(dtype), torch.where(x > 0, x, counts), x.clamp(0.1)

    x = torch.cat([randn(254) * 30, torch.tensor([0.1, 1001])]).to(dtype)
    compared(lambda *args: list(function(*args)), x, torch.arange(256) * 37 + 1, randn(256, seed=1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_survives_the_optimizer(dtype):
    def function(x):
        return x.to(dtype).float(), (x.to(dtype) * 3 + x.to(dtype)).view(8, 8).float() * x[:8]

    x = randn(64)
    for actual, expected in zip(lowered(function, x)(x), function(x), strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_operands_of_different_types_are_promoted():
    numbers = [True, 3, 2.5]
    dtypes = (torch.bool, torch.uint8, torch.int32, torch.int64, torch.float32, torch.float64)
    vectors = [
        torch.tensor([0, 2.5, 3, 2**24 + 1], dtype=torch.float64)
        .clamp(max=255 if dtype.itemsize == 1 else None, min=0)
        .to(dtype)
        for dtype in dtypes
    ]
    others = [*numbers, *vectors, *(each[-1] for each in vectors)]
    functions = (torch.add, torch.mul, torch.eq, torch.lt, torch.div)
    compared(lambda: [function(x, y) for function in functions for x in vectors for y in others], rtol=1e-15)


def test_large_integers_stay_exact():
    def function(x, y):
        yield x + y, x * y, x // y, x % y, x < y, x == y, x.maximum(y), x.minimum(y), x.clamp(0, 2**40), x ^ y
        yield x.abs(), x.sign(), x.relu(), x.floor(), x**3, x.sum(), x.cumsum(0), x.amax(), x.amin(), x.argmax()
        yield (
            x[:5].prod(0),
            x.int().sum(dtype=torch.int32),
            x.argsort(),
            x @ y,
            torch.where(x > y, x, y),
            x.view(4, -1).sum(0),
            x.view(4, -1).amax(1),
        )

    generator = torch.Generator().manual_seed(0)
    for bits in (32, 33, 56):
        x, y = torch.randint(-(2**bits), 2**bits, (2, 64), generator=generator)
        compared(lambda *args: list(function(*args)), x, y)


def test_reductions_take_infinities():
    x = torch.tensor([[-math.inf] * 3, [-math.inf, 1, 2], [math.inf, 0, -math.inf], [math.inf] * 3])
    compared(lambda: (x.amax(1), x.amin(1), x.logsumexp(1), x.argmax(1), x[1].softmax(0), x.amax(0)), rtol=1e-6)


@pytest.mark.parametrize("is_boolean", [True, False])
def test_a_query_that_sees_no_key_gets_zeros(is_boolean):
    visible = torch.ones(4, 4, dtype=torch.bool).tril(-1)
    mask = visible if is_boolean else torch.where(visible, 0, -math.inf)
    compared(F.scaled_dot_product_attention, *randn(3, 2, 2, 4, 8).unbind(), mask, atol=1e-6)


def test_a_write_is_seen_through_every_alias():
    def through_a_view(x):
        y = x * 2
        y[:, 0].add_(1)
        return (y,)

    def through_an_alias_that_no_schema_declares(x):
        y = x * 2
        torch.einsum("bsd->sbd", y).mul_(3)
        return (y,)

    def through_out(x):
        y = x * 2
        view = y.flatten()
        torch.add(x, 1, out=y)
        return (view,)

    def through_its_result(x):
        return (x * 2).long().logical_not_(), (x * 3).lt_(0.5), (x * 4).unsqueeze_(0), (x * 5).transpose_(0, 1)

    for function in (through_a_view, through_an_alias_that_no_schema_declares, through_out, through_its_result):
        assert_right_at_other_sizes(function, [(2, 5)])


def test_the_fallback_is_right_at_other_sizes():
    assert_right_at_other_sizes(lambda x: (x.fmod(-x.shape[1] / 8), x.roll(1, 1)), [(1, 1), (2, 5)])


@pytest.mark.slow
def test_the_fallback_widens_types_that_have_no_kernel():
    compared(F.mish, randn(5).bfloat16())
    compared(lambda x: x.argmin(), torch.tensor([3, -2, 5], dtype=torch.int16))
    with pytest.raises(ExportError, match=r"aten\.atan\.default, and onnxruntime has no Atan for float64"):
        compared(torch.atan, randn(5).double())


@pytest.mark.parametrize(("view", "offset"), [(lambda x: x.T, None), (lambda x: x[:, 1:], None), (lambda x: x[1:], 0)])
def test_strides_into_a_view_are_refused(view, offset):
    with pytest.raises(ExportError, match=r"as_strided.* on a view that is transposed or cut"):
        lowered(lambda x: (view(x).as_strided((2, 3), (1, 2), offset),), randn(4, 6), free=(0,))


@pytest.mark.slow
def test_strides_into_contiguous_memory_are_right():
    def windows(x):
        return x.as_strided((2, 2), (1, 2)), (x * 2)[1:].as_strided((2, 2), (1, 1))

    assert_right_at_other_sizes(windows, [(2, 5), (4, 3)])


@pytest.mark.slow
def test_a_fallback_that_holds_only_for_some_sizes_is_refused():
    """The windows of this operator are worked out for the traced length."""
    with pytest.raises(ExportError, match=r"adaptive_avg_pool1d.*holds only for some sizes"):
        lowered(lambda x: (F.adaptive_avg_pool1d(x.mT, 4),), randn(3, 12, 8), free=(0, 1))


@pytest.mark.slow
def test_the_fallback_takes_sizes_that_depend_on_data():
    assert_right_at_other_sizes(lambda x: (F.mish(x[(x[..., 0] > 0).nonzero(as_tuple=True)]),))


def test_falcon_with_alibi_rounds_its_bias_to_bf16(out):
    model = tiny_model("falcon", alibi=True, num_hidden_layers=1)
    exportkit.export(model, out, check=False)
    ids = tokens(1, 400)  # positions above 256 have no bf16 of their own
    assert_close(exportkit.load(out)(ids).logits, model(ids).logits)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["ort", "portable"])
def test_falcon_with_alibi_passes(target, out):
    assert_all_passed(exportkit.export(tiny_model("falcon", alibi=True), out, target=target).report)


@pytest.mark.slow
def test_ordinary_gates_keep_the_sigmoid_kernel(exported):
    assert "Reciprocal" not in operators(exported("gpt_oss")[1])


@pytest.mark.slow
def test_two_threads_export_an_operator_that_falls_back(tmp_path):
    models = [tiny_model("llama", seed, hidden_act="mish", num_hidden_layers=1) for seed in range(3)]
    with ThreadPoolExecutor(3) as pool:
        folders = list(pool.map(lambda n: exportkit.export(models[n], tmp_path / str(n), check=False).path, range(3)))
    for model, folder in zip(models, folders, strict=True):
        assert_close(exportkit.load(folder)(tokens(2, 5)).logits, model(tokens(2, 5)).logits)


@pytest.mark.slow
def test_a_model_may_hold_complex_and_bf16_constants_and_read_its_values(out):
    model = tiny_model("llama", num_hidden_layers=1)
    mlp = model.model.layers[0].mlp
    half = model.config.hidden_size // 2
    turns, scales = torch.polar(torch.ones(half), randn(half)), randn(2 * half).bfloat16()

    def hook(_, args, y):
        turned = torch.view_as_real(torch.view_as_complex(y.unflatten(-1, (-1, 2))) * turns).flatten(-2)
        return turned * scales + (y > 0).sum().item() / 100

    mlp.register_forward_hook(hook)
    exportkit.export(model, out, check=False)
    assert_close(exportkit.load(out)(tokens(2, 5)).logits, model(tokens(2, 5)).logits)


@pytest.mark.slow
def test_attention_written_with_sdpa_is_fused(out, monkeypatch):
    def attention(module, query, key, value, attention_mask, scaling, **_):
        output = F.scaled_dot_product_attention(query, key, value, attention_mask, scale=scaling, enable_gqa=True)
        return output.transpose(1, 2), None

    monkeypatch.setattr("transformers.models.llama.modeling_llama.eager_attention_forward", attention)
    assert_all_passed(exportkit.export(tiny_model("llama", num_hidden_layers=1), out).report)
    assert operators(out)["GroupQueryAttention"] == 1
