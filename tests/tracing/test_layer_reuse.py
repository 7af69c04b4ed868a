"""A layer reuses another's trace only if the two do the same at every size."""

import sys

import pytest
import torch
from helpers import assert_close, slow_if, tokens
from sized import Eager, Graph, logits_after

import exportkit
from exportkit.tasks.probe import probe
from exportkit.tracing.twins import find_twins
from models.tiny import tiny_model


def twins_of(model):
    return list(find_twins(model, probe(model), exportkit.FlatDecoder(model).example_inputs()))


def test_equal_layers_are_twins_with_no_help_from_the_interpreters_tracing(monkeypatch):
    monkeypatch.delattr(sys, "settrace")
    assert twins_of(tiny_model("llama", num_hidden_layers=4)) == [f"model.layers.{index}" for index in (1, 2, 3)]


def by_index(layer):
    inner = layer.self_attn
    inner.register_forward_hook(lambda self, args, output: (output[0] * (1 + (self.layer_idx == 2)), output[1]))


def by_index_and_length(layer):
    def hook(self, args, output):
        return (output[0] * 2, output[1]) if self.layer_idx == 2 and output[0].shape[1] > 1000 else output

    layer.self_attn.register_forward_hook(hook)


def after(layers, branch):
    """A hook on each MLP, whose threshold is 300 in layer 2 and 2,000 elsewhere."""
    for index, layer in enumerate(layers):
        limit = 300 if index == 2 else 2000
        layer.mlp.register_forward_hook(lambda _, args, x, limit=limit: x * 2 if branch(x, limit) else x)


EDITS = {
    "a setting": lambda layers: setattr(layers[2].input_layernorm, "variance_epsilon", 0.5),
    "a module": lambda layers: setattr(layers[2].mlp, "act_fn", torch.nn.Tanh()),
    "a hook": lambda layers: layers[2].mlp.register_forward_hook(lambda _, args, output: output + 1),
    "a forward": lambda layers: setattr(layers[2].mlp, "forward", torch.sin),
    "a shared weight": lambda layers: setattr(layers[2].mlp.up_proj, "weight", layers[2].mlp.gate_proj.weight),
    "its index": lambda layers: [by_index(layer) for layer in layers],
    "its index, on a path not taken": lambda layers: [by_index_and_length(layer) for layer in layers],
    "a threshold": lambda layers: after(layers, lambda x, limit: x.shape[1] > limit),
    "a threshold on the left": lambda layers: after(layers, lambda x, limit: limit / 2 < 0.5 * x.size(1)),
    "a threshold on a product": lambda layers: after(layers, lambda x, limit: x.numel() // (99 * limit) > 0),
    "a threshold on a maximum": lambda layers: after(layers, lambda x, limit: torch.sym_max(x.size(1), limit) != limit),
    "which size it reads": lambda layers: after(layers, lambda x, limit: x.shape[limit == 300] > 1000),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_layer_that_differs_gets_its_own_trace(edit):
    model = tiny_model("llama", num_hidden_layers=4)
    EDITS[edit](model.model.layers)
    assert twins_of(model) == ["model.layers.1", "model.layers.3"]


@pytest.mark.parametrize("edit", slow_if(EDITS, lambda edit: edit != "its index"))
def test_an_export_keeps_the_layers_apart(edit, out):
    model = tiny_model("llama", num_hidden_layers=4)
    EDITS[edit](model.model.layers)
    lm = exportkit.load(exportkit.export(model, out, check=False).path)
    assert_close(lm(tokens(2, 7)).logits, model(tokens(2, 7)).logits)


@pytest.mark.slow
def test_a_layer_whose_inner_values_escape_is_traced_in_full(out):
    model, kept = tiny_model("llama"), {}
    for layer in model.model.layers:
        layer.mlp.register_forward_hook(lambda _, args, output: kept.update(last=output))
    model.model.norm.register_forward_hook(lambda _, args, output: output + kept["last"])
    assert twins_of(model) == ["model.layers.1"]
    lm = exportkit.load(exportkit.export(model, out, check=False).path)
    assert_close(lm(tokens(1, 5)).logits, model(tokens(1, 5)).logits)


def test_each_layers_threshold_is_asserted(out):
    model = tiny_model("llama", max_position_embeddings=4096)
    EDITS["a threshold"](model.model.layers)
    graph = Graph(exportkit.export(model, out, check=False).path)
    assert_close(logits_after(graph, 1, [300]), logits_after(Eager(model), 1, [300]))
    with pytest.raises(Exception, match="sequence_length_at_most_300"):
        logits_after(graph, 1, [400])


def test_a_size_that_depends_on_data_is_each_layers_own(out):
    def boost_some(_, args, output):
        rows = output.flatten(0, 1)
        chosen = (rows[:, 0] > 0).nonzero()[:, 0]
        return rows.index_add(0, chosen, rows[chosen]).view_as(output)

    model = tiny_model("llama")
    for layer in model.model.layers:
        layer.mlp.register_forward_hook(boost_some)
    assert len(twins_of(model)) == 2
    graph = Graph(exportkit.export(model, out, check=False).path)
    for call in ((2, [40, 1, 7]), (1, [1] * 12)):  # a single token leaves some layers nothing to choose
        assert_close(logits_after(graph, *call), logits_after(Eager(model), *call))


def test_tensors_from_outside_that_happen_to_be_equal_are_not_taken_for_one():
    model, counts = tiny_model("llama"), [torch.tensor(2), torch.tensor(2), torch.tensor(2)]
    for layer, count in zip(model.model.layers, counts, strict=True):
        layer.mlp.register_forward_hook(lambda _, args, output, count=count: output * count)
    assert twins_of(model) == []
