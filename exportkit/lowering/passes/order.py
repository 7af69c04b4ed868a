"""The passes that give each target its structure, in order. Passes that store the weights follow them."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from exportkit.errors import ExportError, ExportkitError, brief
from exportkit.lowering.graph import Graph
from exportkit.lowering.passes.attention import allow_parts_if_causal, fuse_attention
from exportkit.lowering.passes.attention_inputs import rotate_in_attention
from exportkit.lowering.passes.experts import loop_over_experts
from exportkit.lowering.passes.layouts import cancel_layouts
from exportkit.lowering.passes.norms import fuse_norms, fuse_residuals
from exportkit.lowering.passes.rotary import fuse_rotations
from exportkit.lowering.passes.scans import fuse_scans, spell_out_scans

Pass = Callable[[Graph], None]

_COMMON = (allow_parts_if_causal, loop_over_experts)
_FUSIONS = (fuse_norms, fuse_rotations, fuse_attention, cancel_layouts, fuse_residuals)
STRUCTURE: dict[str, tuple[Pass, ...]] = {
    "ort": (*_COMMON, fuse_scans, *_FUSIONS, rotate_in_attention),
    "web": (*_COMMON, spell_out_scans, *_FUSIONS),
    "portable": (*_COMMON, spell_out_scans),
}


def run_passes(graph: Graph, passes: Iterable[Pass]) -> None:
    for each in passes:
        graph.tidy()
        try:
            each(graph)
        except (ExportkitError, OSError):
            raise
        except Exception as error:
            raise ExportError(
                f"The {getattr(each, 'func', each).__name__} pass failed ({brief(error)}). "
                "This is a fault in exportkit: please report it, and try --target portable or --format pt2 meanwhile."
            ) from error
    graph.tidy()
