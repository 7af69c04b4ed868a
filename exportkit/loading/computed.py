"""Give custom code the tensors that its `__init__` computes and no checkpoint holds, such as rotary tables.

transformers 5 runs `__init__` on the meta device. It then backs each buffer that it did not load with unset memory, and
counts on `_init_weights` to fill it, which code written for transformers 4 never does. A plain tensor attribute stays
on the meta device. So the model is built once more, with only its parameters on the meta device, and those tensors are
taken from there. That happens before `_init_weights` and the rest of the loading, which keep the last word.
"""

from __future__ import annotations

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from unittest import mock

import torch
import transformers
from torch.nn.modules.module import register_module_parameter_registration_hook

from exportkit.compat.torch import own_tensors, unsaved_buffers
from exportkit.compat.transformers import INITIALIZE_UNLOADED, IS_V5, was_loaded

Place = tuple[str, str]  # a module's path, and an attribute's name
_MODULE_FIELDS = frozenset(vars(torch.nn.Module()))


def is_custom(model_class: type) -> bool:
    return not model_class.__module__.startswith("transformers.")


def tensors_in(value: object, depth: int = 3) -> list[torch.Tensor]:
    """The tensors in a value, or in the containers and plain objects that it is made of."""
    if isinstance(value, torch.Tensor):
        return [value]
    if depth == 0 or isinstance(value, torch.nn.Module | type) or callable(value):
        return []
    fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    parts = value if isinstance(value, list | tuple) else fields.values()
    return [tensor for part in parts for tensor in tensors_in(part, depth - 1)]


def _registered(model: torch.nn.Module) -> dict[Place, torch.Tensor]:
    return {
        (path, name): tensor
        for path, module in model.named_modules()
        for name, tensor in own_tensors(module).items()
        if tensor is not None
    }


def attributes(model: torch.nn.Module) -> dict[Place, object]:
    """Every parameter, buffer and plain attribute."""
    plain = {
        (path, name): value
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if name not in _MODULE_FIELDS
    }
    return {**plain, **_registered(model)}


def _constructed(model: transformers.PreTrainedModel, *, with_parameters: bool) -> dict[Place, object]:
    """The attributes of another such model, fresh from `__init__`."""
    thread = threading.get_ident()

    def to_meta(_: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> torch.nn.Parameter | None:
        if with_parameters or parameter.is_meta or threading.get_ident() != thread:
            return None
        return torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    hook = register_module_parameter_registration_hook(to_meta)  # type: ignore[arg-type]  # typed as returning None
    with hook, torch.random.fork_rng(devices=[]):
        return attributes(type(model)(copy.deepcopy(model.config)))


def _is_meta(value: object) -> bool:
    return any(tensor.is_meta for tensor in tensors_in(value))


def _fill_unloaded(model: transformers.PreTrainedModel) -> None:
    registered = _registered(model)
    unloaded = [key for key, value in attributes(model).items() if key not in registered and _is_meta(value)]
    unloaded += [key for key, tensor in registered.items() if not was_loaded(tensor)]
    if not unloaded:
        return
    values = {}
    with suppress(RuntimeError):  # `__init__` reads a parameter's values
        values = _constructed(model, with_parameters=False)
    if not values or any(_is_meta(values[key]) for key in unloaded):
        values = _constructed(model, with_parameters=True)
    for path, name in unloaded:
        setattr(model.get_submodule(path), name, values[path, name])


@contextmanager
def computing_tensors(model_class: type[transformers.PreTrainedModel]) -> Iterator[None]:
    """Around `from_pretrained`. It changes the class meanwhile, so only one thread may be inside."""
    if not (IS_V5 and is_custom(model_class)):
        yield
        return
    original, thread = getattr(model_class, INITIALIZE_UNLOADED), threading.get_ident()

    def initialize(model: transformers.PreTrainedModel, *args: object, **kwargs: object) -> None:
        if threading.get_ident() == thread:
            _fill_unloaded(model)
        original(model, *args, **kwargs)

    with mock.patch.object(model_class, INITIALIZE_UNLOADED, initialize):
        yield


def differing_buffer(model: transformers.PreTrainedModel) -> str | None:
    """A buffer of a live model that no checkpoint holds, and whose values are not those that `__init__` computes."""
    buffers = {
        (path, name): buffer
        for path, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name in unsaved_buffers(module) and not buffer.is_meta
    }
    if not (buffers and IS_V5 and is_custom(type(model))):
        return None
    try:
        values = _constructed(model, with_parameters=False)
    except Exception:  # its `__init__` takes more than a config, so there is nothing to compare with
        return None
    for key, buffer in buffers.items():
        computed = values.get(key)
        if isinstance(computed, torch.Tensor) and not computed.is_meta and computed.shape == buffer.shape:
            if not torch.allclose(buffer.cpu().double(), computed.double(), rtol=1e-2, atol=1e-6):
                return ".".join(filter(None, key))
    return None
