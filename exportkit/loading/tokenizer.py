"""The tokenizer beside a model or in an export, where there is one."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TypeAlias

import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from exportkit.compat.hub import loaded_commit
from exportkit.contract.manifest import Digest
from exportkit.contract.options import PathLike
from exportkit.contract.tokenizer_files import SETTINGS, has_tokenizer, own_classes, template_files, tokenizer_files
from exportkit.errors import InputError, brief
from exportkit.loading.checkpoint import CONFIG, Checkpoint, find
from exportkit.loading.custom import as_in_transformers_4, why_it_fails
from exportkit.loading.generation import stop_tokens
from exportkit.loading.hub import cached_snapshots
from exportkit.loading.vocabulary import token_count
from exportkit.system.files import plain_json, read_json

Tokenizer: TypeAlias = transformers.PreTrainedTokenizerBase
_PASS_YOURS = "Pass yours as `tokenizer=`."


def _refusal(folder: Path, error: Exception, trust_remote_code: bool) -> InputError:
    if trust_remote_code and own_classes(folder):
        stated = read_json(folder / CONFIG).get("transformers_version") if (folder / CONFIG).is_file() else None
        return InputError(f"The tokenizer in {folder} can't be loaded: {why_it_fails(error, stated)}")
    way_out = "Pass --trust-remote-code." if "trust_remote_code" in str(error) else "Repair or remove its files."
    return InputError(f"The tokenizer in {folder} can't be loaded ({brief(error)}). {way_out}")


def load_tokenizer(folder: Path | None, trust_remote_code: bool = False) -> Tokenizer | None:
    """None where the folder has no tokenizer."""
    if folder is None or not has_tokenizer(folder):
        return None
    try:
        with plain_json(folder) as plain:
            load = partial(transformers.AutoTokenizer.from_pretrained, str(plain), trust_remote_code=trust_remote_code)
            return as_in_transformers_4(load) if trust_remote_code else load()
    except Exception as error:
        raise _refusal(folder, error, trust_remote_code) from error


def digests(folder: Path) -> dict[str, Digest]:
    return {name: Digest.of(folder / name) for name in tokenizer_files(folder)}


@dataclass
class TokenizerSource:
    """The tokenizer that an export is to ship: a folder's, the caller's object, or none."""

    folder: Path | None = None
    trust_remote_code: bool = False
    notes: list[str] = field(default_factory=list)  # on how it was chosen
    given: Tokenizer | None = None
    is_kept: bool = False  # the user saved it into an earlier export

    @cached_property
    def loaded(self) -> Tokenizer | None:
        return load_tokenizer(self.folder, self.trust_remote_code) if self.given is None else self.given


def tokenizer_of(checkpoint: Checkpoint, trust_remote_code: bool) -> TokenizerSource:
    """Custom code names its own files, so only it can tell which to download."""
    folder = checkpoint.folder
    if checkpoint.hub_id and trust_remote_code and (classes := own_classes(folder)):
        names = {}
        with suppress(Exception):  # loading the tokenizer then says why
            load = partial(get_class_from_dynamic_module, classes[-1], str(folder))
            names = as_in_transformers_4(load).vocab_files_names
        checkpoint.fetch(list(names.values()))
    return TokenizerSource(folder if has_tokenizer(folder) else None, trust_remote_code)


def saved_tokenizer(base: Checkpoint, adapter: Checkpoint | None, trust_remote_code: bool) -> TokenizerSource:
    """The adapter's, or else the model's, or else the one at the top of the repository that holds it."""
    if adapter and has_tokenizer(adapter.folder):
        return tokenizer_of(adapter, trust_remote_code)
    source = tokenizer_of(base, trust_remote_code)
    if source.folder is None and (top := base.repository(with_code=trust_remote_code)):
        source = tokenizer_of(top, trust_remote_code)
        source.notes += [f"{base.name} has no tokenizer, so this is the one of {top.name}."] if source.folder else []
    if adapter and ((adapter.folder / SETTINGS).is_file() or template_files(adapter.folder)):
        source.notes.append(
            f"{adapter.name} has tokenizer settings or a chat template but no vocabulary, so they were left out. "
            "Pass a whole tokenizer as --tokenizer."
        )
    return source


def given_tokenizer(given: PathLike | Tokenizer, trust_remote_code: bool) -> TokenizerSource:
    if isinstance(given, transformers.PreTrainedTokenizerBase):
        return TokenizerSource(trust_remote_code=trust_remote_code, given=given)
    if not isinstance(given, str | os.PathLike):
        raise InputError(
            f"`tokenizer` takes a folder, a Hub id or a transformers tokenizer, not {type(given).__name__}."
        )
    checkpoint = find(given, with_code=trust_remote_code, what="tokenizer")
    source = tokenizer_of(checkpoint, trust_remote_code)
    if source.loaded is None:
        raise InputError(f"{checkpoint.name} holds no tokenizer. Give --tokenizer a folder that one was saved in.")
    return source


def folders_at_hand(model: transformers.PreTrainedModel) -> list[Path]:
    """The folders on this machine that a live model may have been loaded from."""
    name, commit = str(model.name_or_path), loaded_commit(model.config)
    if name and Path(name).is_dir():
        return [Path(name)]
    snapshots = [folder for folder in cached_snapshots(name) if (folder / CONFIG).is_file()]
    if commit:
        return [folder for folder in snapshots if folder.name == commit]
    return [folder for folder in snapshots if any(folder.glob("*.safetensors")) or any(folder.glob("*.bin"))]


def _has_new_tokens(
    model: transformers.PreTrainedModel, settings: transformers.GenerationConfig, source: TokenizerSource, folder: Path
) -> bool:
    try:
        saved, size = read_json(folder / CONFIG), len(source.loaded or ())
    except InputError:  # nothing to compare with
        return False
    count, saved_count = token_count(model), (saved.get("text_config") or saved).get("vocab_size")
    is_resized = saved_count not in (None, model.config.get_text_config().vocab_size) and count != size
    return is_resized or any(size <= token < (count or 0) for token in stop_tokens(settings))


def live_tokenizer(
    model: transformers.PreTrainedModel, settings: transformers.GenerationConfig, trust_remote_code: bool
) -> TokenizerSource:
    """A model does not know its tokenizer. Its checkpoint's is taken, unless there is a sign that that is wrong."""
    folders = folders_at_hand(model)
    if not any(map(has_tokenizer, folders)):
        notes = [f"The export has no tokenizer, as none was found for {model.name_or_path}. {_PASS_YOURS}"]
        return TokenizerSource(notes=notes if model.name_or_path else [])
    source = TokenizerSource(folders[0], trust_remote_code)
    if any(digests(folder) != digests(folders[0]) for folder in folders[1:]):
        problem = f"the cached revisions of {model.name_or_path} have different ones, and the model names none of them"
    elif _has_new_tokens(model, settings, source, folders[0]):
        problem = "the model has tokens that the one saved with its checkpoint lacks, or was resized"
    else:
        source.notes.append(
            f"The tokenizer is the one saved with {model.name_or_path}. If you have changed it, as by adding tokens "
            "or a chat template, pass yours as `tokenizer=`."
        )
        return source
    return TokenizerSource(notes=[f"The export has no tokenizer: {problem}. {_PASS_YOURS}"])
