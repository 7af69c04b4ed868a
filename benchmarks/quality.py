"""Size and KL beside llama.cpp, for three models, on four kinds of text that neither side calibrates on."""

import argparse
import json
import re
import sys
import textwrap
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

import exportkit
from benchmarks.gguf_peer import IMATRIX, LlamaLoop, dequantized, gguf
from benchmarks.peers import CACHE, SMOLLM2, checkpoint
from benchmarks.support import graph_bytes, ours
from exportkit.parity.quality import agreement

MODELS = (SMOLLM2, "HuggingFaceTB/SmolLM2-360M-Instruct", "EleutherAI/pythia-70m")
KINDS = ("Q4_K_M", "Q4_K_M" + IMATRIX, "Q4_0", "Q8_0")
LENGTH = 512


def _prose(name):
    """From the middle of a text of the Canterbury corpus, with its lines unwrapped."""
    paragraphs = re.split(r"\n\s*\n", (CACHE / "canterbury" / f"{name}.txt").read_text("latin-1"))
    return "\n\n".join(" ".join(each.split()) for each in paragraphs[len(paragraphs) // 2 :])


def _chat(turns, tokenizer):
    if not tokenizer.chat_template:
        return "\n\n".join(f"{role}: {content}" for role, content in turns)
    return tokenizer.apply_chat_template([{"role": role, "content": text} for role, text in turns], tokenize=False)


def held_out(tokenizer):
    """The manual and the code are Python's own. The chats are model-written."""
    chats = json.loads((Path(__file__).parent / "texts" / "chat.json").read_text("utf-8"))
    by_kind = {
        "prose": [_prose("alice29"), _prose("lcet10")],
        "manuals": [topics["debugger"], topics["calls"]],
        "code": [Path(module.__file__).read_text()[10_000:] for module in (argparse, textwrap)],
        "chat": [_chat(turns, tokenizer) for turns in chats[1:]],
    }
    return {
        kind: [tokenizer(text[: 12 * LENGTH], return_tensors="pt").input_ids[:, :LENGTH] for text in texts]
        for kind, texts in by_kind.items()
    }


def judge(hub_id):
    """A function that gives the mean KL of a side, and that on each kind. A side turns ids into logits."""
    rows = held_out(transformers.AutoTokenizer.from_pretrained(checkpoint(hub_id)))
    eager = transformers.AutoModelForCausalLM.from_pretrained(checkpoint(hub_id), dtype=torch.float32)
    expected = {kind: torch.cat([eager(ids).logits[0] for ids in rows[kind]]) for kind in rows}

    def kl(side):
        found = {kind: torch.cat([torch.as_tensor(side(ids))[0] for ids in rows[kind]]) for kind in rows}
        by_kind = {kind: round(agreement(kind, expected[kind], found[kind]).kl, 5) for kind in rows}
        return {"kl": round(sum(by_kind.values()) / len(by_kind), 5)} | by_kind

    return kl


@torch.no_grad()
def of_model(hub_id):
    folders = {f"exportkit {kind}": ours("--quantize", kind, hub_id=hub_id) for kind in ("int4", "int8")}
    kl, found = judge(hub_id), {}
    for name, folder in folders.items():
        model = exportkit.load(folder)
        found[name] = {"bytes": graph_bytes(folder)} | kl(lambda ids, model=model: model(ids).logits)
    for kind in KINDS:
        path = gguf(hub_id, kind)
        found[kind] = {"bytes": path.stat().st_size} | kl(LlamaLoop(path, all_logits=True).logits)
    eager = transformers.AutoModelForCausalLM.from_pretrained(checkpoint(hub_id), dtype=torch.float32)
    for kind in ("Q4_K_M" + IMATRIX, "Q8_0") if eager.config.model_type == "llama" else ():
        dequantized(eager, gguf(hub_id, kind))
        found[f"{kind}, exact activations"] = kl(lambda ids: eager(ids).logits)
    return found


def run(models=MODELS):
    return {f"quality of {hub_id}": of_model(hub_id) for hub_id in models}


if __name__ == "__main__":
    print(json.dumps(run(sys.argv[1:]), indent=1))
