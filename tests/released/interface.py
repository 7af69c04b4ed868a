"""What a program may rely on, read from the installed exportkit as JSON data."""

import inspect
import pkgutil
import typing

import pytest
import typer

import exportkit
from exportkit import pytest_plugin
from exportkit.cli import app

CACHE_METHODS = [
    "batch_repeat_interleave",
    "batch_select_indices",
    "crop",
    "get_seq_length",
    "reorder_cache",
    "to_legacy_cache",
]
TRACEABLE_METHODS = [
    "__init__",
    "batch_split",
    "from_batch_splits",
    "from_legacy_cache",
    "get_max_cache_shape",
    "get_usable_length",
    "update",
]
FUNCTIONS = [
    *(f"exportkit:{name}" for name in ("check", "dynamic_shapes", "export", "load", "patched", "Report.to_json")),
    *(f"exportkit:FlatDecoder.{name}" for name in ("__init__", "dynamic_shapes", "example_inputs", "forward")),
    *(f"exportkit:TraceableCache.{name}" for name in CACHE_METHODS + TRACEABLE_METHODS),
    "exportkit.testing:assert_parity",
]


def parameters(function):
    """Each public parameter as [name, kind, default]."""
    return [
        [each.name, each.kind.name, "required" if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
        if not each.name.startswith("_") and each.name != "self"
    ]


def _functions(lm, cache):
    found = {name: pkgutil.resolve_name(name) for name in FUNCTIONS}
    found |= {f"model.{name}": getattr(lm, name) for name in ("forward", "generate", "get_input_embeddings")}
    found |= {f"cache.{name}": getattr(cache, name) for name in [*CACHE_METHODS, "to_eager"]}
    return {name: parameters(function) for name, function in found.items()}


def _choices(hint):
    """The strings of a Literal, optional or not."""
    return [hint] if isinstance(hint, str) else [choice for each in typing.get_args(hint) for choice in _choices(each)]


def _flags():
    found = {}
    for name, command in typer.main.get_command(app).commands.items():
        hints = typing.get_type_hints(inspect.unwrap(command.callback))
        for place, each in enumerate(command.params):
            for flag in each.opts if each.param_type_name == "option" else [f"argument {place}"]:
                found[f"{name} {flag}"] = {
                    "default": each.default,
                    "required": each.required,
                    "repeats": each.multiple,
                    "switch": getattr(each, "is_flag", False),
                    "choices": _choices(hints[each.name]),
                }
    return found


def _pytest_flags():
    parser = pytest.Parser(_ispytest=True)
    pytest_plugin.pytest_addoption(parser)
    defaults = vars(parser.parse_known_args([]))
    return {f"--{name.replace('_', '-')}": value for name, value in defaults.items() if name.startswith("parity")}


def describe(lm):
    """Entries such as "flag: export --force". `lm` is any loaded export."""
    kinds = {
        "name": {name: callable(getattr(exportkit, name)) for name in exportkit.__all__},
        "function": _functions(lm, lm([[1]]).cache),
        "flag": _flags(),
        "pytest flag": _pytest_flags(),
    }
    return {f"{kind}: {name}": entry for kind, found in kinds.items() for name, entry in found.items()}
