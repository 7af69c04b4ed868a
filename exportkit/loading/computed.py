"""Build custom code with the tensors that its `__init__` computes and no checkpoint holds, such as rotary tables.

transformers 5 runs `__init__` on the meta device, where `.item()` fails. It then backs each buffer that it did not load
with unset memory, and counts on `_init_weights` to fill it, which code written for transformers 4 never does. So here
only the parameters are on the meta device, and the other tensors are put back after loading. `_init_weights` then has
the last word on those. It may not touch a loaded one: older code counts on not being called for such a module.
"""

from __future__ import annotations

import copy
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar
from unittest import mock

import torch
import transformers
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from exportkit.compat.legacy import ALL_TIED_KEYS, mark_as_initialized
from exportkit.compat.torch import Args, Function, Kwargs, own_tensors, unsaved_buffers, without_torch_function
from exportkit.compat.transformers import INITIALIZE_UNLOADED, IS_V5, was_loaded

Built = TypeVar("Built")
Place = tuple[str, str]  # a module's path, and an attribute's name
_READS = ("__int__", "__index__", "__iter__", "__invert__")
_MODULE_FIELDS = frozenset(vars(torch.nn.Module()))


def is_custom(model_class: type) -> bool:
    return not model_class.__module__.startswith(("transformers.", "exportkit."))


def is_in_place(function: Function) -> bool:
    """Whether a torch function writes to its first argument."""
    name = getattr(function, "__name__", "")
    return name.startswith(("__i", "__set")) and name not in _READS if name.endswith("__") else name.endswith("_")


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


def plain_attributes(module: torch.nn.Module) -> dict[str, object]:
    return {name: value for name, value in vars(module).items() if name not in _MODULE_FIELDS}


def attributes(model: torch.nn.Module) -> dict[Place, object]:
    """Every parameter, buffer and plain attribute."""
    modules = model.named_modules()
    plain = {(path, name): value for path, module in modules for name, value in plain_attributes(module).items()}
    return {**plain, **_registered(model)}


@contextmanager
def _on_cpu(*, with_parameters: bool) -> Iterator[None]:
    thread = threading.get_ident()

    def to_meta(_: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> torch.nn.Parameter | None:
        if with_parameters or parameter.is_meta or threading.get_ident() != thread:
            return None
        return torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    hook = register_module_parameter_registration_hook(to_meta)  # type: ignore[arg-type]  # typed as returning None
    with hook, torch.random.fork_rng(devices=[]), torch.device("cpu"):
        yield


def without_weights(build: Callable[[], Built]) -> Built:
    """Run an `__init__` with its parameters on the meta device, unless it reads their values."""
    with suppress(RuntimeError), _on_cpu(with_parameters=False):
        return build()
    with _on_cpu(with_parameters=True):
        return build()


def constructed(model: transformers.PreTrainedModel) -> dict[Place, object]:
    """The attributes of another such model, fresh from `__init__`."""
    return attributes(without_weights(lambda: type(model)(copy.deepcopy(model.config))))


def _is_meta(value: object) -> bool:
    return any(tensor.is_meta for tensor in tensors_in(value))


def _fill_unloaded(model: transformers.PreTrainedModel, values: dict[Place, object]) -> None:
    registered = _registered(model)
    unloaded = [key for key, value in attributes(model).items() if key not in registered and _is_meta(value)]
    unloaded += [key for key, tensor in registered.items() if not was_loaded(tensor)]
    if any(_is_meta(values[key]) for key in unloaded):
        with _on_cpu(with_parameters=True):
            values = attributes(type(model)(copy.deepcopy(model.config)))
    for path, name in unloaded:
        setattr(model.get_submodule(path), name, values[path, name])


class Sparing(TorchFunctionMode):
    """Leaves out each write to these tensors, or to a view of one."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self._storages = set(map(self._storage, tensors))
        self.has_spared = False

    @staticmethod
    def _storage(tensor: torch.Tensor) -> int:
        with without_torch_function():
            return tensor.untyped_storage().data_ptr()

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        first = args[0] if args else kwargs.get("tensor")  # as torch.nn.init passes it
        target = first if is_in_place(func) else kwargs.get("out")
        if isinstance(target, torch.Tensor) and self._storage(target) in self._storages:
            self.has_spared = True
            return target
        return func(*args, **kwargs)


def _initialize_the_rest(model: transformers.PreTrainedModel, initialize: Callable[[], object]) -> None:
    loaded = {key: tensor for key, tensor in _registered(model).items() if was_loaded(tensor)}
    for module in model.modules():
        if hasattr(module, "original_inv_freq") and not hasattr(module, "compute_default_rope_parameters"):
            mark_as_initialized(module)  # transformers would take it for a rotary module of its own kind
    with Sparing(loaded.values()):
        initialize()
    for (path, name), tensor in loaded.items():
        if getattr(module := model.get_submodule(path), name) is not tensor:
            setattr(module, name, tensor)


def _upcast(model: torch.nn.Module) -> None:
    """Some code casts itself to the precision that its config names."""
    if any(tensor.dtype in (torch.bfloat16, torch.float16) for tensor in model.parameters()):
        model.float()


@contextmanager
def computing_tensors(model_class: type[transformers.PreTrainedModel]) -> Iterator[None]:
    """Around `from_pretrained` of custom code. It changes the class meanwhile, so only one thread may be inside."""
    construct, thread = model_class.__init__, threading.get_ident()
    initialize = getattr(model_class, INITIALIZE_UNLOADED, None)
    values: dict[Place, object] = {}

    @functools.wraps(construct)
    def constructing(model: transformers.PreTrainedModel, *args: object, **kwargs: object) -> None:
        if threading.get_ident() != thread or values:
            return construct(model, *args, **kwargs)
        if not IS_V5:
            construct(model, *args, **kwargs)
            return _upcast(model)

        def build() -> None:
            construct(model, *args, **kwargs)
            if not hasattr(model, ALL_TIED_KEYS):  # transformers 4 did without this call
                model.post_init()

        with mock.patch.object(transformers.PreTrainedModel, "initialize_weights", lambda _: None):
            without_weights(build)
        _upcast(model)
        values.update(attributes(model))

    def initializing(model: transformers.PreTrainedModel, *args: object, **kwargs: object) -> None:
        assert initialize
        if threading.get_ident() != thread:
            return initialize(model, *args, **kwargs)
        _fill_unloaded(model, values)
        _initialize_the_rest(model, lambda: initialize(model, *args, **kwargs))

    replaced = {"__init__": constructing} | ({INITIALIZE_UNLOADED: initializing} if IS_V5 else {})
    with mock.patch.multiple(model_class, **replaced):  # type: ignore[call-overload]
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
        values = constructed(model)
    except Exception:  # its `__init__` takes more than a config, so there is nothing to compare with
        return None
    for key, buffer in buffers.items():
        computed = values.get(key)
        if isinstance(computed, torch.Tensor) and not computed.is_meta and computed.shape == buffer.shape:
            if not torch.allclose(buffer.cpu().double(), computed.double(), rtol=1e-2, atol=1e-6):
                return ".".join(filter(None, key))
    return None
