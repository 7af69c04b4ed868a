"""The processor that turns a whole model's pictures or sounds into tensors."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers

from exportkit.contract.options import PathLike
from exportkit.errors import InputError, brief
from exportkit.loading.checkpoint import find
from exportkit.loading.tokenizer import has_tokenizer
from exportkit.system.files import plain_json

PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "chat_template.json",
    "tekken.json",  # Mistral's tokenizer, which only its processor reads
)

Processor = Any  # transformers' ProcessorMixin


def has_processor(folder: Path) -> bool:
    return any((folder / name).is_file() for name in PROCESSOR_FILES[:2])


def load_processor(folder: Path | None) -> Processor | None:
    """None where the folder has none."""
    if folder is None or not has_processor(folder):
        return None
    try:
        with plain_json(folder) as plain:
            return transformers.AutoProcessor.from_pretrained(str(plain), trust_remote_code=False)
    except ImportError as error:
        raise InputError(
            f"The processor in {folder} needs a library that is missing ({brief(error)}). "
            "Install it. exportkit[image] and exportkit[audio] bring the usual ones."
        ) from error
    except Exception as error:
        raise InputError(f"The processor in {folder} can't be loaded ({brief(error)}). Pass --processor.") from error


@dataclass
class ProcessorSource:
    """The processor that an export is to ship: a folder's, the caller's object, or none."""

    folder: Path | None = None
    given: Processor | None = None

    @cached_property
    def loaded(self) -> Processor | None:
        return load_processor(self.folder) if self.given is None else self.given

    @property
    def tokenizer(self) -> Any:
        """Its folder or its object, if it has one of transformers' own kinds."""
        if self.given is None:
            return self.folder if self.folder and has_tokenizer(self.folder) else None
        held = getattr(self.given, "tokenizer", None)
        return None if type(held).__name__ == "MistralCommonBackend" else held


def given_processor(given: PathLike | Processor) -> ProcessorSource:
    if isinstance(given, transformers.ProcessorMixin):
        return ProcessorSource(given=given)
    if not isinstance(given, str | os.PathLike):
        raise InputError(
            f"`processor` takes a folder, a Hub id or a transformers processor, not {type(given).__name__}."
        )
    checkpoint = find(given, what="processor")
    if not has_processor(checkpoint.folder):
        raise InputError(f"{checkpoint.name} holds no processor. Give --processor a folder that one was saved in.")
    return ProcessorSource(checkpoint.folder)
