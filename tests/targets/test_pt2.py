"""The examples of docs/pt2.md: model.pt2 through torch's decompositions, AOTInductor and ExecuTorch."""

import functools

import pytest
import torch
from elsewhere import Raised, Stepper, assert_steps_like_eager, stepping
from helpers import examples
from sized import logits_after, with_sizes

import exportkit
from models.tiny import tiny_model

interop = pytest.mark.interop
EXAMPLES = dict(zip(("core", "inductor", "executorch"), examples("docs/pt2.md"), strict=True))


def example(name, folder):
    return EXAMPLES[name].replace("out/smollm2-pt2", folder.as_posix())


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    """(model, folder). One layer, because compiling takes long. A guarded one takes up to 512 tokens in a call."""

    @functools.cache
    def make(model_type, guarded=False):
        model = tiny_model(model_type, num_hidden_layers=1)
        if guarded:
            with_sizes(model, 0, lambda x, batch, new, total: x * 2 if batch * new > 512 else x)
        folder = tmp_path_factory.mktemp("program") / "out"
        return model, exportkit.export(model, folder, format="pt2", check=False).path

    return make


def test_a_program_keeps_its_example_inputs(exported):
    model, folder = exported("llama", format="pt2")
    loaded = torch.export.load(folder / "model.pt2")
    (ids, *others), _ = loaded.example_inputs
    assert loaded.module()(ids, *others)[0].shape == (*ids.shape, model.config.vocab_size)


@interop
def test_a_decomposed_program_steps_like_eager_and_keeps_a_guard(program):
    model, folder = program("llama", guarded=True)
    exec(example("core", folder), names := {})
    runner = Stepper(names["step"], folder)
    with torch.no_grad():
        assert_steps_like_eager(runner, model)
        with pytest.raises(RuntimeError, match="The model needs"):
            logits_after(runner, 8, [65])


@interop
def test_aotinductor_steps_like_eager_and_keeps_a_guard(program, tmp_path):
    model, folder = program("mixtral", guarded=True)
    with stepping(example("inductor", folder), folder, tmp_path) as runner:
        assert_steps_like_eager(runner, model)
        with pytest.raises(Raised, match="<= 512"):
            logits_after(runner, 8, [65])


@interop
def test_executorch_steps_like_eager_within_its_bounds(program, tmp_path):
    model, folder = program("llama")
    with stepping(example("executorch", folder), folder, tmp_path, "executorch") as runner:
        assert_steps_like_eager(runner, model)
        with pytest.raises(Raised, match="set_inputs"):
            logits_after(runner, 4, [129])


@interop
def test_the_executorch_example_refuses_a_guarded_program(program, tmp_path):
    _, folder = program("llama", guarded=True)
    opened = stepping(example("executorch", folder), folder, tmp_path, "executorch")
    with opened as runner, pytest.raises(Raised, match="drops assertions"):
        logits_after(runner, 1, [1])
