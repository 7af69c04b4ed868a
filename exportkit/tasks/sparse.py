"""What probing finds out about sparse attention: how many tokens each state pools, and where its budgets end."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import transformers

from exportkit.compat.transformers import new_cache
from exportkit.contract.spec import COMPRESSION
from exportkit.contract.state import COMPRESSED, Slot, state_key


def group_sizes(
    returned: transformers.Cache, config: transformers.PretrainedConfig, fill: Callable[[transformers.Cache], object]
) -> dict[str, int]:
    """By the key of each state that pools tokens. A cache that records its past notes them, as `crop` needs them."""
    if not any(getattr(layer, "compression_tails", None) for layer in getattr(returned, "layers", ())):
        return {}
    cache = new_cache(config)
    layers = {index: layer for index, layer in enumerate(cache.layers) if hasattr(layer, "compression_history")}
    for layer in layers.values():
        layer.activate_past_recording()
    fill(cache)
    return {
        state_key(index, f"{COMPRESSED.name}_{name}"): history[0][0]
        for index, layer in layers.items()
        for name, history in layer.compression_history.items()
    }


def sparse_thresholds(config: transformers.PretrainedConfig, slots: Sequence[Slot]) -> dict[str, int | None]:
    """The lengths at which a first group is complete, and from which an indexer has to choose."""
    settings = {name: value for name, value in vars(config).items() if type(value) is int and value > 0}
    lengths: dict[str, int | None] = {f"{COMPRESSION}-{slot.group}": slot.group for slot in slots if slot.group > 1}
    lengths["sparse-pool"] = settings.get("index_pool_size")
    if budget := settings.get("index_topk"):
        # It may count groups, and the tokens that are always kept come on top.
        group = max((slot.group for slot in slots if slot.suffix == "indexer"), default=1)
        always = settings.get("index_num_sink_tokens", 0) + settings.get("index_num_local_tokens", 0)
        lengths["sparse-budget"] = budget * group + always
    return lengths
