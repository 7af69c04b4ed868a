"""Inputs for one forward pass of a model, as calibration runs it and as the quality of an export is measured."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from exportkit.contract.signature import ATTENTION_MASK, INPUT_IDS, LAST_HIDDEN_STATE, LOGITS, POSITION_IDS
from exportkit.errors import InputError
from exportkit.system.items import split_items
from exportkit.tasks.probe import call

Tensor = torch.Tensor
Outputs = Mapping[str, Any]


def sampled(logits: Tensor, generator: torch.Generator) -> Tensor:
    """One choice for each row. `torch.multinomial` would draw a number for each logit."""
    cumulative = logits.detach().softmax(-1).cumsum_(-1)
    drawn = torch.rand(len(logits), 1, generator=generator) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, drawn)[:, 0].clamp(max=logits.shape[1] - 1)


@dataclass(frozen=True)
class Batch:
    """For a decoder alone."""

    inputs: Mapping[str, Any]

    @staticmethod
    def of(ids: Tensor) -> Batch:
        ones = torch.ones_like(ids)
        return Batch({INPUT_IDS: ids, ATTENTION_MASK: ones, POSITION_IDS: ones.cumsum(1) - 1})

    def run(self, model: Any, use_cache: bool) -> Outputs:
        return call(model, None, **self.inputs, use_cache=use_cache)

    def split(self, rows: int) -> list[Batch]:
        """In order, with at most so many rows each."""
        parts = zip(*(each.split(rows) for each in self.inputs.values()), strict=True)
        return [replace(self, inputs=dict(zip(self.inputs, part, strict=True))) for part in parts]

    def predictions(self, outputs: Outputs) -> Tensor:
        """The logits that count, as [predictions, choices]."""
        return outputs[LOGITS].flatten(0, -2)

    def loss(self, outputs: Outputs, generator: torch.Generator) -> Tensor:
        """Labels drawn from the model itself make the squared gradient an estimate of the KL's curvature."""
        logits = self.predictions(outputs)
        return torch.nn.functional.cross_entropy(logits, sampled(logits, generator), reduction="sum")


@dataclass(frozen=True)
class WholeBatch(Batch):
    """For a model with an encoder. Each row has one picture, sound or source text."""

    counted: Tensor  # [rows, the decoder's tokens]: neither padding nor a placeholder

    def run(self, model: Any, use_cache: bool) -> Outputs:
        """`model` is the decoder's part. Gradients start at the pixels or the sound, as no weight asks for any."""
        inputs = {
            name: each.clone().requires_grad_(torch.is_grad_enabled()) if _is_float(each) else each
            for name, each in self.inputs.items()
        }
        return model.whole(**inputs, use_cache=use_cache, return_dict=True)

    def split(self, rows: int) -> list[Batch]:
        """A row at a time, since one picture may be thousands of tokens. Some processors' batches don't come apart."""
        try:
            items = split_items(self.inputs) if all(map(torch.is_tensor, self.inputs.values())) else []
        except InputError:
            items = []
        return list(map(WholeBatch, items, self.counted.split(1))) if len(items) == len(self.counted) else [self]

    def predictions(self, outputs: Outputs) -> Tensor:
        return outputs[LOGITS][:, -self.counted.shape[1] :][self.counted]


@dataclass(frozen=True)
class HeadBatch(Batch):
    """For a classifier or an embedder. Any token may be a text's last, so the states of all of them count."""

    def run(self, model: Any, use_cache: bool) -> Outputs:
        """`model` is a `HeadPart`."""
        states: list[Tensor] = []
        with model.whole.base_model.register_forward_hook(lambda _, args, output: states.append(output[0])):
            outputs = model.encode(self.inputs)
        return {**outputs, LAST_HIDDEN_STATE: states[0]} if states else outputs

    def loss(self, outputs: Outputs, generator: torch.Generator) -> Tensor:
        """A random direction makes the squared gradient an estimate of how far the states turn."""
        states = torch.nn.functional.normalize(outputs.get(LAST_HIDDEN_STATE, outputs.get(LOGITS)), dim=-1)
        return (states * torch.randn(states.shape, generator=generator)).sum()


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
