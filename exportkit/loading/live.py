"""A private fp32 copy of a model that the caller owns, so that theirs is never touched."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING

import torch
import transformers

from exportkit.compat.transformers import use_eager_code
from exportkit.errors import InputError, brief

if TYPE_CHECKING:
    from peft import PeftModel


def _tensors(model: torch.nn.Module) -> list[torch.Tensor]:
    loose = [value for module in model.modules() for value in vars(module).values() if isinstance(value, torch.Tensor)]
    return [*model.parameters(), *model.buffers(), *loose]


def eager_copy(model: torch.nn.Module, *, share: bool = True) -> transformers.PreTrainedModel:
    """The same modules, hooks and edits, on the CPU in fp32 and eval mode. fp32 weights are shared, not copied."""
    memo: dict[int, object] = {}
    for tensor in _tensors(model):
        if tensor.is_meta:
            raise InputError("Some of the model's weights are on the meta device. Pass its folder or Hub id instead.")
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
        data = tensor.detach().to("cpu", dtype, copy=tensor.is_inference() or not (share and is_parameter))
        memo[id(tensor)] = torch.nn.Parameter(data, requires_grad=False) if is_parameter else data
    try:
        twin = copy.deepcopy(model, memo)
    except Exception as error:
        raise InputError(f"The model can't be copied ({brief(error)}). Save it, and pass the folder.") from error
    use_eager_code(twin)
    return twin.eval()


def is_adapted(model: transformers.PreTrainedModel) -> bool:
    """Whether this is a peft wrapper around a model."""
    return hasattr(type(model), "get_base_model")


def unwrapped(model: transformers.PreTrainedModel, *, merge: bool) -> transformers.PreTrainedModel:
    """The transformers model inside a peft wrapper, with its adapter layers in place or merged into the weights."""
    if not is_adapted(model):
        return model
    if model.active_peft_config.is_prompt_learning:
        raise InputError("This adapter learns a prompt, which a graph of weights can't hold. Use a LoRA-style one.")
    if not merge:
        return model.get_base_model()
    if any(getattr(module, "disable_adapters", None) is True for module in model.modules()):
        return model.unload()
    try:
        return model.merge_and_unload()
    except (NotImplementedError, ValueError, AttributeError) as error:
        raise InputError(
            f"This adapter can't be merged into the weights ({brief(error)}). Use one that can, such as plain LoRA."
        ) from error


def adapter_task(model: PeftModel) -> object:
    return model.active_peft_config.task_type


def wrappers_of(model: PeftModel) -> list[torch.nn.Module]:
    """peft's modules around the transformers model, outermost first."""
    return [model, model.base_model]
