"""int8 and int4: choose each matrix's storage, and give the passes that store it so."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from exportkit.loading.weights import Skeleton, Storage
from exportkit.lowering.graph import Graph
from exportkit.lowering.rules import Pass
from exportkit.precision.allocation import Allocation
from exportkit.precision.calibrate import Calibration
from exportkit.precision.carrier import Carrier
from exportkit.precision.half import fitting_half, halve, measure_ranges
from exportkit.precision.nbits import store_in_blocks
from exportkit.precision.stacks import whole
from exportkit.precision.uses import UNSEEN, compressible, note_incompressible, note_kept
from exportkit.tasks.batches import Batch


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
        self._is_calibrated = options.quantize == "int4" or options.max_kl is not None
        self._calibration = Calibration(skeleton, scratch)
        four_bits = set(self._products if options.quantize == "int4" else ())
        if four_bits or options.max_kl:
            self._calibration.run(inputs(), set(weights), four_bits)
        costs = self._calibration.costs
        narrowest = {weight: min(costs.get(weight, [Storage.INT8])) for weight in weights}
        self.allocation = Allocation(narrowest, costs)
        self.allocation.raise_most_sensitive()
        self._ranges = measure_ranges(skeleton, inputs()) if options.dtype == "fp16" else None

    def apply_to(self, graphs: Sequence[Graph]) -> list[Pass]:
        """The passes are for each of them. The first gets the notes."""
        for each in graphs:
            each.storage = dict(self.allocation.storage)
        self._carrier.apply_to(graphs)
        graph = graphs[0]
        note_incompressible(graphs)
        if self._is_calibrated:
            unseen = (whole(weight) for weight in self._products if weight not in self.allocation.costs)
            note_kept(graph, dict.fromkeys(unseen), "8 bits", UNSEEN)
        if self.allocation.storage:
            graph.note(f"Of the {'other ' if self._carrier.carried else ''}matrices' weights: {self.allocation}.")
        in_blocks = partial(store_in_blocks, calibration=self._calibration, carried=self._carrier.carried)
        if self._ranges is None:
            return [partial(in_blocks, in_half=set())]
        return [partial(in_blocks, in_half=fitting_half(graphs, self._ranges)), partial(halve, ranges=self._ranges)]
