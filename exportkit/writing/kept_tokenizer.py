"""Carry a tokenizer that the user saved into an export over to the export that replaces it."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from exportkit.contract.manifest import MANIFEST, Manifest, Origin
from exportkit.contract.tokenizer_files import own_classes, tokenizer_files
from exportkit.errors import InputError
from exportkit.loading.source import Source
from exportkit.loading.tokenizer import TokenizerSource, digests
from exportkit.writing.tokenizer_notes import differences


def _is_users(folder: Path, manifest: Manifest) -> bool:
    present = digests(folder)
    if manifest.tokenizer_files is None:
        return not manifest.files.issuperset(present)
    return any(manifest.tokenizer_files.get(name) != digest for name, digest in present.items())


def _is_damaged(saved: TokenizerSource, folder: Path, manifest: Manifest) -> bool:
    """Exporting again is the way to mend files of ours. An error in the user's is theirs to see."""
    try:
        return saved.loaded is None
    except InputError:
        if own_classes(folder) or not set(tokenizer_files(folder)) <= manifest.files:
            raise
        return True


def _any_revision(origin: Origin) -> Origin:
    return replace(origin, revision=None, adapter_revision=None)


def keep_saved_tokenizer(source: Source, destination: Path) -> None:
    """Another model's export does not inherit it, unless that model has none."""
    if not (destination / MANIFEST).is_file() or not _is_users(destination, old := Manifest.read(destination)):
        return
    note = f"The tokenizer is the one that you saved into {destination}. To replace it, pass --tokenizer."
    saved = TokenizerSource(destination, source.trust_remote_code, [note], is_kept=True)
    if _is_damaged(saved, destination, old):
        return
    if source.tokenizer.loaded is not None:
        if not differences(source.tokenizer.loaded, saved.loaded):
            return
        if source.origin.source and _any_revision(source.origin) != _any_revision(old.origin):
            raise InputError(
                f"{destination} holds a tokenizer that was saved into it, and {source.name} has another. Choose with "
                f"--tokenizer {destination} or --tokenizer {source.tokenizer.folder}."
            )
    source.tokenizer = saved
