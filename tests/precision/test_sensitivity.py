"""The backward pass of calibration: through recurrences, and in models that have none."""

import pytest
import torch
from helpers import slow_if, tokens
from torch.profiler import profile

import exportkit
from exportkit.loading.source import open_source
from exportkit.precision.sensitivity import measure_sensitivity
from exportkit.tasks.batches import Batch
from models.tiny import tiny_model

ACTIVATIONS = {
    "in place": (lambda x: torch.sigmoid(x).mul_(x), "The model has no backward pass"),
    "not a number": (lambda x: (x * (x > 0)).sqrt(), "These get no finite gradient"),
    "detached": (lambda x: torch.nn.functional.silu(x).detach(), "These get no finite gradient"),
}
OPTIONS = {"int4": {"quantize": "int4"}, "int8": {"quantize": "int8"}, "budget": {"quantize": "int8", "max_kl": 0.5}}


def measured(model, is_recurrent):
    """The sensitivities, the bytes that autograd kept, and those that the gradients of single steps took."""
    skeleton, kept = open_source(model).skeleton(), []
    saving = torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.nbytes) or x, lambda x: x)
    with saving, profile(profile_memory=True) as run:
        found = measure_sensitivity(skeleton, Batch.of(tokens(1, 24)), set(skeleton.weights.values()), 1, is_recurrent)
    steps = sum(each.cpu_memory_usage for each in run.events() if each.name == "aten::select_backward")
    return {weight.name: each for weight, each in found.items()}, sum(kept), steps


@pytest.mark.parametrize("name", slow_if(["mamba", "mamba2", "qwen3_next"], lambda name: name != "mamba"))
def test_a_recurrence_gives_the_same_gradients_with_less_memory(name):
    model = tiny_model(name)
    (plain, plain_kept, plain_steps), (found, kept, steps) = measured(model, False), measured(model, True)
    assert plain and found.keys() == plain.keys()
    for key, each in found.items():
        torch.testing.assert_close(each.output_shares, plain[key].output_shares, rtol=1e-3, atol=1e-6)
        torch.testing.assert_close(torch.cat(each.by_token), torch.cat(plain[key].by_token), rtol=1e-3, atol=0)
    assert kept < plain_kept / 4
    assert steps < plain_steps / 4 or name != "mamba"
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.slow
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("fault", ACTIVATIONS)
def test_a_model_without_gradients_is_rounded_without_them_and_says_so(fault, options, out):
    model, (activation, note) = tiny_model("llama", num_hidden_layers=1), ACTIVATIONS[fault]
    model.model.layers[0].mlp.act_fn = type("Odd", (torch.nn.Module,), {"forward": staticmethod(activation)})()
    result = exportkit.export(model, out, **OPTIONS[options])
    assert result.report.passed
    assert any(each.startswith(note) for each in result.notes)
