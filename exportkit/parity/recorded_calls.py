"""Record eager's results for a graph without a state, on inputs that take a few bytes to state.

The processor's samples give the sizes, the token ids, the masks and the grids. A formula replaces the rest.
"""

from __future__ import annotations

import torch

from exportkit.cache.context import stand_in_context
from exportkit.contract.axes import SEQUENCE
from exportkit.contract.port import Port
from exportkit.contract.recording import ExpectedOutput, RecordedCall, RecordedInput
from exportkit.contract.signature import ATTENTION_MASK, ENCODER_MASK, INPUT_IDS
from exportkit.contract.spec import DecoderSpec, EncoderSpec
from exportkit.patching.engine import unpatched
from exportkit.runtime.recorded_inputs import made
from exportkit.runtime.runner import Tensor
from exportkit.tasks.heads import as_inputs
from exportkit.tasks.part import Encoder, Tensors

_SAMPLED = 192  # values of one output
_TEXTS = ((1, 13), (2, 40))  # rows and tokens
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


def _call(encoder: Encoder, spec: EncoderSpec, name: str, example: Tensors) -> RecordedCall:
    described = [_described(port, example[port.name]) for port in spec.inputs]
    inputs = dict(example) | {each.name: torch.from_numpy(made(each)) for each in described}
    with unpatched(), torch.no_grad():
        outputs = encoder.module.encode(inputs)
    mask = outputs.get(ENCODER_MASK, inputs.get(ATTENTION_MASK))
    return RecordedCall(name, described, [_expected(*each, mask) for each in outputs.items() if each[1].numel()])


def _texts(decoder: DecoderSpec, spec: EncoderSpec) -> list[Tensors]:
    """For a classifier or an embedder, whose trace saw only one token: a row, and a batch with padding."""
    examples: list[Tensors] = []
    for rows, most in _TEXTS[:1] if spec.takes_one_row else _TEXTS:
        fitting = (
            each for each in range(min(most, decoder.limit or most), 0, -1) if not decoder.refusal(rows, each, each)
        )
        length = next(fitting, 1)
        ids = torch.randint(decoder.token_count, (rows, length), generator=torch.Generator().manual_seed(rows))
        inputs = as_inputs(spec, ids)
        inputs[ATTENTION_MASK][1:, length // 2 + 1 :] = 0
        inputs[INPUT_IDS] = ids.masked_fill(inputs[ATTENTION_MASK] == 0, (spec.pad_token_id or 0) % decoder.token_count)
        examples.append(inputs)
    return examples


def recorded_calls(encoder: Encoder, decoder: DecoderSpec) -> list[RecordedCall]:
    """The cheapest example, and a batch if the graph takes one. `decoder` is the export's spec."""
    spec = decoder.encoder
    assert spec is not None
    first, *others = encoder.examples if spec.feeds else _texts(decoder, spec)
    batch = next((each for each in others if len(next(iter(each.values()))) > 1), None)
    calls = [_call(encoder, spec, "encode", first)]
    return calls if batch is None or spec.feeds == "prompt" else [*calls, _call(encoder, spec, "encode-batch", batch)]
