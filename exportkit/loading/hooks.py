"""Keep a live model's hooks working in its private copy, or refuse the model.

The reference is such a copy too, so no check could notice a hook that the copy has lost.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
import transformers

from exportkit.compat.torch import ForwardHook, Function, hooks_after, hooks_before
from exportkit.errors import InputError
from exportkit.loading.computed import Sparing
from exportkit.loading.vocabulary import token_count

Module = torch.nn.Module


def _is_own(hook: Function) -> bool:
    """transformers' and peft's hooks are known to work in a copy, and to outlive a merge."""
    while isinstance(hook, partial):
        hook = hook.func
    return not str(getattr(hook, "__module__", "")).startswith(("transformers.", "peft."))


def _own_hooks(module: Module) -> list[ForwardHook]:
    return [hook for hook in (*hooks_before(module), *hooks_after(module)) if _is_own(hook.function)]


def hooked_modules(model: Module) -> dict[str, Module]:
    return {name: module for name, module in model.named_modules() if _own_hooks(module)}


def carry_hooks(wrappers: Sequence[Module], model: Module) -> None:
    """Give the model the hooks of the wrappers that were around it, outermost first."""
    for wrapper in reversed(wrappers):
        for hook in reversed(hooks_before(wrapper)):
            model.register_forward_pre_hook(hook.function, prepend=True, with_kwargs=hook.with_kwargs)
        for hook in hooks_after(wrapper):
            model.register_forward_hook(hook.function, with_kwargs=hook.with_kwargs)


def _on_original(hook: Function, original: Module, _copy: Module, *arguments: object) -> object:
    attributes = dict(vars(original))
    try:
        with Sparing(original.parameters()):
            return hook(original, *arguments)
    finally:
        vars(original).clear()
        vars(original).update(attributes)


@contextmanager
def _told_of_originals(copy: Module, model: Module) -> Iterator[None]:
    """The copy's hooks are handed the caller's modules as theirs."""
    originals = hooked_modules(model)
    with ExitStack() as undo:
        for name, module in hooked_modules(copy).items():
            for hook in _own_hooks(module) if name in originals else ():
                undo.callback(hook.table.__setitem__, hook.key, hook.function)
                hook.table[hook.key] = partial(_on_original, hook.function, originals[name])
        yield


def sample_logits(model: transformers.PreTrainedModel, through: Module | None = None) -> torch.Tensor | None:
    """Or a base model's states. None if it raises: the probe says why. `through` is a wrapper to call in its place."""
    ids = torch.arange(3, 9)[None] % (token_count(model) or 2)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "position_ids": torch.arange(6)[None]}
    try:
        with torch.no_grad():
            output = (model if through is None else through)(**inputs, use_cache=False)
        return output["logits" if "logits" in output else "last_hidden_state"].nan_to_num(0, 0, 0)
    except Exception:
        return None


def alike(first: torch.Tensor | None, second: torch.Tensor | None) -> bool:
    if first is None or second is None:
        return first is second
    return bool((first - second).abs().max() <= 1e-4 * first.abs().max())


def refuse_hooks_that_know_their_module(copy: Module, model: Module) -> None:
    """A hook that looks its module up, as in `vectors[module]`, does not find a copy of it."""
    as_copy = sample_logits(copy)
    with _told_of_originals(copy, model):
        as_original = sample_logits(copy)
    if as_original is not None and not alike(as_copy, as_original) and alike(as_copy, sample_logits(copy)):
        raise InputError(
            "A hook acts differently on a copy of its module, as one does that looks the module up in a dict, and "
            "exportkit works on a copy. Keep the hook's data in an attribute of the module, or bind it to the hook."
        )
