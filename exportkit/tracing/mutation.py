"""ONNX has no in-place operators. Most that models use are harmless; the rest need a slower second trace."""

from __future__ import annotations

from collections import defaultdict

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from exportkit.compat.torch import tree_leaves
from exportkit.compat.tracer import Operator, decomposition, schema_of
from exportkit.errors import ExportError
from exportkit.tracing.lock import ONE_TRACE_AT_A_TIME

_CONVERSIONS = (torch.ops.aten.to.device, torch.ops.aten.to.dtype, torch.ops.aten.to.dtype_layout)


def _storages(node: torch.fx.Node) -> list[StorageWeakRef]:
    """Traced values share a storage just where the real ones do, whether or not an operator's schema says so."""
    tensors = [each for each in tree_leaves(node.meta.get("val")) if isinstance(each, torch.Tensor)]
    return [StorageWeakRef(each.untyped_storage()) for each in tensors]


def _drop_copies_onto_themselves(graph: torch.fx.Graph) -> None:
    """torch records one for `self.table = self.table.to(device)`, where the table is there already."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        held, written = node.args[:2]
        is_same = isinstance(written, torch.fx.Node) and written.target in _CONVERSIONS and written.args[0] is held
        if is_same and not node.users and _storages(written) == _storages(held):
            graph.erase_node(node)


def _writes_where_another_reads(graph: torch.fx.Graph) -> bool:
    """Whether an in-place write is seen through anything but its own result."""
    order = {node: index for index, node in enumerate(graph.nodes)}
    sharing: dict[StorageWeakRef, list[torch.fx.Node]] = defaultdict(list)
    for node in graph.nodes:
        schema = schema_of(node.target) if isinstance(node.target, Operator) else None
        if schema and schema.is_mutable and "detach" not in node.name:
            written = [each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write]
            if written != [schema.arguments[0].name] or len(schema.returns) != 1:  # as with `out=`
                return True
            aliases = [other for storage in _storages(node.all_input_nodes[0]) for other in sharing[storage]]
            readers = [user for other in aliases for user in other.users if "sym_size" not in user.name]
            outside = any(other.op == "placeholder" for other in aliases)
            if outside or any(order[reader] > order[node] for reader in readers):
                return True
        for storage in _storages(node):
            sharing[storage].append(node)
    return False


def _hidden_views(graph: torch.fx.Graph) -> list[Operator]:
    """Operators such as `einsum` that returned a view of a tensor that is written, though their schema has none."""
    calls = [(node, node.target) for node in graph.nodes if isinstance(node.target, Operator)]
    written = {storage for node, target in calls if schema_of(target).is_mutable for storage in _storages(node)}
    return [
        target
        for node, target in calls
        if decomposition(target) and not any(each.alias_info for each in schema_of(target).returns)
        if any(written.intersection(_storages(node), _storages(each)) for each in node.all_input_nodes)
    ]


def functional(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """A program whose in-place operators can each be read as the plain one."""
    graphs = [module.graph for module in program.graph_module.modules() if isinstance(module, torch.fx.GraphModule)]
    _drop_copies_onto_themselves(program.graph)
    if not any(map(_writes_where_another_reads, graphs)):
        return program
    # torch would keep these whole, and lose the writes that go through them
    spelled_out = {target: decomposition(target) for graph in graphs for target in _hidden_views(graph)}
    with ONE_TRACE_AT_A_TIME:
        program = program.run_decompositions(spelled_out)
    if changed := list(program.graph_signature.buffers_to_mutate.values()):
        raise ExportError(f"The model keeps state outside its cache, in {changed[0]}, and a graph can't update that.")
    return program
