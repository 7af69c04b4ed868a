"""Cancel the transposes and reshapes that fusions leave next to each other."""

from exportkit.lowering.emitter import dims
from exportkit.lowering.graph import Graph


def cancel_layouts(graph: Graph) -> None:
    for node in graph.nodes("Transpose", "Reshape"):
        source, (result,) = node.inputs[0], node.outputs
        if source.meta.get("dims") is None or result.meta.get("dims") is None:
            continue
        if node.op_type == "Transpose":
            graph.replace(result, graph.g.transpose(source, node.attributes["perm"].value))
        else:
            graph.replace(result, graph.g.reshape(source, dims(result)))
