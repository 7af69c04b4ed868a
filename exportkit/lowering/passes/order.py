"""The passes, in order. A target runs those whose kernel it has."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from exportkit.errors import ExportError, ExportkitError, brief
from exportkit.lowering import verifier
from exportkit.lowering.graph import Graph
from exportkit.lowering.passes.attention import allow_parts_if_causal, fuse_attention, spell_out_attention
from exportkit.lowering.passes.attention_inputs import feed_attention_packed, rotate_in_attention
from exportkit.lowering.passes.attention_pattern import recognise_attention
from exportkit.lowering.passes.browser_inputs import count_own_tokens, take_pixel_mask_as_booleans
from exportkit.lowering.passes.cache_order import keep_cache_order
from exportkit.lowering.passes.capture import assert_without_copies, note_what_leaves_the_device
from exportkit.lowering.passes.choices import branch_on_choices
from exportkit.lowering.passes.convolutions import fuse_convolutions
from exportkit.lowering.passes.cross_state import compute_cross_state_once
from exportkit.lowering.passes.experts import loop_over_experts
from exportkit.lowering.passes.full_attention import fuse_full_attention
from exportkit.lowering.passes.latent_attention import absorb_latent_attention
from exportkit.lowering.passes.layouts import cancel_layouts
from exportkit.lowering.passes.matrices import read_matrices
from exportkit.lowering.passes.norms import fuse_norms, fuse_residuals
from exportkit.lowering.passes.packed_attention import fuse_packed_attention
from exportkit.lowering.passes.packing import pack_projections
from exportkit.lowering.passes.rotary import fuse_rotations
from exportkit.lowering.passes.scans import fuse_scans, spell_out_scans
from exportkit.lowering.passes.sizes import equate_sizes_as_floats
from exportkit.lowering.passes.storage import store_weights
from exportkit.lowering.passes.webgpu import avoid_flash_kernel, bar_webgpu
from exportkit.lowering.passes.window_cache import keep_only_windows
from exportkit.lowering.rules import Pass, Rule
from exportkit.targets import Kernel, Target


class Step(NamedTuple):
    run: Pass
    needs: Kernel | None = None
    captured: bool | None = None  # only for the targets that capture graphs, or only for the others

    def is_for(self, target: Target) -> bool:
        return (self.needs is None or target.has(self.needs)) and self.captured in (None, target.captures_graphs)


# Each `spell_out` pass gives standard operators to the nodes of our own that no kernel has taken.
STRUCTURE = (
    Step(keep_cache_order),
    Step(loop_over_experts),
    Step(fuse_convolutions, Kernel.CAUSAL_CONVOLUTION),
    Step(fuse_scans, Kernel.LINEAR_ATTENTION),
    Step(spell_out_scans),
    Step(fuse_norms, Kernel.RMS_NORM),
    Step(fuse_rotations, Kernel.ROTARY),
    Step(recognise_attention),
    Step(allow_parts_if_causal),
    Step(keep_only_windows),
    Step(absorb_latent_attention),
    Step(fuse_attention, Kernel.ATTENTION, captured=False),
    Step(fuse_packed_attention, Kernel.ATTENTION, captured=True),
    Step(assert_without_copies, captured=True),
    Step(spell_out_attention),
    Step(fuse_full_attention, Kernel.FULL_ATTENTION),
    Step(equate_sizes_as_floats),
    Step(cancel_layouts, Kernel.ATTENTION),
    Step(fuse_residuals, Kernel.RMS_NORM),
    Step(rotate_in_attention, Kernel.QUERY_SEQLENS),
)


def structure_passes(target: Target) -> list[Pass]:
    """They leave the weights' storage open."""
    return [step.run for step in STRUCTURE if step.is_for(target)]


def storage_passes(precision: Iterable[Pass]) -> list[Pass]:
    """The last ones, once `Graph.storage` is chosen. Those of `precision` store the weights that are not fp32."""
    stored: list[Pass] = [pack_projections, feed_attention_packed, *precision, store_weights, read_matrices]
    for_devices: list[Pass] = [avoid_flash_kernel, bar_webgpu, note_what_leaves_the_device]
    for_browsers: list[Pass] = [take_pixel_mask_as_booleans, count_own_tokens]
    return [*stored, compute_cross_state_once, *for_devices, *for_browsers, branch_on_choices]


def _name(each: Pass) -> str:
    if isinstance(each, partial):
        return _name(each.func)
    return each.name if isinstance(each, Rule) else each.__name__


def run_passes(graph: Graph, passes: Iterable[Pass]) -> None:
    """Each pass gets a pruned graph, so a value's uses are real ones. The first must be given one."""
    for each in passes:
        try:
            if each(graph):
                graph.prune()
                if verifier.between_passes:
                    verifier.verify(graph)
        except (ExportkitError, OSError):
            raise
        except Exception as error:
            raise ExportError(
                f"The {_name(each)} pass failed ({brief(error)}). "
                "This is a fault in exportkit: please report it, and try --target portable or --format pt2 meanwhile."
            ) from error
