"""The tokenizer's files, as transformers and transformers.js read them."""

from __future__ import annotations

import shutil
from collections.abc import Iterable
from pathlib import Path

from transformers.dynamic_module_utils import custom_object_save

from exportkit.contract.tokenizer_files import SETTINGS, VOCABULARY, code_files, data_files, own_classes, template_files
from exportkit.errors import InputError, brief
from exportkit.loading.computed import is_custom
from exportkit.loading.source import Source
from exportkit.loading.tokenizer import Tokenizer, TokenizerSource, load_tokenizer
from exportkit.system.files import plain_bytes, plain_json, read_json, require_inside
from exportkit.writing.configs import write_json

_SIDES = ("padding_side", "truncation_side")  # save_pretrained keeps them only if they were given on loading


def _copy_files(paths: Iterable[Path], origin: Path, folder: Path) -> None:
    for path in filter(Path.is_file, paths):
        copy = folder / path.relative_to(origin)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".json" and path in data_files(origin):
            read_json(path)
            copy.write_bytes(plain_bytes(path))
        else:
            shutil.copyfile(path, copy)


def _copy_with_code(tokenizer: Tokenizer, origin: Path, folder: Path) -> None:
    """As published, for custom code often can't save itself. Code from another repository comes along too."""
    names = list(tokenizer.vocab_files_names.values())
    for name in names:
        require_inside(name, origin / SETTINGS)
    _copy_files([*(origin / name for name in names), *data_files(origin)], origin, folder)
    settings = read_json(folder / SETTINGS)
    settings["auto_map"] = {}
    custom_object_save(tokenizer, folder, config=settings)
    write_json(folder / SETTINGS, settings)


def _save(tokenizer: Tokenizer, folder: Path) -> None:
    try:
        tokenizer.save_pretrained(folder)
    except (NotImplementedError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"The tokenizer can't be saved ({brief(error)}). Pass its folder instead.") from error
    settings = read_json(folder / SETTINGS) | {name: getattr(tokenizer, name) for name in _SIDES}
    if not is_custom(type(tokenizer)):
        settings.pop("auto_map", None)  # it names code that was not run, and is not saved
    write_json(folder / SETTINGS, settings)


def _has_code_that_fails(source: TokenizerSource, origin: Path) -> bool:
    if not (source.trust_remote_code and own_classes(origin)):
        return False
    try:
        return source.loaded is None
    except InputError:
        return True


def is_complete(origin: Path) -> bool:
    """Whether every runtime can read this folder's tokenizer as it is."""
    has_class = (origin / SETTINGS).is_file() and "tokenizer_class" in read_json(origin / SETTINGS)
    return has_class and (origin / VOCABULARY).is_file() and not own_classes(origin)


def write_tokenizer(source: Source, folder: Path) -> None:
    chosen, origin = source.tokenizer, source.tokenizer.folder
    if origin is None:
        if chosen.given is None:
            return
        _save(chosen.given, folder)
    elif is_complete(origin):
        _copy_files(data_files(origin), origin, folder)
    elif _has_code_that_fails(chosen, origin):  # it may run where the folder is used, and the summary tells of it
        _copy_files([*data_files(origin), *code_files(origin)], origin, folder)
    elif is_custom(type(chosen.loaded)):
        _copy_with_code(chosen.loaded, origin, folder)
    else:
        with plain_json(origin) as plain:  # saving copies from the files that were loaded
            _save(load_tokenizer(plain, chosen.trust_remote_code), folder)
    settings = read_json(folder / SETTINGS)
    templates = {name: path.read_text(encoding="utf-8") for name, path in template_files(folder).items()}
    if templates:  # transformers.js reads them only from the settings
        listed = [{"name": name, "template": template} for name, template in templates.items()]
        settings["chat_template"] = templates["default"] if list(templates) == ["default"] else listed
    write_json(folder / SETTINGS, settings)
