"""Run an exported graph in plain onnxruntime, and eager, at chosen sizes."""

import numpy as np
import onnxruntime
import torch
from helpers import tokens

from exportkit.compat.transformers import CACHE_NAME, new_cache, returned_cache


class Graph:
    """The past is whatever the graph itself makes of the earlier tokens, `step` at a time."""

    def __init__(self, folder):
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        self.session = onnxruntime.InferenceSession(str(folder / "onnx" / "model.onnx"), options)
        self.states = [(each.shape[1], each.shape[3]) for each in self.session.get_inputs()[3:]]

    def empty(self, batch):
        return [np.zeros((batch, heads, 0, size), np.float32) for heads, size in self.states]

    def __call__(self, ids, mask, positions, past):
        names = [each.name for each in self.session.get_inputs()]
        arrays = [each.contiguous().numpy() for each in (ids, mask, positions)]
        logits, *present = self.session.run(None, dict(zip(names, [*arrays, *past], strict=True)))
        return torch.from_numpy(logits), present


class Program:
    def __init__(self, folder):
        self.module = torch.export.load(folder / "model.pt2").module()

    def empty(self, batch):
        return [torch.zeros(batch, 2, 0, 16) for _ in range(2)]

    def __call__(self, ids, mask, positions, past):
        logits, *present = self.module(*(each.contiguous() for each in (ids, mask, positions)), *past)
        return logits.detach(), present


class Eager:
    def __init__(self, model):
        self.model = model

    def empty(self, batch):
        return new_cache(self.model.config)

    def __call__(self, ids, mask, positions, past):
        with torch.no_grad():
            output = self.model(ids, attention_mask=mask, position_ids=positions, **{CACHE_NAME: past}, use_cache=True)
        return output.logits, returned_cache(output)


def logits_after(runner, batch, lengths, padding=0):
    """The logits of the real tokens in calls of these lengths. Row 0 starts with `padding` tokens of it."""
    ids = tokens(batch, sum(lengths))
    mask = torch.ones_like(ids)
    mask[0, :padding] = 0
    positions, past, start, found = (mask.cumsum(1) - 1).clamp(min=0), runner.empty(batch), 0, []
    for length in lengths:
        end = start + length
        logits, past = runner(ids[:, start:end], mask[:, :end], positions[:, start:end], past)
        found.append(logits)
        start = end
    return torch.cat(found, dim=1)[mask == 1]


def with_sizes(model, layer, change):
    """Replace the output of a layer's MLP by change(output, batch, new, total)."""
    seen = {}

    def note(_, args, kwargs):
        seen["mask"] = kwargs["attention_mask"]

    def hook(_, args, output):
        return change(output, output.shape[0], output.shape[1], seen["mask"].shape[1])

    model.model.register_forward_pre_hook(note, with_kwargs=True)
    model.model.layers[layer].mlp.register_forward_hook(hook)
    return model


def with_visible(model, visible):
    """Give every layer the mask visible(query, key, is_real), of places in the sequence."""

    def replace(_, args, kwargs):
        padding, new = kwargs["attention_mask"], kwargs["input_ids"].shape[1]
        total = padding.shape[1]
        seen = visible(torch.arange(total - new, total)[:, None], torch.arange(total), padding[:, None, None] != 0)
        return args, kwargs | {"attention_mask": torch.where(seen, 0.0, torch.finfo(torch.float32).min)}

    model.model.register_forward_pre_hook(replace, with_kwargs=True)
    return model
