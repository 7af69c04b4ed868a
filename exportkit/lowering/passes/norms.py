"""RMS norms as onnxruntime's kernel, together with the residual sum before them."""

from __future__ import annotations

import numpy as np

from exportkit.lowering.emitter import FLOAT, MICROSOFT, Value, constant, dims, made_by, scalar, typed
from exportkit.lowering.graph import Graph
from exportkit.lowering.match import only_user, operands


def _root_mean_square(root: Value, x: Value) -> float | None:
    """The epsilon, if `root` is the Sqrt or Pow of mean(x^2) + epsilon over the last axis."""
    for mean, epsilon in operands(root.producer().inputs[0], "Add"):  # type: ignore[union-attr]
        reduced = made_by(mean, "ReduceMean")
        if not reduced or scalar(epsilon) is None or dims(mean) != (*dims(x)[:-1], 1):
            continue
        square = made_by(reduced.inputs[0], "Pow", "Mul")
        over_last = np.array_equal(constant(reduced.inputs[1]), [len(dims(x)) - 1])
        if square and over_last and square.inputs[0] is x:
            if square.inputs[1] is x if square.op_type == "Mul" else scalar(square.inputs[1]) == 2:
                return scalar(epsilon)
    return None


def _normalized(result: Value) -> tuple[Value, float] | None:
    roots = [(x, root) for x, root in operands(result, "Div") if made_by(root, "Sqrt")]
    for x, factor in operands(result, "Mul"):
        if (inverse := made_by(factor, "Reciprocal")) and made_by(inverse.inputs[0], "Sqrt"):
            roots.append((x, inverse.inputs[0]))
        elif (power := made_by(factor, "Pow")) and scalar(power.inputs[1]) == -0.5:
            roots.append((x, factor))
    return next(((x, eps) for x, root in roots if (eps := _root_mean_square(root, x)) is not None), None)


def fuse_norms(graph: Graph) -> None:
    g = graph.g
    for node in graph.nodes("Mul", "Div"):
        result = node.outputs[0]
        found = _normalized(result) if result.dtype == FLOAT else None
        if found is None or not isinstance(width := dims(result)[-1], int):
            continue
        x, epsilon = found
        scaled = only_user(result, "Mul")
        weights = [other for _, other in operands(scaled, "Mul") if other is not result and dims(other) == (width,)]
        weight = weights[0] if weights else g.const(np.ones(width), FLOAT)
        fused = g.op("SimplifiedLayerNormalization", x, weight, axis=-1, epsilon=epsilon, stash_type=1, shape=dims(x))
        graph.replace(scaled if weights else result, fused)
        graph.count("RMS norm")


def fuse_residuals(graph: Graph) -> None:
    for node in graph.nodes("SimplifiedLayerNormalization"):
        x, weight = node.inputs
        added = made_by(x, "Add")
        if added and len(dims(x)) == 3 and all(each.meta.get("dims") == dims(x) for each in added.inputs):
            epsilon = node.attributes["epsilon"].value
            outputs = graph.g.node(
                f"{MICROSOFT}::SkipSimplifiedLayerNormalization", [*added.inputs, weight], 4, epsilon=epsilon
            )
            outputs[1].name = outputs[2].name = ""
            graph.replace(node.outputs[0], typed(outputs[0], FLOAT, dims(x)))
            graph.replace(x, typed(outputs[3], FLOAT, dims(x)))
            graph.count("residual sum with norm")
