"""The errors that exportkit raises, each with the exit status that the CLI gives it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from exportkit.contract.report import Report


class ExportkitError(Exception):
    """Base of every error that exportkit raises on purpose."""

    exit_status = 3


class InputError(ExportkitError):
    """A model, path, option or tensor that the caller has to correct."""

    exit_status = 2


class ExportError(ExportkitError):
    """A valid model that exportkit can't turn into a graph."""


class ParityError(ExportkitError):
    """The graph disagrees with the eager model. `report` says where."""

    exit_status = 1

    def __init__(self, message: str, report: Report) -> None:
        super().__init__(message)
        self.report = report


def brief(error: BaseException, limit: int = 300) -> str:
    """A library's error as one line, for quoting in our own."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    text = " ".join(lines[:2]) if lines and lines[0].endswith((":", "indices")) else "".join(lines[:1])
    text = text or type(error).__name__
    return text if len(text) <= limit else text[:limit] + "..."


def some(names: Iterable[str]) -> str:
    """The first of several names, and how many more there are."""
    first, *others = names
    return f"{first} and {len(others)} more" if others else first
