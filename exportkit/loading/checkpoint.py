"""Turn a Hub id or a path into a local folder, and find its weight files."""

from __future__ import annotations

import glob
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from exportkit.contract.manifest import MANIFEST
from exportkit.contract.options import PathLike, as_path
from exportkit.contract.tokenizer_files import DEFAULT_TEMPLATE, OTHER_TEMPLATES, SETTINGS, VOCABULARY
from exportkit.errors import InputError
from exportkit.loading.hub import Location, is_unreachable
from exportkit.system.files import read_json, require_inside

CONFIG, ADAPTER_CONFIG, GENERATION_CONFIG = "config.json", "adapter_config.json", "generation_config.json"
SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken")
_MAIN_FILES = (CONFIG, ADAPTER_CONFIG, GENERATION_CONFIG, SETTINGS, VOCABULARY)
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_GGUF = "is GGUF, which exportkit can't read. Export from the model's original safetensors checkpoint."


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    location: Location | None = None  # on the Hub, at a commit
    is_offline: bool = False  # the Hub can't be reached, and its cache holds only some of the files

    @property
    def hub_id(self) -> str | None:
        return self.location.name if self.location else None

    @property
    def name(self) -> str:
        return self.hub_id or str(self.folder)

    @property
    def revision(self) -> str | None:
        """The commit of a Hub snapshot."""
        return self.location.revision if self.location else None

    @property
    def pinned_name(self) -> str:
        return f"{self.name}@{self.revision}" if self.revision else self.name

    @property
    def notes(self) -> list[str]:
        """On files that would have changed the export, and could not be had."""
        if not (self.location and self.is_offline):
            return []
        names = (*_MAIN_FILES, DEFAULT_TEMPLATE, f"{OTHER_TEMPLATES}/")
        lacking = " and ".join(filter(self.location.is_known_to_lack, names))
        note = f"The Hub can't be reached, and its cache lacks {lacking} of {self.name}. Export again when online."
        return [note] if lacking else []

    def repository(self, *, with_code: bool) -> Checkpoint | None:
        """The top folder, if this is a subfolder on the Hub."""
        if not (self.location and self.location.subfolder):
            return None
        top = Location(self.location.repository, "", self.revision)
        return _from_hub(top, with_code, cached=self.folder.parents[self.location.subfolder.count("/")])

    def fetch(self, names: Sequence[str]) -> list[Path]:
        """These files' paths, after downloading whichever the Hub has and the cache lacks."""
        paths = [self.folder / name for name in names]
        if self.location and not self.is_offline and not all(path.exists() for path in paths):
            try:
                self.location.download([glob.escape(name) for name in names])
            except Exception as error:
                raise self.location.refusal(error) from error
        return paths

    def first_of(self, names: Sequence[str]) -> Path | None:
        """The first of these weight files that exists. The later ones are not downloaded."""
        paths = (path for name in names for path in self.fetch([name]))
        return next((_checked_weight_file(path) for path in paths if path.is_file()), None)

    def _weights_or_index(self, named: object) -> Path | None:
        if named is not None:
            require_inside(str(named), self.folder / CONFIG)
            return self.fetch([str(named)])[0]
        for name in _WEIGHTS:
            index = self.folder / f"{name}.index.json"
            if index.is_file() and not (self.folder / name).is_file():
                return index
            if path := self.first_of([name]):
                return path
        return None

    def is_whole_model(self) -> bool:
        """Some trainers save the base model's config beside an adapter."""
        config = self.folder / CONFIG
        return config.is_file() and self._weights_or_index(read_json(config).get("transformers_weights")) is not None

    def weight_files(self, named: object = None) -> list[Path]:
        """`named` is the config's `transformers_weights`: a file or an index that replaces the usual ones."""
        if path := self._weights_or_index(named):
            files = self.fetch(_shards(path)) if path.suffix == ".json" else [path]
            return [_checked_weight_file(each) for each in files]
        if self.location and self.is_offline:
            raise self.location.refusal(FileNotFoundError())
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


def _from_hub(location: Location, with_code: bool, cached: Path | None = None) -> Checkpoint:
    """transformers caches only the files that it reads, and offline those have to do. `cached` is their snapshot."""
    try:
        snapshot, is_offline = location.download([*SMALL_FILES, *(["*.py"] if with_code else [])]), False
    except Exception as error:
        cached = (cached or location.cached_snapshot(_MAIN_FILES)) if is_unreachable(error) else None
        if cached is None:
            raise location.refusal(error) from error
        snapshot, is_offline = cached, True
    if location.subfolder and not (snapshot / location.subfolder).is_dir():
        raise InputError(f"{location.repository} has no model in a folder {location.subfolder}. Check the spelling.")
    return Checkpoint(snapshot / location.subfolder, location.at(snapshot.name), is_offline)


def find(model: PathLike, revision: str | None = None, *, with_code: bool = False, what: str = "model") -> Checkpoint:
    """A folder, its config file, or a Hub id. Of the Hub's files, only the small ones are fetched."""
    path = as_path(model)
    if path.suffix.lower() == ".gguf":
        raise InputError(f"{model} {_GGUF}")
    if path.exists():
        if revision:
            raise InputError(f"--revision applies to Hub ids, and {path} is a local path. Drop the option.")
        if path.is_file() and path.name not in ((CONFIG, ADAPTER_CONFIG) if what == "model" else _MAIN_FILES):
            holds = f"config.json, with the weights as {_WEIGHTS[0]} or its shards" if what == "model" else "its files"
            raise InputError(f"{path} is one file, and a {what} is a folder. Pass the folder that holds {holds}.")
        # a file's folder is taken before links are followed: in a Hub snapshot, every file is a link
        return Checkpoint((path.parent if path.is_file() else path).resolve())
    location = Location.parse(model) if isinstance(model, str) else None
    if location is None or (location.subfolder and Path(path.parts[0]).is_dir()):
        raise InputError(f"{path} does not exist. Pass a {what}'s folder, or a Hub id such as openai-community/gpt2.")
    if revision and location.revision not in (None, revision):
        raise InputError(f"{model} names a revision, and --revision another. Drop one.")
    return _from_hub(location.at(revision or location.revision), with_code)
