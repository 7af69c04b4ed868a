"""Give a base model the vocabulary that an adapter was trained with."""

from __future__ import annotations

from typing import TypeAlias

import torch
import transformers

Table: TypeAlias = torch.nn.Embedding | torch.nn.Linear


def tables(model: transformers.PreTrainedModel) -> dict[str, Table]:
    """The embedding table and then the head, by name, as far as the model tells them."""
    try:
        own = (model.get_input_embeddings(), model.get_output_embeddings())
    except NotImplementedError:
        return {}
    named = {name: module for table in own for name, module in model.named_modules() if module is table}
    return {name: module for name, module in named.items() if hasattr(module, "weight")}


def token_count(model: transformers.PreTrainedModel) -> int | None:
    return next((len(table.weight) for table in tables(model).values()), None)


def resize(model: transformers.PreTrainedModel, count: int) -> None:
    """New rows hold the mean of the old. transformers adds a trace of noise, which no second load would repeat."""
    kept = token_count(model)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        model.resize_token_embeddings(count, mean_resizing=False)
        for table in tables(model).values():
            for parameter in table.parameters():
                parameter[kept:] = parameter[:kept].mean(0)
