"""Write an export beside its destination, then put it in place in one step."""

from __future__ import annotations

import ctypes
import errno
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from exportkit.contract.manifest import MANIFEST, Manifest
from exportkit.contract.tokenizer_files import tokenizer_files
from exportkit.errors import InputError

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)  # only writing raises these
_REFUSED = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EIO, errno.ENAMETOOLONG)
_FILE_MANAGERS = (
    ".DS_Store",
    "._*",
    ".localized",
    "Icon\r",
    "Thumbs.db",
    "ehthumbs.db",
    "[Dd]esktop.ini",
    ".directory",
)


def _contents(folder: Path) -> Iterator[Path]:
    """Everything in a folder but what a file manager leaves there on showing it."""
    return (path for path in folder.rglob("*") if not (path.is_file() and any(map(path.match, _FILE_MANAGERS))))


def require_replaceable(destination: Path, force: bool) -> None:
    """Refuse a destination whose replacement would lose anything that exportkit did not write, but for a tokenizer."""
    if Path.cwd().is_relative_to(destination):
        raise InputError(f"{destination} is the working directory, or holds it. Choose a new folder inside it.")
    if not destination.exists():
        return
    if not destination.is_dir():
        raise InputError(f"{destination} is a file. Choose a new folder.")
    if not any(_contents(destination)):
        return
    if not (destination / MANIFEST).is_file():
        raise InputError(f"{destination} is not empty, and exportkit did not write it. Choose a new or empty folder.")
    if not force:
        raise InputError(
            f"{destination} already holds an export. Pass --force to replace it, or choose another folder."
        )
    try:
        written = Manifest.read(destination).files
    except InputError as error:
        raise InputError(
            f"Can't tell which files in {destination} are exportkit's. Remove the folder yourself."
        ) from error
    written |= set(tokenizer_files(destination))  # the user's is carried over, unless they name another
    written |= {parent.as_posix() for name in written for parent in Path(name).parents}
    present = (path.relative_to(destination).as_posix() for path in _contents(destination))
    if foreign := sorted(set(present) - written):
        raise InputError(
            f"{destination} holds {foreign[0]}, which exportkit did not write and --force will not remove. "
            "Move it away, or choose another folder."
        )


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders atomically, where the system and the file system can."""
    names = os.fsencode(first), os.fsencode(second)
    with suppress(AttributeError, OSError):
        if sys.platform == "linux":
            return not ctypes.CDLL(None).renameat2(_AT_FDCWD, names[0], _AT_FDCWD, names[1], _RENAME_EXCHANGE)
        if sys.platform == "darwin":
            return not ctypes.CDLL(None).renamex_np(*names, _RENAME_EXCHANGE)
    return False


def flush(paths: Iterable[Path]) -> None:
    """Wait until these files are on the disk."""
    for path in filter(Path.is_file, paths):
        with path.open("rb+") as file:
            try:
                os.fsync(file.fileno())
            except OSError as error:
                raise OSError(error.errno, error.strerror, str(path)) from error


def _clear(work: Path, destination: Path) -> None:
    """Put back an export that was set aside and never replaced, and remove the rest."""
    if (work / "old").is_dir() and not destination.exists():
        (work / "old").rename(destination)
    for leftover in work.iterdir():
        if leftover.is_dir():
            shutil.rmtree(leftover, ignore_errors=True)


def _remove_if_empty(folders: list[Path]) -> None:
    with suppress(OSError):
        for folder in folders:
            folder.rmdir()


@contextmanager
def _locked(work: Path, destination: Path) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(_remove_if_empty, [work, *(parent for parent in work.parents if not parent.exists())])
        work.mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(filelock.FileLock(work / "lock").acquire(timeout=0))
        except filelock.Timeout as error:
            raise InputError(
                f"Another export is writing to {destination}. Wait for it, or choose another folder."
            ) from error
        try:
            yield
        finally:
            with suppress(OSError):  # Windows removes the file on release instead
                (work / "lock").unlink()


def _is_about(error: OSError, work: Path) -> bool:
    """Whether the file system refused to hold something under `work`. A failed write names no file."""
    names = [name for name in (error.filename, error.filename2) if isinstance(name, str | bytes | os.PathLike)]
    if not names:
        return error.errno in _FULL
    return error.errno in (*_FULL, *_REFUSED) and any(Path(os.fsdecode(name)).is_relative_to(work) for name in names)


@contextmanager
def publishing(destination: Path, force: bool) -> Iterator[Path]:
    """Yields an empty folder, which becomes `destination` if the block ends without an error."""
    unrelated = None
    try:
        destination = destination.resolve()
        require_replaceable(destination, force)
        work = destination.with_name(f".{destination.name}.exportkit")
        with _locked(work, destination):
            try:
                _clear(work, destination)
                require_replaceable(destination, force)
                staging = Path(tempfile.mkdtemp(dir=work), "export")
                staging.mkdir()
                try:
                    yield staging
                except OSError as error:
                    unrelated = None if _is_about(error, work) else error
                    raise
                flush(staging.rglob("*"))
                require_replaceable(destination, force)
                if not (destination.exists() and _exchange(staging, destination)):
                    if destination.exists():
                        destination.rename(work / "old")
                    staging.rename(destination)
            finally:
                _clear(work, destination)
    except OSError as error:
        if error is unrelated:
            raise
        way_out = "Free some space, or choose" if error.errno in _FULL else "Choose"
        raise InputError(
            f"Can't write {destination} ({error.strerror or error}). Nothing was changed. "
            f"{way_out} another destination."
        ) from error
