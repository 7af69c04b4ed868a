"""Play a step as graph capture feeds it: the mask and the cache have one length, and zeros follow the new tokens."""

from __future__ import annotations

from dataclasses import replace

from torch.nn.functional import pad

from exportkit.contract.spec import DecoderSpec
from exportkit.parity.scenarios import Step
from exportkit.runtime.onnx import OnnxRunner
from exportkit.runtime.packed import PackedState, packed
from exportkit.runtime.runner import Memory, Output, empty_state

_SPARE = 3  # columns after the new tokens
_STALE = 7.0  # in the slots that no token has filled yet


def takes_fixed_mask(spec: DecoderSpec, step: Step) -> bool:
    """The kernel then takes one row or one token, and the last new column must hold a token."""
    (batch, new), total = step.feed.kept.shape, step.feed.mask.shape[1]
    return min(batch, new) == 1 and bool(step.feed.kept[:, -1].any()) and not spec.refusal(batch, new, total + _SPARE)


def take_with_fixed_mask(runner: OnnxRunner, step: Step, past: Memory | None) -> Output:
    feed, real = step.feed, step.feed.mask != 0
    if past is None:
        state = empty_state(runner.spec.slots, len(real))
    else:
        state = dict(packed((past if step.order is None else past.reordered(step.order)).state, real[:, : feed.past]))
    total = real.shape[1]
    buffers = {key: pad(each, (0, 0, 0, total + _SPARE - feed.past), value=_STALE) for key, each in state.items()}
    output = runner.run_graph(replace(feed, mask=pad(feed.mask, (0, _SPARE))), Memory(buffers))
    present = {key: each[:, :, :total] for key, each in output.memory.state.items()}
    return replace(output, memory=Memory(PackedState(present, real)))
