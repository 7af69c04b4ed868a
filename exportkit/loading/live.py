"""A private fp32 copy of a model that the caller owns, so that theirs is never touched."""

from __future__ import annotations

import copy

import torch
import transformers

from exportkit.compat.transformers import use_eager_code
from exportkit.errors import InputError, brief


def _tensors(model: torch.nn.Module) -> list[torch.Tensor]:
    loose = [value for module in model.modules() for value in vars(module).values() if isinstance(value, torch.Tensor)]
    return [*model.parameters(), *model.buffers(), *loose]


def _copy_dtype(tensor: torch.Tensor) -> torch.dtype:
    return torch.float32 if tensor.is_floating_point() else tensor.dtype


def has_weights_to_share(model: torch.nn.Module) -> bool:
    """Those in half precision or on another device are always copied."""
    return any(each.is_cpu and each.dtype == _copy_dtype(each) for each in model.parameters())


def eager_copy(model: torch.nn.Module, *, share: bool = True) -> transformers.PreTrainedModel:
    """The same modules, hooks and edits, on the CPU in fp32 and eval mode. fp32 weights are shared, not copied."""
    attributes = (value for module in model.modules() for value in vars(module).values())
    memo: dict[int, object] = {id(each): each for each in attributes if isinstance(each, torch.jit.ScriptFunction)}
    for tensor in _tensors(model):
        if tensor.is_meta:
            raise InputError("Some of the model's weights are on the meta device. Pass its folder or Hub id instead.")
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        dtype = _copy_dtype(tensor)
        data = tensor.detach().to("cpu", dtype, copy=tensor.is_inference() or not (share and is_parameter))
        memo[id(tensor)] = torch.nn.Parameter(data, requires_grad=False) if is_parameter else data
    try:
        twin = copy.deepcopy(model, memo)
    except Exception as error:
        raise InputError(f"The model can't be copied ({brief(error)}). Save it, and pass the folder.") from error
    use_eager_code(twin)
    return twin.eval()
