"""Read what a checkpoint or an export says about itself, without trusting it."""

from __future__ import annotations

import codecs
import json
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from exportkit.errors import InputError, brief


def read_json(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} can't be read as JSON ({brief(error)}). Repair it, or get another copy.") from error
    if not isinstance(data, dict):
        raise InputError(f"{path} must hold a JSON object. Repair it, or get another copy.")
    return data


def _has_mark(path: Path) -> bool:
    """Whether this is a JSON file that starts with a byte order mark, as Windows editors save them."""
    if path.suffix != ".json" or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4).startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def plain_bytes(path: Path) -> bytes:
    """A JSON file as UTF-8 without a mark, which is all that transformers, tokenizers and peft can read."""
    data = path.read_bytes()
    return data.decode(json.detect_encoding(data), "replace").encode()


@contextmanager
def plain_json(folder: Path, without: Collection[str] = ()) -> Iterator[Path]:
    """The folder for those libraries: itself or, if need be, a temporary one of links and rewritten JSON files."""
    paths = list(folder.iterdir())
    if not any(path.name in without or _has_mark(path) for path in paths):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        (view := Path(scratch, folder.resolve().name)).mkdir()
        for path in (path for path in paths if path.name not in without):
            if _has_mark(path):
                (view / path.name).write_bytes(plain_bytes(path))
            else:
                _link(view / path.name, path)
        yield view


def _link(link: Path, target: Path) -> None:
    try:
        link.symlink_to(target.absolute(), target.is_dir())
    except OSError:  # Windows lets few users make links
        (shutil.copytree if target.is_dir() else shutil.copyfile)(target, link)


def require_inside(name: str, listed_in: Path) -> None:
    """Refuse a listed file name that leads out of its folder, on any system."""
    parts = PurePosixPath(name.replace("\\", "/")).parts
    if not parts or parts[0].startswith("/") or ".." in parts or ":" in name:
        raise InputError(f"{listed_in} points outside its folder, to {name!r}. Get an unaltered copy of the folder.")
