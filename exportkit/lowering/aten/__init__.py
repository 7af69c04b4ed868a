"""ONNX forms of the torch operators that decoders use. Any other goes through torch.onnx, which is much slower."""

from exportkit.lowering.aten import arithmetic, indexing, layout, network, reductions
from exportkit.lowering.aten.table import OPERATORS, Result

__all__ = ["OPERATORS", "Result", "arithmetic", "indexing", "layout", "network", "reductions"]
