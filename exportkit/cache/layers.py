"""The layers of a TraceableCache that hold more than keys and values. Only transformers 5 has such layers.

transformers reads each layer's kind from the config. Without one, a layer changes its kind when it is first asked for
a convolution, recurrent or compressed state, and can hold keys as well.
"""

from __future__ import annotations

from typing import Any

from transformers import cache_utils

from exportkit.cache.walk import rebuilt


def is_linear(layer: object) -> bool:
    return hasattr(layer, "conv_states")


def is_compressed(layer: object) -> bool:
    return hasattr(layer, "compressed_states")


def is_plain(layer: object) -> bool:
    return not is_linear(layer) and not is_compressed(layer)


def with_compression(layer: Any) -> Any:
    """A layer with the contents of this one, and with room for what sparse attention compresses."""
    if type(layer) is cache_utils.DynamicCompressedLayer:
        return layer
    wider = cache_utils.DynamicCompressedLayer()
    for name, empty in list(vars(wider).items()):
        setattr(wider, name, getattr(layer, name, empty))
    return wider


def with_states(layer: Any, count: int) -> Any:
    """A layer with the contents of this one, and with room for at least `count` states of each role."""
    kind = cache_utils.LinearAttentionAndFullAttentionLayer
    if type(layer) is kind and layer.number_of_states >= count:
        return layer
    count = max(count, getattr(layer, "number_of_states", 0))
    wider = kind(number_of_states=count)
    if getattr(layer, "record_past", False):
        wider.activate_past_recording(layer.recurrent_states_to_keep)
    for name, empty in list(vars(wider).items()):
        held = getattr(layer, name, empty)
        setattr(wider, name, empty | held if isinstance(held, dict) else held)
    wider.number_of_states = count
    return wider


def unshared(layer: Any) -> Any:
    """With copies of all but its keys and values, since models change those in place."""

    def copied(path: tuple[object, ...], leaf: Any) -> object:
        return leaf.clone() if hasattr(leaf, "clone") and path[0] not in ("keys", "values") else leaf

    return layer if is_plain(layer) else rebuilt(layer, copied)


def rewind(layer: Any, count: int) -> None:
    """Take back the last `count` tokens from the fixed-size states of a layer that records its past."""
    cache_utils.LinearAttentionLayer.crop(layer, -count)
