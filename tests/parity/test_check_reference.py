"""The reference is the model as its user runs it, and only its own exception excuses a scenario."""

import pytest
import torch
from helpers import save_checkpoint

import exportkit
from exportkit import ExportError
from exportkit.cache.walk import CacheTemplate
from exportkit.tasks.probe import probe
from models.tiny import tiny_model


def raising(error):
    def broken(*arguments, **keywords):
        raise error

    return broken


@pytest.mark.parametrize(
    "place",
    [
        "parity.reference._self_disagreement",
        "parity.reference.slimmed",
        "parity.reference.tiled",
        "cache.walk.CacheTemplate.read",
        "cache.walk.CacheTemplate.fill",
    ],
)
def test_an_error_of_ours_excuses_nothing(place, exported, monkeypatch):
    model, folder = exported("llama")
    monkeypatch.setattr(f"exportkit.{place}", raising(RuntimeError("ours")))
    with pytest.raises(ExportError, match=r"The check broke down.*ours"):
        exportkit.check(folder, model, scenarios=["decode", "far"])


def test_a_cache_that_we_fill_wrongly_excuses_nothing(exported, monkeypatch):
    model, folder = exported("llama")
    fill = CacheTemplate.fill

    def narrow(layout, state, *arguments, **keywords):
        return fill(layout, {key: each[..., 1:] for key, each in state.items()}, *arguments, **keywords)

    monkeypatch.setattr(CacheTemplate, "fill", narrow)
    with pytest.raises(ExportError, match="The check broke down in far"):
        exportkit.check(folder, model, scenarios=["empty-past", "far"])


def on_long_prompts(action):
    """A twin of the exported Llama, whose first MLP does this to more than 50 tokens."""
    model = tiny_model("llama")
    model.model.layers[0].mlp.register_forward_hook(lambda _, args, x: action(x) if x.shape[1] > 50 else None)
    return model


def test_the_models_own_exception_excuses_a_scenario(exported):
    model = on_long_prompts(raising(ValueError("too long")))
    report = exportkit.check(exported("llama")[1], model, scenarios=["decode", "long-prompt"])
    assert [each.status for each in report.scenarios] == ["passed", "not run"]
    assert report.scenarios[1].reason == "eager fails on it: too long"


@pytest.mark.parametrize("action", [raising(MemoryError()), lambda x: torch.empty(2**58)], ids=["python", "torch"])
def test_a_lack_of_memory_excuses_nothing(action, exported):
    with pytest.raises(ExportError, match="The check broke down in long-prompt"):
        exportkit.check(exported("llama")[1], on_long_prompts(action), scenarios=["decode", "long-prompt"])


def test_a_nan_in_eager_fails(exported):
    model = on_long_prompts(lambda x: x * torch.nan)
    report = exportkit.check(exported("llama")[1] / "onnx", model, scenarios=["decode", "long-prompt"])
    assert [each.status for each in report.scenarios] == ["passed", "failed"]
    assert "eager's own output holds a NaN" in report.scenarios[1].reason


def test_an_attribute_error_of_ours_does_not_take_the_references_cache(monkeypatch):
    from exportkit.tasks.probe import _thresholds

    calls = iter([raising(AttributeError("ours")), _thresholds])
    monkeypatch.setattr("exportkit.tasks.probe._thresholds", lambda *arguments: next(calls)(*arguments))
    with pytest.raises(ExportError, match="can't be probed: ours"):
        probe(tiny_model("llama", num_hidden_layers=1))


@pytest.mark.parametrize("streamed", [False, True])
def test_positions_that_do_not_start_at_0_are_refused(streamed, tmp_path, out):
    sizes = {"vocab_size": 1024, "max_position_embeddings": 1024}  # tables this large stay in the checkpoint
    model = tiny_model("roberta", is_decoder=True, num_hidden_layers=1, **sizes)
    with pytest.raises(ExportError, match="RobertaForCausalLM answers differently when it is given position_ids"):
        exportkit.export(save_checkpoint(model, tmp_path / "source") if streamed else model, out, check=False)


def with_arguments(change):
    model = tiny_model("llama", num_hidden_layers=1)
    model.register_forward_pre_hook(lambda _, args, kwargs: (args, change(kwargs)), with_kwargs=True)
    return model


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda given: {"attention_mask": (given["input_ids"] != 0).long()} | given, "an attention_mask of ones"),
        (lambda given: given | {"input_ids": given["input_ids"] + given.get("use_cache", 0)}, "use_cache=True"),
    ],
    ids=["mask", "cache"],
)
def test_another_input_that_changes_the_answer_is_refused(change, cause):
    with pytest.raises(ExportError, match=f"when it is given {cause} than"):
        probe(with_arguments(change))


def test_code_that_needs_its_positions_is_not_refused():
    assert probe(with_arguments(lambda given: given | {"position_ids": given["position_ids"]})).spec.slots
