"""A folder's tokenizer and chat template without transformers, whose import takes seconds.

transformers does not use tokenizer.json as it is: a tokenizer's class replaces parts of it. So the export records what
that came to, and the record holds only for the same files under the same transformers.
"""

from __future__ import annotations

import importlib.metadata
import json
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2.ext
import jinja2.parser
import jinja2.sandbox
import tokenizers

from exportkit.contract.manifest import TRANSFORMERS_CONFIG, Digest, TokenizerRecord
from exportkit.contract.tokenizer_files import VOCABULARY, tokenizer_files
from exportkit.system.files import read_json

TABLES = ("vocab", "merges")  # the large parts of a tokenizer's model, which stay in its file


def deciding_files(folder: Path) -> dict[str, Digest]:
    """All that has a say in which tokenizer transformers loads."""
    names = [*tokenizer_files(folder), "config.json", TRANSFORMERS_CONFIG, "chat_template.json"]
    return {name: Digest.of(folder / name) for name in names if (folder / name).is_file()}


def still_holds(record: TokenizerRecord, folder: Path) -> bool:
    return record.transformers == importlib.metadata.version("transformers") and record.files == deciding_files(folder)


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training, and renders as its body in a scope of its own."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _environment() -> jinja2.Environment:
    """What transformers documents for chat templates, but for `tojson`, which a single message does not need."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _Generation]
    )
    environment.filters["tojson"] = lambda *_, **__: _refuse("tojson is left to transformers")
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
    return environment


class PlainTokenizer:
    def __init__(self, core: tokenizers.Tokenizer, record: TokenizerRecord) -> None:
        self._core, self._record = core, record

    @classmethod
    def open(cls, folder: Path, record: TokenizerRecord) -> PlainTokenizer:
        """For a record that `still_holds`."""
        stored = read_json(folder / VOCABULARY)
        model = record.model | {name: stored["model"][name] for name in TABLES if name in stored["model"]}
        return cls(tokenizers.Tokenizer.from_str(json.dumps(stored | record.changes | {"model": model})), record)

    def as_chat(self, prompt: str) -> str | None:
        """None where it takes transformers to render the template, or to say what is wrong with it."""
        if not self._record.chat_template:
            return None
        call = {"messages": [{"role": "user", "content": prompt}], "add_generation_prompt": True}
        try:
            template = _environment().from_string(self._record.chat_template)
            return template.render(**call, tools=None, documents=None, **self._record.special_tokens)
        except Exception:  # a template is code, and may raise anything
            return None

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return self._core.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, ids: Any, skip_special_tokens: bool) -> str:
        return self._core.decode([ids] if isinstance(ids, int) else ids, skip_special_tokens=skip_special_tokens)
