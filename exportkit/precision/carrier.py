"""Decide which of a quantized checkpoint's matrices keep their codes, and tell the summary about the others."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from exportkit.contract.options import GraphOptions
from exportkit.errors import some
from exportkit.loading.codes import Coded
from exportkit.loading.schemes.matrices import Computed, Transposed
from exportkit.loading.source import Source
from exportkit.loading.stored import StoredTensor
from exportkit.loading.weights import Matrix, Skeleton, Storage, Weight
from exportkit.lowering.graph import Graph
from exportkit.lowering.tensors import weight_of
from exportkit.precision.carried import Carried, NotCarried, carry
from exportkit.precision.stacks import whole
from exportkit.precision.uses import Compressible, compressible
from exportkit.targets import Kernel


def dequantizing_all(options: GraphOptions, reason: str) -> str:
    return f"All of the checkpoint's codes were {_fate(options)}, because {reason}."


def _fate(options: GraphOptions) -> str:
    if options.rounds_weights:
        return f"dequantized, and rounded again for {options.quantize or options.dtype}"
    return "dequantized to fp32"


def _against_all(options: GraphOptions, skeleton: Skeleton) -> str | None:
    if not options.runs_on.has(Kernel.BLOCK_PRODUCT):
        return f"the {options.target} target has no kernel for them"
    if options.variant and not options.quantize:
        return f"the {options.variant} variant is not a quantized one"
    return None if skeleton.placeholders else "this model has to be loaded whole"


def _with_parts(use: Compressible) -> Iterator[tuple[Matrix, Sequence[StoredTensor]]]:
    """Each matrix, with the stored ones that make it up. With none, if loading makes it in another way."""
    parts, matrices = use.weight.parts, use.matrices
    count = len(parts) // len(matrices)
    for number, matrix in enumerate(matrices):
        own = parts[number * count :][:count]
        is_made_of = count * len(matrices) == len(parts) and sum(p.shape[0] for p in own) == matrix.weight.shape[0]
        yield matrix, own if is_made_of else ()


def _coded(matrix: Matrix, parts: Sequence[StoredTensor], is_table: bool) -> list[Coded]:
    """As [outputs, inputs]."""
    is_flipped = len(parts) == 1 and isinstance(parts[0], Transposed)
    inner = [part.matrix if is_flipped and isinstance(part, Transposed) else part for part in parts]
    coded: list[Coded] = [part for part in inner if isinstance(part, Coded)]
    if not any(isinstance(part, Computed) for part in parts):
        raise NotCarried("loading splits or rearranges the matrix, or merges an adapter into it")
    if len(coded) < len(parts):
        raise NotCarried("no kernel takes codes of this kind, or groups of unequal size")
    if is_table:
        raise NotCarried("the model looks rows up in the matrix")
    if matrix.transposed != is_flipped:
        raise NotCarried("the groups do not run along the product's inputs")
    return coded


class Carrier:
    """It carries nothing from a checkpoint that is not quantized."""

    def __init__(self, graphs: Sequence[Graph], skeleton: Skeleton, source: Source) -> None:
        self.carried: dict[Weight, Carried] = {}
        self._options, self._quantized = graphs[0].options, source.quantized
        self._dequantized: dict[str, list[str]] = defaultdict(list)  # names, by the reason
        self._against_all = _against_all(self._options, skeleton) if source.quantized else None
        if source.quantized and not self._against_all:
            self._sort(graphs)

    def _is_quantized(self, weight: Weight) -> bool:
        stored = (weight.source, *weight.parts)
        return any(isinstance(each, StoredTensor) and each.key in self._quantized for each in stored)

    def _sort(self, graphs: Sequence[Graph]) -> None:
        uses = {each.weight: each for each in compressible(graphs)}
        weights = dict.fromkeys(weight_of(value) for graph in graphs for value in graph.weights())
        for weight in filter(self._is_quantized, weights):
            if weight not in uses:
                self._dequantized["the model uses the matrix other than in a plain product"].append(weight.name)
                continue
            for matrix, parts in _with_parts(uses[weight]):
                try:
                    self.carried[matrix.weight] = carry(_coded(matrix, parts, uses[weight].is_table), self._options)
                except NotCarried as reason:
                    self._dequantized[str(reason)].append(whole(matrix.weight).name)
        if small := [key for key, tensor in self._quantized.items() if not tensor.is_large]:
            self._dequantized["so small a matrix is loaded with the model"] = small

    def apply_to(self, graphs: Sequence[Graph]) -> None:
        """After any other choice of storage. The first graph gets the notes."""
        for graph in graphs:
            for weight, each in self.carried.items():
                graph.storage[weight] = Storage.INT8 if each.form.bits == 8 else Storage.INT4
                graph.forms[weight] = each.form
        for note in self._notes():
            graphs[0].note(note)

    def _notes(self) -> Iterator[str]:
        options, forms = self._options, {each.form for each in self.carried.values()}
        if self._against_all:
            yield dequantizing_all(options, self._against_all)
        if forms:
            bits = " and ".join(map(str, sorted({form.bits for form in forms})))
            yield f"{len(self.carried)} matrices keep the checkpoint's codes and scales, stored in {bits} bits."
        for reason, names in self._dequantized.items():
            yield f"{_fate(options).capitalize()}, because {reason}: {some(dict.fromkeys(names))}."
        if any(form.levels != "integer" for form in forms):
            yield "MatMulBnb4 dequantizes its whole matrix at each call, in fp32, so it saves memory but costs time."
        elif forms and not options.quantize:
            yield "Their activations are not rounded. --quantize int8 keeps these codes, with far quicker kernels."
        inexact = [weight for weight, each in self.carried.items() if not each.fits_half]
        if inexact and options.dtype == "fp16" and all(form.levels == "integer" for form in forms):
            yield f"Kept in fp32 arithmetic, because fp16 can't hold the scales: {some(each.name for each in inexact)}."
