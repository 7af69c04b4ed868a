"""Run the part of a graph that depends only on the mask and the positions, to learn what it computes."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
import onnxruntime

from exportkit.lowering.emitter import OURS, Value
from exportkit.lowering.graph import extracted

_SMALL = 2**27  # bytes


def sample(value: Value, new: int = 5, past: int = 3, hole: int | None = None) -> np.ndarray | None:
    """`value` for two rows, the second with a masked token at `hole`. None if it depends on tokens or states."""
    key = f"sample {new} {past} {hole}"
    if key not in value.meta:
        mask = np.ones((2, past + new), np.int64)
        if hole is not None:
            mask[1, hole] = 0
        value.meta[key] = _run(value, {"attention_mask": mask, "position_ids": mask.cumsum(1)[:, past:] - 1})
    return value.meta[key]


def _run(value: Value, feeds: dict[str, np.ndarray]) -> np.ndarray | None:
    if value.const_value is not None:
        return value.const_value.numpy()
    model = extracted([value], "sample")
    names = [str(each.name) for each in model.graph.inputs]
    size = sum(each.const_value.nbytes for each in model.graph.initializers.values() if each.const_value)
    if not set(names) <= set(feeds) or size > _SMALL or any(node.domain == OURS for node in model.graph):
        return None
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = onnxruntime.InferenceSession(
            ir.to_proto(model).SerializeToString(), settings, ["CPUExecutionProvider"]
        )
        return session.run(None, {name: feeds[name] for name in names})[0]
    except Exception:  # these sizes are beyond one of the model's tables, so nothing is established
        return None
