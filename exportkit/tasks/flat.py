"""A decoder with only tensors in and out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Self

import torch
import transformers

from exportkit.cache.walk import State, without_cross_state
from exportkit.compat.torch import add_hook_after, add_hook_before, uncompiled
from exportkit.compat.tracer import assume
from exportkit.compat.transformers import returned_cache
from exportkit.contract.axes import BATCH, ENCODED, PAST, PAST_ENCODED, SEQUENCE, TOTAL
from exportkit.contract.options import GraphOptions, Logits
from exportkit.contract.port import Port
from exportkit.contract.signature import (
    ATTENTION_MASK,
    INPUT_IDS,
    INPUTS_EMBEDS,
    LAST_HIDDEN_STATE,
    LOGITS,
    POSITION_IDS,
    Signature,
    decoder_signature,
)
from exportkit.contract.state import Fixed
from exportkit.errors import InputError
from exportkit.loading import merging
from exportkit.loading.hooks import hooked_modules
from exportkit.loading.tables import forgetting, own_modules
from exportkit.patching.engine import patched_for_tracing
from exportkit.patching.torchscript import Respelling
from exportkit.tasks.mode import evaluating
from exportkit.tasks.probe import Probe, call, describe
from exportkit.tasks.torchscript import require_same_trace

Tensor = torch.Tensor


def last_unmasked(values: Tensor, attention_mask: Tensor) -> Tensor:
    """[B, S, N] to [B, 1, N]: each row's last token that the mask keeps."""
    length = values.shape[1]
    kept = attention_mask.narrow(1, attention_mask.shape[1] - length, length) != 0
    last = (kept * torch.arange(length, device=values.device)).amax(dim=1)
    return values.gather(1, last[:, None, None].expand(-1, 1, values.shape[2]))


def named_axes(port: Port) -> dict[int, str]:
    """The axes that vary."""
    return {axis: size for axis, size in enumerate(port.axes) if isinstance(size, str)}


def dynamic_axes(port: Port) -> dict[int, object]:
    """As torch.export takes them."""
    return dict.fromkeys(named_axes(port), torch.export.Dim.DYNAMIC)


def as_arguments(signature: Signature, by_input: Sequence[object]) -> tuple[object, ...]:
    """One thing for each input, grouped as `forward` takes them: the states and all after them are one argument."""
    others = next(index for index, port in enumerate(signature.inputs) if port.slot)
    return (*by_input[:others], tuple(by_input[others:]))


def tie_named_axes(inputs: Mapping[Port, Tensor]) -> None:
    """Tell the tracer that axes of one name have one size."""
    first: dict[str, int] = {}
    for port, tensor in inputs.items():
        for axis, name in named_axes(port).items():
            assume(tensor.shape[axis] == first.setdefault(name, tensor.shape[axis]))


def _inside_wrappers(given: torch.nn.Module) -> transformers.PreTrainedModel:
    """peft's and torch.compile's wrappers hide which arguments a model takes, such as its positions."""
    outer = uncompiled(given)
    model = merging.unwrapped(outer)
    wrappers = {given, *(merging.wrappers_of(outer) if merging.is_adapted(outer) else ())} - {model}
    if wrappers and not wrappers.isdisjoint(hooked_modules(given).values()):
        raise InputError("FlatDecoder leaves out a wrapper's hooks. Register them on the transformers model inside it.")
    if merging.is_adapted(outer):
        merging.refuse_acting_wrapper(outer)
    return model


class FlatDecoder(torch.nn.Module):
    """forward(input_ids, attention_mask, position_ids, *states) returns (logits, *states).

    States go by layer, key before value. With `inputs_embeds` the first input is embeddings, and with
    `hidden_states` the last output is `last_hidden_state`. Trace it inside `exportkit.patched()`.
    The model runs in eval mode, and is left in its own.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        logits: Logits = "all",
        inputs_embeds: bool = False,
        hidden_states: bool = False,
        _probe: Probe | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(model, torch.nn.Module):
            raise InputError(f"FlatDecoder takes a model from AutoModelForCausalLM, not {type(model).__name__}.")
        model = _inside_wrappers(model)
        self.model: transformers.PreTrainedModel = model
        self.training = False
        self._options = GraphOptions(logits=logits, inputs_embeds=inputs_embeds, hidden_states=hidden_states)
        with evaluating(model):
            self._probe = _probe or describe(model)
        self._own_modules = own_modules(model)
        self._signature = decoder_signature(self._probe.spec, self._options)

    @classmethod
    def _shaped(cls, model: torch.nn.Module, options: GraphOptions, probed: Probe) -> FlatDecoder:
        """For a model that was already probed."""
        extras = {"inputs_embeds": options.inputs_embeds, "hidden_states": options.hidden_states}
        return cls(model, logits=options.logits, **extras, _probe=probed)

    def train(self, mode: bool = True) -> Self:
        """Leaves the model alone. torch.onnx.export calls this, and would give all of its modules one mode."""
        self.training = mode
        return self

    def example_inputs(self, batch: int = 2, length: int = 3, past: int = 5) -> tuple[Tensor, ...]:
        """Inputs of these sizes to trace with. With `past=0`, the states are the empty ones."""
        table = self.model.get_input_embeddings().weight
        sizes = {BATCH: batch, SEQUENCE: length, PAST: past, TOTAL: past + length, ENCODED: 7, PAST_ENCODED: 7}

        def example(port: Port) -> Tensor:
            dtype = table.dtype if port.name == INPUTS_EMBEDS else getattr(torch, port.dtype)
            fill = 1 if port.name in (INPUT_IDS, ATTENTION_MASK) else port.fill or 0
            # The tracer would fix a single group, so such a state gets a second one, which is never read.
            seen = max(past, port.slot.group + 1) if past and port.slot and port.slot.group > 1 else past
            tensor = torch.full(port.shape(sizes | {PAST: seen}), fill, dtype=dtype, device=table.device)
            if port.name == POSITION_IDS:
                tensor += torch.arange(past, past + length, device=table.device)
            return tensor

        return tuple(map(example, self._signature.inputs))

    def dynamic_shapes(self) -> tuple[object, ...]:
        """The `dynamic_shapes` argument of torch.export.export for these inputs."""
        return as_arguments(self._signature, [dynamic_axes(port) for port in self._signature.inputs])

    @property
    def input_names(self) -> list[str]:
        return self._signature.input_names

    @property
    def output_names(self) -> list[str]:
        return self._signature.output_names

    def dynamic_axes(self) -> dict[str, dict[int, str]]:
        """The `dynamic_axes` argument of torch.onnx.export with dynamo=False."""
        ports = (*self._signature.inputs, *self._signature.outputs)
        return {port.name: named_axes(port) for port in ports}

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, position_ids: Tensor, *states: Tensor
    ) -> tuple[Tensor, ...]:
        slots = self._signature.slots
        if len(states) != len(slots) + len(self._probe.spec.extra_inputs):
            raise InputError(f"This decoder takes {len(slots)} state tensors, and got {len(states)}.")
        with patched_for_tracing(), evaluating(self.model):
            inputs = (input_ids, attention_mask, position_ids, *states)
            if not torch.jit.is_tracing():
                return self._step(*inputs)
            with Respelling():
                require_same_trace(self, self._step, inputs, self.example_inputs, self._probe.spec.limit)
                return self._step(*inputs)

    def _step(
        self, input_ids: Tensor, attention_mask: Tensor, position_ids: Tensor, *states: Tensor
    ) -> tuple[Tensor, ...]:
        slots = self._signature.slots
        state = {slot.key: tensor for slot, tensor in zip(slots, states, strict=False)}
        extras = dict(zip(self._probe.spec.extra_inputs, states[len(slots) :], strict=True))
        past = self._tie_sizes(input_ids, attention_mask, position_ids, state)
        if extras:
            tie_named_axes({self._signature.inputs[0]: input_ids} | extras)
        mask = self._probe.model_mask(attention_mask, input_ids.shape[1])
        inputs = {"attention_mask": mask, "position_ids": position_ids, **self._tokens(input_ids)}
        inputs |= {port.name: tensor for port, tensor in extras.items()}
        # Dynamo only records a write to a module, and its export makes none
        is_written = not (torch.compiler.is_dynamo_compiling() and torch.compiler.is_exporting())
        with forgetting(self._own_modules if is_written else ()), ExitStack() as hooks:
            hidden = self._watch(hooks, attention_mask)
            output = call(self.model, self._cache(state, past), **inputs)
        logits = output["logits"]
        if self._options.logits == "last" and "head" not in hidden:
            logits = last_unmasked(logits, attention_mask)
        if self._options.logits == "last" and torch.jit.is_tracing():  # or the graph would not declare the 1
            logits = logits.reshape(logits.shape[0], 1, self._probe.spec.vocab_size)
        present = self._probe.cache.read(returned_cache(output))
        results = {LOGITS: logits, LAST_HIDDEN_STATE: hidden.get("decoder", hidden.get("head"))}
        results |= {slot.present: present[slot.key] for slot in slots}
        return tuple(results[name] for name in self._signature.output_names)

    def _tokens(self, first: Tensor) -> dict[str, Tensor]:
        return {"inputs_embeds" if self._options.inputs_embeds else "input_ids": first}

    def _cache(self, state: State, past: int) -> transformers.Cache | None:
        return without_cross_state(self._probe.cache.fill(self._all_states(state), past))

    def _all_states(self, state: State) -> State:
        """A copy of each fixed-size state, which a model may overwrite in place."""
        fixed = (slot for slot in self._signature.slots if isinstance(slot.layout, Fixed))
        return state | {slot.key: state[slot.key].clone() for slot in fixed}

    def _tie_sizes(self, ids: Tensor, mask: Tensor, positions: Tensor, state: State) -> int:
        """Tell the tracer which sizes are equal, and return the past length."""
        axes = {slot.key: slot.layout.sequence_axis for slot in self._signature.slots}
        pasts = [state[key].shape[axis] for key, axis in axes.items() if axis]
        past = pasts[0] if pasts else mask.shape[1] - ids.shape[1]
        if torch.jit.is_tracing():  # its sizes are tensors, and it takes no facts about them
            return past
        equal = [(tensor.shape[0], ids.shape[0]) for tensor in (mask, *state.values())]
        equal += [(positions.shape[-2], ids.shape[0])]
        equal += [(other, past) for other in pasts[1:]]
        equal += [(positions.shape[-1], ids.shape[1]), (mask.shape[1], past + ids.shape[1])]
        for left, right in equal:
            if type(left) is int and type(right) is int and left != right:
                shapes = ", ".join(str(list(tensor.shape)) for tensor in (ids, mask, positions, *state.values()))
                raise InputError(f"The inputs disagree on the batch size or a length ({left} and {right}): {shapes}.")
            assume(left == right)
        assume(past >= 0)
        return past

    def _watch(self, hooks: ExitStack, attention_mask: Tensor) -> dict[str, Tensor]:
        """Catch the final hidden state, and cut it to one token before the head multiplies it."""
        seen: dict[str, Tensor] = {}

        def before_head(_: object, args: tuple[Tensor, ...]) -> Tensor | None:
            seen["head"] = args[0]
            return last_unmasked(args[0], attention_mask) if self._options.logits == "last" else None

        def after_decoder(_: object, args: object, output: Sequence[Tensor]) -> None:
            seen["decoder"] = output[0]

        head = self.model.get_output_embeddings()
        if head is not None and (self._options.logits == "last" or self._options.hidden_states):
            add_hook_before(head, before_head, hooks)
        if self._options.hidden_states and self.model.base_model is not self.model:
            add_hook_after(self.model.base_model, after_decoder, hooks)
        return seen
