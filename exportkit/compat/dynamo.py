"""The private names of Dynamo, the tracer behind torch.export.export(strict=True)."""

from __future__ import annotations

from torch._dynamo.variables import dicts

ATTRIBUTES_PROXY = "torch._dynamo.variables.dicts:SideEffectsProxyDict"  # Dynamo's view of an object's `__dict__`
HAS_ATTRIBUTES_PROXY = hasattr(dicts, "SideEffectsProxyDict")
