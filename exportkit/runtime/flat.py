"""Runs anything with FlatDecoder's signature: the module itself, a traced program, or a .pt2 file."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from exportkit.contract.options import GraphOptions
from exportkit.contract.spec import DecoderSpec
from exportkit.errors import InputError, brief
from exportkit.runtime.runner import Feed, Memory, Output, Tensor, empty_state
from exportkit.system.modes import plain_torch


class FlatRunner:
    def __init__(
        self,
        module: Callable[..., Any],
        spec: DecoderSpec,
        options: GraphOptions,
        lookup: Callable[[Tensor], Tensor] | None,
    ) -> None:
        self._module, self._slots, self._with_hidden = module, spec.slots, options.hidden_states
        self.last_only = options.logits == "last"
        self.lookup = lookup

    @plain_torch()
    @torch.no_grad()
    def run(self, feed: Feed, past: Memory | None) -> Output:
        state = past.state if past else empty_state(self._slots, len(feed.tokens))
        tokens = self.lookup(feed.tokens) if self.lookup and feed.tokens.ndim == 2 else feed.tokens
        inputs = [tokens, feed.mask, feed.positions, *(state[slot.key] for slot in self._slots)]
        logits, *rest = self._module(*(each.contiguous() for each in inputs))
        hidden = rest.pop() if self._with_hidden else None
        return Output(logits, Memory({slot.key: each for slot, each in zip(self._slots, rest, strict=True)}), hidden)


def load_program(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            return torch.export.load(file).module()
    except Exception as error:
        raise InputError(
            f"torch {torch.__version__} can't load {path} ({brief(error)}). Install the torch version that "
            "exportkit.json names, or export the model again."
        ) from error
