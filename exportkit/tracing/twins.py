"""Trace each distinct layer once. A layer that provably does what an earlier one did is its twin.

A twin's nodes are its template's, translated again with its own input, weights and state. That is right if two things
hold. The layers' recordings are equal, which `recording` shows to mean that they make the same calls at every size
within the guards. And each layer is self-contained: it runs once, nothing else uses its inner values or its part of the
cache, and it writes to nothing outside itself. A layer that fails either test is traced like any other.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from exportkit.cache.walk import leaves, state_of, without_cross_state
from exportkit.compat.torch import Args, Kwargs
from exportkit.compat.transformers import COUNTERS, returned_cache
from exportkit.loading.tables import forgetting, own_modules
from exportkit.patching.engine import patched
from exportkit.tasks.probe import Probe, call, decoder_layers
from exportkit.tasks.standin import SharedZeros
from exportkit.tracing import markers
from exportkit.tracing.recording import Recorder, Recording, first_tensor
from exportkit.tracing.watched import Watched

_AS_IT_GOES = nullcontext()
_Extras = list[Callable[[], Args]]  # gives what a layer returns beside its result, once its template has run


@dataclass(frozen=True)
class Twin:
    template: str  # the module whose trace it reuses
    cache_layers: dict[int, int]  # its own, by the template's


def _recorded(
    model: torch.nn.Module,
    probed: Probe,
    inputs: tuple[torch.Tensor, ...],
    answering: AbstractContextManager[object],
    has_cache: bool = True,
) -> tuple[Recorder, transformers.utils.ModelOutput]:
    recorder = Recorder(decoder_layers(model))
    ids, mask, positions, *states = inputs
    state = {slot.key: tensor.clone() for slot, tensor in zip(probed.spec.slots, states, strict=False)}
    extras = {port.name: each for port, each in zip(probed.spec.extra_inputs, states[len(state) :], strict=True)}

    def step() -> transformers.utils.ModelOutput:
        cache = probed.cache.fill(state, mask.shape[1] - ids.shape[1])
        held = state_of(cache)
        recorder.states = {id(held[slot.key]): (slot.layer, slot.name) for slot in probed.spec.slots}
        recorder.counters = {id(leaf) for path, leaf in leaves(cache) if path[-1] in COUNTERS}
        seen = probed.model_mask(mask, ids.shape[1])
        given = without_cross_state(cache) if has_cache else None
        with answering:
            return call(model, given, input_ids=ids, attention_mask=seen, position_ids=positions, **extras)

    try:
        with patched(), forgetting(own_modules(model)), torch.no_grad(), SharedZeros():
            return recorder, recorder.run(step)
    finally:
        for module in model.modules():  # a size that the code has kept
            vars(module).update({name: each.value for name, each in vars(module).items() if isinstance(each, Watched)})


def find_twins(
    model: torch.nn.Module,
    probed: Probe,
    inputs: tuple[torch.Tensor, ...],
    answering: AbstractContextManager[object] = _AS_IT_GOES,
) -> dict[str, Twin]:
    """By module name. On these flat inputs, twins left equal recordings, each with its own weights and state.

    `answering` makes own code take the sides that the trace will take, where it branches on a value.
    """
    recorder, output = _recorded(model, probed, inputs, answering)
    present = state_of(returned_cache(output))

    calls = Counter(recording.name for recording in recorder.recordings)
    readers = Counter(layer for recording in recorder.recordings for layer in recording.cache_layers)
    templates: list[Recording] = []
    twins = {}
    for recording in recorder.recordings:
        own = [slot for slot in probed.spec.slots if slot.layer in recording.cache_layers]
        written = [recording.labels.get(id(present[slot.key])) for slot in own]
        all_written = sum(id(tensor) in recording.labels for tensor in present.values())
        private = all(readers[layer] == 1 for layer in recording.cache_layers) and len(recording.cache_layers) <= 1
        if not (recording.self_contained and private and calls[recording.name] == 1) or None in written:
            continue
        recording.events.append((written, all_written))
        template = next((other for other in templates if other.events == recording.events), None)
        if template is None and all_written == len(own):
            templates.append(recording)
        elif template is not None:
            layers = dict(zip(template.cache_layers, recording.cache_layers, strict=True))
            twins[recording.name] = Twin(template.name, layers)
    return twins


def alike_without_cache(
    twins: dict[str, Twin],
    model: torch.nn.Module,
    probed: Probe,
    inputs: tuple[torch.Tensor, ...],
    answering: AbstractContextManager[object],
) -> dict[str, Twin]:
    """Those of the twins that also do what their templates do when the model is given no cache."""
    recorder, _ = _recorded(model, probed, inputs, answering, has_cache=False)
    events = {recording.name: recording.events for recording in recorder.recordings}
    return {name: twin for name, twin in twins.items() if events.get(name) == events.get(twin.template)}


class _StandIn(torch.nn.Module):
    """Takes a twin's place in the trace, and hides its weights from it."""

    def __init__(self, layer: torch.nn.Module, name: str, extras: _Extras) -> None:
        super().__init__()
        self._facts = (layer, name, extras)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            return super().__getattr__(name)
        return getattr(self._facts[0], name)

    def forward(self, *args: object, **kwargs: object) -> object:
        _, name, extras = self._facts
        hidden = markers.mark(first_tensor(args, kwargs), markers.LAYER_TWIN, name)
        return (hidden, *extras[0]()) if extras else hidden


def _mark_template(name: str, layer: torch.nn.Module, hooks: ExitStack) -> _Extras:
    """Mark where a layer's trace starts and ends. The list receives what the layer returns beside its result."""
    extras: _Extras = []

    def start(_: object, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        hidden = markers.mark(first_tensor(args, kwargs), markers.LAYER_START, name)
        return ((hidden, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": hidden})

    def end(_: object, args: Args, output: torch.Tensor | Args) -> object:
        if not isinstance(output, tuple):
            return markers.mark(output, markers.LAYER_END, name)
        extras[:] = [lambda: output[1:]]
        return markers.mark(output[0], markers.LAYER_END, name), *output[1:]

    hooks.enter_context(layer.register_forward_pre_hook(start, prepend=True, with_kwargs=True))
    hooks.enter_context(layer.register_forward_hook(end))
    return extras


@contextmanager
def standing_in(model: torch.nn.Module, twins: dict[str, Twin]) -> Iterator[None]:
    """Replace each twin by a marker, and mark the layers whose traces they reuse."""
    with ExitStack() as undo:
        templates = sorted({twin.template for twin in twins.values()})
        extras = {name: _mark_template(name, model.get_submodule(name), undo) for name in templates}
        for name, twin in twins.items():
            layer = model.get_submodule(name)
            undo.callback(model.set_submodule, name, layer)
            model.set_submodule(name, _StandIn(layer, name, extras[twin.template]))
        yield
