"""A patch for Dynamo, the tracer behind torch.export.export(strict=True)."""

from __future__ import annotations

from typing import Any

from exportkit.compat.dynamo import ATTRIBUTES_PROXY, HAS_ATTRIBUTES_PROXY
from exportkit.compat.torch import Function
from exportkit.patching.patch import Patch, Replace


class _CurrentSideEffects:
    """A trace's table of writes. Dynamo puts a copy in its place whenever it traces a subgraph."""

    def __init__(self, output: Any) -> None:
        self._output = output

    def __getattr__(self, name: str) -> object:
        return getattr(self._output.side_effects, name)


def _following(original: Function) -> Function:
    def init(self: Any, item: object, tx: Any) -> None:
        original(self, item, tx)
        self.side_effects = _CurrentSideEffects(tx.output)

    return init


PATCHES = (
    Patch(
        "strict-attributes",
        "After a scan or a torch.cond, strict export reads an attribute's old value, so a cache loses its update.",
        (Replace(f"{ATTRIBUTES_PROXY}.__init__", _following),),
        applies=HAS_ATTRIBUTES_PROXY,
        otherwise="this torch keeps attributes another way",
    ),
)
