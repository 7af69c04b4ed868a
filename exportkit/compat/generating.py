"""The private methods and flags through which torch and transformers' `generate` talk to a model."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
import transformers

from exportkit.compat.torch import has_forward_hooks
from exportkit.compat.transformers import STEPS_OF_GENERATE
from exportkit.errors import InputError, brief

HAS_PREFILL = hasattr(transformers.GenerationMixin, "_prefill")  # from transformers 5 on


@dataclass(frozen=True)
class Decoding:
    """What `generate` has checked and prepared for its loop over the tokens, greedy or sampled."""

    ids: torch.Tensor
    processors: transformers.LogitsProcessorList
    criteria: transformers.StoppingCriteriaList
    settings: transformers.GenerationConfig
    streamer: Any
    arguments: dict[str, Any]  # for the model

    @property
    def padding(self) -> torch.Tensor | None:
        """The token for rows that have ended."""
        return self.settings._pad_token_tensor

    @property
    def changed_settings(self) -> set[str]:
        """The names of those that are neither off nor at their default."""
        defaults = self.settings._get_default_generation_params()
        stated = {name: value for name, value in vars(self.settings).items() if not name.startswith("_")}
        return {
            name
            for name, value in stated.items()
            if value is not None and value is not False and not (name in defaults and defaults[name] == value)
        }

    def prefill(self, model: transformers.GenerationMixin) -> torch.Tensor:
        """Run the prompt, and give the logits."""
        return model._prefill(self.ids, self.settings, self.arguments).logits


def _admit_to_pipeline(kind: type) -> None:
    """`pipeline` logs an error for a class whose name it lacks. Its one list of others is that of peft's wrappers."""
    base = sys.modules.get("transformers.pipelines.base")  # importing it takes seconds, and a pipeline has done so
    names = getattr(base, "SUPPORTED_PEFT_TASKS", {}).get("text-generation", [])  # transformers 4.47 has none
    if kind.__name__ not in names:
        names.append(kind.__name__)


class Unmovable:
    """Stands before transformers' classes among the bases. It stays on the CPU, in fp32."""

    device, dtype = torch.device("cpu"), torch.float32

    def _apply(self, change: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Behind `to`, `half` and `cuda`, which would otherwise do nothing without a word."""
        changed = change(torch.zeros((), dtype=self.dtype))
        if (changed.dtype, changed.device) != (self.dtype, self.device):
            raise InputError(
                "An export can't be moved or cast. Pass `providers` to load, or export with --dtype. "
                'Give a pipeline device="cpu".'
            )
        return self


class _Exported(Unmovable):
    """Names a bad argument of `generate` as such."""

    def _validate_model_kwargs(self, arguments: dict[str, object]) -> None:
        try:
            super()._validate_model_kwargs(arguments)  # type: ignore[misc]
        except ValueError as error:
            raise InputError(f"{brief(error)}. Drop them.") from error

    def _get_logits_processor(self, *args: object, **kwargs: object) -> transformers.LogitsProcessorList:
        try:
            return super()._get_logits_processor(*args, **kwargs)  # type: ignore[misc]
        except ValueError as error:
            raise InputError(f"A setting of the call or of generation_config.json is bad: {brief(error)}") from error


class GeneratingShell(_Exported):
    """Gives a transformers model's own `generate` a cache of ours."""

    def new_cache(self) -> transformers.Cache:
        raise NotImplementedError

    def adapt_processors(self, processors: transformers.LogitsProcessorList) -> transformers.LogitsProcessorList:
        raise NotImplementedError

    def _get_logits_processor(self, *args: object, **kwargs: object) -> transformers.LogitsProcessorList:
        return self.adapt_processors(super()._get_logits_processor(*args, **kwargs))

    def _get_candidate_generator(self, *args: object, model_kwargs: dict[str, Any], **kwargs: object) -> object:
        """The first step of assisted decoding feeds the whole prompt, whatever the cache holds."""
        if (cache := model_kwargs.get("cache")) is not None and cache.get_seq_length():
            raise InputError("Prompt lookup and assisted decoding can't go on from a cache. Drop one or the other.")
        return super()._get_candidate_generator(*args, model_kwargs=model_kwargs, **kwargs)  # type: ignore[misc]

    def _prepare_cache_for_generation(
        self, settings: transformers.GenerationConfig, arguments: dict[str, object], *_: object, **__: object
    ) -> None:
        if arguments.get("cache") is None and settings.use_cache is not False:
            arguments["cache"] = self.new_cache()


class GeneratingModule(_Exported, torch.nn.Module, transformers.GenerationMixin):
    """Has transformers' `generate` without being one of its models."""

    main_input_name, base_model_prefix = "input_ids", ""
    input_modalities = output_modalities = ("text",)
    _is_stateful, _supports_cache_class, hf_quantizer = False, True, None

    def require_cropping(self) -> None:
        """Raises if it is known beforehand that the model's cache can't take back a draft."""

    def _get_candidate_generator(self, *args: object, **kwargs: object) -> object:
        self.require_cropping()
        return super()._get_candidate_generator(*args, **kwargs)

    def own_loop(self, decoding: Decoding) -> object | None:
        """The result of `generate`, or None to leave the loop to transformers."""
        return None

    def _sample(
        self,
        input_ids: torch.Tensor,
        logits_processor: transformers.LogitsProcessorList,
        stopping_criteria: transformers.StoppingCriteriaList,
        generation_config: transformers.GenerationConfig,
        synced_gpus: bool = False,
        streamer: object = None,
        **arguments: Any,
    ) -> object:
        given = input_ids, logits_processor, stopping_criteria, generation_config
        is_watched = has_forward_hooks(self) or vars(self).keys() & {"forward", *STEPS_OF_GENERATE[1:]}
        if HAS_PREFILL and not (synced_gpus or is_watched):
            if (result := self.own_loop(Decoding(*given, streamer, arguments))) is not None:
                return result
        return super()._sample(*given, synced_gpus=synced_gpus, streamer=streamer, **arguments)

    def tie_weights(self) -> None:
        """Tools call this on any model. A graph's weights are tied as they were when it was exported."""

    @classmethod
    def can_generate(cls) -> bool:
        """A pipeline asks this just before it looks at the class's name."""
        _admit_to_pipeline(cls)
        return True

    @classmethod
    def is_remote_code(cls) -> bool:
        return False
