"""The reference: the unpatched model in PyTorch."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TypeVar

import torch
import transformers

from exportkit import progress
from exportkit.compat.transformers import returned_cache
from exportkit.contract.spec import ROPE_SWITCH
from exportkit.contract.state import role_of
from exportkit.loading.live import eager_copy
from exportkit.runtime.runner import Feed, Memory, Output, Tensor
from exportkit.tasks.probe import Probe, call, decoder_layers

Result = TypeVar("Result")
_LAST_BITS = 2**-21  # the rounding of a sum of some hundred fp32 products


class EagerRunner:
    """Its activations are the outputs of the model's layers."""

    last_only = False

    def __init__(self, model: transformers.PreTrainedModel, probed: Probe, with_hidden: bool = False) -> None:
        self._pristine = self.model = model
        self._layers = list(decoder_layers(model))
        self.probed, self._with_hidden = probed, with_hidden

    def restart(self) -> None:
        """Dynamic RoPE remembers on the module the longest sequence that it has seen."""
        if ROPE_SWITCH in self.probed.spec.thresholds or self.probed.has_tables:
            self.model = eager_copy(self._pristine)

    def play(
        self, message: str, tasks: Sequence[Callable[[EagerRunner], Result]], passes: Sequence[int]
    ) -> list[Result]:
        """Run tasks that do not depend on each other. Each is expected to take about its number of forward `passes`."""
        with progress.long_step(message, sum(passes)):
            return [task(self) for task in tasks]

    def close(self) -> None:
        """Give the model's memory back now, even if reference cycles hold it."""
        watched = weakref.ref(self._pristine)
        del self._pristine, self.model
        for generation in (1, 2):
            if watched() is not None:
                gc.collect(generation)

    @contextmanager
    def rounding_differently(self, seed: int = 0) -> Iterator[None]:
        """Meanwhile, move the last bits of every module's output, as another order of summing would."""
        generator = torch.Generator().manual_seed(seed)

        def perturb(_: object, args: object, output: object) -> Tensor | None:
            if isinstance(output, Tensor) and output.is_floating_point():
                return output * (1 + _LAST_BITS * torch.randn(output.shape, generator=generator))
            return None

        with ExitStack() as hooks:
            for module in self.model.modules():
                if next(module.parameters(recurse=False), None) is not None:
                    hooks.enter_context(module.register_forward_hook(perturb))
            yield

    @contextmanager
    def remembering(self) -> Iterator[None]:
        """Meanwhile, a past that comes as flat tensors is kept whole, in sliding layers too."""
        before = self.probed
        self.probed = replace(before, cache=before.cache.remembering())
        try:
            yield
        finally:
            self.probed = before

    def without_cache(self, feed: Feed) -> Tensor:
        return self._forward(feed, None, use_cache=False)[0]["logits"]

    def run(self, feed: Feed, past: Memory | None) -> Output:
        cache = past and past.native
        if past is not None and past.native is None:
            state = {
                key: tensor.to(torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=_is_overwritten(key))
                for key, tensor in past.state.items()
            }
            cache = self.probed.cache.fill(state, feed.past, forget=True)
        output, activations = self._forward(feed, cache, use_cache=True)
        cache = returned_cache(output)
        held = self.probed.cache.read(cache)
        state = {key: each.clone() if _is_overwritten(key) else each for key, each in held.items()}
        if any(slot.order and slot.order[0] for slot in self.probed.spec.slots):
            cache = None  # its rows lie on another axis than a reordering takes them for, so it is filled anew
        return Output(output["logits"], Memory(state, cache), _last_hidden(output), activations)

    def _forward(
        self, feed: Feed, cache: transformers.Cache | None, use_cache: bool
    ) -> tuple[transformers.utils.ModelOutput, list[Tensor]]:
        activations: list[Tensor] = []

        def keep(_: object, args: object, output: Tensor | tuple[Tensor, ...]) -> None:
            activations.append(output[0] if isinstance(output, tuple | list) else output)
            progress.advance(1 / len(self._layers))

        mask = self.probed.model_mask(feed.mask, feed.tokens.shape[1])
        inputs = {"input_ids": feed.tokens, "attention_mask": mask, "position_ids": feed.positions}
        with self.probed.libraries(), torch.no_grad(), ExitStack() as hooks:
            for name in self._layers:
                hooks.enter_context(self.model.get_submodule(name).register_forward_hook(keep))
            output = call(self.model, cache, **inputs, use_cache=use_cache, output_hidden_states=self._with_hidden)
        return output, activations


def _is_overwritten(key: str) -> bool:
    """Whether the next step may change this state in place."""
    return not role_of(key).is_attention


def _last_hidden(output: transformers.utils.ModelOutput) -> Tensor | None:
    return output["hidden_states"][-1] if output.get("hidden_states") else None
