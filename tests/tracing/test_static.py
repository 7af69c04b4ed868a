"""Each rule of the static rewrite gives the traced code's results at every length, with junk in all padding."""

import math

import pytest
import torch
from helpers import slow_if
from torch.nn import functional

from exportkit import ExportError
from exportkit.contract.options import GraphOptions
from exportkit.contract.signature import decoder_signature
from exportkit.contract.spec import DecoderSpec
from exportkit.contract.state import Slot
from exportkit.tracing.program import Trace
from exportkit.tracing.pt2 import deployable
from exportkit.tracing.static.program import make_static

LENGTH, WIDTH = 9, 4
SPEC = DecoderSpec((Slot(0, "key", (1, None, WIDTH)),), WIDTH, 1, WIDTH)
TABLE = torch.linspace(1, 2, 2000).view(500, WIDTH)


class Toy(torch.nn.Module):
    """Its logits are read(keys [B, T, W], queries [B, S, W], mask [B, T]), which has W numbers for each row."""

    def __init__(self, read):
        super().__init__()
        self.read = read

    def forward(self, ids, mask, positions, past):
        torch._check(mask.shape[1] == past.shape[2] + ids.shape[1])
        torch._check(positions.shape[1] == ids.shape[1])
        for each in (mask, positions, past):
            torch._check(each.shape[0] == ids.shape[0])
        new = ((ids + positions)[..., None] * torch.arange(1, WIDTH + 1)).sin()
        keys = torch.cat([past, new[:, None]], dim=2)
        return self.read(keys[:, 0], new, mask).reshape(ids.shape[0], -1, WIDTH) + 0 * new, keys


def call(batch, new, past):
    generator = torch.Generator().manual_seed(past)
    ids, mask = (torch.randint(top, (batch, size), generator=generator) for top, size in ((50, new), (2, past + new)))
    return ids, mask, ids * 2, torch.randn(batch, 1, past, WIDTH, generator=generator)


def static(read):
    inputs = call(2, 3, 5)
    shapes = [dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in ((0, 1), (0, 1), (0, 1), (0, 2))]
    options = GraphOptions(format="pt2", cache="static", max_length=LENGTH)
    trace = Trace(torch.export.export(Toy(read), inputs, dynamic_shapes=shapes), SPEC, decoder_signature(SPEC, options))
    make_static(trace, options, LENGTH)
    return deployable(trace).module()


def with_sinks(k, q, m):
    scores = torch.cat([q @ k.mT, q[..., :2]], dim=-1)
    return (scores - scores.max(-1, keepdim=True).values).softmax(-1)[..., :-2] @ (k + 1)


def assigned(k, q, m):
    bias = torch.ones(q.shape[1], k.shape[1]).triu(k.shape[1] - q.shape[1] + 1).expand(m.shape[0], -1, -1).clone()
    bias[:, :, : m.shape[1]] = bias[:, :, : m.shape[1]].masked_fill(m[:, None] == 0, 3)
    return bias @ k


READS = {
    "reductions": lambda k, q, m: (
        (k + 1).sum(1) + (k - 9).amax(1) + (k + 9).amin(1) + k.logsumexp(1) + (k + 9).min(1)[0]
    ),
    "truths": lambda k, q, m: (
        (k + 2 != 2).all(1) + 2 * (k == 0).any(1) + (m + 1).amax(1)[:, None] + (k / 4 + 0.9).prod(1)
    ),
    "sinks": with_sinks,
    "the length as a number": lambda k, q, m: (
        q * m.shape[1] + (m.shape[1] - q.shape[1]) // 2 + torch.full((), k.shape[1])
    ),
    "counting": lambda k, q, m: (k * torch.arange(1 - k.shape[1], 1)[:, None]).sum(1) + m.cumsum(1)[:, -1:],
    "from the end": lambda k, q, m: k[:, -q.shape[1] :] + k[:, -1:] + k[:, -1][:, None] + k[:, torch.tensor([-1])],
    "a table": lambda k, q, m: (k * TABLE[-k.shape[1] :] + TABLE[: k.shape[1]] + TABLE[m.cumsum(1)]).sum(1),
    "an embedding": lambda k, q, m: functional.embedding(k.shape[1] - 1 - torch.arange(k.shape[1]), TABLE).sum(0) + q,
    "einsum": lambda k, q, m: torch.einsum("bsw,btw,btv->bsv", q, k + 1, k.exp()),
    "fused attention": lambda k, q, m: functional.scaled_dot_product_attention(q, k + 1, k + 2, m[:, None].float()),
    "an assignment": assigned,
    "a norm": lambda k, q, m: (q @ k.mT).softmax(-1) @ (k / k.norm(dim=-1, keepdim=True)).repeat(1, 1, 2)[..., 1:5],
}
REFUSED = {
    "mean works along the tokens": lambda k, q, m: k.mean(1),
    "flip works along the tokens": lambda k, q, m: k.flip(1)[:, 0],
    "sort works along the tokens": lambda k, q, m: k.sort(1)[0][:, 0],
    "makes an axis of length": lambda k, q, m: k.flatten(1)[:, :WIDTH],
    "in floating point|computes": lambda k, q, m: q * k.shape[1] ** 0.5,
    "cat joins tokens": lambda k, q, m: torch.cat([q[:, :1], k], dim=1).sum(1),
    "merges the tokens' axis": lambda k, q, m: (k.mT + 1).contiguous().view(*k.shape).sum(1),
}


@pytest.mark.parametrize("name", slow_if(READS, lambda name: name not in ("reductions", "sinks", "from the end")))
def test_a_rule_holds_at_every_length(name):
    program = static(READS[name])
    for batch, new, past in [(1, 1, 0), (2, 3, 0), (3, 1, 4), (2, 2, 3), (1, 4, 5), (2, 1, 8), (1, 9, 0)]:
        ids, mask, positions, keys = call(batch, new, past)
        logits, present = Toy(READS[name])(ids, mask, positions, keys)
        padded = functional.pad(mask, (0, LENGTH - past - new), value=10**6)
        buffer = functional.pad(keys, (0, 0, 0, LENGTH - past), value=math.nan)
        results = program(ids, padded, positions, buffer, torch.tensor([past]))
        torch.testing.assert_close(results[0], logits)
        assert results[1].shape == buffer.shape and results[1][:, :, : past + new].equal(present)


@pytest.mark.parametrize("problem", slow_if(REFUSED, lambda problem: not problem.startswith("mean")))
def test_what_no_rule_covers_is_refused(problem):
    with pytest.raises(ExportError, match=f"--cache static has no form.*({problem}).*--cache dynamic"):
        static(REFUSED[problem])
