"""Find the tensor that keeps a checkpoint's experts from being stacked. transformers' own error names none."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from statistics import mode

from exportkit.loading.stored import Header

_KEY = re.compile(r"(.*experts)\.(\d+)\.(.+)")


def odd_expert(stored: Mapping[str, Header]) -> str | None:
    """Words for the first tensor that differs from those of the other experts in its layer."""
    layers: dict[str, dict[str, dict[str, tuple[int, ...]]]] = defaultdict(lambda: defaultdict(dict))
    for match in filter(None, map(_KEY.fullmatch, stored)):
        layer, expert, name = match.groups()
        layers[layer][name][expert] = stored[match.string].shape
    for layer, by_name in layers.items():
        experts = sorted({expert for shapes in by_name.values() for expert in shapes}, key=int)
        for name, shapes in by_name.items():
            usual = mode(shapes.values())
            for expert in experts:
                if expert not in shapes:
                    return f"{layer}.{expert}.{name} is missing"
                if shapes[expert] != usual:
                    return f"{layer}.{expert}.{name} is {list(shapes[expert])}, and the other experts' {list(usual)}"
    return None
