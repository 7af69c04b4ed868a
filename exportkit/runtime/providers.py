"""onnxruntime's execution providers: find the ones that were asked for, and see which nodes they left to the CPU."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from collections import defaultdict
from collections.abc import Sequence

import onnxruntime

from exportkit.contract.report import CPU
from exportkit.errors import InputError, brief

Provider = str | tuple[str, dict[str, object]]  # a name, or a name and its options

WEBGPU = "WebGpuExecutionProvider"
_PLUGINS = {WEBGPU: "onnxruntime_ep_webgpu"}  # providers that come as a Python package, beside any onnxruntime


def _short(name: str) -> str:
    return name.lower().removesuffix("executionprovider")


@functools.cache
def _register(name: str) -> None:
    if importlib.util.find_spec(_PLUGINS[name]):
        library = importlib.import_module(_PLUGINS[name]).get_library_path()
        try:
            onnxruntime.register_execution_provider_library(name, library)
        except Exception as error:
            raise InputError(
                f"onnxruntime {onnxruntime.__version__} can't register {name} ({brief(error)}). Upgrade both."
            ) from error


def _full_name(name: str) -> str:
    """`cuda` will do for `CUDAExecutionProvider`."""
    plugin = next((each for each in _PLUGINS if _short(each) == _short(name)), None)
    if plugin and plugin not in onnxruntime.get_available_providers():
        _register(plugin)
    available = onnxruntime.get_available_providers()
    for each in available:
        if _short(each) == _short(name):
            return each
    install = "install a build that has it, such as onnxruntime-gpu"
    if plugin:
        install = f"install {_PLUGINS[plugin].replace('_', '-')} and a driver for your GPU"
    raise InputError(f"This onnxruntime has no {name}, only {', '.join(available)}. Pick one of those, or {install}.")


def name_of(provider: Provider) -> str:
    return provider if isinstance(provider, str) else provider[0]


def _is_provider(given: object) -> bool:
    has_options = isinstance(given, tuple | list) and [type(part) for part in given] == [str, dict]
    return has_options or isinstance(given, str)


def find_providers(given: Sequence[Provider] | Provider | None) -> tuple[Provider, ...]:
    """One provider or several, under their full names. Raises InputError for one that this onnxruntime lacks."""
    if given is None:
        return (CPU,)
    several = list(given) if isinstance(given, Sequence) and not _is_provider(given) else [given]
    found: list[Provider] = []
    for each in several:
        if not _is_provider(each):
            raise InputError(f"A provider is a name, or a name and a dict of options, not {each!r}.")
        found.append(_full_name(each) if isinstance(each, str) else (_full_name(each[0]), each[1]))  # type: ignore[index, arg-type]
    return tuple(found) or (CPU,)


def nodes_on_cpu(session: onnxruntime.InferenceSession, asked: Sequence[str]) -> dict[str, list[str]]:
    """The names of the nodes that fell back, by their type. Raises InputError if all of them did."""
    others = " and ".join(name for name in asked if name != CPU)
    if not others:
        return {}
    if not hasattr(session, "get_provider_graph_assignment_info"):
        raise InputError(
            f"onnxruntime {onnxruntime.__version__} can't tell which nodes run on {others}, so a run on the CPU could "
            "pass for one there. Upgrade it."
        )
    parts = session.get_provider_graph_assignment_info()
    if all(part.ep_name == CPU for part in parts):
        raise InputError(
            f"{others} took none of the graph's nodes, so all of it would run on the CPU. Pick another provider, or "
            "export with the --target that suits this one."
        )
    by_type = defaultdict(list)
    for node in (node for part in parts if part.ep_name == CPU for node in part.get_nodes()):
        by_type[node.op_type].append(node.name)
    return dict(sorted(by_type.items()))
