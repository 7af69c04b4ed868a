"""Tiny fine-tunes, and what an export of one would ship."""

import json

import peft
import torch
import transformers
from helpers import CHAT, assert_close, tiny_tokenizer, tokens

from exportkit.contract.options import GraphOptions
from exportkit.loading.source import open_source
from exportkit.writing.configs import write_configs
from exportkit.writing.tokenizer import write_tokenizer
from models.tiny import tiny_model

IDS = tokens(2, 6)
TEMPLATES = {"default": CHAT, "tool_use": "{{ tools | length }} tools " + CHAT}
OWN_TOKENIZER = """
import transformers
from .ranks import read_ranks

class RankTokenizer(transformers.PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "%s"}
    vocab_size = property(lambda self: len(self.ranks))

    def __init__(self, vocab_file, **settings):
        self.ranks = read_ranks(vocab_file)
        super().__init__(**settings)

    def get_vocab(self):
        return dict(self.ranks)

    def _tokenize(self, text):
        return [letter for letter in text.lower() if letter in self.ranks]

    def _convert_token_to_id(self, token):
        return self.ranks[token]

    def _convert_id_to_token(self, index):
        return list(self.ranks)[index]

    def save_vocabulary(self, *_, **__):
        raise NotImplementedError
"""


def small(model_type="llama", **settings):
    return tiny_model(model_type, num_hidden_layers=1, **settings)


def trained(model, config):
    """With every trainable tensor moved, as training would."""
    torch.manual_seed(0)
    adapted = peft.get_peft_model(model, config).eval()
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
    return adapted


def lora(model, **settings):
    return trained(
        model, peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj"], "task_type": "CAUSAL_LM"} | settings)
    )


def with_tokens(count):
    """The tiny tokenizer, grown to this size."""
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([f"<new{index}>" for index in range(len(tokenizer), count)], special_tokens=True)
    return tokenizer


def save_own_tokenizer(folder, vocabulary="letters.tiktoken"):
    """A tokenizer that is a file of ranks and two modules. "a" is token 0."""
    folder.mkdir(exist_ok=True)
    (folder / "tokenization_rank.py").write_text(OWN_TOKENIZER % vocabulary)
    (folder / "ranks.py").write_text(
        "import pathlib\ndef read_ranks(path):\n"
        "    return {letter: rank for rank, letter in enumerate(pathlib.Path(path).read_text('utf-8'))}\n"
    )
    (folder / vocabulary).write_text(
        "abcdefghijklmnopqrstuvwxyz " + "".join(map(chr, range(256, 357))), encoding="utf-8"
    )
    classes = {"AutoTokenizer": ["tokenization_rank.RankTokenizer", None]}
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "RankTokenizer", "auto_map": classes}))
    return folder


def assert_loads_as(source, model, ids=IDS):
    for ours in (source.eager(), source.merged()):
        assert_close(ours(ids).logits, model(ids).logits)


def shipped(model, folder, **how):
    """The tokenizer of an export, written without its graph."""
    source = open_source(model, **how)
    folder.mkdir()
    write_tokenizer(source, folder)
    write_configs(source, GraphOptions(), folder)
    return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=source.trust_remote_code)
