"""Where onnxruntime's Sigmoid is close enough.

That kernel is right to 1e-7, but not relative to its result: it gives 0 from -18 down. This is lost in rounding where
the sigmoid scales a tensor on its way into a sum. It shows in a logarithm, a quotient or a ranking.
"""

from __future__ import annotations

import operator

import torch

from exportkit.lowering.aten.table import entry

_MOVES = ("view.default", "reshape", "flatten", "squeeze", "unsqueeze", "transpose", "expand", "contiguous", "to")
_PARTS = ("split", "split_with_sizes", "chunk", "tensor_split.indices", "slice")
_SUMS = ("add", "linear", "matmul", "mm", "bmm")


def only_gates(node: torch.fx.Node, has_scaled: bool = False) -> bool:
    """Whether every use of this value multiplies another tensor, and that product only goes into sums of tensors."""

    def is_harmless(user: torch.fx.Node) -> bool:
        name = entry(user.target)
        meets_a_tensor = sum(isinstance(each.meta.get("val"), torch.Tensor) for each in user.all_input_nodes) > 1
        if name == "mul" or name in _MOVES + _PARTS or user.target is operator.getitem:
            return only_gates(user, has_scaled or (name == "mul" and meets_a_tensor))
        if name in _SUMS:
            return has_scaled and meets_a_tensor
        return name in ("linear_scan", "sym_size", "_assert_tensor_metadata")

    return all(map(is_harmless, node.users))
