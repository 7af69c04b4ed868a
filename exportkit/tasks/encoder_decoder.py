"""Split a model whose decoder reads its encoder through cross-attention.

The cut is the decoder's call. All that the model does before it is the encoder, whose results are two of that call's
arguments. The decoder's part is the model's forward again, with those two arguments replaced.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import transformers

from exportkit.cache.context import stand_in_context
from exportkit.compat.tracer import keeping_module_stack
from exportkit.compat.transformers import CACHE_NAME
from exportkit.contract.axes import BATCH, ENCODED
from exportkit.contract.port import Port
from exportkit.contract.signature import ATTENTION_MASK, ENCODER_MASK, ENCODER_STATES, INPUT_IDS, LAST_HIDDEN_STATE
from exportkit.contract.spec import DecoderSpec, EncoderSpec, Modality
from exportkit.errors import ExportError
from exportkit.system.intercept import arguments_of
from exportkit.tasks.part import (
    DecoderPart,
    Encoder,
    EncoderPart,
    Split,
    Tensor,
    Tensors,
    accepted,
    name_of,
    ports_of,
    replacing,
)
from exportkit.tasks.standin import StandInWeights

_POSITION_FIELDS = ("max_target_positions", "max_decoder_position_embeddings", "max_position_embeddings")


class ContextEncoder(EncoderPart):
    def encode(self, inputs: Tensors) -> dict[str, Tensor]:
        start = torch.zeros(next(iter(inputs.values())).shape[0], 1, dtype=torch.long)
        with keeping_module_stack():
            run = partial(self.whole, **inputs, decoder_input_ids=start, use_cache=False)
            given = arguments_of(self.whole.get_decoder(), run)
        if given is None or not isinstance(given.get(ENCODER_STATES), Tensor):
            raise ExportError(
                f"{type(self.whole).__name__} does not hand its decoder `{ENCODER_STATES}`, so exportkit can't tell "
                "where its encoder ends."
            )
        results, mask = {LAST_HIDDEN_STATE: given[ENCODER_STATES]}, given.get(ENCODER_MASK)
        return results if mask is None else results | {ENCODER_MASK: mask}


class _Encoder(ContextEncoder):
    """Without the mask, where that is the caller's own."""

    def encode(self, inputs: Tensors) -> dict[str, Tensor]:
        results = super().encode(inputs)
        if results.get(ENCODER_MASK) is inputs.get(ATTENTION_MASK):
            results.pop(ENCODER_MASK, None)
        return {name: each if each.ndim == 3 else each.long() for name, each in results.items()}


def _ones_are_no_mask(model: transformers.PreTrainedModel, inputs: Tensors) -> bool:
    """Whether the encoder answers without a mask as it does with one that hides nothing."""
    others = {name: each for name, each in inputs.items() if name != ATTENTION_MASK}
    with StandInWeights():
        unmasked, with_ones = (
            ContextEncoder(model, ()).encode(others | mask)[LAST_HIDDEN_STATE]
            for mask in ({}, {ATTENTION_MASK: torch.ones_like(inputs[ATTENTION_MASK])})
        )
    return torch.allclose(unmasked, with_ones, atol=1e-5)


def _with_default_mask(model: transformers.PreTrainedModel, spec: EncoderSpec, padded_row: Tensors) -> EncoderSpec:
    """Without a mask, T5Gemma hides its padding token and Pix2Struct its blank patches. The latter kind needs one."""
    if ATTENTION_MASK not in padded_row:
        return spec
    token = getattr(model.config.get_text_config(encoder=True), "pad_token_id", None)
    if set(padded_row) == {INPUT_IDS, ATTENTION_MASK} and isinstance(token, int):
        ids = torch.nn.functional.pad(padded_row[INPUT_IDS], (0, 2), value=token)
        with_pads = {INPUT_IDS: ids, ATTENTION_MASK: ids.ne(token).long()}
        return spec if _ones_are_no_mask(model, with_pads) else replace(spec, padding=token)
    if _ones_are_no_mask(model, padded_row):
        return spec
    return replace(spec, inputs=tuple(replace(port, fill=None) for port in spec.inputs))


class _Decoder(DecoderPart):
    def __init__(self, whole: transformers.PreTrainedModel, split: EncoderDecoder) -> None:
        super().__init__(whole, name_of(whole, whole.get_decoder()), whole.config.get_text_config(decoder=True))
        self._split = split

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: transformers.Cache | None = None,
        encoder_hidden_states: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        **settings: Any,
    ) -> transformers.utils.ModelOutput:
        """Without the encoder's results, it reads a few arbitrary ones."""
        split = self._split
        if encoder_hidden_states is None:
            encoder_hidden_states = stand_in_context(len(input_ids), split.width)
        context = {ENCODER_STATES: encoder_hidden_states} | (
            {ENCODER_MASK: encoder_attention_mask} if split.has_mask else {}
        )
        optional = {"decoder_attention_mask": attention_mask, "decoder_position_ids": position_ids}
        unread = split.output_class(last_hidden_state=torch.zeros(1, 1, split.inner_width))
        with replacing(self.decoder, **context):
            return self.whole(
                decoder_input_ids=input_ids,
                encoder_outputs=unread,
                **{CACHE_NAME: cache},
                **accepted(self.whole.forward, optional),
                **settings,
            )


@dataclass(frozen=True)
class EncoderDecoder(Split):
    spec: EncoderSpec
    examples: Sequence[Tensors]
    width: int  # of what the decoder reads
    has_mask: bool
    output_class: type  # of the encoder module's result, which a projection may follow
    inner_width: int

    @classmethod
    def of(cls, model: transformers.PreTrainedModel, modality: Modality, samples: Sequence[Tensors]) -> EncoderDecoder:
        """The second sample ends with a padded row."""
        samples = [{name: each for name, each in one.items() if not name.startswith("decoder_")} for one in samples]
        seen: list[transformers.utils.ModelOutput] = []
        with model.get_encoder().register_forward_hook(lambda _, args, output: seen.append(output)):
            results = ContextEncoder(model, list(samples[0])).encode(samples[0])
        width, mask = results[LAST_HIDDEN_STATE].shape[-1], results.get(ENCODER_MASK)
        if (
            not seen
            or not hasattr(model.get_decoder(), "get_input_embeddings")
            or (mask is not None and mask.ndim != 2)
        ):
            raise ExportError(f"{type(model).__name__} joins its encoder and its decoder in a way of its own.")
        outputs = [Port(LAST_HIDDEN_STATE, "float32", (BATCH, ENCODED, width))]
        if mask is not None and mask is not samples[0].get(ATTENTION_MASK):
            outputs.append(Port(ENCODER_MASK, "int64", (BATCH, ENCODED)))
        spec = EncoderSpec(modality, "cross-attention", ports_of(samples, is_batched=True), tuple(outputs))
        spec = _with_default_mask(model, spec, {name: each[-1:] for name, each in samples[1].items()})
        return cls(spec, samples, width, mask is not None, type(seen[0]), seen[0][0].shape[-1])

    def encoder(self, model: transformers.PreTrainedModel) -> Encoder:
        return Encoder(_Encoder(model, [port.name for port in self.spec.inputs]), self.spec, self.examples)

    def decoder(self, model: transformers.PreTrainedModel) -> DecoderPart:
        return _Decoder(model, self)

    def completed(self, decoder: DecoderPart, spec: DecoderSpec) -> DecoderSpec:
        """With what probing a causal language model does not find."""
        if not spec.read_only:
            raise ExportError(f"{type(decoder.whole).__name__} keeps no cross-attention state in its cache.")
        inputs = [Port(ENCODER_STATES, "float32", (BATCH, ENCODED, self.width))]
        inputs += [Port(ENCODER_MASK, "int64", (BATCH, ENCODED), fill=1)] if self.has_mask else []
        slots = tuple(slot if slot in spec.read_only else replace(slot, prefix="decoder.") for slot in spec.slots)
        # Such decoders count their own positions, so no probe at a far position finds the end of their table.
        stated = (getattr(decoder.config, name, None) for name in _POSITION_FIELDS)
        limit = None if getattr(decoder.config, "rope_parameters", None) else next(filter(None, stated), None)
        return replace(spec, slots=slots, encoder=self.spec, extra_inputs=tuple(inputs), max_positions=limit)
