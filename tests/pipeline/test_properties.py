"""Random small decoders, run far from the traced sizes: right or loud, nothing else."""

import random

import pytest
import torch
from helpers import assert_close, slow_if
from sized import Eager, Graph, logits_after, with_sizes, with_visible

import exportkit
from models.tiny import tiny_model


def random_mask(draw):
    """What a query sees. Each kind looks plainly causal, or like the config's window, on the first hundred tokens."""
    window, step, far = draw.randint(110, 400), draw.randint(2, 9), draw.randint(150, 500)
    kinds = {
        "causal": lambda q, k: k <= q,
        "window": lambda q, k: (k <= q) & (k > q - window),
        "a wider window": lambda q, k: (k <= q) & (k >= q - window),
        "window and stride": lambda q, k: (k <= q) & ((k > q - window) | (k % step == step - 1)),
        "window and a late sink": lambda q, k: (k <= q) & ((k > q - window) | (k == far)),
        "a window that ends": lambda q, k: (k <= q) & ((k > q - window) | (q > window + far)),
        "looks ahead when far": lambda q, k: (k <= q) | ((q > far) & (k <= q + step)),
        "sees a far key": lambda q, k: (k <= q) | (k == far),
    }
    kind = draw.choice(list(kinds))
    return kind, window, lambda q, k, is_real: kinds[kind](q, k) & is_real


def random_layer(draw):
    """A change to a layer's output, and the condition on (batch, new, total) beyond which the graph may raise."""
    limit, factor = draw.randint(320, 900), draw.choice([0.5, 2.0])
    conditions = [
        lambda b, s, t: s > limit,
        lambda b, s, t: t >= limit,
        lambda b, s, t: b * s > limit,
        lambda b, s, t: t - s > limit,
        lambda b, s, t: b > 3 and t > limit,
    ]
    condition = draw.choice(conditions)

    def branch(x, *sizes):
        return x * factor if condition(*sizes) else x

    def select(x, batch, new, total):
        return torch.where(torch.arange(total - new, total)[:, None] > limit - 200, x * factor, x)

    def leave(x, *sizes):
        return x

    return draw.choice([(branch, condition), (select, None), (leave, None)])


@pytest.mark.parametrize("seed", slow_if(range(16), lambda seed: seed > 0))
def test_an_export_is_right_or_loud(seed, out):
    draw = random.Random(seed)
    kind, window, visible = random_mask(draw)
    model = tiny_model("llama", seed, max_position_embeddings=4096)
    layers = [random_layer(draw) for _ in range(2)]
    layers.insert(draw.randint(0, 2), layers[0])  # one pair may share a trace
    for index, (change, _) in enumerate(layers):
        with_sizes(model, index, change)
    eager = Eager(with_visible(model, visible))
    model.config.sliding_window, model.config.layer_types = window, ["full_attention"] * 3
    graph = Graph(exportkit.export(model, out, check=False, target=draw.choice(["ort", "ort", "portable"])).path)

    calls = [(1, [300, 1, 15]), (1, [300, 300, 200, 1]), (2, [draw.randint(200, 900), 1]), (4, [60, 1])]
    compared = 0
    for batch, lengths in calls:
        steps = [(batch, new, sum(lengths[: index + 1])) for index, new in enumerate(lengths)]
        turns = any(condition(*step) for _, condition in layers if condition for step in steps)
        try:
            found = logits_after(graph, batch, lengths, padding=5)
        except Exception as error:
            assert "the_model_needs" in str(error), kind
            assert turns or batch > 3, kind  # `b > 3 and ...` is known only as far as its first half
        else:
            assert_close(found, logits_after(eager, batch, lengths, padding=5))
            compared += 1
    assert compared
