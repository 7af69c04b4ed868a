"""How a check opens a graph: the settings of its session, and the edits that it makes in memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from exportkit.contract.report import CPU
from exportkit.runtime.providers import Provider
from exportkit.runtime.session import SessionSettings

if TYPE_CHECKING:
    import onnx

    from exportkit.loading.sizes import Sizes


def for_checking(sizes: Sizes, providers: Sequence[Provider] = (CPU,)) -> SessionSettings:
    """A check takes few steps, and holds no more of a large model than it must."""
    settings = SessionSettings(providers, spin=False)
    if not (settings.is_cpu and sizes.is_large):
        return settings
    from exportkit.parity.large.session import MappedSettings

    return MappedSettings(providers, repack=False, spin=False)


def _sums(node: onnx.NodeProto) -> list[str]:
    if node.op_type.startswith("Skip"):  # a norm that also returns the sum before it, as its fourth output
        return node.output[3:]
    return node.output[:1] if node.op_type == "Add" else []


def expose_sums(model: onnx.ModelProto) -> None:
    """Make every sum an output. The residual stream is among them, whichever tool built the graph."""
    known = {output.name for output in model.graph.output}
    for node in model.graph.node:
        for name in _sums(node):
            if name and name not in known:
                model.graph.output.add(name=name)
