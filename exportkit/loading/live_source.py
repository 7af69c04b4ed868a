"""A model that its caller holds in memory. exportkit works on copies of it."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers

from exportkit.compat.torch import uncompiled
from exportkit.contract.manifest import Origin
from exportkit.contract.options import HEAD_TASKS, TEXT_GENERATION, Task
from exportkit.errors import InputError
from exportkit.loading import live, merging
from exportkit.loading.adapter import refuse_adapter_task
from exportkit.loading.computed import differing_buffer
from exportkit.loading.config import auto_class
from exportkit.loading.custom import (
    as_if_unused,
    writes_to_weights,
)
from exportkit.loading.files import stored_tensors
from exportkit.loading.generation import as_json_holds
from exportkit.loading.hooks import carry_hooks, hooked_modules, refuse_hooks_that_know_their_module
from exportkit.loading.model_source import LOADING, Source
from exportkit.loading.processor import ProcessorSource
from exportkit.loading.quantized import (
    find_codes,
    refuse_quantized_config,
    refuse_quantized_modules,
)
from exportkit.loading.sizes import sizes_of
from exportkit.loading.tables import own_modules
from exportkit.loading.task import (
    CLASSIFICATION,
    builder_for,
    live_task_of,
    require_classifier,
    without_trained_head,
)
from exportkit.loading.tokenizer import folders_at_hand, live_tokenizer
from exportkit.loading.unused import (
    names_other_task,
    refuse_other_task,
)
from exportkit.loading.weights import Skeleton


class LiveSource(Source):
    def __init__(self, model: torch.nn.Module, trust_remote_code: bool, task: Task | None = None) -> None:
        self.trust_remote_code = trust_remote_code  # for its tokenizer
        self._model: Any = uncompiled(model)  # a transformers model, or peft's wrapper around one
        self._wrappers = [model] if model is not self._model else []
        self._wrappers += merging.wrappers_of(self._model) if merging.is_adapted(self._model) else []
        inner = merging.unwrapped(self._model)
        self.name = type(inner).__name__
        if any(each.__module__.startswith("sentence_transformers.") for each in type(inner).__mro__):
            raise InputError(f"exportkit reads a {self.name} from its files. Call its save(), and pass the folder.")
        if not isinstance(inner, transformers.PreTrainedModel):
            raise InputError(f"{self.name} is no transformers model. Pass one from AutoModelForCausalLM.")
        self.config = inner.config
        refuse_quantized_config(self.name, self.config.to_dict())
        refuse_quantized_modules(self.name, inner)
        self.task = task or live_task_of(inner)
        self._refuse_own_code(bool(own_modules(inner) or any(map(hooked_modules, (inner, *self._wrappers)))))
        self._refuse_other_task(inner)
        # whether its copies share their weights with the caller's model
        self._shares = live.has_weights_to_share(inner) and not writes_to_weights(live.eager_copy(inner))
        if hooked_modules(inner):
            refuse_hooks_that_know_their_module(self.eager(), inner)
        if merging.is_adapted(self._model):
            merging.refuse_acting_wrapper(self._model)
        # peft generates with the wrapper's settings, which are the model's unless they were set on the wrapper
        settings = getattr(self._model, "generation_config", None) or transformers.GenerationConfig()
        self.generation_config = as_json_holds(settings)
        self.origin = Origin()
        self.sizes = sizes_of(inner)
        self.tokenizer = live_tokenizer(inner, self.generation_config, trust_remote_code)
        names = {torch.bfloat16: "bf16", torch.float16: "fp16"}
        dtypes = {names[each.dtype] for each in inner.parameters() if each.dtype in names}
        self._describe(type(inner), dtypes, vars(inner))
        folder = next(iter(folders_at_hand(inner)), None)
        self.notes += _doubts(inner, folder)
        if self.task not in (TEXT_GENERATION, *HEAD_TASKS):
            self.processor = ProcessorSource(folder)

    def _refuse_other_task(self, inner: transformers.PreTrainedModel) -> None:
        if merging.is_adapted(self._model):
            refuse_adapter_task("This", merging.task_of(self._model), generates=self.task not in HEAD_TASKS)
        if self.task in HEAD_TASKS:
            builder_for(self.name, self.config, self.task)
            if self.task == CLASSIFICATION:
                require_classifier("This model", self.config, [self.name])
                if not names_other_task([self.name]):
                    raise without_trained_head(self.name)
            return
        refuse_other_task("This model", [self.name])
        builder = transformers.AutoModelForCausalLM
        if self.task != TEXT_GENERATION:
            builder = builder_for(self.name, self.config, self.task)
        elif self.config.model_type in transformers.CONFIG_MAPPING:
            auto_class(self.name, self.config, False)
        if inner.get_output_embeddings() is None and not inner.can_generate():
            raise InputError(f"{self.name} has no language-model head. Load it with {builder.__name__}.")

    def eager(self) -> transformers.PreTrainedModel:
        model = merging.unwrapped(live.eager_copy(self._model, share=self._shares))
        carry_hooks(self._wrappers, model)
        return model

    def merged(self) -> transformers.PreTrainedModel:
        model = self._merge(live.eager_copy(self._model, share=self._shares and not merging.is_adapted(self._model)))
        if model is None:
            model = self.eager()
        else:
            carry_hooks(self._wrappers, model)
        as_if_unused(model)
        return model

    def skeleton(self) -> Skeleton:
        return Skeleton(self.merged())


def _doubts(model: transformers.PreTrainedModel, folder: Path | None) -> list[str]:
    """Signs that a live model was loaded wrongly. It is its owner's, and is exported as it is."""
    notes = []
    with LOADING:
        buffer = differing_buffer(model)
    if buffer:
        notes.append(
            f"The buffer {buffer} does not hold what the model's __init__ computes, and was exported as it is. "
            "transformers 5 leaves such buffers of custom code unset. Unless you set it, pass the model's folder."
        )
    with suppress(InputError):  # the folder is no longer whole
        if folder and (evidence := find_codes(stored_tensors(sorted(folder.glob("model*.safetensors"))), model)):
            notes.append(f"The model's checkpoint is quantized, {evidence}. Unless you decoded it, it is misread.")
    return notes
