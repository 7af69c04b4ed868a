"""Record how transformers reads a folder's tokenizer, for `runtime/text.py`."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import transformers

from exportkit.compat.transformers import is_stock_tokenizer
from exportkit.contract.manifest import TokenizerRecord
from exportkit.contract.tokenizer_files import VOCABULARY, own_classes
from exportkit.errors import InputError
from exportkit.loading.checkpoint import CONFIG
from exportkit.loading.tokenizer import Tokenizer, TokenizerSource, load_tokenizer
from exportkit.runtime.text import TABLES, PlainTokenizer, deciding_files
from exportkit.system.files import read_json
from exportkit.writing.tokenizer import is_complete

_CHOOSE_THE_CLASS = ("model_type", "model_name", "tokenizer_class", "configuration_files")  # in config.json
_SAMPLE = " It's  2024 , isn't it ?\n\tcaf\xe9 \u4f60\u597d . "


def _as_in_export(source: TokenizerSource, folder: Path) -> Tokenizer | None:
    """The source's own will do, if its files were copied and the two configs choose alike."""
    origin = source.folder
    if origin and is_complete(origin) and (origin / CONFIG).is_file():
        theirs, ours = read_json(origin / CONFIG), read_json(folder / CONFIG)
        if all(theirs.get(name) == ours.get(name) for name in _CHOOSE_THE_CLASS):
            return source.loaded
    return load_tokenizer(folder)


def _tables(model: dict[str, Any]) -> tuple[object, object]:
    """Older files spell a merge as one string."""
    merges = model.get("merges")
    return model.get("vocab"), merges and [each.split(" ") if isinstance(each, str) else each for each in merges]


def _agrees(plain: PlainTokenizer, tokenizer: Tokenizer) -> bool:
    text = _SAMPLE + (tokenizer.eos_token or "")
    ids = tokenizer(text, verbose=False)["input_ids"]
    return (
        plain.encode(text, True) == ids
        and plain.encode(text, False) == tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        and (decoded := plain.decode(ids, True)) == tokenizer.decode(ids, skip_special_tokens=True)
        and (" ," in decoded or not tokenizer.clean_up_tokenization_spaces)  # which shows that the setting is ignored
    )


def _with_template(record: TokenizerRecord, tokenizer: Tokenizer) -> TokenizerRecord:
    messages = [{"role": "user", "content": _SAMPLE}]
    try:
        whole = replace(record, chat_template=tokenizer.get_chat_template())
        expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    except Exception:  # there is none, or it fails, as `generate --chat` will say
        return record
    return whole if PlainTokenizer(tokenizer.backend_tokenizer, whole).as_chat(_SAMPLE) == expected else record


def record_tokenizer(source: TokenizerSource, folder: Path) -> TokenizerRecord | None:
    """None unless the `tokenizers` library does all of its work."""
    if not (folder / VOCABULARY).is_file() or own_classes(folder) or (folder / "tekken.json").exists():
        return None
    try:
        tokenizer = _as_in_export(source, folder)
    except InputError:  # the summary has a note on that
        return None
    if tokenizer is None or not is_stock_tokenizer(tokenizer):
        return None
    loaded = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
    stored, model = read_json(folder / VOCABULARY), loaded.pop("model")
    if _tables(model) != _tables(stored.get("model", {})):
        return None
    record = TokenizerRecord(
        transformers.__version__,
        deciding_files(folder),
        {name: value for name, value in loaded.items() if stored.get(name) != value},
        {name: value for name, value in model.items() if name not in TABLES},
        tokenizer.special_tokens_map,
    )
    try:
        agrees = _agrees(PlainTokenizer(tokenizer.backend_tokenizer, record), tokenizer)
    except Exception:  # some take only their own alphabet
        return None
    return _with_template(record, tokenizer) if agrees else None
