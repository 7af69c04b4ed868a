"""Say before starting how much memory and disk space the work will take, and refuse work that they can't hold.

The stages run one after the other, so the peak is that of the largest. Each term stands for something that a stage
holds, and its factor is fitted to the runs of `benchmarks/scale.py`.
"""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from exportkit import progress
from exportkit.contract.options import GraphOptions
from exportkit.loading.sizes import Sizes
from exportkit.system.resources import (
    CHECK_PEAK,
    STRETCH,
    fits_comfortably,
    require_disk,
    require_memory_for_check,
    size_text,
)
from exportkit.tasks import texts

_FLOAT = 4
_BYTES = {"fp32": 4, "fp16": 2, "int8": 1.125, "int4": 0.69}  # for each weight, with its share of the scales
_OTHER_FILES = 2**20
_LIBRARIES, _CHECKING = 5.5e8, 7e8  # bytes, with a trace; and with onnxruntime and the scenarios too
_BY_MATRIX = 1e5  # bytes that onnxruntime takes for a quantized product
_SPILLED = 3.5e8  # bytes of activations that lie among the caches in the temporary files
_CHUNKS = 3e8  # the runs of rows that are being converted
_SCENARIO_TOKENS, _FAR_TOKENS = 330, 3328


@dataclass(frozen=True)
class Estimate:
    """In bytes."""

    memory: float
    written: float = 0  # at the most, in the export's folder and beside it
    scratch: float = 0  # in the temporary folder
    disk: float = 0  # at the most, in both together


def _carries(sizes: Sizes, options: GraphOptions) -> bool:
    return bool(sizes.coded) and options.format == "onnx" and not options.runs_on.is_standard


def graph_bytes(sizes: Sizes, options: GraphOptions) -> float:
    coded, coded_bytes = (sizes.coded, sizes.coded_bytes) if _carries(sizes, options) else (0, 0.0)
    each = _BYTES[options.quantize or options.dtype]
    in_tables = max(each, _BYTES["int8"])
    return coded_bytes + sizes.tables * in_tables + max(sizes.parameters - sizes.tables - coded, 0) * each


def _calibrating(sizes: Sizes, options: GraphOptions) -> float:
    """A backward pass keeps the activations of all layers, for fewer tokens the larger the model is."""
    if not options.quantize:
        return 0
    wanted = texts.wanted_tokens(sizes.parameters, sizes.width)
    rows = min(texts.rows_per_batch(sizes.parameters), texts.backward_rows(sizes.parameters, options))
    backward = min(texts.CALIBRATION_LENGTH * rows, wanted) * (2 * sizes.outputs + 3 * sizes.vocabulary)
    if options.quantize == "int8" or wanted == texts.CALIBRATION_TOKENS:
        return _FLOAT * backward
    writing = 2 * wanted * sizes.cache + (0 if sizes.is_large else sizes.parameters)
    return _FLOAT * max(backward, writing)


def _building(sizes: Sizes, options: GraphOptions, streams: bool) -> float:
    memory = _LIBRARIES + min(_CHUNKS, 2 * _FLOAT * sizes.largest_matrix)
    if options.format == "pt2" or not streams:
        memory += _FLOAT * sizes.parameters
    return memory + _calibrating(sizes, options)


def _packed(sizes: Sizes, options: GraphOptions) -> float:
    """What the kernels that round activations hold at a time."""
    if not options.quantize:
        return 0
    whole = graph_bytes(sizes, options)
    if options.logits == "last" and fits_comfortably(whole):
        return whole
    return min(whole, _BYTES["int8"] * max(STRETCH, sizes.largest_weight))


def checking(sizes: Sizes, options: GraphOptions, streams: bool) -> Estimate:
    """`streams` says that the model's weights can stay in their files."""
    is_quantized = bool(options.quantize) or _carries(sizes, options)
    tokens = texts.held_out_length(sizes.vocabulary, options.logits == "last") if is_quantized else _SCENARIO_TOKENS
    logits = 3 * _FLOAT * sizes.vocabulary * tokens
    by_token = _FLOAT * sizes.cache
    caches = by_token * (_FAR_TOKENS + 2 * sizes.window)
    static = by_token * (options.max_length or 0)  # of one row
    if not sizes.is_large:
        return Estimate(_CHECKING + CHECK_PEAK * _FLOAT * sizes.parameters + logits + 2 * caches + 8 * static)
    held = 0 if streams and options.format == "onnx" else _FLOAT * sizes.parameters
    nodes = _BY_MATRIX * sizes.matrices if is_quantized else 0
    one_layer = 2 * _FLOAT * sizes.attention * _FAR_TOKENS
    memory = _CHECKING + held + nodes + max(logits, logits / 3 + _packed(sizes, options)) + one_layer + 3.5 * static
    scratch = _SPILLED + 3 * _FLOAT * sizes.vocabulary * _SCENARIO_TOKENS + 4.6 * caches + 8 * static
    return Estimate(memory, 0, scratch, scratch)


def exporting(sizes: Sizes, graphs: Sequence[GraphOptions], streams: bool, check: bool) -> Estimate:
    checks = [checking(sizes, each, streams) for each in graphs if check]
    memory = max([*(_building(sizes, each, streams) for each in graphs), *(each.memory for each in checks)])
    waiting = max(graph_bytes(sizes, each) - sizes.tables if each.quantize == "int4" else 0 for each in graphs)
    published = sum(graph_bytes(sizes, each) for each in graphs) + _OTHER_FILES
    scratch = max((each.scratch for each in checks), default=0)
    return Estimate(memory, published + waiting, scratch, published + max(waiting, scratch))


def announce(estimate: Estimate, folder: Path | None, check: bool, has_encoder: bool) -> None:
    """`folder` is the one that is written, if any. How large an encoder's inputs are, only its processor knows."""
    if check:
        require_memory_for_check(estimate.memory - _CHECKING)
    if folder:
        require_disk(folder, estimate.written)
    on_disk = f" and {size_text(estimate.disk)} on disk" if estimate.disk else ""
    scratch = f", {size_text(estimate.scratch)} of it in {tempfile.gettempdir()}" if estimate.scratch else ""
    more = ", and more memory for the encoder's inputs" if has_encoder else ""
    progress.step(f"This needs about {size_text(estimate.memory)} of memory{on_disk}{scratch}{more}")
