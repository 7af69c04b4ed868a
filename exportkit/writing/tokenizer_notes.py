"""Say where a folder's tokenizer disagrees with the graph, with the generation settings, or with its own source."""

from __future__ import annotations

from pathlib import Path

from exportkit.contract.options import HEAD_TASKS
from exportkit.contract.spec import DecoderSpec
from exportkit.errors import InputError
from exportkit.loading.checkpoint import CONFIG
from exportkit.loading.generation import stop_tokens
from exportkit.loading.processor import Processor
from exportkit.loading.source import Source
from exportkit.loading.tokenizer import Tokenizer, TokenizerSource, load_tokenizer
from exportkit.writing.tokenizer import is_complete

_SAMPLE = "It's 2024 (or so)...  two  spaces,\n\n\tTABS, 12345 and caf\xe9 \u4f60\u597d"
_WAY_OUT = "If the model was trained with another tokenizer, pass that as --tokenizer."


def _sample_ids(tokenizer: Tokenizer) -> list[int] | None:
    added = "".join(sorted(str(token) for token in tokenizer.added_tokens_decoder.values()))
    try:
        return tokenizer.encode(_SAMPLE + added, verbose=False)
    except Exception:  # some take only their own alphabet, or no special token in a text
        return None


def _behaviour(tokenizer: Tokenizer) -> dict[str, object]:
    return {
        "size": len(tokenizer),
        "special tokens": (tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id),
        "padding side": tokenizer.padding_side,
        "chat templates": tokenizer.chat_template,
        "ids for a sample text": _sample_ids(tokenizer),
    }


def differences(first: Tokenizer, second: Tokenizer) -> list[str]:
    theirs = _behaviour(second)
    return [name for name, value in _behaviour(first).items() if value != theirs[name]]


def _on_loading_back(source: TokenizerSource, processor: Processor | None, folder: Path) -> list[str]:
    """The config beside a tokenizer's files has a say in its class, and saving may lose what was done to an object."""
    if source.folder and is_complete(source.folder) and (source.folder / CONFIG).is_file():
        return []
    loaded_back: Tokenizer = load_tokenizer(folder, source.trust_remote_code)
    own = getattr(source.loaded, "chat_template", None)
    if not own and loaded_back.chat_template == getattr(processor, "chat_template", None):
        loaded_back.chat_template = own  # it has found the processor's file
    if changed := differences(source.loaded, loaded_back):
        return [f"Loaded from the export, the tokenizer differs from its source in its {' and '.join(changed)}."]
    return []


def _is_padding(rows: int, used: int) -> bool:
    """Many tables are rounded up for the sake of speed, some with room for further tokens."""
    return rows % 8 == 0 and rows - used <= max(128, rows // 10)


def _on_table(tokenizer: Tokenizer, spec: DecoderSpec, stops: list[int]) -> list[str]:
    used, rows = max(len(tokenizer), 1 + max(tokenizer.added_tokens_decoder, default=0)), spec.token_count
    if used > rows:
        return [
            f"The tokenizer has {used:,} tokens, and the embedding table only {rows:,} rows: the model can't read a "
            f"text with the others, such as {tokenizer.convert_ids_to_tokens(used - 1)!r}. {_WAY_OUT}"
        ]
    if unknown := [token for token in stops if token >= used]:
        return [f"The model stops at token {unknown[0]}, and the tokenizer has only {used:,} tokens. {_WAY_OUT}"]
    if used < rows and not _is_padding(rows, used):
        return [f"The embedding table has {rows:,} rows, and the tokenizer only {used:,} tokens. {_WAY_OUT}"]
    return []


def _on_stopping(tokenizer: Tokenizer, stops: list[int]) -> list[str]:
    if tokenizer.eos_token_id in (None, *stops):
        return []
    return [
        f"The tokenizer ends a text with {tokenizer.eos_token!r} ({tokenizer.eos_token_id}), at which the generation "
        "settings don't stop. If they should, pass a --generation-config with it in eos_token_id."
    ]


def tokenizer_notes(source: Source, spec: DecoderSpec, folder: Path) -> list[str]:
    notes, generates = source.tokenizer.notes, source.task not in HEAD_TASKS
    stops = stop_tokens(source.generation_config) if generates else []
    try:
        if (tokenizer := source.tokenizer.loaded) is None:
            return list(notes)
        notes = [*notes, *_on_table(tokenizer, spec, stops), *(_on_stopping(tokenizer, stops) if generates else ())]
        return notes + _on_loading_back(source.tokenizer, source.processor.loaded, folder)
    except InputError as error:  # the graph is of use without it
        return [*notes, str(error).replace(str(folder), "the export")]
