"""The sizes of a model that its memory and disk space follow from. They are read without its weights."""

from __future__ import annotations

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import torch
import transformers

from exportkit.loading.codes import Coded
from exportkit.system.resources import is_large

_SCALE_AND_ZERO = 4.5  # bytes for each block of a checkpoint's codes, in a graph


@dataclass(frozen=True)
class Sizes:
    """In elements, unless they say otherwise."""

    parameters: int
    tables: int  # of them
    matrices: int  # how many there are, with each expert's
    largest_matrix: int
    largest_weight: int  # which may be a stack of experts
    outputs: int  # of all the products that a token goes through
    vocabulary: int
    cache: int  # for each token
    window: int  # tokens, or 0 if no layer slides
    width: int
    attention: int  # the width of all heads
    coded: int  # parameters that the checkpoint holds as codes which a kernel may take
    coded_bytes: float

    @cached_property
    def is_large(self) -> bool:
        """Decided once, since the free memory changes, and the estimate and all parts of a check must agree."""
        return is_large(self.parameters)


def _setting(config: transformers.PretrainedConfig, name: str, default: int) -> int:
    with suppress(Exception):  # a config may refuse a setting that differs between its layers
        if type(value := getattr(config, name)) is int and value > 0:
            return value
    return default


def sizes_of(model: transformers.PreTrainedModel, stored: Iterable[object] = ()) -> Sizes:
    config = model.config.get_text_config()
    heads, width = _setting(config, "num_attention_heads", 1), _setting(config, "hidden_size", 1)
    head_size, layers = _setting(config, "head_dim", width // heads), _setting(config, "num_hidden_layers", 1)
    vocabulary, chosen = _setting(config, "vocab_size", 1), _setting(config, "num_experts_per_tok", 1)
    rank = _setting(config, "kv_lora_rank", 0)
    latent = rank and rank + _setting(config, "qk_rope_head_dim", 0)
    window = _setting(config, "sliding_window", 0)
    matrices = [each.shape for each in model.parameters() if each.ndim > 1]
    tables = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    coded = [(math.prod(each.shape), each.coding) for each in stored if isinstance(each, Coded)]
    return Sizes(
        parameters=sum(each.numel() for each in model.parameters()),
        tables=sum(each.numel() for each in tables),
        matrices=sum(shape[0] if len(shape) == 3 and shape[1] > 1 else 1 for shape in matrices),
        largest_weight=max(map(math.prod, matrices), default=0),
        largest_matrix=max((shape[-2] * shape[-1] for shape in matrices), default=0),
        outputs=sum(shape[-2] * (chosen if len(shape) == 3 else 1) for shape in matrices if shape[0] != vocabulary),
        vocabulary=vocabulary,
        cache=layers * (latent or 2 * _setting(config, "num_key_value_heads", heads) * head_size),
        window=window if window < _setting(config, "max_position_embeddings", window + 1) else 0,
        width=width,
        attention=heads * head_size,
        coded=sum(count for count, _ in coded),
        coded_bytes=sum(count * (max(each.bits, 4) / 8 + _SCALE_AND_ZERO / each.block) for count, each in coded),
    )
