"""An export as a model with transformers' own `generate`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers.utils import ModelOutput

from exportkit.compat.generating import Decoding, GeneratingModule
from exportkit.compat.transformers import CACHE_NAME, IS_V5
from exportkit.contract.manifest import Manifest
from exportkit.errors import InputError
from exportkit.runtime.cache import ExportedCache, given_cache, holding, line_up
from exportkit.runtime.chunks import run_in_chunks
from exportkit.runtime.configs import read_config, read_generation_config
from exportkit.runtime.folder import open_folder
from exportkit.runtime.inputs import (
    as_mask,
    checked_feed,
    checked_tokens,
    kept_tokens,
    refuse_others,
    refuse_packing,
    require_appending,
)
from exportkit.runtime.lean import LeanLoop
from exportkit.runtime.loss import LOSS_ARGUMENTS, Loss
from exportkit.runtime.onnx import OnnxRunner
from exportkit.runtime.runner import Tensor
from exportkit.runtime.session import SessionSettings
from exportkit.runtime.verify import require_verified
from exportkit.system.threads import torch_threads


@dataclass
class ExportedOutput(ModelOutput):
    """Has the cache under both of its names."""

    loss: Tensor | None = None  # only for `labels`. A field that is None takes no index
    logits: Tensor | None = None
    cache: ExportedCache | None = None
    past_key_values: ExportedCache | None = None
    last_hidden_state: Tensor | None = None


_NO_PROMPT = range(0)
# The part of the sequence that the running generate() was given as its prompt. transformers 5 drops a mask of ones,
# which alone says whether the prompt holds the cached tokens or follows them.
_prompt: ContextVar[range] = ContextVar("prompt", default=_NO_PROMPT)


class ExportedModel(GeneratingModule):
    """What `exportkit.load` returns. Several threads may use one at once, each with its own cache."""

    def __init__(self, folder: Path, manifest: Manifest, settings: SessionSettings, verify: bool) -> None:
        super().__init__()
        self._manifest, self.name_or_path = manifest, str(folder)
        self.config, self.generation_config = read_config(folder), read_generation_config(folder)
        self._caches_by_default = getattr(self.config, "use_cache", True)
        self._runner = open_folder(folder, manifest, settings)
        if verify and not settings.is_cpu and isinstance(self._runner, OnnxRunner):
            require_verified(folder, manifest, settings, self._runner.session, self._runner.embedder)
        self._shared = manifest.graph.shares_buffer
        # torch's idle threads spin after each sampling step, on the cores that onnxruntime needs
        self._torch_threads = settings.threads if manifest.options.format == "pt2" else 1

    def get_input_embeddings(self) -> Callable[[object], Tensor]:
        """A function from token ids to embeddings."""
        if not self._manifest.options.inputs_embeds:
            raise InputError("This graph has no separate embedding lookup. Export with --inputs-embeds.")
        return lambda ids: self._runner.lookup(checked_tokens(self._manifest, ids, None))  # type: ignore[misc]

    def require_cropping(self) -> None:
        if self._manifest.spec.windows:
            raise InputError(
                "Prompt lookup and assisted decoding crop the cache, and with --cache window the sliding layers drop "
                "their oldest tokens. Generate without them, or export with --cache dynamic or static."
            )

    def forward(
        self,
        input_ids: object = None,
        attention_mask: object = None,
        position_ids: object = None,
        past_key_values: object = None,
        inputs_embeds: object = None,
        cache: object = None,
        logits_to_keep: int | Tensor = 0,
        use_cache: bool | None = None,
        return_dict: bool | None = None,
        *,
        labels: object = None,
        cache_position: Tensor | None = None,
        num_logits_to_keep: int = 0,  # transformers 4.47's name
        **unsupported: object,
    ) -> ExportedOutput | tuple[Tensor | ExportedCache, ...]:
        """Without `position_ids`, padding does not count as a position. The cache is extended in place."""
        for_loss = {name: value for name in LOSS_ARGUMENTS if (value := unsupported.pop(name, None)) is not None}
        if for_loss and labels is None:
            raise InputError(f"`{next(iter(for_loss))}` is for the loss, which needs `labels` as well.")
        refuse_others(unsupported)
        tokens = checked_tokens(self._manifest, input_ids, inputs_embeds)
        keep, picked = kept_tokens(num_logits_to_keep or logits_to_keep, tokens.shape[1])
        given = given_cache({"cache": cache, "past_key_values": past_key_values})
        with holding(given, self._manifest.spec, self.config) as held:
            if held.rows not in (None, len(tokens)):
                raise InputError(
                    f"The cache has {held.rows} rows and the input has {len(tokens)}. Use batch_repeat_interleave."
                )
            feed = checked_feed(self._manifest, tokens, held.get_seq_length(), attention_mask, position_ids)
            require_appending(cache_position, feed)
            is_off = use_cache is False or (use_cache is None and given is None and not self._caches_by_default)
            if is_off and attention_mask is None:
                refuse_packing(feed.positions)
            loss = None
            if labels is not None:
                keep = keep or tokens.shape[1]  # also from a graph with --logits last
                kept = feed.kept[:, -keep:] if picked is None else feed.kept[:, picked]
                loss = Loss.of(labels, kept.shape, self._manifest.spec.vocab_size, **for_loss)
                loss.warn_of_differences(kept, self.config, self._manifest.spec.has_own_loss)
            with torch_threads(self._torch_threads):
                logits, hidden = run_in_chunks(self._runner, self._manifest, feed, held, self._shared, keep)
            logits = logits if picked is None else logits[:, picked]
            value = None if loss is None else loss(logits)
        returned = None if use_cache is False and given is None else held
        if return_dict is False:
            return tuple(each for each in (value, logits, returned, hidden) if each is not None)
        return ExportedOutput(value, logits, returned, returned, hidden)

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: Any,
    ) -> dict[str, object]:
        """Feed what the cache has not seen."""
        refuse_others({name: kwargs.get(name) for name in ("output_hidden_states", "output_attentions")})
        cache = given_cache(kwargs)
        past = 0 if cache is None else cache.get_seq_length()
        prompt = _prompt.get()
        first = inputs_embeds is not None and past < prompt.start + inputs_embeds.shape[1]
        tokens = inputs_embeds if first and inputs_embeds is not None else input_ids
        total = _total(prompt, past, tokens, attention_mask, None if first else kwargs.get("next_sequence_length"))
        refill = self._manifest.spec.refill_at
        if cache is not None and refill and 0 < past <= refill < total:
            tokens = self._whole_sequence(input_ids, inputs_embeds, prompt, total)
            cache.reset()
            past = 0
        if cache is not None and cache.rows and len(tokens) > cache.rows and len(tokens) % cache.rows == 0:
            cache.batch_repeat_interleave(len(tokens) // cache.rows)
        positions = kwargs.get("position_ids")
        return {
            "inputs_embeds" if tokens.ndim == 3 else "input_ids": tokens[:, past - total :],
            "attention_mask": attention_mask,
            "position_ids": positions[:, past - total :] if positions is not None and IS_V5 else None,
            "cache": cache,
            **{name: kwargs[name] for name in ("logits_to_keep", "num_logits_to_keep") if name in kwargs},
        }

    def _whole_sequence(self, ids: Tensor, embeddings: Tensor | None, prompt: range, total: int) -> Tensor:
        """Every token so far, to compute the cache again from."""
        if prompt.start or (embeddings is None and ids.shape[1] != total):
            raise InputError(
                f"Past {self._manifest.spec.refill_at} tokens this model computes its cache again, with other RoPE "
                "frequencies. Pass the whole prompt, cached part included, and no prefill_chunk_size."
            )
        if embeddings is None:
            return ids
        generated = total - embeddings.shape[1]
        if not generated:
            return embeddings
        return torch.cat([embeddings, self.get_input_embeddings()(ids[:, -generated:])], dim=1)

    def own_loop(self, decoding: Decoding) -> object | None:
        if type(self) is not ExportedModel:  # a subclass may have its own steps
            return None
        return LeanLoop(self, self._manifest, self._runner).run(decoding)

    def generate(self, inputs: object = None, *args: object, **kwargs: Any) -> Tensor | ModelOutput:
        """transformers' `generate`. A cache may be ours, an eager one, or legacy tuples, under either name."""
        ids = kwargs.pop("input_ids", inputs)
        if ids is not None:
            ids = checked_tokens(self._manifest, ids, None)
        if kwargs.get("inputs_embeds") is not None:
            kwargs["inputs_embeds"] = checked_tokens(self._manifest, None, kwargs["inputs_embeds"])
        if kwargs.get("attention_mask") is not None:
            kwargs["attention_mask"] = as_mask(kwargs["attention_mask"])
        settings, mask = kwargs.get("generation_config") or self.generation_config, kwargs.get("attention_mask")
        is_off = kwargs.get("use_cache", settings.use_cache) is False
        if is_off and kwargs.get("position_ids") is not None and (mask is None or mask.all()):  # it drops such a mask
            refuse_packing(torch.as_tensor(kwargs["position_ids"]))
        prompt = ids if kwargs.get("inputs_embeds") is None else kwargs["inputs_embeds"]
        held = holding(given_cache(kwargs), self._manifest.spec, self.config)
        with held as cache, torch_threads(self._torch_threads), ExitStack() as undo:
            place = _NO_PROMPT if prompt is None else line_up(cache, prompt.shape[1], kwargs.get("attention_mask"))
            undo.callback(_prompt.reset, _prompt.set(place))
            ours = {CACHE_NAME: cache, "use_cache": True, "cache_implementation": None}
            return super().generate(ids, *args, **kwargs | ours)


def _total(prompt: range, past: int, tokens: Tensor, mask: Tensor | None, new: int | None) -> int:
    """How long the sequence is after a step of generate(), which gives the `tokens` from the prompt's start on."""
    is_chunk = not prompt or tokens.shape[1] < len(prompt)  # of a prefill, and then it gives only that
    counted = past + tokens.shape[1] if is_chunk else prompt.start + tokens.shape[1]
    if mask is None:
        return past + new if new else counted
    if prompt.start and not is_chunk and mask.shape[1] == tokens.shape[1]:
        raise InputError(
            "Prompt lookup and assisted decoding cut the attention_mask to the prompt's length. "
            "Pass the whole prompt, cached part included."
        )
    return mask.shape[1]
