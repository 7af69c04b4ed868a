"""Tell whether a model still has the weights that a graph was made from.

Comparing outputs can't: a fine-tune may move a weight by less than its rounding, or only in rows that the scenarios'
tokens never read. A hash would tell, but would also reject the same adapter merged on another CPU, which moves the last
bit. So a fingerprint is a few projections `left @ weight @ right`, with fixed pseudo-random vectors of unit variance. A
change of any pattern moves each projection by about the change's own norm. Two weights count as one if that is within
fp32's rounding of theirs.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable

import torch

from exportkit.contract.manifest import Fingerprint
from exportkit.loading.weights import Skeleton, row_chunks

Tensor = torch.Tensor
_PROJECTIONS = 8
_SAME = 1e-6  # of a weight's norm: eight times the last bit of every element
_AT_ONCE = 2**17  # elements in fp64, which then stay in the processor's cache


def _vectors(side: str, length: int) -> Tensor:
    """[length, projections]. Manifests depend on these values, so they come from a standard and not from a library."""
    stream = bytearray(hashlib.shake_128(side.encode()).digest(length * _PROJECTIONS))
    uniform = torch.frombuffer(stream, dtype=torch.uint8).view(length, _PROJECTIONS).double()
    return (uniform - 127.5) * (math.sqrt(12) / 256)


def _fingerprint(skeleton: Skeleton, weight: Tensor) -> Fingerprint:
    shape = tuple(weight.shape)
    height, width = math.prod(shape[:1]), math.prod(shape[1:])
    left, right = _vectors("left", height), _vectors("right", width)
    projections, squares, step = torch.zeros(_PROJECTIONS).double(), 0.0, max(1, _AT_ONCE // width)
    for rows in row_chunks((height, width)):
        chunk = (skeleton.read(weight, rows) if shape else weight.detach()).reshape(-1, width)
        for part, lefts in zip(chunk.split(step), left[rows].split(step), strict=True):
            values = part.nan_to_num(0, 0, 0).double()
            projections += (lefts * (values @ right)).sum(0)
            squares += float(torch.linalg.vector_norm(values)) ** 2
    norm, *rounded = (float(f"{each:.10g}") for each in (math.sqrt(squares), *projections.tolist()))
    return Fingerprint(shape, norm, tuple(rounded))


def _weights(model: torch.nn.Module) -> dict[str, Tensor]:
    """What a checkpoint stores. Other buffers are computed, and not alike on every machine."""
    state = model.state_dict(keep_vars=True).items()
    return {
        name: each for name, each in state if isinstance(each, Tensor) and each.is_floating_point() and each.numel()
    }


def read_in_part(model: torch.nn.Module) -> list[Tensor]:
    """Tables and experts: the weights of which a call reads only what its tokens select."""
    tables = [module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)]
    return tables + [weight for name, weight in model.named_parameters() if "expert" in name]


def fingerprints(skeleton: Skeleton, used: Iterable[Tensor]) -> dict[str, Fingerprint]:
    """Of the `used` weights, under each of their names, and of the scalars, which a graph holds as constants."""
    weights, wanted = _weights(skeleton.model), {id(weight) for weight in used}
    distinct = {id(weight): weight for weight in weights.values() if id(weight) in wanted or weight.numel() == 1}
    taken = {key: _fingerprint(skeleton, weight) for key, weight in distinct.items()}
    return {name: taken[id(weight)] for name, weight in weights.items() if id(weight) in taken}


def _distance(first: Fingerprint, second: Fingerprint) -> float:
    """About the norm of the two weights' difference, over their own."""
    if first.shape != second.shape or len(first.projections) != len(second.projections):
        return math.inf
    moved = math.dist(first.projections, second.projections) / math.sqrt(_PROJECTIONS)
    return moved and moved / max(first.norm, second.norm, 1e-30)


def changed_weights(skeleton: Skeleton, recorded: dict[str, Fingerprint]) -> tuple[dict[str, float], list[str]]:
    """The recorded weights that differ in this model, with how far, and those that it does not have.

    Versions of transformers name some weights differently, so a name that the model lacks is looked for by value.
    One that is found unchanged under an adapter's layer differs: the graph has it without the adapter.
    """
    weights, shapes = _weights(skeleton.model), {each.shape for each in recorded.values()}
    candidates = (weight for name, weight in weights.items() if name in recorded or tuple(weight.shape) in shapes)
    found = fingerprints(skeleton, candidates)
    distances = {name: _distance(each, found[name]) for name, each in recorded.items() if name in found}
    for name, each in recorded.items():
        under_adapter = found.get(name.removesuffix("weight") + "base_layer.weight")
        if name not in found and under_adapter and _distance(each, under_adapter) <= _SAME:
            distances[name] = math.inf
    absent = [
        name
        for name, each in recorded.items()
        if name not in found and not any(_distance(each, other) <= _SAME for other in found.values())
    ]
    return {name: distance for name, distance in distances.items() if not distance <= _SAME}, absent
