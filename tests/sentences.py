"""Folders as sentence-transformers saves them."""

import json

import torch
from safetensors.torch import save_file

DENSE = {"in_features": 64, "out_features": 8, "bias": True, "activation_function": "torch.nn.modules.activation.Tanh"}


def write(path, data):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(data))


def add_modules(folder, pooling, *others):
    """`others` are each a kind and its config, or None. Returns the weights of the Dense ones."""
    modules, weights = [("Transformer", "")], []
    generator = torch.Generator().manual_seed(0)
    for number, (kind, config) in enumerate((("Pooling", pooling), *others), 1):
        modules.append((kind, name := f"{number}_{kind}"))
        if config is not None:
            write(folder / name / "config.json", config)
        if kind == "Dense":
            shape = config["out_features"], config["in_features"]
            sizes = {"linear.weight": shape} | ({"linear.bias": shape[:1]} if config["bias"] else {})
            sizes |= {"residual.weight": shape} if config.get("use_residual") and len(set(shape)) > 1 else {}
            weights.append({key: 0.1 * torch.randn(size, generator=generator) for key, size in sizes.items()})
            save_file(weights[-1], folder / name / "model.safetensors")
    listed = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate(modules)
    ]
    write(folder / "modules.json", listed)
    return weights
