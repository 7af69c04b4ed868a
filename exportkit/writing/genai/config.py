"""genai_config.json, and notes on whatever genai would do otherwise than transformers."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx_ir as ir

from exportkit.contract.manifest import Manifest
from exportkit.contract.signature import DECODER
from exportkit.contract.spec import DecoderSpec
from exportkit.errors import InputError
from exportkit.loading.source import Source
from exportkit.loading.tokenizer import Tokenizer
from exportkit.writing.configs import write_json
from exportkit.writing.genai.graph import batch_note, describe_graph, why_it_cannot_run
from exportkit.writing.genai.search import Settings, describe_search
from exportkit.writing.genai.tokenizer import adapt_tokenizer


def _padding(spec: DecoderSpec, stated: int | None, stops: list[int], tokenizer: Tokenizer | None) -> int:
    """An id with which no prompt ends, for genai takes any at a prompt's end for padding. It decodes to nothing."""
    if not spec.is_plain:
        return spec.token_count  # makes the graph raise: padding on the right would pass through the states
    if tokenizer is None:
        return stated if stated is not None and stated not in stops and stated < spec.token_count else -1
    added = tokenizer.added_tokens_decoder
    special = [token for token in added if added[token].special and token < spec.token_count]
    candidates = [stated, tokenizer.pad_token_id]
    if tokenizer.is_fast and getattr(tokenizer.backend_tokenizer.model, "byte_fallback", False):
        candidates.append(tokenizer.unk_token_id)  # it encodes no text as that, and decodes a stray id to "<unk>"
    candidates += [token for token in reversed(special) if re.search("reserved|unused", added[token].content)]
    for token in candidates:
        if token is not None and token in special and token not in (*stops, tokenizer.eos_token_id):
            return int(token)
    last = spec.token_count - 1  # ONNX's Gather reads that same row for -1
    return last if last >= len(tokenizer) and last not in stops else -1


def _special_tokens(source: Source, spec: DecoderSpec, tokenizer: Tokenizer | None, notes: list[str]) -> Settings:
    def stated(name: str) -> Any:
        token = getattr(source.generation_config, name)
        return getattr(source.config.get_text_config(), name, None) if token is None else token

    start, eos, pad = map(stated, ("bos_token_id", "eos_token_id", "pad_token_id"))
    stops = [token for token in (eos if isinstance(eos, list | tuple) else [eos]) if token in range(spec.vocab_size)]
    if not stops:
        stops = [pad if pad in range(spec.vocab_size) else 0]
        notes.append(f"onnxruntime-genai needs an eos_token_id. The model has none, so it stops at token {stops[0]}.")
    tokens = {"eos_token_id": stops if stops[1:] else stops[0], "pad_token_id": _padding(spec, pad, stops, tokenizer)}
    return tokens if start is None else tokens | {"bos_token_id": start}


def write_genai_config(source: Source, manifest: Manifest, folder: Path) -> list[str]:
    """For the default graph, if genai can run it. Returns the notes: why it can't, or where it falls short."""
    if manifest.options.format != "onnx":
        return []
    spec, graph = manifest.spec, ir.load(folder / manifest.file(DECODER)).graph
    if reason := why_it_cannot_run(manifest, graph):
        return [f"There is no config for onnxruntime-genai: {reason}."]
    notes, tokenizer = [], None
    with suppress(InputError):  # a broken one has a note of its own
        tokenizer = source.tokenizer.loaded
    if tokenizer is not None and (flaws := adapt_tokenizer(tokenizer, folder)):
        notes.append(f"Give onnxruntime-genai token ids, and don't use its own tokenizer: {'; '.join(flaws)}.")
    search, context = describe_search(source.generation_config.to_diff_dict(), manifest, notes)
    model = describe_graph(manifest) | {"context_length": context} | _special_tokens(source, spec, tokenizer, notes)
    write_json(folder / "genai_config.json", {"model": model, "search": search})
    if note := batch_note(spec, graph, context):
        notes.append(note)
    return notes
