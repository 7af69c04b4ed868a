"""Record eager's results for a graph without a state, on inputs that take a few bytes to state.

The processor's samples give the sizes, the token ids, the masks and the grids. A formula replaces the rest.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch

from exportkit.cache.context import stand_in_context
from exportkit.contract.axes import SEQUENCE
from exportkit.contract.port import Port
from exportkit.contract.recording import ExpectedOutput, RecordedCall, RecordedInput
from exportkit.contract.signature import ATTENTION_MASK, ENCODER_MASK
from exportkit.contract.spec import EncoderSpec
from exportkit.patching.engine import unpatched
from exportkit.runtime.recorded_inputs import made
from exportkit.runtime.runner import Tensor
from exportkit.tasks.part import Encoder

_SAMPLED = 192  # values of one output
_MOST_RUNS = 256  # in an input of floating point that is no picture or sound, such as a mask


def short(number: float) -> float:
    return float(f"{number:.7g}")


def further_input(port: Port) -> RecordedInput:
    """What the check gives a decoder that runs apart from its encoder, for one row."""
    if port.fill is None:
        return RecordedInput(port.name, port.dtype, list(stand_in_context(1, int(port.axes[-1])).shape[1:]))
    length = stand_in_context(1, 1).shape[1]
    shape = [axis if isinstance(axis, int) else -1 if axis == SEQUENCE else length for axis in port.axes[1:]]
    return RecordedInput(port.name, port.dtype, shape, [(port.fill, 1)])


def _described(port: Port, tensor: Tensor) -> RecordedInput:
    values, counts = tensor.flatten().unique_consecutive(return_counts=True)
    is_signal = tensor.is_floating_point() and (len(values) > _MOST_RUNS or not values.equal(values.round()))
    runs = None if is_signal else list(zip(values.long().tolist(), counts.tolist(), strict=True))
    return RecordedInput(port.name, port.dtype, list(tensor.shape), runs)


def _expected(name: str, output: Tensor, mask: Tensor | None) -> ExpectedOutput:
    """Values from all over the output, but for those of padding."""
    places = torch.arange(output.numel()).view(output.shape)
    if mask is not None and output.ndim == 3 and mask.shape == output.shape[:2]:
        places = places[mask != 0]
    places, values = places.flatten(), output.flatten().double()
    scale = short(float(values[places].abs().max())) or 1.0
    picked = torch.randperm(len(places), generator=torch.Generator().manual_seed(0))[:_SAMPLED]
    indices = places[picked].sort().values
    return ExpectedOutput(name, list(output.shape), scale, indices.tolist(), list(map(short, values[indices].tolist())))


def _call(encoder: Encoder, spec: EncoderSpec, name: str, example: Mapping[str, Tensor]) -> RecordedCall:
    described = [_described(port, example[port.name]) for port in spec.inputs]
    inputs = dict(example) | {each.name: torch.from_numpy(made(each)) for each in described}
    with unpatched(), torch.no_grad():
        outputs = encoder.module.encode(inputs)
    mask = outputs.get(ENCODER_MASK, inputs.get(ATTENTION_MASK))
    return RecordedCall(name, described, [_expected(*each, mask) for each in outputs.items() if each[1].numel()])


def recorded_calls(encoder: Encoder, spec: EncoderSpec) -> list[RecordedCall]:
    """The cheapest example, and a batch if the graph takes one. `spec` is the graph's, which may ignore inputs."""
    first, *others = encoder.examples
    batch = next((each for each in others if len(next(iter(each.values()))) > 1), None)
    calls = [_call(encoder, spec, "encode", first)]
    return calls if batch is None or spec.feeds == "prompt" else [*calls, _call(encoder, spec, "encode-batch", batch)]
