"""Which of a folder's files make up its tokenizer."""

from __future__ import annotations

import re
from pathlib import Path

from exportkit.errors import InputError
from exportkit.system.files import read_json

VOCABULARY, SETTINGS = "tokenizer.json", "tokenizer_config.json"
DEFAULT_TEMPLATE, OTHER_TEMPLATES = "chat_template.jinja", "additional_chat_templates"
_VOCABULARIES = (
    *(VOCABULARY, "vocab.json", "vocab.txt", "tekken.json", "*.tiktoken"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "tiktoken.model"),
)
_COMPANIONS = (SETTINGS, "special_tokens_map.json", "added_tokens.json", "merges.txt")
_RELATIVE_IMPORT = re.compile(rb"^\s*from\s+\.(\w+)\s+import", re.MULTILINE)


def own_classes(folder: Path) -> list[str]:
    """The slow and the fast class of a tokenizer with its own code, as `[repository--]module.Class`."""
    try:
        classes = read_json(folder / SETTINGS).get("auto_map")
    except InputError:  # absent, or damaged, which is for whoever loads it to say
        return []
    if isinstance(classes, dict):
        classes = classes.get("AutoTokenizer")
    return [name for name in classes if isinstance(name, str)] if isinstance(classes, list) else []


def has_tokenizer(folder: Path | None) -> bool:
    return folder is not None and (any(any(folder.glob(name)) for name in _VOCABULARIES) or bool(own_classes(folder)))


def template_files(folder: Path) -> dict[str, Path]:
    """By the template's name. If there are any, transformers ignores the templates in the settings."""
    files = {"default": folder / DEFAULT_TEMPLATE}
    files |= {path.stem: path for path in sorted((folder / OTHER_TEMPLATES).glob("*.jinja"))}
    return {name: path for name, path in files.items() if path.is_file()}


def data_files(folder: Path) -> list[Path]:
    """Those under transformers' usual names. Custom code may name others."""
    paths = [path for name in (*_VOCABULARIES, *_COMPANIONS) for path in sorted(folder.glob(name)) if path.is_file()]
    return [*paths, *template_files(folder).values()]


def code_files(folder: Path) -> list[Path]:
    """The modules of its own classes, and those that they import from the folder."""
    modules, paths = [name.partition(".")[0] for name in own_classes(folder)], []
    for module in modules:
        if module.isidentifier() and (path := folder / f"{module}.py").is_file() and path not in paths:
            paths.append(path)
            modules += [name.decode() for name in _RELATIVE_IMPORT.findall(path.read_bytes())]
    return paths


def tokenizer_files(folder: Path) -> list[str]:
    """Their names, or none if the folder has no whole tokenizer."""
    if not (folder / SETTINGS).is_file() or not has_tokenizer(folder):
        return []
    return sorted(path.relative_to(folder).as_posix() for path in (*data_files(folder), *code_files(folder)))
