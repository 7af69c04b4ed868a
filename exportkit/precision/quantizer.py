"""int8 and int4: choose each matrix's storage, and give the passes that store it so."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence, Set
from functools import partial
from pathlib import Path

from exportkit.contract.options import GraphOptions
from exportkit.contract.state import RECURRENT
from exportkit.errors import brief, some
from exportkit.loading.weights import Skeleton, Storage, Weight
from exportkit.lowering.graph import Graph
from exportkit.lowering.rules import Pass
from exportkit.precision.allocation import Allocation
from exportkit.precision.calibrate import Calibration
from exportkit.precision.carrier import Carrier
from exportkit.precision.half import fitting_half, halve, largest_in, measure_ranges
from exportkit.precision.nbits import store_in_blocks
from exportkit.precision.sensitivity import Sensitivity, measure_sensitivity
from exportkit.precision.smoothing import choose_smoothing, smooth_in_norms
from exportkit.precision.stacks import Expert, whole
from exportkit.precision.uses import UNSEEN, compressible, note_incompressible, note_kept
from exportkit.tasks.batches import Batch
from exportkit.tasks.texts import backward_rows

_FOR_HALF_SCALES = (2.0**-7, 2.0**10)  # a matrix's largest weight


def _with_half_scales(weights: Iterable[Weight], options: GraphOptions) -> set[Weight]:
    """Those whose scales onnxruntime is to widen on loading.

    In a browser that would take every matrix through its small heap, and for each expert it would add two nodes.
    """
    if options.quantize != "int4" or options.dtype != "fp32" or options.runs_on.for_browsers:
        return set()
    least, most = _FOR_HALF_SCALES
    plain = (weight for weight in weights if not isinstance(weight, Expert))
    return {weight for weight in plain if least <= largest_in(weight) <= most}


class Quantizer:
    """Calibrates once. `allocation` may then be raised, and applied to other graphs of the same skeleton."""

    def __init__(
        self, graphs: Sequence[Graph], skeleton: Skeleton, inputs: Callable[[], Batch], scratch: Path, carrier: Carrier
    ) -> None:
        """`inputs` gives what to calibrate on. The 4-bit blocks wait in `scratch` until they are written."""
        uses, options = compressible(graphs), graphs[0].options
        weights = {matrix.weight: each.is_table for each in uses for matrix in each.matrices}
        weights = {weight: is_table for weight, is_table in weights.items() if weight not in carrier.carried}
        self._carrier = carrier
        self._products = [weight for weight, is_table in weights.items() if not is_table]
        self._is_calibrated = options.weighs_matrices
        self._notes: list[str] = []
        sensitivities = self._sensitivities(skeleton, inputs, weights.keys(), graphs[0]) if weights else {}
        smoothing = choose_smoothing(graphs, sensitivities, {weight for weight in weights if weights[weight]})
        half_scales = _with_half_scales(weights, options)
        self._calibration = Calibration(skeleton, scratch, sensitivities, smoothing, half_scales)
        four_bits = set(self._products if options.quantize == "int4" else ())
        if four_bits or options.max_kl:
            self._calibration.run(inputs(), set(weights), four_bits)
        costs = self._calibration.costs
        narrowest = {weight: min(costs.get(weight, [Storage.INT8])) for weight in weights}
        self.allocation = Allocation(narrowest, costs)
        self.allocation.raise_most_sensitive(half_scales)
        self._ranges = measure_ranges(skeleton, inputs()) if options.dtype == "fp16" else None

    def _sensitivities(
        self, skeleton: Skeleton, inputs: Callable[[], Batch], weights: Set[Weight], graph: Graph
    ) -> dict[Weight, Sensitivity]:
        rows = backward_rows(sum(each.numel() for each in skeleton.model.parameters()), graph.options)
        measured = {weight for weight in weights if self._is_calibrated or not isinstance(weight, Expert)}
        if not (self._is_calibrated or (rows and self._products and measured)):
            return {}
        batch, is_recurrent = inputs(), any(slot.role is RECURRENT for slot in graph.spec.slots)
        try:
            found = measure_sensitivity(skeleton, batch, measured, rows, is_recurrent)
        except (RuntimeError, NotImplementedError) as error:  # of autograd
            self._notes.append(f"The model has no backward pass ({brief(error)}), so no product is {self._gains}.")
            return {}
        reached = set(map(whole, found))
        if names := {
            whole(each).name: None for each in self._products if each in measured and whole(each) not in reached
        }:
            self._notes.append(f"These get no finite gradient, so none is {self._gains}: {some(list(names))}.")
        return found

    @property
    def _gains(self) -> str:
        return "smoothed or weighed by its sensitivity, which raises the KL" if self._is_calibrated else "smoothed"

    def apply_to(self, graphs: Sequence[Graph]) -> list[Pass]:
        """The passes are for each of them. The first gets the notes."""
        for each in graphs:
            each.storage = dict(self.allocation.storage)
            each.forms |= self._calibration.smoothing
        self._carrier.apply_to(graphs)
        graph = graphs[0]
        note_incompressible(graphs)
        for note in self._notes:
            graph.note(note)
        if self._is_calibrated:
            unseen = (whole(weight) for weight in self._products if weight not in self.allocation.costs)
            note_kept(graph, dict.fromkeys(unseen), "8 bits", UNSEEN)
        if self.allocation.storage:
            graph.note(f"Of the {'other ' if self._carrier.carried else ''}matrices' weights: {self.allocation}.")
        in_blocks = partial(store_in_blocks, calibration=self._calibration, carried=self._carrier.carried)
        if self._ranges is None:
            return [partial(in_blocks, in_half=set()), smooth_in_norms]
        return [partial(in_blocks, in_half=fitting_half(graphs, self._ranges)), partial(halve, ranges=self._ranges)]
