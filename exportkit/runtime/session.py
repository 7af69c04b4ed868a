"""Open an onnxruntime session, or say exactly why not."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnxruntime
from packaging.version import Version

from exportkit.contract.manifest import Manifest
from exportkit.contract.options import GraphOptions
from exportkit.contract.report import CPU
from exportkit.contract.signature import DECODER, EMBED_TOKENS
from exportkit.errors import InputError, brief
from exportkit.runtime.graph_file import GraphEdit, read_graph
from exportkit.runtime.providers import WEBGPU, Provider, name_of
from exportkit.targets import STANDARD, TARGETS

_BARRED = "causal=0"  # in WebGPU's error for the node that `lowering/passes/webgpu.py` adds


@dataclass(frozen=True)
class SessionSettings:
    providers: Sequence[Provider] = (CPU,)  # as `find_providers` gives them
    threads: int | None = None
    repack: bool = True  # weights into the layout that the kernels read fastest, at the cost of a second copy
    spin: bool = True  # threads between steps

    def __post_init__(self) -> None:
        if self.threads is not None and (not isinstance(self.threads, int) or self.threads < 1):
            raise InputError(f"`threads` must be a whole number from 1, not {self.threads!r}.")

    @property
    def names(self) -> list[str]:
        return [name_of(each) for each in self.providers]

    @property
    def is_cpu(self) -> bool:
        return set(self.names) == {CPU}

    def options(self, folder: Path | None = None) -> onnxruntime.SessionOptions:
        """`folder` holds the data files of a graph that is given as bytes."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.threads or 0
        options.log_severity_level = 4  # errors reach the caller as exceptions
        if not self.repack:
            options.add_session_config_entry("session.disable_prepacking", "1")
        if not self.spin:
            options.add_session_config_entry("session.force_spinning_stop", "1")
        if not self.is_cpu:
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        if folder:
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
        return options

    def start(self, path: Path, edits: Sequence[GraphEdit]) -> onnxruntime.InferenceSession:
        source = read_graph(path, *edits).SerializeToString() if edits else str(path)
        options = self.options(path.parent if edits else None)
        return onnxruntime.InferenceSession(source, options, list(self.providers), enable_fallback=False)


def _is_older_than(minimum: str) -> bool:
    return Version(onnxruntime.__version__).release < Version(minimum).release


def require_onnxruntime(minimum: str | None) -> None:
    if minimum and _is_older_than(minimum):
        raise InputError(
            f"This graph needs onnxruntime {minimum} or later, and {onnxruntime.__version__} is installed. "
            "Upgrade it, or export with --target web or --target portable."
        )


def require_onnxruntime_for(options: GraphOptions, check: bool) -> None:
    """Refuse before any work an export that would end by running a graph too new for this onnxruntime."""
    runs_graph = options.format == "onnx" and (check or options.max_kl is not None)
    target = options.runs_on
    needed = target.newest_need
    if runs_graph and _is_older_than(needed):
        older = next((each.name for each in TARGETS.values() if not _is_older_than(each.newest_need)), STANDARD)
        raise InputError(
            f"Running a graph for --target {target.name} needs onnxruntime {needed} or later, and "
            f"{onnxruntime.__version__} is installed. Upgrade it, or export with --target {older}."
        )


def open_session(path: Path, settings: SessionSettings, *edits: GraphEdit) -> onnxruntime.InferenceSession:
    """`edits` change the graph in memory only."""
    try:
        session = settings.start(path, edits)
    except InputError:
        raise
    except Exception as error:
        if WEBGPU in settings.names and _BARRED in str(error):
            raise InputError(
                f"{path} refuses to load on WebGPU, whose attention ignores the positions, lengths or softcap that "
                "it needs, or is wrong on some drivers. Export with --target web."
            ) from error
        raise InputError(
            f"onnxruntime {onnxruntime.__version__} can't load {path}: {brief(error)} Upgrade it, or export again."
        ) from error
    if failed := [name for name in settings.names if name not in session.get_providers()]:
        raise InputError(f"{failed[0]} is installed but did not start. Check its drivers and libraries, or use {CPU}.")
    return session


def open_sessions(
    folder: Path, manifest: Manifest, settings: SessionSettings, *edits: GraphEdit
) -> tuple[onnxruntime.InferenceSession, onnxruntime.InferenceSession | None]:
    """The decoder of an ONNX export, and its lookup from token ids if it has one."""
    require_onnxruntime(manifest.graph.min_onnxruntime)
    embedder = None
    if EMBED_TOKENS in manifest.components:
        embedder = open_session(folder / manifest.file(EMBED_TOKENS), SessionSettings(threads=1))
    return open_session(folder / manifest.file(DECODER), settings, *edits), embedder
