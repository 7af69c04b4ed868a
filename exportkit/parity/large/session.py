"""How the check of a large model opens a graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import cast

import onnx
from onnxruntime import ExecutionOrder, InferenceSession

from exportkit.parity.large.products import split_products
from exportkit.parity.large.stretches import StretchedSession, packed_bytes
from exportkit.parity.large.weights import MappedWeights
from exportkit.runtime.graph_file import GraphEdit, read_graph
from exportkit.runtime.session import SessionSettings
from exportkit.system.resources import STRETCH

# These would compute a copy of each weight that is cast or transposed, and keep them all.
_FOLDING = "ConstantFolding"
_COPYING = [_FOLDING, "ConstantSharing", "FuseFp16InitializerToFp32NodeTransformer"]


def _multiplies_in_half(graph: onnx.GraphProto) -> bool:
    """An fp16 tensor that is only widened, or looked up, does not count."""
    halves = {tensor.name for tensor in graph.initializer if tensor.data_type == tensor.FLOAT16}
    return any(halves.intersection(node.input) for node in graph.node if node.op_type not in ("Cast", "Gather"))


@dataclass(frozen=True)
class MappedSettings(SessionSettings):
    """For the CPU. Only products that round their activations get a copy of their weights."""

    def _session(self, weights: MappedWeights, folder: Path, repack: bool, model: onnx.ModelProto) -> InferenceSession:
        options = replace(self, repack=repack).options(folder)
        options.enable_mem_pattern = options.enable_cpu_mem_arena = False  # each keeps the largest step's memory
        # The usual order casts all fp16 weights before it uses the first. The other does that to split products.
        if _multiplies_in_half(model.graph):
            options.execution_order = ExecutionOrder.PRIORITY_BASED
        lent = weights.lend(model, options)
        session = InferenceSession(
            model.SerializeToString(),
            options,
            list(self.providers),
            enable_fallback=False,
            # a kernel packs only constants, and a product's scales may be a cast
            disabled_optimizers=[name for name in _COPYING if not (repack and name == _FOLDING)],
        )
        session.lent_weights = lent
        return session

    def start(self, path: Path, edits: Sequence[GraphEdit]) -> InferenceSession:
        model = read_graph(path, *edits)
        opened = partial(self._session, MappedWeights(path), path.parent)
        if not (size := packed_bytes(model.graph.node)):
            split_products(model)
            return opened(False, model)
        if size <= STRETCH:
            return opened(True, model)
        return cast(InferenceSession, StretchedSession(model, opened(False, model), partial(opened, True), STRETCH))
