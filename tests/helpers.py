import collections
import json
import os
import re
import shutil
import string
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import tokenizers
import torch
import transformers

from exportkit.compat.transformers import IS_V5
from models.tiny import tiny_model

ROOT = Path(__file__).parent.parent
needs_v5 = pytest.mark.skipif(not IS_V5, reason="needs transformers 5")
CHAT = "{% for message in messages %}[{{ message.content }}]{% endfor %}{% if add_generation_prompt %}>{% endif %}"


def slow_if(cases, is_slow):
    """The cases of a test, with some of them left to `make test-slow`."""
    return [pytest.param(case, marks=pytest.mark.slow if is_slow(case) else ()) for case in cases]


def tiny_tokenizer():
    """One token for each printable character: 103 in all, fewer than the tiny models' 128 embeddings."""
    tokens = ["<pad>", "<s>", "</s>", *string.printable]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({token: index for index, token in enumerate(tokens)}, []))
    core.decoder = tokenizers.decoders.Fuse()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=CHAT, padding_side="left", **special
    )


def save_checkpoint(model, folder, **options):
    model.save_pretrained(folder, **options)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def copy_of(folder, tmp_path, name="copy"):
    return shutil.copytree(folder, tmp_path / name)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def graph_of(folder, weights=False):
    return onnx.load(folder / "onnx" / "model.onnx", load_external_data=weights)


def scopes(graph):
    yield graph
    for attribute in (each for node in graph.node for each in node.attribute if each.HasField("g")):
        yield from scopes(attribute.g)


def constants(graph):
    return {tensor.name: tensor for scope in scopes(graph) for tensor in scope.initializer}


def operators(folder):
    return collections.Counter(node.op_type for node in graph_of(folder).graph.node)


def tokens(batch, length, seed=0):
    return torch.randint(3, 100, (batch, length), generator=torch.Generator().manual_seed(seed))


def assert_close(actual, expected):
    expected = torch.as_tensor(expected).detach()
    torch.testing.assert_close(torch.as_tensor(actual), expected, rtol=0, atol=1e-4 * float(expected.abs().max()))


def assert_all_passed(report):
    assert [(each.name, each.explanation) for each in report.scenarios if each.status != "passed"] == []
    assert report.passed


def run_python(*arguments, env=None, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}), timeout=300, **options)


def cli(*arguments, **options):
    return run_python("-m", "exportkit", *arguments, stdin=subprocess.DEVNULL, **options)


def rope_model(kind):
    """A tiny model whose frequencies switch after 8 tokens."""
    if kind == "dynamic":
        return tiny_model("llama", max_position_embeddings=8, rope_scaling={"rope_type": "dynamic", "factor": 4.0})
    scaling = {"type": "longrope", "short_factor": [1.0] * 8, "long_factor": [float(n) for n in range(2, 10)]}
    return tiny_model("phi3", original_max_position_embeddings=8, sliding_window=None, rope_scaling=scaling)


def examples(page, language="python"):
    """The code blocks of a page of the manual."""
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
