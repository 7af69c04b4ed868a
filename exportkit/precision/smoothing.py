"""Even out a product's inputs: multiply each by a factor, and divide its column of the matrix by the same.

The kernel rounds the activations in blocks as well as the weights, and a block's largest value sets its step. A few
channels are tens of times larger than the others. They coarsen their neighbours, and magnify the error of their own
column. Within a block, both errors grow with the inputs' energy times the columns' energy. That product is least when
each input's energy is in the same ratio to its column's, which gives the factors.

After an RMS norm the factors cost nothing, since its weight takes them in. Any other multiplication takes time, so only
the products that gain the most get one.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir
import torch

from exportkit.loading.weights import Matrix, Weight
from exportkit.lowering.emitter import Value, operands
from exportkit.lowering.graph import Graph
from exportkit.lowering.nodes import Linear
from exportkit.lowering.tensors import weight_of
from exportkit.precision.blocks import BLOCK, padded
from exportkit.precision.sensitivity import Sensitivity
from exportkit.precision.streaming import Tensor

FACTORS = ".factors"  # ends their initializer's name

# Of the ratio of the energies. At 4 bits, passing errors on already takes up a part of what loud inputs cost.
_POWERS = {"int8": 0.25, "int4": 0.16}
_DAMPING = 0.4  # of the median energy: an input that calibration finds quiet may be loud on other text
_RANGE = (1 / 16, 2)
_SHARE = 0.8  # of what all the multiplications that take time would gain
_LEAST_GAIN = 0.05  # of a product's own error
_NORMS = {"SimplifiedLayerNormalization": 1, "SkipSimplifiedLayerNormalization": 2}  # with their weight's place


@dataclass(frozen=True, eq=False)
class Smoothing:
    """Matrices with the same input share one."""

    name: str
    factors: Tensor  # one for each input. fp16 holds them exactly


def _norm_before(x: Value, readers: int) -> ir.Node | None:
    """The norm that makes this value, if it has no further reader than so many."""
    node = x.producer()
    is_own = len(x.uses()) == readers and not x.is_graph_output()
    return node if node and node.op_type in _NORMS and x is node.outputs[0] and is_own else None


def _by_input(graphs: Sequence[Graph], weights: Set[Weight], tables: Set[Weight]) -> list[list[Linear]]:
    """Without the matrices that are in several products. A table stands alone: its lookups take the factors too."""
    products = [Linear.of(node) for graph in graphs for node in graph.nodes(Linear.OP_TYPE)]
    counts, groups = Counter(weight_of(each.weights[0]) for each in products), defaultdict[object, list[Linear]](list)
    for linear in products:
        if (weight := weight_of(linear.weights[0])) in weights and counts[weight] == 1:
            groups[weight if weight in tables else linear.x].append(linear)
    return list(groups.values())


def _column_energy(matrix: Matrix, sensitivity: Sensitivity) -> Tensor:
    return torch.stack([sensitivity.by_output[rows] @ part.square() for rows, part in matrix.chunks()]).sum(0)


def _error(inputs: Tensor, columns: Tensor) -> float:
    """Up to a constant."""
    return float(padded(inputs).view(-1, BLOCK).sum(1) @ padded(columns).view(-1, BLOCK).sum(1))


class _Offer(NamedTuple):
    gain: float
    is_free: bool
    smoothing: dict[Weight, Smoothing]


def _offer(group: list[Linear], sensitivities: Mapping[Weight, Sensitivity], power: float) -> _Offer:
    matrices = [Matrix(weight_of(linear.weights[0]), linear.transposed) for linear in group]
    own = [sensitivities[matrix.weight] for matrix in matrices]
    inputs = torch.stack([each.by_input for each in own]).sum(0).double()
    inputs += _DAMPING * inputs.median()
    columns = torch.stack(list(map(_column_energy, matrices, own))).sum(0).double()
    columns /= sum(each.by_output.sum() for each in own)
    factors = (columns / inputs) ** power
    factors = (factors / factors.nanmedian()).nan_to_num(1).clamp(*_RANGE).half().float()
    before, after = _error(inputs, columns), _error(inputs * factors.square(), columns / factors.square())
    gain = before - after if after < (1 - _LEAST_GAIN) * before else 0
    smoothing = dict.fromkeys((each.weight for each in matrices), Smoothing(matrices[0].weight.name, factors))
    return _Offer(gain, _norm_before(group[0].x, len(group)) is not None, smoothing)


def choose_smoothing(
    graphs: Sequence[Graph], sensitivities: Mapping[Weight, Sensitivity], tables: Set[Weight]
) -> dict[Weight, Smoothing]:
    power = _POWERS[str(graphs[0].options.quantize)]
    offers = [_offer(group, sensitivities, power) for group in _by_input(graphs, sensitivities.keys(), tables)]
    wanted, chosen = _SHARE * sum(offer.gain for offer in offers if not offer.is_free), dict[Weight, Smoothing]()
    for offer in sorted(offers, key=lambda offer: -offer.gain):
        if offer.gain and (offer.is_free or wanted > 0):
            chosen |= offer.smoothing
            wanted -= 0 if offer.is_free else offer.gain
    return chosen


def smooth_in_norms(graph: Graph) -> bool:
    """Multiply a norm's weight by the factors, which onnxruntime does once on loading, in place of its result."""
    is_changed = False
    for node in graph.nodes("Mul"):
        x, factors = operands(node)
        if str(factors.name).endswith(FACTORS) and (norm := _norm_before(x, 1)):
            place = _NORMS[norm.op_type]
            norm.replace_input_with(place, graph.g.op("Mul", operands(norm)[place], factors))
            graph.replace(node.outputs[0], x)
            is_changed = True
    return is_changed
