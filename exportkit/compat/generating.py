"""The private methods and flags through which torch and transformers' `generate` talk to a model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Self

import torch
import transformers

from exportkit.errors import InputError, brief


class GeneratingModule(torch.nn.Module, transformers.GenerationMixin):
    """Has transformers' `generate` without being one of its models. It stays on the CPU, in fp32."""

    main_input_name, base_model_prefix = "input_ids", ""
    device, dtype = torch.device("cpu"), torch.float32
    _is_stateful, _supports_cache_class, hf_quantizer = False, True, None

    @classmethod
    def can_generate(cls) -> bool:
        return True

    @classmethod
    def is_remote_code(cls) -> bool:
        return False

    def _apply(self, change: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Behind `to`, `half` and `cuda`, which would otherwise do nothing without a word."""
        changed = change(torch.zeros((), dtype=self.dtype))
        if (changed.dtype, changed.device) != (self.dtype, self.device):
            raise InputError("An export can't be moved or cast. Pass `providers` to load, or export with --dtype.")
        return self

    def _validate_model_kwargs(self, arguments: dict[str, object]) -> None:
        try:
            super()._validate_model_kwargs(arguments)
        except ValueError as error:
            raise InputError(f"{brief(error)}. Drop them.") from error

    def _get_logits_processor(self, *args: object, **kwargs: object) -> transformers.LogitsProcessorList:
        try:
            return super()._get_logits_processor(*args, **kwargs)
        except ValueError as error:
            raise InputError(f"A setting of the call or of generation_config.json is bad: {brief(error)}") from error
