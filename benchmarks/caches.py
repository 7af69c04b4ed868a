"""The size of the state on a long chat, with --cache window against dynamic, and the time of a decode step.

The models have random weights and narrow layers, with the cache of Gemma 3 270M: 18 layers of one head of 256.
"""

import statistics
import tempfile
import time
from pathlib import Path

import torch

import exportkit
from benchmarks.support import THREADS, in_turns
from models.tiny import tiny_model

SHAPE = {"num_hidden_layers": 18, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 256}
SHAPE |= {"sliding_window": 512, "max_position_embeddings": 32768}
MODELS = {"gemma3_text": {"layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 3}, "mistral": {}}
LENGTHS, TURN, ANSWER = (1024, 4096, 16384), 248, 8


class Chat:
    def __init__(self, folder):
        self.lm, self.cache = exportkit.load(folder, threads=THREADS), None

    def say(self, count):
        start = time.perf_counter()
        self.cache = self.lm(torch.randint(3, 100, (1, count)), cache=self.cache, logits_to_keep=1).cache
        return time.perf_counter() - start

    def talk_until(self, length):
        while self.cache is None or self.cache.get_seq_length() < length:
            for count in (TURN, *[1] * ANSWER):
                self.say(count)

    def step_seconds(self):
        """The mean, over enough steps for a window's buffer to overflow."""
        return statistics.mean(self.say(1) for _ in range(130))

    def state_bytes(self):
        return sum(each.nbytes for each in self.cache.state.values())


def run():
    found = {}
    for name, changes in MODELS.items():
        model = tiny_model(name, **SHAPE, **changes)
        with tempfile.TemporaryDirectory() as scratch:
            chats = {
                cache: Chat(exportkit.export(model, Path(scratch, cache), cache=cache, check=False).path)
                for cache in ("dynamic", "window")
            }
            for length in LENGTHS:
                for cache, chat in chats.items():
                    chat.talk_until(length)
                    found[f"{name} {cache} {length}"] = {"state MiB": chat.state_bytes() / 2**20}
            for cache, times in in_turns({cache: chat.step_seconds for cache, chat in chats.items()}, 3).items():
                found[f"{name} {cache} {LENGTHS[-1]}"]["step ms"] = 1e3 * statistics.median(times)
    return {"caches": found}
