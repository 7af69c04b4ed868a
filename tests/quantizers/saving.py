"""What these scripts share. Each has one library save the cases that it is given, and run them in fp32.

They run in processes of their own, since some of the libraries patch transformers and torch on import.
"""

import importlib.util
import json
import sys
import types
from pathlib import Path

import torch
from helpers import edit_json, save_checkpoint, tokens
from quantized_checkpoints import save_tensors

from models.tiny import tiny_model

IDS = tokens(2, 24)


def run(write):
    """`write(folder, **case)` saves a checkpoint, and returns the library's own model of it."""
    for name, case in json.loads(sys.argv[2]).items():
        folder = Path(sys.argv[1], name)
        model = write(folder, **case)
        with torch.no_grad():
            torch.save(model.eval()(IDS).logits, folder / "logits.pt")


def small(model_type="llama", **settings):
    sizes = {"n_layer": 1} if model_type == "gpt2" else {"num_hidden_layers": 1, "intermediate_size": 128}
    kinds = {"layer_types": ["full_attention"]} if model_type == "gpt_oss" else {}
    return tiny_model(model_type, **sizes | kinds | settings)


def bare_package(name):
    """Makes a package's modules importable without its __init__, which needs an older transformers."""
    package = types.ModuleType(name)
    package.__path__ = importlib.util.find_spec(name).submodule_search_locations
    sys.modules[name] = package


def projections(model):
    kinds = ("Linear", "Conv1D")
    return {path: each for path, each in model.named_modules() if type(each).__name__ in kinds and path != "lm_head"}


def save_with(model, layers, folder, settings):
    """`layers` are the library's modules, which take the place of those at their paths."""
    save_checkpoint(model, folder)
    tensors = {key: each for key, each in model.state_dict().items() if key.rpartition(".")[0] not in layers}
    for path, layer in layers.items():
        tensors |= layer.state_dict(prefix=f"{path}.")
    save_tensors(tensors, folder)
    edit_json(folder / "config.json", quantization_config=settings)
