"""An export as a model with transformers' own `generate`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import ModelOutput

from exportkit import compat
from exportkit.errors import InputError, brief
from exportkit.files import read_json
from exportkit.manifest import Manifest
from exportkit.runtime.cache import ExportedCache
from exportkit.runtime.chunks import run_in_chunks
from exportkit.runtime.folder import open_folder
from exportkit.runtime.inputs import as_mask, checked_feed, checked_tokens, refuse_others
from exportkit.runtime.runner import Tensor
from exportkit.runtime.session import CPU, SessionSettings
from exportkit.runtime.threads import torch_threads


@dataclass
class ExportedOutput(ModelOutput):
    """Has the cache under both of its names."""

    logits: Any = None
    cache: Any = None
    past_key_values: Any = None
    last_hidden_state: Any = None


def _config(folder: Path) -> Any:
    """Never custom code: generation needs only the plain fields."""
    data = read_json(folder / "config.json")
    try:
        return transformers.CONFIG_MAPPING[data["model_type"]].from_json_file(folder / "config.json")
    except Exception:  # a custom type, or one written by another generation of transformers
        return transformers.PretrainedConfig(**{key: value for key, value in data.items() if type(value) is int})


class ExportedModel(torch.nn.Module, transformers.GenerationMixin):
    """What `exportkit.load` returns. Several threads may use one at once, each with its own cache."""

    main_input_name, base_model_prefix = "input_ids", ""
    device, dtype = torch.device("cpu"), torch.float32
    _is_stateful, _supports_cache_class, hf_quantizer = False, True, None

    def __init__(self, folder: Path, manifest: Manifest, settings: SessionSettings) -> None:
        super().__init__()
        self._manifest = manifest
        self.config = _config(folder)
        self.generation_config = transformers.GenerationConfig.from_dict(read_json(folder / "generation_config.json"))
        # The cache is always ours, and these settings are final: transformers 4 would derive them again.
        self.generation_config.cache_implementation, self.generation_config._from_model_config = None, False
        self._runner = open_folder(folder, manifest, settings)
        self._shared = manifest.graph.shares_buffer and settings.names == [CPU]
        # torch's idle threads spin after each sampling step, on the cores that onnxruntime needs
        self._torch_threads = settings.threads if manifest.options.format == "pt2" else 1

    @classmethod
    def can_generate(cls) -> bool:
        return True

    @classmethod
    def is_remote_code(cls) -> bool:
        return False

    def get_input_embeddings(self) -> Any:
        """A function from token ids to embeddings."""
        if not self._manifest.options.inputs_embeds:
            raise InputError("This graph has no separate embedding lookup. Export with --inputs-embeds.")
        return lambda ids: self._runner.lookup(checked_tokens(self._manifest, ids, None))  # type: ignore[misc]

    def _apply(self, change: Any, recurse: bool = True) -> ExportedModel:
        """Behind `to`, `half` and `cuda`, which would otherwise do nothing without a word."""
        changed = change(torch.zeros((), dtype=self.dtype))
        if (changed.dtype, changed.device) != (self.dtype, self.device):
            raise InputError("An export can't be moved or cast. Pass `providers` to load, or export with --dtype.")
        return self

    @contextmanager
    def _held(self, given: Any) -> Iterator[ExportedCache]:
        """The cache to run on. If the caller gave an eager one, that gets the new contents afterwards."""
        spec = self._manifest.spec
        cache = ExportedCache(spec, self.config) if given is None else ExportedCache.converted(given, spec, self.config)
        yield cache
        if given is not None and given is not cache:
            cache.write_back(given)

    def forward(
        self,
        input_ids: Any = None,
        attention_mask: Any = None,
        position_ids: Any = None,
        past_key_values: Any = None,
        inputs_embeds: Any = None,
        cache: Any = None,
        logits_to_keep: int = 0,
        use_cache: bool | None = None,
        return_dict: bool | None = None,
        **unsupported: Any,
    ) -> ExportedOutput:
        """Without `position_ids`, padding does not count as a position. The cache is extended in place."""
        refuse_others(unsupported)
        tokens = checked_tokens(self._manifest, input_ids, inputs_embeds)
        with self._held(_given_cache({"cache": cache, "past_key_values": past_key_values})) as held:
            if held.rows not in (None, len(tokens)):
                raise InputError(
                    f"The cache has {held.rows} rows and the input has {len(tokens)}. Use batch_repeat_interleave."
                )
            feed = checked_feed(self._manifest, tokens, held.get_seq_length(), attention_mask, position_ids)
            if use_cache is False and attention_mask is None and bool((feed.positions.diff() != 1).any()):
                raise InputError("These position_ids pack several sequences into a row. Give each a row of its own.")
            with torch_threads(self._torch_threads):
                logits, hidden = run_in_chunks(self._runner, self._manifest, feed, held, self._shared, logits_to_keep)
        return ExportedOutput(logits, held, held, hidden)

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Any = None, inputs_embeds: Any = None, **kwargs: Any
    ) -> dict[str, Any]:
        """Feed what the cache has not seen. The mask says how long the sequence is."""
        refuse_others({name: kwargs.get(name) for name in ("output_hidden_states", "output_attentions")})
        cache = _given_cache(kwargs)
        past = 0 if cache is None else cache.get_seq_length()
        first = kwargs.get("is_first_iteration", inputs_embeds is not None and past < inputs_embeds.shape[1])
        from_embeddings = inputs_embeds is not None and first
        tokens = inputs_embeds if from_embeddings else input_ids
        # transformers 5 drops a mask of ones, and says how many tokens are new
        new = kwargs.get("next_sequence_length") or tokens.shape[1]
        total = past + new if attention_mask is None else attention_mask.shape[1]
        refill = self._manifest.spec.refill_at
        if cache is not None and refill and past <= refill < total == tokens.shape[1]:
            cache.reset()
            past = 0
        if cache is not None and cache.rows and len(tokens) > cache.rows and len(tokens) % cache.rows == 0:
            cache.batch_repeat_interleave(len(tokens) // cache.rows)
        positions = kwargs.get("position_ids")
        return {
            "inputs_embeds" if from_embeddings else "input_ids": tokens[:, past - total :],
            "attention_mask": attention_mask,
            "position_ids": positions[:, past - total :] if positions is not None and compat.IS_V5 else None,
            "cache": cache,
            "logits_to_keep": kwargs.get("logits_to_keep", 0),
        }

    def generate(self, inputs: Any = None, *args: Any, **kwargs: Any) -> Any:
        """transformers' `generate`. A cache may be ours, an eager one, or legacy tuples, under either name."""
        ids = kwargs.pop("input_ids", inputs)
        if ids is not None:
            ids = checked_tokens(self._manifest, ids, None)
        if kwargs.get("inputs_embeds") is not None:
            kwargs["inputs_embeds"] = checked_tokens(self._manifest, None, kwargs["inputs_embeds"])
        if kwargs.get("attention_mask") is not None:
            kwargs["attention_mask"] = as_mask(kwargs["attention_mask"])
        prompt = ids if kwargs.get("inputs_embeds") is None else kwargs["inputs_embeds"]
        with self._held(_given_cache(kwargs)) as cache, torch_threads(self._torch_threads):
            if prompt is not None:
                _line_up(cache, prompt.shape[1], kwargs.get("attention_mask"))
            ours = {compat.CACHE_NAME: cache, "use_cache": True, "cache_implementation": None}
            return super().generate(ids, *args, **kwargs | ours)

    def _validate_model_kwargs(self, arguments: dict[str, Any]) -> None:
        try:
            super()._validate_model_kwargs(arguments)
        except ValueError as error:
            raise InputError(f"{brief(error)}. Drop them.") from error


def _given_cache(arguments: dict[str, Any]) -> Any:
    """Take the cache out of keyword arguments, under either name."""
    given = [each for name in ("cache", "past_key_values") if (each := arguments.pop(name, None)) is not None]
    if len(given) == 2 and given[0] is not given[1]:
        raise InputError("`cache` and `past_key_values` name the same argument. Pass one of them.")
    return given[0] if given else None


def _line_up(cache: ExportedCache, prompt: int, mask: Tensor | None) -> None:
    """A prompt holds the cached tokens and the new ones, or only the new ones if the mask covers both."""
    past, total = cache.get_seq_length(), prompt if mask is None else mask.shape[1]
    if total not in (prompt, past + prompt):
        fits = f"{prompt}, or {past + prompt} if the prompt follows the {past} cached tokens" if past else prompt
        raise InputError(f"attention_mask has length {total}, and the prompt has {prompt}. It needs length {fits}.")
    if total < past:
        raise InputError(
            f"The cache holds {past} tokens, and the prompt has only {total}. Pass the whole prompt, cached part "
            f"included, or an attention_mask of length {past + prompt}."
        )
    if total == past:  # the last token's logits are not in the cache
        cache.crop(-1)
