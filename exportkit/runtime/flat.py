"""Runs anything with FlatDecoder's signature: the module itself, a traced program, or a .pt2 file."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from exportkit.contract.manifest import Manifest
from exportkit.contract.options import GraphOptions
from exportkit.contract.signature import DECODER, EMBED_TOKENS, decoder_signature
from exportkit.contract.spec import DecoderSpec
from exportkit.errors import InputError, brief
from exportkit.runtime.bounded import run_bounded
from exportkit.runtime.runner import Feed, Memory, Output, Tensor, as_output, empty_state, static_inputs, token_inputs
from exportkit.runtime.session import SessionSettings
from exportkit.system.modes import plain_torch


class FlatRunner:
    def __init__(
        self,
        module: Callable[..., Sequence[Tensor]],
        spec: DecoderSpec,
        options: GraphOptions,
        lookup: Callable[[Tensor], Tensor] | None,
    ) -> None:
        self._module, self._slots, self._signature = module, spec.slots, decoder_signature(spec, options)
        self.last_only = options.logits == "last"
        self.lookup, self._spec = lookup, spec

    @plain_torch()
    @torch.no_grad()
    def run(self, feed: Feed, past: Memory | None) -> Output:
        return run_bounded(self._run_program, self._spec, feed, past)

    def _run_program(self, feed: Feed, past: Memory | None) -> Output:
        state = past.state if past else empty_state(self._slots, len(feed.tokens))
        inputs = token_inputs(feed, self.lookup) | {slot.past: state[slot.key] for slot in self._slots}
        inputs |= static_inputs(feed, self._spec)
        results = self._module(*(inputs[name].contiguous() for name in self._signature.input_names))
        return as_output(self._slots, dict(zip(self._signature.output_names, results, strict=True)))


def load_program(path: Path) -> torch.nn.Module:
    try:
        with path.open("rb") as file:
            return torch.export.load(file).module()
    except Exception as error:
        raise InputError(
            f"torch {torch.__version__} can't load {path} ({brief(error)}). Install the torch version that "
            "exportkit.json names, or export the model again."
        ) from error


def open_programs(
    folder: Path, manifest: Manifest, settings: SessionSettings
) -> tuple[torch.nn.Module, torch.nn.Module | None]:
    """The decoder of a .pt2 export, and its lookup from token ids if it has one."""
    if not settings.is_cpu:
        raise InputError(f"`providers` are onnxruntime's, and {folder} holds a .pt2 program. Drop the argument.")
    lookup = load_program(folder / manifest.file(EMBED_TOKENS)) if EMBED_TOKENS in manifest.components else None
    return load_program(folder / manifest.file(DECODER)), lookup
