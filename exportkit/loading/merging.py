"""Take the transformers model out of a peft wrapper, with the adapter merged wherever that leaves it the same model."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING

import torch
import transformers

from exportkit.errors import InputError, brief
from exportkit.loading.adapting import merge_layers
from exportkit.loading.custom import libraries_for
from exportkit.loading.hooks import alike, hooked_modules, sample_logits
from exportkit.loading.live import eager_copy
from exportkit.loading.zeros import Placeholders

if TYPE_CHECKING:
    from peft import PeftModel

_Place = tuple[torch.nn.Module, str]


class NotMerged(Exception):
    """Says why. The model that was to be merged is spoilt."""


def is_adapted(model: torch.nn.Module) -> bool:
    """Whether this is a peft wrapper around a model."""
    return hasattr(type(model), "get_base_model")


def task_of(model: PeftModel) -> object:
    return model.active_peft_config.task_type


def wrappers_of(model: PeftModel) -> list[torch.nn.Module]:
    """peft's modules around the transformers model, outermost first."""
    return [model, model.base_model]


def unwrapped(model: transformers.PreTrainedModel) -> transformers.PreTrainedModel:
    """The transformers model inside a peft wrapper, with its adapter layers in place."""
    if not is_adapted(model):
        return model
    if model.active_peft_config.is_prompt_learning:
        raise InputError("This adapter learns a prompt, which a graph of weights can't hold. Use a LoRA-style one.")
    return model.get_base_model()


def _logits(model: transformers.PreTrainedModel, *, through_wrapper: bool = False) -> torch.Tensor | None:
    """Of a copy, since a call may leave state in a model's own code."""
    twin = eager_copy(model)
    with libraries_for(twin):
        return sample_logits(unwrapped(twin), twin if through_wrapper else None)


def refuse_acting_wrapper(model: PeftModel) -> None:
    """The wrapper steers some adapters at each call. The reference leaves it out too, so no check would tell."""
    inner = unwrapped(model)
    is_activated = getattr(model.active_peft_config, "alora_invocation_tokens", None)  # by tokens that no sample has
    is_hooked = not {inner, *wrappers_of(model)}.isdisjoint(hooked_modules(model).values())  # each then acts alone
    if is_activated or not (is_hooked or alike(_logits(model, through_wrapper=True), _logits(model))):
        raise InputError(
            "This adapter can't be merged into the weights or traced: peft steers it from outside the model at each "
            "call, as for activated LoRA or X-LoRA. Use one that acts by its layers alone, such as plain LoRA."
        )


def _untie(model: torch.nn.Module) -> list[list[_Place]]:
    """Give each adapted layer weights of its own, for merging writes into them. Returns the places that shared one."""
    places: dict[int, list[_Place]] = defaultdict(list)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            places[id(parameter)].append((module, name))
    adapted = {module.base_layer for module in model.modules() if hasattr(module, "base_layer")}
    shared = [group for group in places.values() if len(group) > 1]
    for module, name in (place for group in shared for place in group):
        if module in adapted:
            setattr(module, name, torch.nn.Parameter(getattr(module, name).detach().clone(), requires_grad=False))
    return shared


def _tie_equal(groups: list[list[_Place]]) -> None:
    """What the adapter changed alike on both sides is stored once again."""
    for first, *others in groups:
        for module, name in others:
            if torch.equal(getattr(*first), getattr(module, name)):
                setattr(module, name, getattr(*first))


def merged(
    model: transformers.PreTrainedModel, placeholders: Placeholders | None = None
) -> transformers.PreTrainedModel:
    """The model inside a wrapper whose weights are ours to change. Raises NotMerged."""
    if not is_adapted(model):
        return model
    hooked, expected = hooked_modules(unwrapped(model)), _logits(model)
    is_disabled = any(getattr(module, "disable_adapters", None) is True for module in model.modules())
    shared = _untie(model)
    try:
        if placeholders and not is_disabled:
            merge_layers(model, placeholders)
        inner = model.unload() if is_disabled else model.merge_and_unload()
    except (NotImplementedError, ValueError, AttributeError, TypeError, RuntimeError) as error:
        raise NotMerged(f"peft can't merge it ({brief(error)})") from error
    _tie_equal(shared)
    if hooked_modules(inner) != hooked:
        raise NotMerged("merging would remove or move a module that has a hook")
    if not alike(expected, _logits(inner)):
        raise NotMerged("merging changes the model's logits")
    return inner
