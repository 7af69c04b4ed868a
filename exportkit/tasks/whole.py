"""A model with an encoder before its decoder. Its structure says where it parts, and its type says nothing."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
import transformers

from exportkit.contract.spec import Modality
from exportkit.errors import ExportError, ExportkitError, InputError, brief
from exportkit.loading.processor import Processor
from exportkit.loading.source import Source
from exportkit.loading.weights import Skeleton
from exportkit.patching.engine import unpatched
from exportkit.tasks.encoder_decoder import EncoderDecoder
from exportkit.tasks.part import DecoderPart, Encoder
from exportkit.tasks.probe import Probe, describe, trying
from exportkit.tasks.prompted import Prompted
from exportkit.tasks.samples import Inputs, Row, sample

# The axes that differ among these are the graph's dynamic ones. The first is run once, so it is the cheapest.
_SIZES = (
    (Row(5, ((56, 224),), 1.3),),
    (Row(9, ((336, 196),), 2.9), Row(4, ((130, 420),), 0.9)),
    (Row(14, ((600, 450),), 4.1), Row(7, ((90, 70),), 7.7), Row(3, ((280, 900),), 2.2)),
)
# Where the processor takes them: several pictures in a row, a row with none, a small one alone, a long sound.
_FURTHER_SIZES = {
    "image": (
        (Row(6, ((200, 200), (64, 500), (700, 120))),),
        (Row(4, ((224, 56), (60, 60))), Row(8)),
        (Row(6, ((100, 40),)),),
    ),
    "audio": ((Row(6, seconds=33.1), Row(3, seconds=0.8)),),
}


class WholeSource(Source):
    """Gives the decoder's part of each model that the source gives. The part's `whole` is that model."""

    def __init__(self, source: Source) -> None:
        vars(self).update(vars(source))
        self._source = source

    @property
    def modality(self) -> Modality:
        if self.task == "image-text-to-text":
            return "image"
        return "text" if self.task == "text2text-generation" and self.config.is_encoder_decoder else "audio"

    @property
    def has_prompt(self) -> bool:
        """Whether the pictures or sounds come with a text."""
        forward: Any = getattr(self.model_class, "forward", None)
        return "input_ids" in inspect.signature(forward).parameters

    def sample(self, rows: Sequence[Row], seed: int = 0, processor: Processor | None = None) -> Inputs:
        """By the model's own processor, unless another is given."""
        processor = processor or (self.tokenizer.loaded if self.modality == "text" else self.processor.loaded)
        if processor is None and self.modality == "text":
            return _random_ids(rows, self.config.get_text_config(encoder=True).vocab_size, seed)
        if processor is None:
            raise InputError(f"{self.name} comes with no processor, which makes its inputs. Pass it as --processor.")
        try:
            made = sample(processor, self.modality, rows, self.has_prompt, seed)
        except ExportkitError:
            raise
        except Exception as error:
            raise ExportError(f"The processor of {self.name} fails on a sample input: {brief(error)}.") from error
        return {name: each for name, each in made.items() if each is not None}

    @cached_property
    def _split(self) -> EncoderDecoder | Prompted:
        made = list(map(self.sample, _SIZES))
        for rows in () if self.config.is_encoder_decoder else _FURTHER_SIZES[self.modality]:
            with suppress(ExportError):
                made.append(self.sample(rows))
        samples = [{name: each for name, each in one.items() if isinstance(each, torch.Tensor)} for one in made]
        model = self._source.skeleton().model
        kind = EncoderDecoder if self.config.is_encoder_decoder else Prompted
        try:
            with unpatched(), torch.no_grad():
                return kind.of(model, self.modality, samples)
        except ExportkitError:
            raise
        except Exception as error:
            raise ExportError(
                f"{type(model).__name__} can't be split into an encoder and a decoder: {brief(error)}."
            ) from error

    def eager(self) -> transformers.PreTrainedModel:
        return self._split.decoder(self._source.eager())

    def merged(self) -> transformers.PreTrainedModel:
        return self._split.decoder(self._source.merged())

    def lazy(self, *, merged: bool = False) -> transformers.PreTrainedModel:
        return self._split.decoder(self._source.lazy(merged=merged))

    def skeleton(self) -> Skeleton:
        fresh = self._source.skeleton()
        return Skeleton(self._split.decoder(fresh.model), fresh.placeholders)

    def encoder(self, decoder: DecoderPart) -> Encoder:
        """Of the same model as this decoder."""
        return self._split.encoder(decoder.whole)

    def probe(self, decoder: DecoderPart) -> Probe:
        """The whole's check shows that the inputs which a graph is always given change no answer."""
        probed = describe(decoder)
        with trying(decoder, probed):
            return replace(probed, spec=self._split.completed(decoder, probed.spec))


def _random_ids(rows: Sequence[Row], count: int, seed: int) -> Inputs:
    """For a text model that has no tokenizer."""
    lengths = torch.tensor([row.words for row in rows])
    mask = (torch.arange(int(lengths.max())) < lengths[:, None]).long()
    ids = torch.randint(count, mask.shape, generator=torch.Generator().manual_seed(seed))
    return {"input_ids": ids, "attention_mask": mask}
