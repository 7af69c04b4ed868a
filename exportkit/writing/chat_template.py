"""Keep a processor's chat template beside a tokenizer that has another."""

from __future__ import annotations

from pathlib import Path

from exportkit.contract.tokenizer_files import DEFAULT_TEMPLATE, template_files
from exportkit.loading.processor import ProcessorSource
from exportkit.writing.configs import write_json


def keep_chat_template(source: ProcessorSource, folder: Path) -> None:
    """After the tokenizer's files, as both read their template from one. Only a processor reads chat_template.json."""
    template, files = getattr(source.loaded, "chat_template", None), template_files(folder)
    template = template.get("default") if isinstance(template, dict) else template
    if not template or ("default" in files and files["default"].read_text(encoding="utf-8") == template):
        return
    if set(files) - {"default"}:  # beside which transformers refuses a chat_template.json
        (folder / DEFAULT_TEMPLATE).write_text(template, encoding="utf-8")
    else:
        write_json(folder / "chat_template.json", {"chat_template": template})
