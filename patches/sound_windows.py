"""A program traced for one sound finds the windows of a longer or a shorter one."""

import torch
from transformers.models.qwen3_asr import modeling_qwen3_asr as qwen3_asr

from exportkit.patching.engine import unpatched


class Windows(torch.nn.Module):
    def forward(self, mask):
        return qwen3_asr.get_audio_cu_seqlens(mask.view(-1, 100).sum(1), mask.sum(1), 200, 50)


def mask(length):
    return (torch.arange(1000)[None] < length).long()


def case():
    program = torch.export.export(Windows(), (mask(330),)).module()
    for length in (1, 40, 100, 200, 201, 777, 1000):
        with unpatched():
            expected = Windows()(mask(length))
        torch.testing.assert_close(program(mask(length)), expected)
