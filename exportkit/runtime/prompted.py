"""An exported model whose pictures or sounds take the places of tokens in its prompt."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.nn.functional import pad
from transformers.modeling_outputs import BaseModelOutputWithPooling, CausalLMOutputWithPast

from exportkit.compat.transformers import CACHE_NAME, wrap_positions_for_generation
from exportkit.contract.signature import ATTENTION_MASK, INPUT_IDS, INPUTS_EMBEDS, LAYER_FEATURES, POSITION_IDS
from exportkit.errors import InputError
from exportkit.runtime.cache import ExportedCache, line_up
from exportkit.runtime.inputs import as_mask, as_tensor, checked_feed, checked_tokens, refuse_others
from exportkit.runtime.loss import Loss
from exportkit.runtime.positions import later_positions, offsets_after
from exportkit.runtime.runner import Feed, Tensor
from exportkit.runtime.shell import Shell, using_blank_weights, with_signature_of
from exportkit.system.intercept import arguments_of

_ENCODED = "mm_encoder_outputs"
_SEQUENCE = "sequence_ids"  # all of generate()'s tokens so far, of which a step gets only the new ones
_IS_PROMPT = "is_first_iteration"
_NOUNS = {"image": "pictures", "audio": "sounds"}


class PromptedShell(Shell):
    def connect(self) -> None:
        base, spec = self.base_model, self.encoder_runner.spec
        for modality in ("image", "video", "audio"):
            if original := getattr(type(base), name := f"get_{modality}_features", None):
                encode = self._encoded if modality == spec.modality else _refusing(modality)
                vars(base)[name] = with_signature_of(original, lambda _, given, encode=encode: encode(given)).__get__(
                    base
                )
        self.get_input_embeddings().forward = lambda ids: self._lookup(ids)
        kind: Any = type(self)
        if self.manifest.spec.position_axes:
            wrap_positions_for_generation(kind, PromptedShell._positions_of_turn)
        own = kind.prepare_inputs_for_generation

        def prepare(model: PromptedShell, given: dict[str, Any]) -> dict[str, Any]:
            return own(model, **given) | {_SEQUENCE: given.get(INPUT_IDS), _IS_PROMPT: given.get(_IS_PROMPT)}

        kind.prepare_inputs_for_generation = with_signature_of(own, prepare)

    def resume(self, cache: ExportedCache, arguments: dict[str, Any]) -> None:
        ids, mask = arguments.get(INPUT_IDS, arguments.get("inputs")), arguments.get(ATTENTION_MASK)
        if ids is not None:
            line_up(cache, as_tensor(INPUT_IDS, ids, 2).shape[1], None if mask is None else as_mask(mask))

    def _places(self, ids: Tensor) -> Tensor:
        return ids.eq(self.encoder_runner.spec.placeholder or 0)

    def _lookup(self, ids: Tensor) -> Tensor:
        """A placeholder may lie past the table's end."""
        ids = torch.as_tensor(ids)
        if (placeholder := self.encoder_runner.spec.placeholder or 0) >= self.manifest.spec.token_count:
            ids = ids.masked_fill(ids == placeholder, 0)
        rows = self.runner.lookup(checked_tokens(self.manifest, ids.reshape(1, -1), None))
        return rows.reshape(*ids.shape, -1)

    def _encoded(self, arguments: dict[str, Any]) -> BaseModelOutputWithPooling:
        """Each item's rows, with all that they add to the layers after their embeddings."""
        given = self.encoder_runner.take(arguments)
        refuse_others({name: value for name, value in arguments.items() if name != "return_dict"})
        ports = self.encoder_runner.spec.outputs
        items = [torch.cat([each[port.name] for port in ports], dim=1) for each in self.encoder_runner.run_items(given)]
        return BaseModelOutputWithPooling(pooler_output=items)

    def _features(self, arguments: dict[str, Any], ids: Tensor, is_needed: bool) -> Tensor | None:
        """Takes the encoder's arguments out. generate() may pass them to later steps too."""
        spec, encoded = self.encoder_runner.spec, dict(arguments.pop(_ENCODED, None) or {})
        output, given = encoded.pop(spec.modality, None), self.encoder_runner.take(arguments)
        refuse_others(encoded)
        if output is None and is_needed and any(torch.as_tensor(each).is_floating_point() for each in given.values()):
            reads_prompt = any(port.name == INPUT_IDS for port in spec.inputs)
            output = self._encoded(given | ({INPUT_IDS: ids} if reads_prompt else {}))
        if output is None or not is_needed:
            return None
        rows = torch.cat([each.reshape(-1, each.shape[-1]) for each in output.pooler_output]).float()
        if rows.shape[1] != (width := sum(int(port.axes[-1]) for port in spec.outputs)):
            raise InputError(
                f"The features in {_ENCODED} have width {rows.shape[1]}, and this export's have {width}. Pass those "
                f"of its own get_{spec.modality}_features()."
            )
        return rows

    def _for_new_tokens(self, features: Tensor | None, places: Tensor, sequence: Tensor | None) -> Tensor:
        """A later turn may bring the pictures of the whole conversation, or only its own."""
        spec, have = self.encoder_runner.spec, 0 if features is None else len(features)
        if features is not None and have == int(places.sum()):
            return features
        if features is not None and sequence is not None and have == int((everywhere := self._places(sequence)).sum()):
            is_new = torch.arange(sequence.shape[1]) >= sequence.shape[1] - places.shape[1]
            return features[is_new.expand_as(everywhere)[everywhere]]
        noun = _NOUNS[spec.modality]
        raise InputError(
            f"The prompt has {int(places.sum())} placeholder tokens, and its {noun} fill {have}. Give the processor as "
            f"many {noun} as the prompt names, and pass on all that it returns, untruncated."
        )

    def _own_positions(self, arguments: dict[str, Any], ids: Tensor, cache: ExportedCache) -> Tensor:
        """Those that the model's forward would hand its language model."""
        if self.manifest.spec.position_axes and cache.get_seq_length():
            mask = None if arguments.get(ATTENTION_MASK) is None else as_mask(arguments[ATTENTION_MASK])
            return later_positions(cache, self._places(ids), mask, None)[..., -ids.shape[1] :]
        floats = [port.name for port in self.encoder_runner.spec.inputs if port.dtype == "float32"]
        for_mask = () if self.manifest.spec.position_axes else self.encoder_runner.spec.by_token
        unused = (*floats, *for_mask, _ENCODED, INPUTS_EMBEDS)
        others = {name: each for name, each in arguments.items() if name not in unused}
        with using_blank_weights():
            run = partial(self.original.forward, self, input_ids=ids, **others, **{CACHE_NAME: cache})
            given = arguments_of(self.get_decoder(), run)
        positions, past = (given or {}).get(POSITION_IDS), cache.get_seq_length()
        return torch.arange(past, past + ids.shape[1])[None] if positions is None else positions[..., -ids.shape[1] :]

    def _positions_of_turn(self, own: Callable[..., Tensor], ids: Tensor, arguments: dict[str, Any]) -> Tensor:
        cache, mask = arguments.get(CACHE_NAME), arguments.get(ATTENTION_MASK)
        if cache is None or not cache.get_seq_length():
            return own(ids, arguments)
        is_whole, afresh = mask is None or mask.shape == ids.shape, partial(own, ids, arguments | {CACHE_NAME: None})
        return later_positions(cache, self._places(ids), mask, afresh if is_whole else None)

    def _feed(self, embeddings: Tensor, past: int, mask: object, positions: object) -> Feed:
        axes, given = self.manifest.spec.position_axes, torch.as_tensor(positions)
        if not axes or given.ndim != 3:
            return checked_feed(self.manifest, embeddings, past, mask, given)
        if len(given) not in (1, axes, axes + 1):
            raise InputError(f"position_ids has {len(given)} axes for each token, and this model has {axes}.")
        feeds = [checked_feed(self.manifest, embeddings, past, mask, each) for each in given[-axes:]]
        by_axis = torch.stack([each.positions for each in feeds], dim=-1).expand(-1, -1, axes)
        return replace(feeds[0], positions=by_axis.amax(-1), by_token={POSITION_IDS: by_axis})

    def _by_token(self, arguments: dict[str, Any], ids: Tensor) -> dict[str, Tensor]:
        """Takes the processor's further inputs for each token out. The graph may read none of them."""
        given = {name: arguments.pop(name, None) for name in self.encoder_runner.spec.by_token}
        read = {port.name: given[port.name] for port in self.manifest.spec.token_types}
        tensors = {name: as_tensor(name, each, 2).long() for name, each in read.items() if each is not None}
        for name, tensor in tensors.items():
            if len(tensor) != len(ids) or tensor.shape[1] < ids.shape[1]:
                raise InputError(f"{name} has shape {list(tensor.shape)}, and input_ids has {list(ids.shape)}.")
        return {INPUT_IDS: ids} | {name: tensor[:, -ids.shape[1] :] for name, tensor in tensors.items()}

    def answer(self, arguments: dict[str, Any], cache: ExportedCache) -> CausalLMOutputWithPast:
        names = (INPUT_IDS, POSITION_IDS, "labels", "logits_to_keep", _SEQUENCE, _IS_PROMPT)
        ids, positions, labels, logits_to_keep, sequence, is_prompt = (arguments.pop(name, None) for name in names)
        if ids is None:
            raise InputError("Pass input_ids, which tell this model where its pictures or sounds go.")
        ids, past, width = as_tensor(INPUT_IDS, ids, 2), cache.get_seq_length(), self.manifest.spec.embedding_size
        embeddings, places = self._lookup(ids), self._places(ids)
        for_positions, mask = dict(arguments), arguments.pop(ATTENTION_MASK, None)
        # A placeholder that the model has generated is a token like any other.
        is_generated = sequence is not None and not is_prompt and past > 0 and ids.shape[1] == 1
        features = self._features(arguments, ids, is_needed=not past or (bool(places.any()) and not is_generated))
        by_token = self._by_token(arguments, ids.long())
        refuse_others(arguments)
        if features is not None or (places.any() and not is_generated):
            features = self._for_new_tokens(features, places, sequence)
            embeddings[places] = features[:, :width]
            if features.shape[1] > width:
                by_token[LAYER_FEATURES] = features.new_zeros(*ids.shape, features.shape[1] - width)
                by_token[LAYER_FEATURES][places] = features[:, width:]
        if positions is None:
            positions = self._own_positions(for_positions, ids, cache)
        feed = self._feed(embeddings, past, mask, positions)
        feed = replace(feed, by_token={**feed.by_token, **by_token})
        loss = None if labels is None else Loss.of(labels, ids.shape, self.manifest.spec.vocab_size)
        if loss:  # some of these models leave out the labels of padding, and others don't
            loss.warn_of_differences(
                feed.kept & pad(feed.kept[:, 1:], (0, 1), value=True), self.config.get_text_config(), has_own=False
            )
        offsets = offsets_after(feed, cache.position_offsets) if self.manifest.spec.position_axes else None
        logits = self.logits(feed, cache, logits_to_keep, labels is not None)
        cache.position_offsets = offsets
        return CausalLMOutputWithPast(loss=loss and loss(logits), logits=logits)


def _refusing(modality: str) -> Any:
    def refuse(arguments: Mapping[str, object]) -> None:
        raise InputError(f"This export has no encoder for {modality}. Leave {next(iter(arguments))} out.")

    return refuse
