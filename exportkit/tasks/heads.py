"""A classifier or an embedder: one graph from token ids to the model's answer, without a state."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace

import torch
import transformers

from exportkit.cache.walk import CacheTemplate
from exportkit.contract.axes import BATCH, SEQUENCE
from exportkit.contract.port import Port
from exportkit.contract.signature import (
    ATTENTION_MASK,
    INPUT_IDS,
    LAST_HIDDEN_STATE,
    LOGITS,
    PROMPT_LENGTH,
    SENTENCE_EMBEDDING,
)
from exportkit.contract.spec import DecoderSpec, EncoderSpec
from exportkit.errors import ExportError, InputError
from exportkit.loading.live import eager_copy
from exportkit.loading.pooling import SentenceHead
from exportkit.loading.source import Source
from exportkit.loading.task import CLASSIFICATION, class_name
from exportkit.loading.weights import Skeleton
from exportkit.patching.engine import unpatched
from exportkit.tasks.part import Encoder, EncoderPart, Tensor, Tensors
from exportkit.tasks.probe import Probe, call, probing, stateless_spec

_TRACED_LENGTHS = (5, 9)
_INPUTS = (
    Port(INPUT_IDS, "int64", (BATCH, SEQUENCE)),
    Port(ATTENTION_MASK, "int64", (BATCH, SEQUENCE), fill=1),
    Port(PROMPT_LENGTH, "int64", (BATCH,), fill=0),
)


class HeadPart(EncoderPart):
    """`whole` is the classifier, or the base model. A sentence-transformers model's other modules come after it."""

    sentence_head: SentenceHead | None

    def __init__(self, whole: transformers.PreTrainedModel, classifies: bool, sentence: SentenceHead | None) -> None:
        skips_prompt = sentence is not None and not sentence.include_prompt
        super().__init__(whole, (INPUT_IDS, ATTENTION_MASK, *([PROMPT_LENGTH] if skips_prompt else [])))
        self.classifies = classifies
        self.register_module("sentence_head", copy.deepcopy(sentence))

    def answer(self, inputs: Tensors, **settings: object) -> dict[str, Tensor]:
        """As the model's users call it: it counts the positions itself."""
        tokens = {name: inputs[name] for name in (INPUT_IDS, ATTENTION_MASK) if name in inputs}
        output = self.whole(**tokens, **settings, return_dict=True)
        if self.classifies:
            return {LOGITS: output[LOGITS]}
        states = output[LAST_HIDDEN_STATE]
        if self.sentence_head is None:
            return {LAST_HIDDEN_STATE: states}
        mask = inputs[ATTENTION_MASK] if ATTENTION_MASK in inputs else torch.ones_like(inputs[INPUT_IDS])
        embedding = self.sentence_head(states, mask, inputs.get(PROMPT_LENGTH))
        return {LAST_HIDDEN_STATE: states, SENTENCE_EMBEDDING: embedding}

    def encode(self, inputs: Tensors) -> dict[str, Tensor]:
        return self.answer(inputs, use_cache=False)


def as_inputs(spec: EncoderSpec, ids: Tensor) -> dict[str, Tensor]:
    """All that the graph takes, for rows without padding."""
    inputs = {INPUT_IDS: ids, ATTENTION_MASK: torch.ones_like(ids)}
    if any(port.name == PROMPT_LENGTH for port in spec.inputs):
        inputs[PROMPT_LENGTH] = torch.zeros(len(ids), dtype=torch.long)
    return inputs


def batches(spec: EncoderSpec, ids: Tensor) -> list[dict[str, Tensor]]:
    """The calls that run these rows, such as those of `texts.calibration`."""
    return [as_inputs(spec, each) for each in (ids.split(1) if spec.takes_one_row else [ids])]


def _padding(part: HeadPart) -> int | None:
    return getattr(part.whole.config.get_text_config(), "pad_token_id", None) if part.classifies else None


def _examples(spec: EncoderSpec) -> Sequence[Tensors]:
    return [as_inputs(spec, torch.ones(2, length, dtype=torch.long)) for length in _TRACED_LENGTHS]


def _described(part: HeadPart) -> DecoderSpec:
    """Runs a copy, since dynamic RoPE remembers the longest sequence that it has seen."""
    part = eager_copy(part)
    inputs = tuple(port for port in _INPUTS if port.name in part.names)
    spec = EncoderSpec("text", None, inputs, (), pad_token_id=_padding(part))
    example = as_inputs(spec, torch.ones(1, _TRACED_LENGTHS[0], dtype=torch.long))
    output_class = type(call(part.whole, None, input_ids=example[INPUT_IDS], use_cache=False)).__name__
    outputs = []
    for name, tensor in part.encode(example).items():
        axes = (BATCH, SEQUENCE) if name == LAST_HIDDEN_STATE else (BATCH,)
        if tensor.shape[:-1] != example[INPUT_IDS].shape[: len(axes)]:
            raise ExportError(
                f"{type(part.whole).__name__} gives {name} of shape {list(tensor.shape)} for token ids of shape "
                f"{list(example[INPUT_IDS].shape)}, and this task has {len(axes) + 1} axes there. Drop --task."
            )
        outputs.append(Port(name, "float32", (*axes, tensor.shape[-1])))
    return replace(stateless_spec(part.whole), encoder=replace(spec, outputs=tuple(outputs), output_class=output_class))


def _base_of(model: transformers.PreTrainedModel) -> transformers.PreTrainedModel:
    """Some models hold theirs under another name than they state."""
    if model.base_model is not model or not model.can_generate():
        return model.base_model
    inner = [each for each in model.children() if isinstance(each, transformers.PreTrainedModel)]
    if len(inner) != 1:
        raise InputError(f"{type(model).__name__} does not say which part is its base model. Pass that part itself.")
    return inner[0]


class HeadSource(Source):
    """Gives each model that the source gives as a `HeadPart`."""

    def __init__(self, source: Source) -> None:
        vars(self).update(vars(source))
        self._source = source
        self.config = copy.deepcopy(source.config)
        self.config.architectures = [class_name(self.task, self.config) or source.model_class.__name__]
        self._classifies = self.task == CLASSIFICATION
        if self._classifies and getattr(self.config.get_text_config(), "pad_token_id", None) is None:
            self.notes.append(
                "The config has no pad_token_id, so the graph takes one row at a time, as the model does. For "
                "batches, set it in the model's config.json, or in a copy of that beside its adapter, and export again."
            )

    def _part(self, model: transformers.PreTrainedModel) -> HeadPart:
        return HeadPart(
            model if self._classifies else _base_of(model),
            self._classifies,
            self.sentence.head if self.sentence else None,
        )

    def eager(self) -> transformers.PreTrainedModel:
        return self._part(self._source.eager())

    def merged(self) -> transformers.PreTrainedModel:
        return self._part(self._source.merged())

    def lazy(self, *, merged: bool = False) -> transformers.PreTrainedModel:
        return self._part(self._source.lazy(merged=merged))

    def skeleton(self) -> Skeleton:
        fresh = self._source.skeleton()
        return Skeleton(self._part(fresh.model), fresh.placeholders)

    def probe(self, part: HeadPart) -> Probe:
        with probing(part.whole), unpatched(), torch.no_grad():
            return Probe(_described(part), CacheTemplate(transformers.DynamicCache(), {}))

    def encoder(self, part: HeadPart, spec: DecoderSpec) -> Encoder:
        """`spec` is the probe's."""
        assert spec.encoder is not None
        return Encoder(part, spec.encoder, _examples(spec.encoder))
