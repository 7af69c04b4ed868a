"""Save programs that load with torch alone."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import sympy
import torch
from torch.utils._sympy.value_ranges import ValueRanges

from exportkit.manifest import PT2_GRAPH, PT2_LOOKUP
from exportkit.tracing.program import Trace, export_program
from exportkit.tracing.sizes import B, S, Sizes, T

_PRIVATE_METADATA = ("stack_trace", "from_node", "source_fn_stack", "custom")


def _refuses_small_sizes(node: Any, sizes: Sizes | None) -> bool:
    if node.target is not torch.ops.aten._assert_scalar.default or sizes is None:
        return False
    condition = sympy.sympify(sizes.of(node.args[0].meta["val"] if isinstance(node.args[0], torch.fx.Node) else True))
    return any(condition.subs({B: 1, S: new, T: total}) == sympy.false for new, total in ((1, 1), (1, 2), (2, 3)))


def relax(program: Any, sizes: Sizes | None) -> Any:
    """Drop the guards against sizes 0 and 1, which the traced general path handles, and the source paths."""
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in list(module.graph.nodes):
                for name in _PRIVATE_METADATA:
                    node.meta.pop(name, None)
                if _refuses_small_sizes(node, sizes):
                    module.graph.erase_node(node)
            module.recompile()
    for symbol, bounds in program.range_constraints.items():
        program.range_constraints[symbol] = ValueRanges(0, bounds.upper)
    program._guards_code = []
    program.example_inputs = None
    return program


def save_pt2(trace: Trace, embedding: torch.nn.Module | None, folder: Path) -> None:
    """Write the decoder and, for --inputs-embeds, the lookup from token ids."""
    programs = {PT2_GRAPH: relax(trace.program, trace.sizes())}
    if embedding is not None:
        shapes = (dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC),)
        lookup = export_program(embedding, (torch.ones(2, 3, dtype=torch.long),), shapes, embedding)
        programs[PT2_LOOKUP] = relax(lookup, None)
    for name, program in programs.items():
        with (folder / name).open("wb") as file:  # given a path, torch would write its name into the archive
            torch.export.save(program, file)
