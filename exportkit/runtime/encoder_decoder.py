"""An exported encoder-decoder, such as Whisper or T5."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers.modeling_outputs import BaseModelOutput, Seq2SeqLMOutput

from exportkit.contract.signature import ATTENTION_MASK, ENCODER_MASK, ENCODER_STATES, LAST_HIDDEN_STATE
from exportkit.errors import InputError
from exportkit.runtime.cache import ExportedCache, line_up
from exportkit.runtime.encoder import EncoderRunner
from exportkit.runtime.inputs import as_mask, as_tensor, checked_feed, checked_tokens, refuse_others
from exportkit.runtime.loss import Loss
from exportkit.runtime.runner import Tensor
from exportkit.runtime.shell import Shell

_IGNORED_LABEL = -100
_NOT_IN_A_GRAPH = ("output_attentions", "output_hidden_states", "inputs_embeds")
_MASKS = (ATTENTION_MASK, "source_mask")


@dataclass
class EncoderOutput(BaseModelOutput):
    attention_mask: Tensor | None = None  # where the encoder makes its own, as one does that shortens its input
    source_mask: Tensor | None = None  # from which it made that


class _Encoder:
    """What generate() calls once for a batch."""

    def __init__(self, runner: EncoderRunner) -> None:
        self._runner = runner

    def forward(self, *args: object, **kwargs: Any) -> EncoderOutput:
        refuse_others({name: kwargs.get(name) for name in _NOT_IN_A_GRAPH})
        given = dict(zip((port.name for port in self._runner.spec.inputs), args, strict=False)) | kwargs
        inputs = self._runner.completed(self._runner.take(given))
        results = self._runner.run_completed(inputs)
        source_mask = inputs.get(ATTENTION_MASK) if ENCODER_MASK in results else None
        return EncoderOutput(
            results[LAST_HIDDEN_STATE], attention_mask=results.get(ENCODER_MASK), source_mask=source_mask
        )

    __call__ = forward


def _shortened_mask(encoded: object, mask: object) -> Tensor | None:
    """Eager may shorten each call's mask anew, and an export does so only in its encoder's graph."""
    own, source = (encoded.get(name) if isinstance(encoded, Mapping) else None for name in _MASKS)
    if own is None and mask is not None:
        raise InputError("These encoder_outputs lack their mask. Pass those of this model's get_encoder().")
    if source is not None and not (source.all() if mask is None else source.equal(torch.as_tensor(mask).to(source))):
        raise InputError("These encoder_outputs were made with another attention_mask. Pass the same one to both.")
    return own


class EncoderDecoderShell(Shell):
    def get_encoder(self, *_: object, **__: object) -> _Encoder:
        return _Encoder(self.encoder_runner)

    def resume(self, cache: ExportedCache, arguments: dict[str, Any]) -> None:
        """Without the decoder's mask, generate() takes all its ids for new ones."""
        ids, mask = arguments.get("decoder_input_ids"), arguments.get("decoder_attention_mask")
        if ids is not None and mask is not None:
            line_up(cache, as_tensor("decoder_input_ids", ids, 2).shape[1], as_mask(mask))

    def _context(self, encoded: Any, mask: object, rows: int) -> dict[str, Tensor]:
        """What cross-attention reads."""
        ports = {port.name: port for port in self.manifest.spec.extra_inputs}
        states = as_tensor("encoder_outputs", encoded if isinstance(encoded, Tensor) else encoded[0], 3).float()
        if (len(states), states.shape[2]) != (rows, width := ports[ENCODER_STATES].axes[2]):
            raise InputError(
                f"The encoder's result has shape {list(states.shape)}, and the decoder needs {rows} rows of width "
                f"{width}. Pass as many rows of decoder_input_ids as of the encoder's input."
            )
        if any(port.name == ENCODER_MASK for port in self.encoder_runner.spec.outputs):
            mask = _shortened_mask(encoded, mask)
        if ENCODER_MASK not in ports or mask is None:
            return {ENCODER_STATES: states}
        if (kept := as_mask(mask)).shape != states.shape[:2]:
            raise InputError(f"attention_mask has shape {list(kept.shape)}, and needs {list(states.shape[:2])}.")
        return {ENCODER_STATES: states, ENCODER_MASK: kept}

    def _from_labels(self, labels: object) -> Tensor:
        targets = as_tensor("labels", labels, 2).long()
        if hasattr(self, "prepare_decoder_input_ids_from_labels"):
            return self.prepare_decoder_input_ids_from_labels(targets)
        shifted = torch.nn.functional.pad(targets[:, :-1], (1, 0), value=self.config.decoder_start_token_id)
        return shifted.masked_fill(shifted == _IGNORED_LABEL, self.config.pad_token_id)

    def answer(self, arguments: dict[str, Any], cache: ExportedCache) -> Seq2SeqLMOutput:
        mask, inputs = arguments.get(ATTENTION_MASK), self.encoder_runner.take(arguments)
        names = ("encoder_outputs", "labels", "decoder_input_ids", "decoder_attention_mask", "decoder_position_ids")
        encoded, labels, ids, own_mask, positions = (arguments.pop(name, None) for name in names)
        arguments.pop(ATTENTION_MASK, None)
        logits_to_keep = arguments.pop("logits_to_keep", 0)
        refuse_others(arguments)
        if ids is None and labels is None:
            raise InputError("Pass decoder_input_ids or labels, or call generate().")
        ids = checked_tokens(
            self.manifest, self._from_labels(labels) if ids is None else ids, None, "decoder_input_ids"
        )
        encoded = self.get_encoder()(**inputs) if encoded is None else encoded
        past, context = cache.get_seq_length(), self._context(encoded, mask, len(ids))
        if positions is None:  # as in eager, the decoder's padding counts
            positions = torch.arange(past, past + ids.shape[1])[None]
        cache.require_context(context[ENCODER_STATES].shape[1])
        feed = replace(checked_feed(self.manifest, ids, past, own_mask, positions), context=context)
        loss = None if labels is None else Loss.of(None, ids.shape, self.manifest.spec.vocab_size, shift_labels=labels)
        if loss:
            loss.warn_of_differences(feed.kept, self.config, has_own=False)
        logits = self.logits(feed, cache, logits_to_keep, labels is not None)
        return Seq2SeqLMOutput(
            loss=loss and loss(logits), logits=logits, encoder_last_hidden_state=context[ENCODER_STATES]
        )
