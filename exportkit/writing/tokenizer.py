"""The tokenizer's files, as transformers and transformers.js read them."""

from __future__ import annotations

import shutil
from pathlib import Path

from exportkit.loading.source import Source
from exportkit.loading.tokenizer import has_tokenizer, load_tokenizer
from exportkit.system.files import plain_bytes, plain_json, read_json
from exportkit.writing.configs import write_json

VOCABULARY, SETTINGS = "tokenizer.json", "tokenizer_config.json"
_DEFAULT_TEMPLATE, _OTHER_TEMPLATES = "chat_template.jinja", "additional_chat_templates"
_FILES = (
    *(VOCABULARY, SETTINGS, "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "tokenizer.model"),
)


def _template_files(folder: Path) -> dict[str, Path]:
    """By the template's name. If there are any, transformers ignores the templates in the settings."""
    files = {"default": folder / _DEFAULT_TEMPLATE}
    files |= {path.stem: path for path in sorted((folder / _OTHER_TEMPLATES).glob("*.jinja"))}
    return {name: path for name, path in files.items() if path.is_file()}


def _copy_files(origin: Path, folder: Path) -> None:
    for path in (*(origin / name for name in _FILES), *_template_files(origin).values()):
        if not path.is_file():
            continue
        copy = folder / path.relative_to(origin)
        copy.parent.mkdir(exist_ok=True)
        if path.suffix == ".json":
            read_json(path)
            copy.write_bytes(plain_bytes(path))
        else:
            shutil.copyfile(path, copy)


def write_tokenizer(source: Source, folder: Path) -> None:
    origin = source.tokenizer_folder
    if origin is None or not has_tokenizer(origin):
        return
    known = read_json(origin / SETTINGS) if (origin / SETTINGS).is_file() else {}
    if (origin / VOCABULARY).is_file() and "tokenizer_class" in known and "auto_map" not in known:
        _copy_files(origin, folder)
    else:
        with plain_json(origin) as plain:  # saving copies from the files that were loaded
            if (tokenizer := load_tokenizer(plain, source.trust_remote_code)) is not None:
                tokenizer.save_pretrained(folder)
    settings = read_json(folder / SETTINGS)
    templates = {name: path.read_text(encoding="utf-8") for name, path in _template_files(folder).items()}
    if templates:  # transformers.js reads them only from the settings
        listed = [{"name": name, "template": template} for name, template in templates.items()]
        settings["chat_template"] = templates["default"] if list(templates) == ["default"] else listed
    write_json(folder / SETTINGS, settings)
