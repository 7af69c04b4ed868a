"""Download from the Hub, or read its cache where the Hub can't be reached, as transformers does."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors as hub_errors

from exportkit.errors import InputError

_REPOSITORY = r"\w[\w.-]*(?:/\w[\w.-]*)?"
_NAME = re.compile(rf"({_REPOSITORY})((?:/\w[\w.=+-]*)*)(?:@(\w[\w./-]*))?", re.ASCII)


@dataclass(frozen=True)
class Location:
    """A folder on the Hub, written as `owner/name[/subfolder][@revision]`."""

    repository: str
    subfolder: str = ""
    revision: str | None = None

    @classmethod
    def parse(cls, name: str) -> Location | None:
        match = _NAME.fullmatch(name)
        return cls(match[1], match[2].removeprefix("/"), match[3]) if match else None

    @property
    def name(self) -> str:
        return f"{self.repository}/{self.subfolder}".removesuffix("/")

    def at(self, revision: str | None) -> Location:
        return replace(self, revision=revision)

    def _within(self, patterns: Sequence[str]) -> list[str]:
        return [f"{self.subfolder}/{pattern}".removeprefix("/") for pattern in patterns]

    def download(self, patterns: Sequence[str], *, cached_only: bool = False) -> Path:
        """The repository's snapshot, with these files of the folder. Raises the Hub client's errors."""
        # `*` would match a slash too. Named chat templates have a folder of their own.
        nested = [f"*/{pattern}" for pattern in patterns if pattern.startswith("*") and not pattern.endswith(".jinja")]
        return Path(
            huggingface_hub.snapshot_download(
                self.repository,
                revision=self.revision,
                allow_patterns=self._within(patterns),
                ignore_patterns=self._within(nested),
                local_files_only=cached_only,
            )
        )

    def cached_snapshot(self, names: Sequence[str]) -> Path | None:
        """The snapshot, if the cache holds one of these files of the folder."""
        for name in self._within(names):
            path = huggingface_hub.try_to_load_from_cache(self.repository, name, revision=self.revision)
            if isinstance(path, str):
                return Path(path).parents[name.count("/")]
        return None

    def is_known_to_lack(self, pattern: str) -> bool:
        """Whether the cache has a list of the repository's files, and lacks one of them that matches."""
        try:
            self.download([pattern], cached_only=True)
        except hub_errors.LocalEntryNotFoundError:
            return True
        return False

    def refusal(self, error: BaseException) -> InputError:
        """For an error of `download`."""
        name = self.repository
        cause = error.__cause__ if isinstance(error.__cause__, hub_errors.HfHubHTTPError) else error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if isinstance(cause, hub_errors.GatedRepoError):
            problem = "is gated. Accept its terms on the Hub, then log in with `hf auth login` or set HF_TOKEN."
        elif isinstance(cause, hub_errors.RevisionNotFoundError):
            problem = f"has no revision {self.revision!r}. Pass a branch, tag or commit that it has."
        elif status in (401, 403, 404):
            name, problem = (
                self.name,
                (
                    "is neither a folder here nor a model that the Hub lets you see. Check the spelling; "
                    "for a private model, log in with `hf auth login` or set HF_TOKEN."
                ),
            )
        elif isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            problem = f"can't be stored in the Hub cache ({error.strerror}). Free some space, or set HF_HOME."
        else:
            name, problem = (
                self.name,
                (
                    "is not a folder here, is not whole in the Hub cache, and the Hub can't be reached "
                    f"({type(error).__name__}). Check the network and HF_HUB_OFFLINE, or pass a local folder."
                ),
            )
        return InputError(f"{name} {problem}")


def is_unreachable(error: BaseException) -> bool:
    """Whether a download failed for want of the Hub, so that only the cache is left."""
    return isinstance(error, hub_errors.LocalEntryNotFoundError)


def cached_snapshots(repository: str) -> list[Path]:
    """The folders of all its revisions in the cache, whole or not."""
    if not re.fullmatch(_REPOSITORY, repository, re.ASCII):
        return []
    cache = Path(huggingface_hub.constants.HF_HUB_CACHE).expanduser().resolve()
    return sorted((cache / f"models--{repository.replace('/', '--')}").glob("snapshots/*"))
