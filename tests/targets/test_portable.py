"""The examples of docs/portable.md: a portable graph in OpenVINO, in tract, and through onnxruntime's quantizer."""

import functools

import onnx
import onnxruntime
import pytest
import torch
from elsewhere import CALLS, Raised, Stepper, assert_steps_like_eager, stepping
from helpers import assert_close, examples, graph_of, tokens
from sized import Eager, logits_after, with_sizes

import exportkit
from models.tiny import tiny_model

interop = pytest.mark.interop
EXAMPLES = dict(zip(("openvino", "tract", "quantizer"), examples("docs/portable.md"), strict=True))
in_each_runtime = pytest.mark.parametrize("runtime", ["openvino", "tract"])
FAMILIES = ("llama", "gpt2", "gemma2", "lfm2", "mixtral", "gpt_oss", "deepseek_v3", "qwen3_next", "granitemoehybrid")


def example(name, folder):
    return EXAMPLES[name].replace("out/smollm2-portable", folder.as_posix())


def opened(runtime, folder):
    return stepping(example(runtime, folder), folder, folder, runtime)


@interop
@in_each_runtime
@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_portable_graph_steps_like_eager(model_type, runtime, exported):
    model, folder = exported(model_type, target="portable")
    with opened(runtime, folder) as runner:
        assert_steps_like_eager(runner, model)


def test_a_loop_shares_no_constant_with_the_graph_around_it(out):
    """On WebGPU a shared one may stay on the CPU, and the loop then raises."""
    model = tiny_model("mixtral", num_hidden_layers=1)
    graph = graph_of(exportkit.export(model, out, target="portable", check=False).path).graph
    bodies = [each.g for node in graph.node for each in node.attribute if each.HasField("g")]
    constants = {each.name for each in graph.initializer}
    read_inside = {name for body in bodies for node in body.node for name in node.input if name in constants}
    read_outside = {name for node in graph.node for name in node.input}
    assert read_inside
    assert read_inside.isdisjoint(read_outside)


# A condition of (batch, new, total), then a call as (batch, lengths) at which it is just false, and one just beyond.
BRANCHES = {
    "tokens": (lambda b, s, t: b * s > 512, (8, [64]), (1, [513])),
    "a multiple": (lambda b, s, t: t % 128 == 0, (1, [127, 2]), (1, [127, 1])),
    "a float": (lambda b, s, t: 0.5 * s / 100 > 1.5, (1, [300]), (1, [301])),
    "inside a shortcut": (lambda b, s, t: s == 1 and t > 300, (1, [299, 1, 100]), (2, [300, 1])),
}


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    @functools.cache
    def make(name):
        model, condition = tiny_model("llama", num_hidden_layers=1, max_position_embeddings=4096), BRANCHES[name][0]
        with_sizes(model, 0, lambda x, *sizes: x * 2 if condition(*sizes) else x)
        folder = tmp_path_factory.mktemp("guarded") / "out"
        return model, exportkit.export(model, folder, target="portable", check=False).path

    return make


def in_onnxruntime(path, folder):
    session = onnxruntime.InferenceSession(str(path))

    def step(*inputs):
        feed = {port.name: each.numpy() for port, each in zip(session.get_inputs(), inputs, strict=True)}
        return [torch.from_numpy(each) for each in session.run(None, feed)]

    return Stepper(step, folder)


def assert_right_or_raises(runner, model, name):
    _, inside, outside = BRANCHES[name]
    assert_close(logits_after(runner, *inside), logits_after(Eager(model), *inside))
    with pytest.raises(Exception, match="the_model_needs"):
        logits_after(runner, *outside)


def test_a_portable_guard_raises_in_onnxruntime(guarded):
    model, folder = guarded("tokens")
    assert_right_or_raises(in_onnxruntime(folder / "onnx" / "model.onnx", folder), model, "tokens")


@interop
@in_each_runtime
@pytest.mark.parametrize("name", BRANCHES)
def test_a_guarded_graph_is_right_or_raises(name, runtime, guarded):
    model, folder = guarded(name)
    with opened(runtime, folder) as runner:
        assert_right_or_raises(runner, model, name)


@interop
@in_each_runtime
def test_a_models_own_test_of_a_size_is_computed(runtime, out):
    model = tiny_model("llama", num_hidden_layers=1)
    with_sizes(model, 0, lambda x, batch, new, total: x * (1 + (torch.full((), new) == 6)))
    with opened(runtime, exportkit.export(model, out, target="portable", check=False).path) as runner:
        assert_steps_like_eager(runner, model)


@interop
def test_openvino_takes_a_token_beyond_the_table_as_the_manual_warns(exported):
    _, folder = exported("llama", target="portable")
    with opened("openvino", folder) as runner:
        ids = tokens(1, 1)
        logits, _ = runner(ids + 1000, torch.ones_like(ids), torch.zeros_like(ids), runner.empty(1))
    assert not logits.any()  # Llama has no bias, so zeros stay zeros


@interop
@pytest.mark.parametrize("target", ["ort", "web"])
def test_tract_refuses_another_target(target, exported):
    _, folder = exported("llama", target=target)
    with opened("tract", folder) as runner, pytest.raises(Raised, match=r"GroupQueryAttention|Normalization|Rotary"):
        logits_after(runner, *CALLS[0])


@pytest.mark.parametrize(
    "model_type", ["llama", *(pytest.param(name, marks=interop) for name in ("gemma2", "mixtral"))]
)
def test_quantize_dynamic_stores_every_matrix_in_8_bits(model_type, exported, tmp_path, monkeypatch):
    model, folder = exported(model_type, target="portable")
    monkeypatch.chdir(tmp_path)
    exec(example("quantizer", folder), {})
    graph = onnx.load("int8.onnx").graph
    assert {each.data_type for each in graph.initializer if sum(size > 1 for size in each.dims) > 1} <= {
        onnx.TensorProto.INT8,
        onnx.TensorProto.UINT8,
    }
    assert sum(node.op_type == "MatMulInteger" for node in graph.node) >= 3 * model.config.num_hidden_layers
    actual, expected = (logits_after(each, *CALLS[0]) for each in (in_onnxruntime("int8.onnx", folder), Eager(model)))
    # The median, because rounding sends a few tokens to another expert.
    assert torch.cosine_similarity(actual, expected).median() > 0.98
