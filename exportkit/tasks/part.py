"""A part of a whole model, as a module of its own.

A part is no submodule. It is the whole model's own forward, entered or left at one module's call, so all the code
around that module stays in the trace. It holds the whole model's tensors under their own names.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
import transformers

from exportkit.compat.torch import Args, Kwargs, share_members
from exportkit.contract.axes import BATCH, SEQUENCE
from exportkit.contract.port import Port
from exportkit.contract.signature import ATTENTION_MASK, INPUT_IDS
from exportkit.contract.spec import EncoderSpec
from exportkit.errors import ExportError

Tensor = torch.Tensor
Tensors = Mapping[str, Tensor]


class Split:
    """What one run showed of where a model parts. It holds nothing of the model, and never changes."""

    def __deepcopy__(self, memo: object) -> Self:
        """Copies of a part share it, since its examples can take a gigabyte."""
        return self


class Part(torch.nn.Module):
    whole: transformers.PreTrainedModel

    def __init__(self, whole: transformers.PreTrainedModel) -> None:
        super().__init__()
        share_members(self, whole)
        vars(self).update(whole=whole, training=False)  # as an attribute, it would be a submodule


class DecoderPart(Part):
    """Is called as a causal language model is, so whatever probes, traces or checks one takes it too."""

    def __init__(self, whole: transformers.PreTrainedModel, stack: str, config: transformers.PretrainedConfig) -> None:
        """`stack` is the name of the module that holds the decoder's layers."""
        super().__init__(whole)
        self.stack, self.config = stack, config

    @property
    def decoder(self) -> transformers.PreTrainedModel:
        return self.whole.get_submodule(self.stack)

    def get_input_embeddings(self) -> torch.nn.Module:
        return self.decoder.get_input_embeddings()

    def get_output_embeddings(self) -> torch.nn.Module | None:
        return self.whole.get_output_embeddings()


class EncoderPart(Part):
    """`forward` takes the tensors of `names`, and returns those of the spec's outputs."""

    def __init__(self, whole: transformers.PreTrainedModel, names: Sequence[str]) -> None:
        super().__init__(whole)
        self.names = tuple(names)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.encode(dict(zip(self.names, tensors, strict=True))).values())

    def encode(self, inputs: Tensors) -> dict[str, Tensor]:
        raise NotImplementedError


@dataclass(frozen=True)
class Encoder:
    """A graph without a state, ready to be traced."""

    module: EncoderPart
    spec: EncoderSpec
    examples: Sequence[Tensors]  # of several sizes. The graph must take them all


def name_of(model: torch.nn.Module, module: torch.nn.Module) -> str:
    return next(name for name, each in model.named_modules() if each is module)


def accepted(function: Callable[..., object], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those that the function names."""
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in arguments.items() if name in parameters}


@contextmanager
def replacing(module: torch.nn.Module, **replacements: object) -> Iterator[None]:
    """Meanwhile the module gets these arguments, whatever its caller passes."""
    order = list(inspect.signature(module.forward).parameters)

    def replace(_: object, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        return (), dict(zip(order, args, strict=False)) | kwargs | replacements

    with module.register_forward_pre_hook(replace, with_kwargs=True):
        yield


def _axis_name(name: str, axis: int, is_batched: bool) -> str:
    if axis == 0 and is_batched:
        return BATCH
    return SEQUENCE if (name, axis) == (INPUT_IDS, 1) else f"{name}_length_{axis}"


def ports_of(examples: Sequence[Tensors], is_batched: bool) -> tuple[Port, ...]:
    """An axis varies if it does among the examples, and axes that always agree are one."""
    names: dict[tuple[int, ...], str] = {}

    def port(name: str, tensor: Tensor) -> Port:
        if any(name not in each or each[name].ndim != tensor.ndim for each in examples):
            raise ExportError(f"The processor gives {name} in another form for some inputs, and a graph takes one.")
        axes = [
            sizes[0] if len(set(sizes)) == 1 else names.setdefault(sizes, _axis_name(name, axis, is_batched))
            for axis, sizes in enumerate(zip(*(each[name].shape for each in examples), strict=True))
        ]
        dtype = "float32" if tensor.is_floating_point() else str(tensor.dtype).removeprefix("torch.")
        return Port(name, dtype, tuple(axes), fill=1 if name == ATTENTION_MASK else None)

    return tuple(port(name, tensor) for name, tensor in examples[0].items())
