"""A decoder in the manner of the Hub's code for transformers 4. Each entry of config.habits turns one habit on."""

import math

import torch
from torch import nn
from transformers import DynamicCache, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

HEADS, GROUPS, SIZE = 4, 2, 16
WIDTH = HEADS * SIZE
ORDERS = {"tokens-second": (0, 2, 1, 3), "tokens-first": (2, 0, 1, 3), "tokens-last": (0, 1, 3, 2)}


class HeronConfig(PretrainedConfig):
    model_type = "heron"

    def __init__(self, habits=(), rope_scaling=None, switch=300, **settings):
        self.habits, self.rope_scaling, self.switch = list(habits), rope_scaling, switch
        self.vocab_size, self.hidden_size, self.num_hidden_layers = 128, WIDTH, 3
        self.max_position_embeddings = self.original_max_position_embeddings = switch
        super().__init__(**{"tie_word_embeddings": False, **settings})


def frequencies(base):
    return base ** -(torch.arange(SIZE // 2).repeat(2) / (SIZE // 2))


def unit(x):
    return x * (x * x).sum(-1, keepdim=True).rsqrt()


def turn(x, angles):
    batch, heads, length, _ = x.shape
    first, second = x.reshape(batch, heads, length, 2, -1).unbind(3)
    return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()


class Angles(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.habits, self.switch = config.habits, config.switch
        self.slowdown = 1.0
        if "reads-scaling" in self.habits and config.rope_scaling is not None:
            self.slowdown = {"stretch": config.rope_scaling["by"]}[config.rope_scaling["type"]]
        base = torch.tensor([100.0]).item() if "item" in self.habits else 100.0
        self.register_buffer("speeds", frequencies(base), persistent=False)
        self.table, self.covered, self.stretch = None, 0, 1

    def forward(self, positions, new, total):
        speeds = self.speeds / self.slowdown
        if "logarithm" in self.habits:
            if new == total:
                self.stretch = max(2 ** math.ceil(math.log(total / self.switch, 2)), 1)
            speeds = speeds / self.stretch
        if "logarithm-key" in self.habits:
            speeds = speeds / {1: 2}.get(max(math.ceil(math.log2(total / self.switch)), 0), 1)
        if "switch" in self.habits:
            speeds = torch.where(positions.max() >= self.switch, speeds / 3, speeds)
        if "tensor-branch" in self.habits and positions.max() >= self.switch:
            speeds = speeds / 3
        if "number-branch" in self.habits and positions.max().item() + 1 > self.switch:
            speeds = speeds / 3
        if "growing-table" not in self.habits:
            return positions[:, None, :, None] * speeds
        if total > self.covered:
            self.covered = max(2 * total, 32)
            self.table = torch.arange(self.covered)[:, None] * speeds
        return self.table[positions][:, None]


class Experts(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.habits, self.chosen = config.habits, config.top_k if "reads-settings" in config.habits else 1
        self.gate = nn.Linear(WIDTH, 4, bias=False)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x):
        tokens = x.reshape(-1, WIDTH)
        choices = self.gate(tokens).topk(self.chosen).indices
        if "masked-experts" in self.habits:
            mixed = torch.zeros_like(tokens)
            for number, expert in enumerate(self.experts):
                rows = (choices == number).any(-1)
                if "full-experts" in self.habits and rows.any() & (rows.sum() < 700):
                    mixed = mixed.index_add(0, rows.nonzero()[:, 0], tokens[rows])
                if rows.any():
                    mixed = mixed.index_add(0, rows.nonzero()[:, 0], expert(tokens[rows]))
                    mixed = mixed * (2 if "busy-experts-count" in self.habits else 1)
            return mixed.view_as(x)
        order = choices.flatten().argsort()
        counts = (choices.flatten()[:, None] == torch.arange(4)).sum(0).numpy()
        by_expert, results, start = tokens[order // self.chosen], [], 0
        for expert, count in zip(self.experts, counts, strict=True):
            if count == 0:
                continue
            results.append(expert(by_expert[start : start + count]))
            start = start + count
        return torch.cat(results)[order.argsort()].view(*x.shape[:2], self.chosen, WIDTH).sum(2)


class Layer(nn.Module):
    def __init__(self, config, index):
        super().__init__()
        self.habits, self.layer_idx = config.habits, index
        self.order = next((ORDERS[habit] for habit in self.habits if habit in ORDERS), (0, 1, 2, 3))
        self.qkv, self.out = nn.Linear(WIDTH, (HEADS + 2 * GROUPS) * SIZE), nn.Linear(WIDTH, WIDTH)
        has_experts = {"sorted-experts", "masked-experts"} & set(self.habits)
        self.mlp = Experts(config) if has_experts else nn.Linear(WIDTH, WIDTH)
        self.register_buffer("hidden", torch.tensor(torch.finfo(torch.float16).min * 1e3), persistent=False)
        self.turn = torch.jit.script(turn) if "scripted" in self.habits else turn

    def forward(self, x, angles, visible, past):
        parts = self.qkv(unit(x) * 4).split([WIDTH, GROUPS * SIZE, GROUPS * SIZE], -1)
        query, key, value = (each.unflatten(-1, (-1, SIZE)).transpose(1, 2) for each in parts)
        query, key = self.turn(query, angles), self.turn(key, angles)
        if isinstance(past, DynamicCache):
            key, value = kept = past.update(key, value, self.layer_idx)
        else:
            kept = (key.permute(self.order), value.permute(self.order))
            if past is not None:
                kept = tuple(torch.cat(pair, self.order.index(2)) for pair in zip(past, kept, strict=True))
            key, value = (each.permute([self.order.index(axis) for axis in range(4)]) for each in kept)
        key, value = (each[:, :, None].expand(-1, -1, HEADS // GROUPS, -1, -1).flatten(1, 2) for each in (key, value))
        scores = (query @ key.transpose(2, 3) / 4).masked_fill(~visible, torch.finfo(x.dtype).min)
        x = x + self.out((scores.softmax(-1) @ value).transpose(1, 2).flatten(2))
        if "clamps" in self.habits and x.abs().max() > 1e4:
            x = x.clamp(-1e4, 1e4)
        if "by-sign" in self.habits and x[0, 0, 0] > 0:
            x = -x
        return x + self.mlp(unit(x)), kept


class Heron(PreTrainedModel):
    config_class = HeronConfig
    _tied_weights_keys = ["head.weight"]  # noqa: RUF012

    def __init__(self, config):
        super().__init__(config)
        self.embed, self.angles = nn.Embedding(128, WIDTH), Angles(config)
        self.layers = nn.ModuleList(Layer(config, index) for index in range(config.num_hidden_layers))
        self.head = nn.Linear(WIDTH, 128, bias=False)
        self.gain = config.max_length / 20 if "reads-settings" in config.habits else 1
        if "casts-itself" in config.habits:
            self.layers.bfloat16(), self.embed.bfloat16(), self.head.bfloat16()
        if "no-post-init" not in config.habits:
            self.post_init()

    def _init_weights(self, module):
        if isinstance(module, Layer):
            module.out.weight.data.zero_()

    def get_input_embeddings(self):
        return self.embed

    def get_output_embeddings(self):
        return self.head

    def forward(self, input_ids, attention_mask=None, position_ids=None, past_key_values=None, use_cache=True, **_):
        habits, new, total = self.config.habits, input_ids.shape[1], attention_mask.shape[1]
        pasts = past_key_values or [None] * len(self.layers)
        if "old-cache" in habits and use_cache:
            cache = DynamicCache.from_legacy_cache(past_key_values)
            total, pasts = new + cache.get_usable_length(new), [cache] * len(self.layers)
        if "head-mask" in habits:
            self.get_head_mask(None, len(self.layers))
        visible = (torch.arange(total) <= torch.arange(total - new, total)[:, None])[None, None]
        if "window-onto-past" in habits and new != total:
            visible = visible & (torch.arange(total) > torch.arange(total - new, total)[:, None] - 256)
        if "skips-mask" not in habits or not attention_mask.all():
            visible = visible & (attention_mask[:, None, None] != 0)
        elif "late-shortcut" in habits and total > self.config.switch:
            visible = visible & (torch.arange(total) > 9)
        x, angles, kept = self.embed(input_ids), self.angles(position_ids, new, total), []
        if "long-first-step" in habits and past_key_values is None and new > self.config.switch:
            x = 2 * x
        if "rare-first-step" in habits and past_key_values is None and (input_ids > 200).any():
            x = 2 * x
        if "rare-token" in habits and (input_ids > 200).any().item():
            x = 2 * x
        for layer, past in zip(self.layers, pasts, strict=True):
            x, present = layer(x, angles, visible, past)
            kept.append(present)
        logits = self.head(x) * self.gain
        return CausalLMOutputWithPast(logits=logits, past_key_values=tuple(kept) if use_cache else None)
