"""The command that runs one failed scenario again, alone."""

from __future__ import annotations

import shlex
from collections.abc import Mapping

from exportkit.contract.options import GraphOptions
from exportkit.contract.report import QUALITY, WEIGHTS, Report


def _command(*words: str, options: Mapping[str, object]) -> str:
    flags: list[str] = []
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        for each in filter(None, value if isinstance(value, list) else [value]):
            flags += [flag] if each is True else [flag, str(each)]
    return shlex.join(["exportkit", *words, *flags])


def _call(function: str, *arguments: str, options: Mapping[str, object]) -> str:
    keywords = [f"{name}={value!r}" for name, value in options.items() if value]
    return f"exportkit.{function}({', '.join([*arguments, *keywords])})"


def add_replays(
    report: Report,
    model: str | None,
    options: Mapping[str, object],
    unpublished: GraphOptions | None = None,
    shipped: Mapping[str, str] | None = None,
) -> None:
    """`model` is None for a live one. An export that was not published has to be made again first, unchecked.

    `shipped` has the paths that it was given for its tokenizer and settings.
    """
    folder = f"{report.graph}-unchecked" if unpublished else report.graph
    before = ""
    if unpublished:
        changed = {**unpublished.arguments, **(shipped or {})}
        if model is None:
            before = _call("export", "model", repr(folder), "check=False", options=changed | {"force": True}) + "; "
        else:
            before = (
                _command("export", model, "-o", folder, "--no-check", "--force", options={**changed, **options})
                + " && "
            )
    for failure in report.failures:
        only = None if failure.name in (WEIGHTS, QUALITY) else failure.name
        if model is None:
            again = _call(
                "check", repr(folder), "model=model", options={"scenarios": [only] if only else None, **options}
            )
        else:
            again = _command("check", folder, "--model", model, options={"scenario": only, **options})
        failure.replay = before + again
