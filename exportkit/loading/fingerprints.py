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
from collections.abc import Collection

import torch

from exportkit import progress
from exportkit.contract.manifest import Fingerprint
from exportkit.loading.weights import Skeleton, Weight

Tensor = torch.Tensor
_PROJECTIONS = 8
_SAME = 1e-6  # of a weight's norm: eight times the last bit of every element
_AT_ONCE = 2**17  # elements in fp64, which then stay in the processor's cache


def _vectors(side: str, length: int) -> Tensor:
    """[length, projections]. Manifests depend on these values, so they come from a standard and not from a library."""
    stream = bytearray(hashlib.shake_128(side.encode()).digest(length * _PROJECTIONS))
    uniform = torch.frombuffer(stream, dtype=torch.uint8).view(length, _PROJECTIONS).double()
    return (uniform - 127.5) * (math.sqrt(12) / 256)


def _fingerprint(weight: Weight) -> Fingerprint:
    """The leading axes of a stack all count as rows."""
    shape = weight.shape
    width = shape[-1] if len(shape) > 1 else 1
    left, right = _vectors("left", weight.size // width), _vectors("right", width)
    projections, squares, done = torch.zeros(_PROJECTIONS).double(), 0.0, 0
    for run in weight.runs():
        for part in run.reshape(-1, width).split(max(1, _AT_ONCE // width)):
            values = part.nan_to_num(0, 0, 0).double()
            projections += (left[done : done + len(part)] * (values @ right)).sum(0)
            squares += float(torch.linalg.vector_norm(values)) ** 2
            done += len(part)
        progress.advance(run.numel())
    norm, *rounded = (float(f"{each:.10g}") for each in (math.sqrt(squares), *projections.tolist()))
    return Fingerprint(shape, norm, tuple(rounded))


def _saved_weights(skeleton: Skeleton) -> dict[str, Weight]:
    """What a checkpoint stores, under its names there. Other buffers are computed, and not alike on every machine."""
    return {
        name: skeleton.weight_of(tensor) or Weight(name, tensor, skeleton.source_of(tensor))
        for name, tensor in skeleton.model.state_dict(keep_vars=True).items()
        if isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.numel()
    }


def read_in_part(skeleton: Skeleton) -> set[Weight]:
    """Tables and experts: the weights of which a call reads only what its tokens select."""
    model = skeleton.model
    tensors = [module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)]
    tensors += [parameter for name, parameter in model.named_parameters() if "expert" in name]
    return {weight for tensor in tensors if (weight := skeleton.weight_of(tensor))}


def _fingerprints(saved: dict[str, Weight], wanted: Collection[Weight]) -> dict[str, Fingerprint]:
    weights = [weight for weight in dict.fromkeys(saved.values()) if weight in wanted or weight.size == 1]
    with progress.long_step("Taking the weights' fingerprints", sum(weight.size for weight in weights)):
        taken = {weight: _fingerprint(weight) for weight in weights}
    return {name: taken[weight] for name, weight in saved.items() if weight in taken}


def fingerprints(skeleton: Skeleton, used: Collection[Weight]) -> dict[str, Fingerprint]:
    """Of the `used` weights, under each of their names, and of the scalars, which a graph holds as constants."""
    return _fingerprints(_saved_weights(skeleton), used)


def _distance(first: Fingerprint, second: Fingerprint) -> float:
    """About the norm of the two weights' difference, over their own."""
    if first.shape != second.shape or len(first.projections) != len(second.projections):
        return math.inf
    moved = math.dist(first.projections, second.projections) / math.sqrt(_PROJECTIONS)
    return moved / max(first.norm, second.norm, 1e-30)


def changed_weights(skeleton: Skeleton, recorded: dict[str, Fingerprint]) -> tuple[dict[str, float], list[str]]:
    """The recorded weights that differ in this model, with how far, and those that it does not have.

    Versions of transformers name some weights differently, so a name that the model lacks is looked for by value.
    One that is found unchanged under an adapter's layer differs: the graph has it without the adapter.
    """
    weights, shapes = _saved_weights(skeleton), {each.shape for each in recorded.values()}
    candidates = {weight for name, weight in weights.items() if name in recorded or weight.shape in shapes}
    current = _fingerprints(weights, candidates)
    distances = {name: _distance(each, current[name]) for name, each in recorded.items() if name in current}
    for name, each in recorded.items():
        under_adapter = current.get(name.removesuffix("weight") + "base_layer.weight")
        if name not in current and under_adapter and _distance(each, under_adapter) <= _SAME:
            distances[name] = math.inf
    absent = [
        name
        for name, each in recorded.items()
        if name not in current and not any(_distance(each, other) <= _SAME for other in current.values())
    ]
    return {name: distance for name, distance in distances.items() if not distance <= _SAME}, absent
