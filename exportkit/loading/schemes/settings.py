"""A checkpoint's quantization settings: where they lie, and their values, checked."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from exportkit.errors import InputError
from exportkit.loading.checkpoint import CONFIG, Checkpoint
from exportkit.loading.quantized import WAY_OUT, method_of, settings_within
from exportkit.system.files import read_json, require_inside

_AUTOGPTQ = "quantize_config.json"
_BESIDE = {_AUTOGPTQ: "gptq", "quant_config.json": "awq"}  # as AutoGPTQ and AutoAWQ first saved them
FORMATS = ("format", "checkpoint_format")  # two names for one setting


@dataclass(frozen=True)
class Settings:
    checkpoint: str
    method: str
    values: Mapping[str, Any]

    def within(self, values: object, name: str) -> Settings:
        """A group of settings inside these."""
        if not isinstance(values, dict):
            raise self.refusal(f"{name}={json.dumps(values)}")
        return Settings(self.checkpoint, self.method, values)

    def refusal(self, detail: str = "", known: Sequence[str] = ()) -> InputError:
        what = f"{self.method} and {detail}" if detail else self.method
        read = f" It reads {', '.join(known)}." if known else ""
        return InputError(
            f"{self.checkpoint} is already quantized, with {what}, which exportkit can't read.{read} {WAY_OUT}"
        )

    def refuse(self, name: str) -> InputError:
        value = json.dumps(self.values.get(name))
        return self.refusal(f"{name}={value}" if len(value) < 40 else name)

    def refuse_any(self, *names: str) -> None:
        for name in names:
            if self.values.get(name):
                raise self.refuse(name)

    def unknown(self, known: Collection[str]) -> list[str]:
        return [name for name, value in self.values.items() if value and name not in (*known, "quant_method")]

    def choice(self, name: str, choices: Collection[Any], default: object = None) -> Any:
        value = self.values.get(name)
        value = default if value is None else value.lower() if isinstance(value, str) else value
        if not any(value == each and type(value) is type(each) for each in choices):
            raise self.refuse(name)
        return value

    def size(self, name: str, default: int | None = None) -> int | None:
        """A group's size. None is a whole row."""
        value = self.values.get(name, default)
        if type(value) is not int or not (value > 0 or value == -1):
            raise self.refuse(name)
        return None if value == -1 else value

    def block(self, name: str) -> tuple[int, int]:
        value = self.values.get(name)
        if not (isinstance(value, list) and len(value) == 2 and all(type(each) is int and each > 0 for each in value)):
            raise self.refuse(name)
        return value[0], value[1]

    def names(self, name: str) -> list[str]:
        value = self.values.get(name) or []
        if not (isinstance(value, list) and all(isinstance(each, str) for each in value)):
            raise self.refuse(name)
        return value

    def matches(self, pattern: str, path: str) -> bool:
        try:
            return re.match(pattern, path) is not None
        except re.error as error:
            raise self.refusal(f"the pattern {pattern}") from error


def _files_beside(checkpoint: Checkpoint) -> Iterator[Settings]:
    for name, method in _BESIDE.items():
        if (path := checkpoint.folder / name).is_file():
            values = read_json(path)
            yield Settings(checkpoint.name, str(values.get("quant_method", method)).lower(), values)


def settings_beside(checkpoint: Checkpoint) -> Settings | None:
    return next(_files_beside(checkpoint), None)


def settings_in_config(checkpoint: Checkpoint) -> Settings | None:
    """Those of config.json or its sub-configs. A file beside it supplies any that they lack."""
    found = list(settings_within(read_json(checkpoint.folder / CONFIG)))
    if not found:
        return None
    settings = Settings(checkpoint.name, method_of(found[0]), found[0])
    if any(each != found[0] for each in found):
        raise settings.refusal("other settings in a sub-config")
    beside = next((each.values for each in _files_beside(checkpoint) if each.method == settings.method), {})
    for name in FORMATS:
        if len({str(each[name]).lower() for each in (beside, found[0]) if each.get(name)}) > 1:
            raise settings.refusal(f"a {name} on which {CONFIG} and the file beside it differ")
    values = {**beside, **found[0]}
    if beside.get("dynamic") and beside["dynamic"] == values["dynamic"]:
        values["dynamic"] = beside["dynamic"]  # the order of its patterns counts, and config.json has them sorted
    return Settings(checkpoint.name, settings.method, values)


def named_weights(checkpoint: Checkpoint) -> str | None:
    """AutoGPTQ names its weight file after its settings."""
    if not (checkpoint.folder / _AUTOGPTQ).is_file() or checkpoint.is_whole_model():
        return None
    values = read_json(checkpoint.folder / _AUTOGPTQ)
    stem = values.get("model_file_base_name") or f"gptq_model-{values.get('bits')}bit-{values.get('group_size')}g"
    require_inside(str(stem), checkpoint.folder / _AUTOGPTQ)
    path = checkpoint.first_of([f"{stem}.safetensors", f"{stem}.bin"])
    return path.relative_to(checkpoint.folder).as_posix() if path else None
