"""Turn a Hub id or a path into a local folder, and find its weight files."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors as hub_errors

from exportkit.contract.manifest import MANIFEST
from exportkit.contract.options import PathLike, as_path
from exportkit.errors import InputError
from exportkit.system.files import read_json, require_inside

ADAPTER_CONFIG = "adapter_config.json"
SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken")
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_GGUF = "is GGUF, which exportkit can't read. Export from the model's original safetensors checkpoint."


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    hub_id: str | None = None

    @property
    def name(self) -> str:
        return self.hub_id or str(self.folder)

    @property
    def revision(self) -> str | None:
        """The commit of a Hub snapshot."""
        return self.folder.name if self.hub_id else None

    def fetch(self, names: Sequence[str]) -> list[Path]:
        """These files' paths, after downloading whichever the Hub has and the cache lacks."""
        paths = [self.folder / name for name in names]
        if self.hub_id and not all(path.exists() for path in paths):
            _snapshot(self.hub_id, self.revision, names)
        return paths

    def weight_files(self, named: object = None) -> list[Path]:
        """`named` is the config's `transformers_weights`: a file or an index that replaces the usual ones."""
        if named is not None:
            require_inside(str(named), self.folder / "config.json")
            (path,) = self.fetch([str(named)])
            return [
                _checked_weight_file(each) for each in (self.fetch(_shards(path)) if path.suffix == ".json" else [path])
            ]
        for name in _WEIGHTS:
            index = self.folder / f"{name}.index.json"
            if index.is_file() and not (self.folder / name).is_file():
                return [_checked_weight_file(path) for path in self.fetch(_shards(index))]
            (path,) = self.fetch([name])
            if path.is_file():
                return [_checked_weight_file(path)]
        if (self.folder / MANIFEST).is_file():
            raise InputError(f"{self.name} is an export, not a checkpoint. Pass the model that it was made from.")
        if any(self.folder.glob("*.gguf")):
            raise InputError(f"{self.name} {_GGUF}")
        raise InputError(f"{self.name} has no {' or '.join(_WEIGHTS)}. Pass a checkpoint that includes its weights.")


def _shards(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise InputError(f"{index} has no weight_map. Download the checkpoint again.")
    names = sorted({str(name) for name in weight_map.values()})
    for name in names:
        require_inside(name, index)
    return names


def _checked_weight_file(path: Path) -> Path:
    if not path.is_file():
        raise InputError(f"The shard {path} is missing. Download the checkpoint again.")
    try:
        with path.open("rb") as file:
            start = file.read(24)
    except OSError as error:
        raise InputError(f"Can't read {path} ({error.strerror}). Check its permissions.") from error
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in {path.parent}.")
    if start.startswith(b"GGUF"):
        raise InputError(f"{path} {_GGUF}")
    return path


def _snapshot(hub_id: str, revision: str | None, patterns: Sequence[str]) -> Path:
    nested = None if any("/" in pattern for pattern in patterns) else ["*/*"]
    try:
        return Path(
            huggingface_hub.snapshot_download(
                hub_id, revision=revision, allow_patterns=list(patterns), ignore_patterns=nested
            )
        )
    except Exception as error:
        raise InputError(_hub_problem(hub_id, revision, error)) from error


def _hub_problem(hub_id: str, revision: str | None, error: BaseException) -> str:
    cause = error.__cause__ if isinstance(error.__cause__, hub_errors.HfHubHTTPError) else error
    status = getattr(getattr(cause, "response", None), "status_code", None)
    if isinstance(cause, hub_errors.GatedRepoError):
        return f"{hub_id} is gated. Accept its terms on the Hub, then log in with `hf auth login` or set HF_TOKEN."
    if isinstance(cause, hub_errors.RevisionNotFoundError):
        return f"{hub_id} has no revision {revision!r}. Pass a branch, tag or commit that it has."
    if status in (401, 403, 404):
        return (
            f"{hub_id} is neither a folder here nor a model that the Hub lets you see. Check the spelling; "
            "for a private model, log in with `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return f"Can't store {hub_id} in the Hub cache ({error.strerror}). Free some space, or set HF_HOME."
    return (
        f"{hub_id} is not a folder here, is not whole in the Hub cache, and the Hub can't be reached "
        f"({type(error).__name__}). Check the network and HF_HUB_OFFLINE, or pass a local folder."
    )


def find(model: PathLike, revision: str | None = None, extra: Sequence[str] = ()) -> Checkpoint:
    """A folder, its config file, or a Hub id. Of the Hub's files, only the small ones and `extra` are fetched."""
    path = as_path(model)
    if path.suffix.lower() == ".gguf":
        raise InputError(f"{model} {_GGUF}")
    if path.exists():
        if revision:
            raise InputError(f"--revision applies to Hub ids, and {path} is a local path. Drop the option.")
        if path.is_file() and path.name not in ("config.json", ADAPTER_CONFIG):
            raise InputError(
                f"{path} is one file, and a model is a folder. Pass the folder that holds config.json, with the "
                f"weights as {_WEIGHTS[0]} or its shards."
            )
        # a file's folder is taken before links are followed: in a Hub snapshot, every file is a link
        return Checkpoint((path.parent if path.is_file() else path).resolve())
    if not isinstance(model, str) or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model, re.ASCII):
        raise InputError(f"{path} does not exist. Pass a model's folder, or a Hub id such as openai-community/gpt2.")
    return Checkpoint(_snapshot(model, revision, [*SMALL_FILES, *extra]), model)
