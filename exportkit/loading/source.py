"""Where a model comes from: a checkpoint or a live module. Either gives a reference and a model to trace."""

from __future__ import annotations

import torch

from exportkit.contract.options import PathLike, Task
from exportkit.errors import InputError
from exportkit.loading.adapter import find_parts
from exportkit.loading.checkpoint_source import CheckpointSource
from exportkit.loading.live_source import LiveSource
from exportkit.loading.model_source import Source

__all__ = ["ModelLike", "Source", "open_source"]

ModelLike = PathLike | torch.nn.Module


def open_source(
    model: ModelLike,
    *,
    revision: str | None = None,
    adapter: PathLike | None = None,
    trust_remote_code: bool = False,
    task: Task | None = None,
) -> Source:
    """Without a `task`, the model's class or its config's `architectures` name it."""
    if isinstance(model, torch.nn.Module):
        if revision or adapter:
            raise InputError(
                "`revision` and `adapter` apply to a Hub id or a folder. Apply them to a live model yourself."
            )
        return LiveSource(model, trust_remote_code, task)
    return CheckpointSource(*find_parts(model, revision, adapter, trust_remote_code), trust_remote_code, task)
