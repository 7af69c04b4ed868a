"""ONNX has no in-place operators. Most that models use are harmless; the rest need a slower second trace."""

from __future__ import annotations

from typing import Any

import torch

from exportkit.errors import ExportError


def _schema(node: torch.fx.Node) -> Any:
    return getattr(node.target, "_schema", None)


def _writes_where_another_reads(graph: torch.fx.Graph) -> bool:
    """Whether an in-place write is seen through anything but its own result."""
    order = {node: index for index, node in enumerate(graph.nodes)}
    sharing: dict[torch.fx.Node, list[torch.fx.Node]] = {}
    for node in graph.nodes:
        schema, first = _schema(node), node.args[0] if node.args else None
        aliases = any(result.alias_info for result in schema.returns) if schema else "getitem" in node.name
        aliases = (aliases or "dropout" in node.name) and isinstance(first, torch.fx.Node)
        sharing[node] = sharing[first] if aliases else []  # type: ignore[index]
        if schema and schema.is_mutable and "detach" not in node.name:
            readers = [user for other in sharing[node] for user in other.users if "sym_size" not in user.name]
            outside = not aliases or sharing[node][0].op == "placeholder"
            if outside or any(order[reader] > order[node] for reader in readers):
                return True
        sharing[node].append(node)
    return False


def functional(program: Any) -> Any:
    """A program whose in-place operators can each be read as the plain one."""
    graphs = [module.graph for module in program.graph_module.modules() if isinstance(module, torch.fx.GraphModule)]
    if not any(map(_writes_where_another_reads, graphs)):
        return program
    program = program.run_decompositions({})
    if changed := list(program.graph_signature.buffers_to_mutate.values()):
        raise ExportError(f"The model keeps state outside its cache, in {changed[0]}, and a graph can't update that.")
    return program
