"""Patches that give code written for transformers 4 what it expects of its library.

They change nothing that transformers' own models compute, so the reference of such code runs with them too.
"""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import MutableMapping
from contextlib import ExitStack
from typing import Any

import torch
import transformers

from exportkit.cache.traceable import TraceableCache
from exportkit.compat.legacy import ALL_TIED_KEYS, TIED_KEYS, dropped_by_configs, is_complete
from exportkit.compat.torch import Function
from exportkit.compat.transformers import CACHE_LACKS_LEGACY_METHODS, IS_V5, was_loaded
from exportkit.patching.patch import MODELS, Edit, Patch, Replace, to

Tensor = torch.Tensor

_CACHE = "transformers.cache_utils:DynamicCache"
_CONFIG = "transformers.configuration_utils:PretrainedConfig"
_MODEL = "transformers.modeling_utils:PreTrainedModel"
GIVEN_SCALING = "rope_scaling"  # among a config's attributes, where the property of that name hides it
BESIDE_SCALING = ("rope_theta", "partial_rotary_factor")  # transformers 5 moves them into `rope_parameters`
_STILL_THERE = "this transformers still has them"


def _rope_scaling(original: property) -> property:
    """transformers 5 keeps only its own form of the setting. A config that is loaded here keeps the given one too."""

    def as_given(config: transformers.PretrainedConfig) -> object:
        return vars(config)[GIVEN_SCALING] if GIVEN_SCALING in vars(config) else original.__get__(config)

    def give(config: transformers.PretrainedConfig, scaling: object) -> None:
        if GIVEN_SCALING in vars(config) or not is_complete(config):
            vars(config)[GIVEN_SCALING] = scaling
        original.__set__(config, copy.deepcopy(scaling))
        _pass_on(config)

    return property(as_given, give)


def _pass_on(config: transformers.PretrainedConfig) -> None:
    """What code for transformers 4 has set on a finished config reaches the library's own rotary modules."""
    own = vars(config)
    if GIVEN_SCALING in own and is_complete(config):
        beside = {name: own[name] for name in BESIDE_SCALING if name in own}
        own["rope_parameters"] = (own.get("rope_parameters") or {"rope_type": "default"}) | beside


class _BesideScaling:
    """An attribute like any other, but for being passed on."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, config: transformers.PretrainedConfig | None, _: type) -> object:
        if config is None or self._name not in vars(config):
            raise AttributeError(self._name)
        return vars(config)[self._name]

    def __set__(self, config: transformers.PretrainedConfig, value: object) -> None:
        vars(config)[self._name] = value
        _pass_on(config)

    def __delete__(self, config: transformers.PretrainedConfig) -> None:
        del vars(config)[self._name]


def _as_in_4(parameters: dict[str, Any] | None) -> dict[str, Any] | None:
    """The `rope_scaling` of a config that transformers 5 has saved."""
    scaling = {name: value for name, value in (parameters or {}).items() if name not in BESIDE_SCALING}
    if scaling in ({}, {"rope_type": "default"}):
        return None
    return ({"type": scaling["rope_type"]} if "rope_type" in scaling else {}) | scaling


def _init_weights(original: Function) -> Function:
    def init_weights(self: transformers.PreTrainedModel) -> None:
        original(self) if hasattr(self, ALL_TIED_KEYS) else self.post_init()  # which comes back here

    return init_weights


def _head_mask(self: Any, head_mask: Tensor | None, layers: int, *_: object, **__: object) -> list[None]:
    if head_mask is not None:
        raise ValueError("A head_mask needs transformers 4.")
    return [None] * layers


def _unscaled_frequencies(
    config: transformers.PretrainedConfig, device: torch.device | None = None, *_: object, **__: object
) -> tuple[Tensor, float]:
    settings = {**(getattr(config, "rope_parameters", None) or {}), **vars(config)}
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    width = int(head * settings.get("partial_rotary_factor", 1.0))
    return 1.0 / settings["rope_theta"] ** (torch.arange(0, width, 2, device=device).float() / width), 1.0


class _RopeFunctions:
    def sites(self) -> Any:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        return iter([] if "default" in ROPE_INIT_FUNCTIONS else [ROPE_INIT_FUNCTIONS])

    def apply(self, site: Any, undo: ExitStack) -> None:
        functions: MutableMapping[str, object] = site
        undo.callback(functions.pop, "default", None)
        functions["default"] = _unscaled_frequencies


def _keeping_settings(original: Function) -> Function:
    def post_init(self: transformers.PretrainedConfig, **settings: object) -> None:
        own = vars(self)
        if own.get(GIVEN_SCALING) is not None:  # its `__init__` may have edited it since it was set
            own["rope_parameters"] = copy.deepcopy(own[GIVEN_SCALING])
        given = copy.deepcopy(settings.get("rope_scaling")) or own.get(GIVEN_SCALING)
        original(self, **settings)
        if "rope_parameters" in own:
            own[GIVEN_SCALING] = given or _as_in_4(own["rope_parameters"])
        for name in dropped_by_configs() & set(settings):
            setattr(self, name, settings[name])

    return post_init


def _unless_custom(original: Function) -> Function:
    """Custom code gives its settings meanings of its own, such as a `rope_scaling` with other keys."""

    @functools.wraps(original)
    def validate(config: transformers.PretrainedConfig) -> None:
        if type(config).__module__.startswith("transformers."):
            original(config)

    return validate


def _tied_as_in_4(original: Function) -> Function:
    """A list named only the copies. They were tied to the input embeddings, and so was a head that no list named."""

    def tied(self: transformers.PreTrainedModel, all_submodels: bool = False) -> dict[str, str]:
        is_stock = type(self).__module__.startswith("transformers.")
        if all_submodels or is_stock or isinstance(getattr(self, TIED_KEYS), dict):
            return original(self, all_submodels)
        head = self.get_output_embeddings() if getattr(self.config, "tie_word_embeddings", True) else None
        if head is None or not hasattr(head, "weight"):
            return {}
        names = {module: f"{name}.weight" for name, module in self.named_modules()}
        table = self.get_input_embeddings()
        return {names[head]: names[table]} if head is not table and head.weight.shape == table.weight.shape else {}

    return tied


def _tie_weights(original: Function) -> Function:
    if len(inspect.signature(original).parameters) > 1:
        return original

    def tie_weights(self: torch.nn.Module, missing_keys: set[str] | None = None, **_: object) -> None:
        original(self)
        if missing_keys:
            missing_keys -= {name for name, each in self.named_parameters(remove_duplicate=False) if was_loaded(each)}

    return tie_weights


def _cache_methods() -> tuple[Edit, ...]:
    names = ["get_usable_length", "seen_tokens", "key_cache", "value_cache"]
    names += ["from_legacy_cache", "to_legacy_cache", "__getitem__", "get_max_cache_shape"] if IS_V5 else []
    return tuple(Replace(f"{_CACHE}.{name}", to(vars(TraceableCache)[name]), new=True) for name in names)


RUNNING = (
    Patch(
        "legacy-cache-methods",
        "Custom code calls from_legacy_cache, get_usable_length and others that transformers has removed.",
        _cache_methods(),
        applies=CACHE_LACKS_LEGACY_METHODS,
        otherwise=_STILL_THERE,
    ),
    Patch(
        "legacy-model-methods",
        "Custom code calls get_head_mask and the default RoPE function, and reads rope_scaling as it was given.",
        (
            Replace(f"{_CONFIG}.rope_scaling", _rope_scaling),
            Replace(f"{_MODEL}.get_head_mask", to(_head_mask), new=True),
            _RopeFunctions(),
        ),
        applies=IS_V5,
        otherwise=_STILL_THERE,
    ),
)

LOADING = (
    Patch(
        "legacy-loading",
        "Custom code reads generation settings from its config, and says in the old ways which weights are tied.",
        (
            Replace(f"{_CONFIG}.__post_init__", _keeping_settings),
            Replace(f"{_CONFIG}.validate", _unless_custom),
            *(Replace(f"{_CONFIG}.{name}", to(_BesideScaling(name)), new=True) for name in BESIDE_SCALING),
            Replace(f"{_MODEL}.get_expanded_tied_weights_keys", _tied_as_in_4),
            Replace(f"{_MODEL}.init_weights", _init_weights),
            Replace(f"{MODELS}:*.tie_weights", _tie_weights),
        ),
        applies=IS_V5,
        otherwise=_STILL_THERE,
    ),
)
