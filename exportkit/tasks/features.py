"""Find the rows that a model puts in the places of a prompt's placeholder tokens, and establish that it does no more.

They are what its `get_image_features` or `get_audio_features` returns. A model that has no such method, or works on
its result, is run as far as `inputs_embeds.masked_scatter(places, rows)`. To tell which holds, the rows are replaced
by marks, no two of them alike. The language model must then get the marks in the placeholders' places, in order, and
the tokens' own embeddings elsewhere.
"""

from __future__ import annotations

import copy
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeAlias
from unittest import mock

import torch
import transformers
from torch.overrides import TorchFunctionMode
from transformers.modeling_outputs import BaseModelOutputWithPooling

from exportkit.compat.torch import Args, Function, Kwargs, tree_leaves, tree_map_only
from exportkit.compat.tracer import keeping_module_stack
from exportkit.contract.signature import INPUT_IDS, INPUTS_EMBEDS
from exportkit.contract.spec import Modality
from exportkit.errors import ExportError, brief
from exportkit.system.intercept import arguments_of
from exportkit.tasks.part import Tensor, Tensors, accepted
from exportkit.tasks.standin import StandInWeights

FEATURES = "pooler_output"
TEXT_ALONE = "Its text decoder alone may export, with --task text-generation."

Model: TypeAlias = transformers.PreTrainedModel


def tensors_in(value: object) -> list[Tensor]:
    return [each for each in tree_leaves(value) if isinstance(each, Tensor)]


def as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def rows_of(output: Any) -> Tensor:
    return torch.cat([*map(as_rows, tensors_in(output[FEATURES]))])


class _Scattering(TorchFunctionMode):
    """Passes the rows of each `masked_scatter` into a batch of embeddings through `change`."""

    def __init__(self, change: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._change = change

    def __torch_function__(self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        if func in (Tensor.masked_scatter, Tensor.masked_scatter_) and len(args) == 3 and args[0].ndim == 3:
            args = (*args[:2], self._change(args[2]))
        return func(*args, **kwargs or {})


class _Reading(TorchFunctionMode):
    """Notes which of these tensors anything is asked of."""

    def __init__(self, inputs: Tensors) -> None:
        super().__init__()
        self._names = {id(tensor): name for name, tensor in inputs.items()}
        self.read: set[str] = set()

    def __torch_function__(self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        self.read.update(self._names[id(each)] for each in tensors_in((args, kwargs)) if id(each) in self._names)
        return func(*args, **kwargs or {})


class _Scattered(BaseException):
    """Passes through a model's own `except Exception`."""


def _stop(rows: Tensor) -> Tensor:
    raise _Scattered(rows)


@dataclass(frozen=True)
class Features:
    """How to get the rows from the model."""

    modality: Modality
    placeholder: int
    has_method: bool
    unread: tuple[str, ...] = ()  # inputs of which the model asks at most whether they are there

    def owners(self, model: Model) -> tuple[str, list[Model]]:
        name = f"get_{self.modality}_features"
        return name, [each for each in dict.fromkeys((model.base_model, model)) if hasattr(each, name)]

    def __call__(self, model: Model, inputs: Tensors) -> Any:
        inputs = {**dict.fromkeys(self.unread, torch.empty(0)), **inputs}
        if self.has_method:
            name, owners = self.owners(model)
            method = getattr(owners[0], name)
            return method(**accepted(method, inputs), return_dict=True)
        # The prompt is a stand-in, so the model must not count its placeholders.
        ids = torch.full((1, 2), self.placeholder)
        with keeping_module_stack(), mock.patch.dict(os.environ, TRANSFORMERS_DISABLE_TORCH_CHECK="1"):
            try:
                with _Scattering(_stop):
                    arguments_of(model.get_decoder(), lambda: model(input_ids=ids, **accepted(model.forward, inputs)))
            except _Scattered as scattered:
                return BaseModelOutputWithPooling(pooler_output=scattered.args[0])
        return BaseModelOutputWithPooling()

    def offered(self, model: Model, sample: Tensors, of_tokens: list[str]) -> dict[str, Tensor]:
        """A method may ask for the prompt's ids, to tell which windows are of one sound."""
        name, owners = self.owners(model)
        takes_ids = self.has_method and INPUT_IDS in inspect.signature(getattr(owners[0], name)).parameters
        left_out = set(of_tokens) - ({INPUT_IDS} if takes_ids else set())
        return {name: each for name, each in sample.items() if name not in left_out}

    @contextmanager
    def _giving(self, model: Model, output: Any) -> Iterator[None]:
        name, owners = self.owners(model)
        with ExitStack() as stack:
            for owner in owners if self.has_method else ():
                stack.enter_context(mock.patch.dict(vars(owner), {name: lambda *_, **__: copy.copy(output)}))
            if not self.has_method:
                stack.enter_context(_Scattering(lambda _: output[FEATURES]))
            yield

    def fault(self, model: Model, sample: Tensors, output: Any) -> str | None:
        """Why the model does not just put these rows into the prompt."""
        ids, decoder, marked = sample[INPUT_IDS], model.get_decoder(), copy.copy(output)
        random, places = torch.Generator().manual_seed(0), ids == self.placeholder
        marked[FEATURES] = tree_map_only(Tensor, lambda x: torch.rand(x.shape, generator=random), output[FEATURES])
        marks = rows_of(marked)
        if len(marks) != places.sum():
            return f"its encoder gives {len(marks)} rows for {int(places.sum())} placeholder tokens"
        with StandInWeights(), self._giving(model, marked):
            given = (arguments_of(decoder, lambda: model(**sample)) or {}).get(INPUTS_EMBEDS)
            own = decoder.get_input_embeddings()(ids.masked_fill(places, 0))
        if given is None or given.shape != own.shape:
            return "its language model does not get one embedding for each token of the prompt"
        if marks.shape != given[places].shape or not torch.allclose(given[places].float(), marks):
            return "its language model does not get the encoder's rows, as they are, in the placeholders' places"
        if not torch.allclose(given[~places], own[~places]):
            return "it changes the embeddings of the text before its language model gets them"
        return None


@dataclass(frozen=True)
class Found:
    features: Features
    output: Any  # for the sample
    read: tuple[str, ...]  # the inputs that the encoder reads


def _is_random(model: Model, features: Features, inputs: Tensors) -> bool:
    """Some encoders draw numbers that only training uses."""
    with StandInWeights():
        first, second = (rows_of(features(model, inputs)) for _ in range(2))
    return not torch.allclose(first, second, equal_nan=True)


def _tried(model: Model, features: Features, sample: Tensors, of_tokens: list[str]) -> Found | str:
    """Or else the reason."""
    inputs, before = features.offered(model, sample, of_tokens), torch.get_rng_state()
    with _Reading(inputs) as reading:
        output = features(model, inputs)
    if not tensors_in(getattr(output, FEATURES, None)):
        return f"it puts no rows of an encoder in the places of its {features.modality} tokens"
    if not before.equal(torch.get_rng_state()) and _is_random(model, features, inputs):
        return "its encoder draws random numbers, so no two runs of it agree"
    read = tuple(name for name in inputs if name in reading.read)
    unread = tuple(name for name in inputs if name not in (*read, INPUT_IDS))
    return features.fault(model, sample, output) or Found(replace(features, unread=unread), output, read)


def find_features(model: Model, modality: Modality, placeholder: int, sample: Tensors, of_tokens: list[str]) -> Found:
    """`of_tokens` are the inputs that have a value for each token."""
    reasons = []
    for features in (Features(modality, placeholder, True), Features(modality, placeholder, False)):
        if features.has_method and not features.owners(model)[1]:
            continue
        try:
            found = _tried(model, features, sample, of_tokens)
        except MemoryError:
            raise
        except Exception as error:
            found = f"it fails on a sample of its processor's ({brief(error)})"
        if isinstance(found, Found):
            return found
        reasons.append(found)
    name = type(model).__name__
    raise ExportError(f"{name} can't be split into an encoder and a decoder: {reasons[0]}. {TEXT_ALONE}")
