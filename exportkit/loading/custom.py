"""Load a checkpoint's own Python code, also where it was written for transformers 4, and say why if that fails."""

from __future__ import annotations

import inspect
import linecache
import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
import transformers
from packaging.version import InvalidVersion, Version
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from exportkit.compat.legacy import CONFIG_DEFAULTS
from exportkit.compat.transformers import IS_V5
from exportkit.errors import brief
from exportkit.loading.tables import own_modules, shrink_grown_tables
from exportkit.patching.engine import for_loading, restored, unpatched
from exportkit.patching.legacy import GIVEN_SCALING
from exportkit.patching.removed_names import with_removed_names
from exportkit.system.own_code import place_of

Result = TypeVar("Result")

_OLDEST = Version("4.47.1")  # that exportkit runs on
_READ_FROM_CONFIG = re.compile(r"\b(?:config|cfg|args)\.(\w+)")


def libraries_for(model: torch.nn.Module) -> AbstractContextManager[None]:
    """What the model runs on as a reference: the stock libraries, with nothing added for a stock model."""
    return restored() if own_modules(model) else unpatched()


def run_once(model: torch.nn.Module, length: int) -> None:
    """A pass without a cache, for what it leaves on the model."""
    ids = torch.ones(1, length, dtype=torch.long)
    optional = {"attention_mask": ids, "position_ids": ids.cumsum(1) - 1, "use_cache": False}
    accepted = inspect.signature(model.forward).parameters
    with libraries_for(model), torch.no_grad():
        model(input_ids=ids, **{name: value for name, value in optional.items() if name in accepted})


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
    former = CONFIG_DEFAULTS | {name: moved[name] for name in ("rope_theta", "partial_rotary_factor") if name in moved}
    for name in set(_READ_FROM_CONFIG.findall(source)) & set(former):
        if not hasattr(config, name):
            setattr(config, name, former[name])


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
