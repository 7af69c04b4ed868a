"""What the build and the check need of a model, wherever it comes from."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping

import transformers

from exportkit.compat.transformers import STEPS_OF_GENERATE
from exportkit.contract.manifest import Origin
from exportkit.contract.options import HEAD_TASKS, TEXT_GENERATION, Task
from exportkit.errors import InputError
from exportkit.loading import merging
from exportkit.loading.computed import is_custom
from exportkit.loading.own_text import OwnText
from exportkit.loading.processor import ProcessorSource
from exportkit.loading.sentence import Sentence
from exportkit.loading.sizes import Sizes
from exportkit.loading.stored import StoredTensor
from exportkit.loading.task import (
    whole_tasks,
)
from exportkit.loading.tokenizer import TokenizerSource
from exportkit.loading.weights import Skeleton
from exportkit.loading.zeros import Placeholders

LOADING = threading.Lock()  # from_pretrained swaps functions of torch and transformers while it runs


class Source(ABC):
    name: str
    config: transformers.PretrainedConfig
    generation_config: transformers.GenerationConfig
    origin: Origin
    sizes: Sizes
    streams: bool = False  # its weights can stay in their files, unless loading turns out to compute with them
    notes: list[str]
    tokenizer: TokenizerSource
    trust_remote_code: bool = False
    task: Task = TEXT_GENERATION
    model_class: type
    processor: ProcessorSource = ProcessorSource()
    sentence: Sentence | None = None  # what a sentence-transformers model has after its transformer
    own_text: OwnText | None = None  # to calibrate on
    quantized: Mapping[str, StoredTensor] = {}  # the matrices that its checkpoint holds as codes, by their keys

    @property
    def parameter_count(self) -> int:
        return self.sizes.parameters

    @abstractmethod
    def eager(self) -> transformers.PreTrainedModel:
        """A fresh reference: the unpatched model in fp32, with plain attention."""

    @abstractmethod
    def skeleton(self) -> Skeleton:
        """A fresh model to trace, with any adapter merged that can be."""

    @abstractmethod
    def merged(self) -> transformers.PreTrainedModel:
        """The same, with all its weights in memory."""

    def lazy(self, *, merged: bool = False) -> transformers.PreTrainedModel:
        """`eager` or `merged`, with as many of its matrices as can be left in their files."""
        return self.merged() if merged else self.eager()

    def _merge(
        self, adapted: transformers.PreTrainedModel, placeholders: Placeholders | None = None
    ) -> transformers.PreTrainedModel | None:
        """None if the adapter has to stay apart."""
        try:
            return merging.merged(adapted, placeholders)
        except merging.NotMerged as reason:
            note = f"The adapter stays apart from the weights, which is slower, because {reason}."
            if note not in self.notes:
                self.notes.append(note)
            return None

    def _refuse_own_code(self, has_own_code: bool) -> None:
        """How a graph treats such code at every size is established for a plain decoder only."""
        if has_own_code and self.task != TEXT_GENERATION:
            raise InputError(
                f"{self.name} has hooks or code of its own, which exportkit takes only for text-generation, not for "
                f"{self.task}. Remove them, or use transformers' own class for this model."
            )

    def _describe(self, model_class: type, dtypes: set[str], replaced: Iterable[str]) -> None:
        """`replaced` are the attributes that the model has besides those of its class."""
        stored = " and ".join(sorted(dtypes))
        self.notes = [f"The source has {stored} weights, which were upcast to fp32 on loading."] if dtypes else []
        self.model_class = model_class
        if self.task in HEAD_TASKS and whole_tasks(self.config):
            self.notes.append(f"The graph of this multimodal {self.config.model_type} model takes text only.")
        if self.task != TEXT_GENERATION:
            return
        if self.config.get_text_config() is not self.config:
            whole = "".join(f" For the whole, pass --task {task}." for task in whole_tasks(self.config)[:1])
            self.notes.append(
                f"Only the text decoder of this multimodal {self.config.model_type} model was exported.{whole}"
            )
        own = {name for each in model_class.__mro__ if is_custom(each) for name in vars(each)} | set(replaced)
        if steps := [name for name in STEPS_OF_GENERATE if name in own]:
            self.notes.append(
                f"The model has its own {' and '.join(steps)}, which no graph holds. The export generates as "
                "transformers does, and only the model's forward is checked."
            )
