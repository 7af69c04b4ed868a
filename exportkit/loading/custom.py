"""Load a checkpoint's own Python code, also where it was written for transformers 4, and say why if that fails."""

from __future__ import annotations

import inspect
import linecache
import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
import transformers
from packaging.version import InvalidVersion, Version
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from exportkit.compat.legacy import CONFIG_DEFAULTS
from exportkit.compat.torch import takes_part_in_loading
from exportkit.compat.transformers import IS_V5, RUNS_LOADING_HOOKS
from exportkit.errors import InputError, brief
from exportkit.loading.computed import Sparing
from exportkit.loading.tables import own_modules, shrink_grown_tables
from exportkit.patching.engine import for_loading, restored, unpatched
from exportkit.patching.legacy import BESIDE_SCALING, GIVEN_SCALING
from exportkit.patching.removed_names import with_removed_names
from exportkit.system.own_code import place_of

Result = TypeVar("Result")

_OLDEST = Version("4.47.1")  # that exportkit runs on
_READ_FROM_CONFIG = re.compile(r"""\b(?:config|cfg|args)(?:\.|,\s*["'])(\w+)""")  # as an attribute, or by `getattr`


def libraries_for(model: torch.nn.Module) -> AbstractContextManager[None]:
    """What the model runs on as a reference: the stock libraries, with nothing added for a stock model."""
    return restored() if own_modules(model) else unpatched()


def run_once(model: torch.nn.Module, length: int) -> torch.Tensor:
    """The logits of a pass without a cache."""
    positions = torch.arange(length)[None]
    ids = positions % 4
    optional = {"attention_mask": torch.ones_like(ids), "position_ids": positions, "use_cache": False}
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        optional = {"decoder_input_ids": ids, "use_cache": False}
    accepted = inspect.signature(model.forward).parameters
    with libraries_for(model), torch.no_grad():
        return model(input_ids=ids, **{name: value for name, value in optional.items() if name in accepted})[0]


def writes_to_weights(model: torch.nn.Module) -> bool:
    """Whether a first pass would, as one that rescales them does. This pass leaves them as they are."""
    with suppress(Exception), Sparing(model.parameters()) as sparing:  # probing the model says why it fails
        run_once(model, 2)
    return sparing.has_spared


def as_if_unused(model: torch.nn.Module) -> None:
    """For a private copy of a live model: a table that its owner's calls have grown starts from nothing again."""
    shrink_grown_tables(model, partial(run_once, model))


def as_in_transformers_4(load: Callable[[], Result]) -> Result:
    with for_loading():
        return with_removed_names(load)


def has_model_code(config: transformers.PretrainedConfig, auto_class: type) -> bool:
    return auto_class.__name__ in (getattr(config, "auto_map", None) or {})


def import_model_code(config: transformers.PretrainedConfig, auto_class: type, folder: Path) -> None:
    """The config gets the attributes that this code reads from it, and that every config of transformers 4 had."""
    reference = config.auto_map[auto_class.__name__]
    model_class = as_in_transformers_4(lambda: get_class_from_dynamic_module(reference, str(folder)))
    if not IS_V5:
        return
    package = model_class.__module__.rpartition(".")[0]
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(f"{package}.")]
    source = "".join(line for module in modules for line in linecache.getlines(module.__file__ or ""))
    if "rope_parameters" in source:  # it knows transformers 5, and what that makes of the setting
        vars(config).pop(GIVEN_SCALING, None)
    moved = getattr(config, "rope_parameters", None) or {}
    former = {name: CONFIG_DEFAULTS[name] for name in _READ_FROM_CONFIG.findall(source) if name in CONFIG_DEFAULTS}
    former |= {name: moved[name] for name in BESIDE_SCALING if name in moved and name in source}
    for name in former:
        if not hasattr(config, name):
            setattr(config, name, former[name])


def refuse_skipped_hooks(name: str, model: torch.nn.Module) -> None:
    """Later versions load a tensor at a time, and leave out a module's own part in `load_state_dict`."""
    hooked = next(filter(takes_part_in_loading, own_modules(model)), None)
    if hooked is None or RUNS_LOADING_HOOKS:
        return
    before = {key: tensor.clone() for key, tensor in (*model.named_parameters(), *model.named_buffers())}
    with suppress(Exception), torch.no_grad():
        model.load_state_dict(model.state_dict(), strict=False)
        after = dict(model.named_parameters()) | dict(model.named_buffers())
        if all(torch.equal(after[key], tensor) for key, tensor in before.items()):
            return
    raise InputError(
        f"The code of {name} changes weights as they are loaded, in {type(hooked).__name__}, and transformers "
        f"{transformers.__version__} does not run that in full. Install one that does: "
        f"pip install transformers=={_OLDEST}."
    )


def _version_to_try(stated: object) -> str:
    installed = Version(transformers.__version__)
    try:
        written_for = Version(Version(str(stated)).base_version)
    except InvalidVersion:
        return f" If it is for transformers 4, install that: pip install transformers=={_OLDEST}." if IS_V5 else ""
    nearest = max(written_for, _OLDEST)
    if nearest.release[:2] == installed.release[:2]:
        return ""
    return f" It was saved with transformers {written_for}, so try: pip install transformers=={nearest}."


def why_it_fails(error: BaseException, stated_version: object) -> str:
    """For an error of custom code: where it was raised, and the way out. The checkpoint's config is not at fault."""
    if missing := re.search(r"not found in your environment: (.*?)\. Run", str(error)):
        return f"it imports {missing[1]}. Install that: pip install {missing[1].replace(',', '')}."
    cause = brief(error) if isinstance(error, OSError | ValueError) else f"{type(error).__name__}: {brief(error)}"
    return (
        f"{cause.rstrip('.')}{place_of(error)}\nThis is transformers {transformers.__version__}."
        f"{_version_to_try(stated_version)} Otherwise mend the code, or the setting that it reads there."
    )
