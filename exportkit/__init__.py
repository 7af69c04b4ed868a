"""Export Hugging Face decoders to ONNX or torch.export, and check them against eager PyTorch."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from exportkit.errors import ExportError, ExportkitError, InputError, ParityError

if TYPE_CHECKING:
    from exportkit.api import check, export, load, verify
    from exportkit.cache.pytree import dynamic_shapes
    from exportkit.cache.traceable import TraceableCache
    from exportkit.contract.report import Report
    from exportkit.patching.engine import patched
    from exportkit.tasks.flat import FlatDecoder

__all__ = [
    "ExportError",
    "ExportkitError",
    "FlatDecoder",
    "InputError",
    "ParityError",
    "Report",
    "TraceableCache",
    "check",
    "dynamic_shapes",
    "export",
    "load",
    "patched",
    "verify",
]

# Imported on first use, so that `--help` and pytest's start-up never wait for torch.
_HOMES = {
    "FlatDecoder": "tasks.flat",
    "Report": "contract.report",
    "TraceableCache": "cache.traceable",
    "check": "api",
    "dynamic_shapes": "cache.pytree",
    "export": "api",
    "load": "api",
    "patched": "patching.engine",
    "verify": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'exportkit' has no attribute {name!r}")
    return getattr(importlib.import_module(f"exportkit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
