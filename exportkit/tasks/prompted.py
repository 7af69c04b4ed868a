"""Split a model whose pictures or sounds take the places of tokens in its prompt.

The encoder gives the rows that replace the embeddings of the placeholder tokens (see `features`), for one item: a
picture, a tile or a window of sound. That items don't affect each other is left to the check of the whole. The
decoder's part is the model's forward, with the embeddings that it hands its language model replaced.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers

from exportkit.compat.torch import tree_map_only
from exportkit.compat.transformers import CACHE_NAME, positions_for_generation
from exportkit.contract.axes import BATCH, SEQUENCE
from exportkit.contract.port import Port
from exportkit.contract.signature import ATTENTION_MASK, INPUT_IDS, LAYER_FEATURES
from exportkit.contract.spec import DecoderSpec, EncoderSpec, Modality
from exportkit.errors import ExportError, InputError
from exportkit.system.items import split_items
from exportkit.tasks.features import FEATURES, TEXT_ALONE, Features, as_rows, find_features, rows_of, tensors_in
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
from exportkit.tasks.samples import Inputs
from exportkit.tasks.token_types import TokenTypes

_NOT_FOR_THE_DECODER = (FEATURES, "last_hidden_state", "hidden_states", "attentions")
_ROWS = "feature_count"
PLACEHOLDER_FIELDS = {"image": "image_token_id", "audio": "audio_token_id"}  # of a config


def _layer_fields(output: Any) -> tuple[str, ...]:
    """The output's other fields that have a row for each token. They are added to the decoder's layers."""
    shape = rows_of(output).shape
    return tuple(
        name
        for name, value in output.items()
        if name not in _NOT_FOR_THE_DECODER and isinstance(value, list | tuple)
        if (tensors := tensors_in(value)) and all(each.ndim > 1 and as_rows(each).shape == shape for each in tensors)
    )


class PromptEncoder(EncoderPart):
    def __init__(self, whole: transformers.PreTrainedModel, split: Prompted) -> None:
        super().__init__(whole, [port.name for port in split.spec.inputs])
        self._split = split

    def encode(self, inputs: Tensors) -> dict[str, Tensor]:
        spec = self._split.spec
        output = self._split.features(self.whole, inputs)
        results = [rows_of(output)]
        if by_layer := tensors_in([output[name] for name in self._split.layer_fields]):
            results.append(torch.cat([*map(as_rows, by_layer)], dim=1))
        return {port.name: result for port, result in zip(spec.outputs, results, strict=True)}


class _Decoder(DecoderPart):
    def __init__(self, whole: transformers.PreTrainedModel, split: Prompted) -> None:
        super().__init__(whole, name_of(whole, whole.get_decoder()), whole.config.get_text_config())
        self._split = split

    def _as_encoded(self, ids: Tensor, embeddings: Tensor, by_layer: Tensor) -> dict[str, object]:
        """What the encoder would have returned for the placeholders among these tokens."""
        split = self._split
        chosen, output = ids == split.spec.placeholder, copy.copy(split.template)
        rows = torch.cat([embeddings, by_layer], dim=-1)[chosen]
        parts = iter(rows.split(embeddings.shape[-1], dim=1))
        for name in (FEATURES, *split.layer_fields):
            output[name] = tree_map_only(Tensor, lambda _: next(parts), output[name])
        return {"mm_encoder_outputs": {split.spec.modality: output}}

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: transformers.Cache | None = None,
        inputs_embeds: Tensor | None = None,
        layer_features: Tensor | None = None,
        **others: Any,
    ) -> transformers.utils.ModelOutput:
        """`inputs_embeds` take the place of those of `input_ids`, which the model may read for other things."""
        if position_ids is not None and position_ids.ndim == 2 and (axes := self._split.position_axes):
            position_ids = position_ids.expand(axes, -1, -1)
        if layer_features is not None:
            embeddings = self.get_input_embeddings()(input_ids) if inputs_embeds is None else inputs_embeds
            others |= self._as_encoded(input_ids, embeddings, layer_features)
        for name, types in self._split.token_types.items():
            if others.get(name) is not None and attention_mask is not None:
                others[name] = types.as_taken(others[name], attention_mask.shape[1])
        tokens = {INPUT_IDS: input_ids, ATTENTION_MASK: attention_mask, CACHE_NAME: cache}
        with ExitStack() as stack:
            for types in self._split.token_types.values():
                stack.enter_context(types.heeded(cache))
            if inputs_embeds is not None:
                stack.enter_context(replacing(self.decoder, inputs_embeds=inputs_embeds))
            return self.whole(**tokens, **accepted(self.whole.forward, {"position_ids": position_ids}), **others)


def _placeholder(model: transformers.PreTrainedModel, modality: Modality, ids: Tensor) -> int:
    token = getattr(model.config, PLACEHOLDER_FIELDS[modality], None)
    if not isinstance(token, int) or not (ids == token).any():
        raise ExportError(
            f"The processor of {type(model).__name__} does not put the config's {modality}_token_id into the prompt, "
            f"so exportkit can't tell where the {modality} goes. {TEXT_ALONE}"
        )
    return token


def _require_text_alone_runs(model: transformers.PreTrainedModel) -> None:
    for name, each in inspect.signature(model.forward).parameters.items():
        if name != INPUT_IDS and each.kind is each.POSITIONAL_OR_KEYWORD and each.default is each.empty:
            raise ExportError(
                f"{type(model).__name__} needs {name} in every call, so its decoder can't run apart from its encoder."
            )


def _items(model: transformers.PreTrainedModel, sample: Tensors, names: Sequence[str]) -> list[dict[str, Tensor]]:
    try:
        return split_items({name: sample[name] for name in names})
    except (InputError, KeyError) as error:
        raise ExportError(
            f"The encoder of {type(model).__name__} takes {', '.join(names)}, which can't be taken apart into single "
            f"pictures or sounds, and its graph would take one at a time. {TEXT_ALONE}"
        ) from error


def _position_axes(model: transformers.PreTrainedModel, sample: Inputs) -> int:
    """generate() puts the plain positions before the others, for the mask alone."""
    positions = positions_for_generation(model, sample)
    if positions.ndim == 2:
        return 0
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    if len(rope.get("mrope_section", ())) == len(positions):  # the plain positions are one of its axes
        return len(positions)
    return len(positions) - (len(positions) > 3 and positions[0].equal(sample[ATTENTION_MASK].cumsum(1) - 1))


@dataclass(frozen=True)
class Prompted(Split):
    spec: EncoderSpec
    features: Features
    examples: Sequence[Tensors]
    token_types: Mapping[str, TokenTypes]  # the processor's further inputs with a value for each token
    position_axes: int
    layer_fields: tuple[str, ...]
    template: Any  # the encoder's output for one item

    @classmethod
    def of(cls, model: transformers.PreTrainedModel, modality: Modality, samples: Sequence[Tensors]) -> Prompted:
        """The first sample has one row, and is the cheapest."""
        first, ids = samples[0], samples[0][INPUT_IDS]
        placeholder = _placeholder(model, modality, ids)
        _require_text_alone_runs(model)
        of_tokens = [name for name in first if all(each[name].shape == each[INPUT_IDS].shape for each in samples)]
        found = find_features(model, modality, placeholder, first, of_tokens)
        items = [item for each in samples for item in _items(model, each, found.read)]
        output = found.output
        width, fields = rows_of(output).shape[1], _layer_fields(output)
        outputs = [Port(f"{modality}_features", "float32", (_ROWS, width))]
        if count := len(tensors_in([output[name] for name in fields])):
            outputs.append(Port(LAYER_FEATURES, "float32", (_ROWS, count * width)))
        skips_blanks = not all(item[found.read[0]].any() for item in items)  # for a row without pictures
        inputs, unread = ports_of(items, is_batched=False), found.features.unread
        by_token = {name: first[name] for name in of_tokens if name not in (INPUT_IDS, ATTENTION_MASK, "labels")}
        spec = EncoderSpec(
            modality, "prompt", inputs, tuple(outputs), unread, tuple(by_token), placeholder, skips_blanks
        )
        template = type(output)(**{name: output[name] for name in (FEATURES, *fields)}) if fields else None
        split = cls(spec, found.features, items, {}, _position_axes(model, dict(first)), fields, template)
        types = {name: TokenTypes.of(split.decoder(model), name) for name in accepted(model.forward, by_token)}
        return replace(split, token_types=types)

    def encoder(self, model: transformers.PreTrainedModel) -> Encoder:
        return Encoder(PromptEncoder(model, self), self.spec, self.examples)

    def decoder(self, model: transformers.PreTrainedModel) -> DecoderPart:
        return _Decoder(model, self)

    def completed(self, decoder: DecoderPart, spec: DecoderSpec) -> DecoderSpec:
        """With what probing a causal language model does not find."""
        inputs = [Port(name, "int64", (BATCH, SEQUENCE), fill=each.fill) for name, each in self.token_types.items()]
        inputs += [replace(port, axes=(BATCH, SEQUENCE, port.axes[1]), fill=0) for port in self.spec.outputs[1:]]
        return replace(spec, encoder=self.spec, extra_inputs=tuple(inputs), position_axes=self.position_axes)
