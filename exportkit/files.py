"""Read what a checkpoint or an export says about itself, without trusting it."""

from __future__ import annotations

import json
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


def require_inside(name: str, listed_in: Path) -> None:
    """Refuse a listed file name that leads out of its folder, on any system."""
    parts = PurePosixPath(name.replace("\\", "/")).parts
    if not parts or parts[0].startswith("/") or ".." in parts or ":" in name:
        raise InputError(f"{listed_in} points outside its folder, to {name!r}. Get an unaltered copy of the folder.")
