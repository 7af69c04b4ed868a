"""What every scheme does."""

from __future__ import annotations

from abc import ABC, abstractmethod

from exportkit.loading.schemes.settings import Settings
from exportkit.loading.schemes.tensors import Tensors


class Scheme(ABC):
    name: str  # as the summary names it
    companions: str  # a pattern for the keys of its own tensors, none of which may be left unread
    has_codes = True

    def __init__(self, settings: Settings) -> None:
        """Refuses the settings that it does not implement."""
        self.settings = settings
        self.unrounded: set[str] = set()  # what the checkpoint asks to have quantized while the model runs
        self.doubts: list[str] = []

    @abstractmethod
    def read(self, tensors: Tensors) -> None:
        """Takes each matrix's codes and scales, and puts the matrix in their place."""

    def notes(self) -> list[str]:
        notes = []
        if self.has_codes:
            notes.append(
                f"The checkpoint is quantized, with {self.name}. The check's reference is its dequantized model, in "
                "fp32, so the check says nothing of what quantizing lost."
            )
        if self.unrounded:
            notes.append(
                f"The checkpoint asks for its {' and '.join(sorted(self.unrounded))} to be quantized as the model "
                "runs. Neither the export nor the reference applies that, so outputs differ from a runtime that does."
            )
        return notes + self.doubts
