"""torch's private names for modules, tensors and pytrees."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch.fx import _pytree as fx_pytree
from torch.utils import _pytree as pytree

Module = TypeVar("Module", bound=torch.nn.Module)
Wrapped = TypeVar("Wrapped", bound="Wrapper")
# A call that we only watch or pass on, as in a hook, a patch or a TorchFunctionMode.
Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]

tree_flatten, tree_unflatten = pytree.tree_flatten, pytree.tree_unflatten
tree_leaves, tree_map_only = pytree.tree_leaves, pytree.tree_map_only
KeyEntry: TypeAlias = pytree.KeyEntry
MappingKey = pytree.MappingKey
unsafe_view = torch.ops.aten._unsafe_view.default
without_torch_function = torch._C.DisableTorchFunction


class Wrapper(torch.Tensor):
    """An fp32 tensor without memory. Its class's `__torch_dispatch__` stands in for every operator."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def shaped(cls: type[Wrapped], shape: Sequence[int]) -> Wrapped:
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32, device=torch.device("cpu"))


def written_by(operator: Any, args: Args, kwargs: Kwargs) -> list[object]:
    """The arguments that an aten operator changes."""
    declared = operator._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    return [given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write]


class ForwardHook(NamedTuple):
    """One hook's place in its module. Assigning to `table[key]` replaces the hook."""

    table: dict[int, Function]
    key: int
    with_kwargs: bool

    @property
    def function(self) -> Function:
        return self.table[self.key]


def hooks_before(module: torch.nn.Module) -> list[ForwardHook]:
    table = module._forward_pre_hooks
    return [ForwardHook(table, key, key in module._forward_pre_hooks_with_kwargs) for key in table]


def hooks_after(module: torch.nn.Module) -> list[ForwardHook]:
    table = module._forward_hooks
    return [ForwardHook(table, key, key in module._forward_hooks_with_kwargs) for key in table]


def has_forward_hooks(module: torch.nn.Module) -> bool:
    """Its own, or those for all modules."""
    shared = torch.nn.modules.module
    return any(
        (
            module._forward_pre_hooks,
            module._forward_hooks,
            shared._global_forward_pre_hooks,
            shared._global_forward_hooks,
        )
    )


def _add_hook(module: torch.nn.Module, name: str, hook: Function, undo: ExitStack) -> None:
    table = getattr(module, name)
    key = min([0, *table]) - 1  # torch's own keys count up from 0
    undo.callback(setattr, module, name, table)
    setattr(module, name, OrderedDict([*table.items(), (key, hook)]))


def add_hook_before(module: torch.nn.Module, hook: Function, undo: ExitStack) -> None:
    """`register_forward_pre_hook` until `undo` closes. Dynamo can't trace the handle that torch would make."""
    _add_hook(module, "_forward_pre_hooks", hook, undo)


def add_hook_after(module: torch.nn.Module, hook: Function, undo: ExitStack) -> None:
    """The same for `register_forward_hook`."""
    _add_hook(module, "_forward_hooks", hook, undo)


def takes_part_in_loading(module: torch.nn.Module) -> bool:
    """Whether `load_state_dict` runs code of this module's own."""
    hooks = module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks
    return bool(hooks) or not type(module)._load_from_state_dict.__module__.startswith("torch.")


def own_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    """A module's own parameters and buffers, with those that are registered as None."""
    return {**module._parameters, **module._buffers}


def own_buffers(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    """The module's own table of them, not a copy."""
    return module._buffers


def unsaved_buffers(module: torch.nn.Module) -> Collection[str]:
    """The names of a module's own buffers that no checkpoint holds."""
    return module._non_persistent_buffers_set


def with_attributes(module: Module, **attributes: object) -> Module:
    """A shallow copy with these attributes. Setting a buffer on it leaves the module itself alone."""
    duplicate = copy.copy(module)
    vars(duplicate).update(_buffers=dict(module._buffers), **attributes)
    return duplicate


def share_members(module: torch.nn.Module, other: torch.nn.Module) -> None:
    """Make the submodules, parameters and buffers of `other` those of `module` too, now and after any change."""
    for name in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
        vars(module)[name] = vars(other)[name]


def uncompiled(model: torch.nn.Module) -> torch.nn.Module:
    """The model inside torch.compile's wrapper, or the model itself."""
    return getattr(model, "_orig_mod", model)


def is_view_of_parameter(tensor: torch.Tensor) -> bool:
    """Or a parameter itself."""
    return isinstance(tensor, torch.nn.Parameter) or isinstance(tensor._base, torch.nn.Parameter)


def write_count(tensor: torch.Tensor) -> int:
    """Grows with each in-place write to the tensor or to a view of it."""
    return tensor._version


def register_pytree(
    kind: type,
    flatten: Callable[[object], tuple[list[torch.Tensor], str]],
    unflatten: Callable[..., object],
    flatten_with_keys: Callable[..., tuple[list[tuple[KeyEntry, torch.Tensor]], str]],
    undo: ExitStack,
) -> None:
    """Make `kind` a pytree node until `undo` closes, setting aside any registration that it has."""
    name = f"{kind.__module__}.{kind.__qualname__}"
    entries: list[tuple[dict[Any, Any], object, object]] = [
        (pytree.SUPPORTED_NODES, kind, pytree.NodeDef(kind, flatten, unflatten, flatten_with_keys)),
        (pytree.SUPPORTED_SERIALIZED_TYPES, kind, pytree._SerializeNodeDef(kind, name, None, None)),
        (pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE, name, kind),
        (fx_pytree.SUPPORTED_NODES, kind, lambda cache, _: flatten(cache)[0]),
        (fx_pytree.SUPPORTED_NODES_EXACT_MATCH, kind, None),
    ]
    for table, key, value in entries:
        if key in table:
            undo.callback(table.__setitem__, key, table[key])
        else:
            undo.callback(table.pop, key, None)
        table[key] = value
