"""Write tiny exports with the installed exportkit, and the tokens that it generates from them.

`test_released.py` holds every later version to these folders, so they are written once and never again. To add a
release, check it out and run this from the repository's root:

    PYTHONPATH=tests python -m released.write tests/released/VERSION

That writes the folders as VERSION.tar.xz and the interface as VERSION.json. The tests find both by themselves.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from released.interface import describe

import exportkit
from models.tiny import tiny_model

SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
SOURCES = {
    "llama": SMALL | {"num_hidden_layers": 2},
    "lfm2": SMALL | {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
}
EXPORTS = {
    "ort": ("llama", {}),
    "web": ("llama", {"target": "web"}),
    "portable": ("llama", {"target": "portable"}),
    "fp16": ("llama", {"dtype": "fp16"}),
    "int8": ("llama", {"quantize": "int8"}),
    "int4": ("llama", {"quantize": "int4"}),
    "pt2": ("llama", {"format": "pt2"}),
    "embeds": ("llama", {"inputs_embeds": True, "hidden_states": True, "logits": "last"}),
    "hybrid": ("lfm2", {}),
}
PROMPT = {"input_ids": [[0, 0, 17, 42, 9], [5, 88, 23, 61, 30]], "attention_mask": [[0, 0, 1, 1, 1], [1, 1, 1, 1, 1]]}


def write_json(entries, path):
    lines = ",\n".join(f" {json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
    path.write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")


def write(root):
    for model_type, settings in SOURCES.items():
        tiny_model(model_type, **settings).save_pretrained(root / "sources" / model_type)
    record = {}
    for name, (source, options) in EXPORTS.items():
        # A live model, so that the folder names no path.
        model = transformers.AutoModelForCausalLM.from_pretrained(root / "sources" / source)
        model.name_or_path = model.config.name_or_path = ""
        lm = exportkit.load(exportkit.export(model, root / name, **options).path)
        inputs = {key: torch.tensor(rows) for key, rows in PROMPT.items()}
        tokens = lm.generate(**inputs, max_new_tokens=8, do_sample=False).tolist()
        record[name] = {"source": source, "options": options, "prompt": PROMPT, "tokens": tokens}
    write_json(record, root / "record.json")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write(Path(scratch))
        shutil.make_archive(sys.argv[1], "xztar", scratch)
        write_json(describe(exportkit.load(Path(scratch) / "ort")), Path(f"{sys.argv[1]}.json"))
