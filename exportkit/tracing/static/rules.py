"""How each operator keeps the invariant of `padding.py`. A rule returns the node that takes the traced one's place."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import sympy
import torch
from torch.fx import Node

from exportkit.compat.torch import tree_leaves
from exportkit.compat.tracer import Operator, operator_of, schema_of
from exportkit.tracing.sizes import Size, T
from exportkit.tracing.static.padding import NoStaticForm, Padding, Shape, aten, follows_tokens, tail_of

_FILLS = {  # what changes no result of a reduction
    **dict.fromkeys(("sum", "any"), 0.0),
    **dict.fromkeys(("all", "prod"), 1.0),
    **dict.fromkeys(("amax", "logsumexp"), -math.inf),
    "amin": math.inf,
}


@dataclass
class Call:
    """A traced node that touches a padded axis, or the number of tokens."""

    p: Padding
    node: Node

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """By name, with the defaults filled in."""
        schema, node = schema_of(operator_of(self.node)).arguments, self.node
        given = [*node.args, *(node.kwargs.get(each.name, each.default_value) for each in schema[len(node.args) :])]
        return {each.name: argument for each, argument in zip(schema, given, strict=True)}

    @property
    def x(self) -> Any:
        return self.node.args[0]

    @property
    def source(self) -> Shape:
        return self.p.shapes[self.x]

    @property
    def result(self) -> Shape:
        return self.p.shapes[self.node]

    @property
    def axes(self) -> list[int]:
        """Those of the first argument along which the operator works."""
        given = self.arguments.get("dim", self.arguments.get("dims"))
        named = [given] if isinstance(given, int) else given or range(len(self.source))
        return [axis % len(self.source) for axis in named]

    def again(self, target: Any = None, /, **changed: Any) -> Node:
        """The same call on the padded tensors, with some arguments changed."""
        names = list(self.arguments)[: len(self.node.args)]
        args = [changed.pop(name, argument) for name, argument in zip(names, self.node.args, strict=True)]
        kwargs = {**self.node.kwargs, **changed}
        require(not any(map(self.p.is_count, tree_leaves((args, kwargs)))), "takes the number of tokens")
        return self.p.call(target or self.node.target, *args, **kwargs)

    def keeping_fill(self, made: Node) -> Node:
        """For a result whose padding is that of the first argument, moved."""
        if self.x in self.p.fills and len(self.p.padded_axes(self.node)) == len(self.p.padded_axes(self.x)):
            self.p.fills[made] = self.p.fills[self.x]
        return made


Rule = Callable[[Call], Node]
_RULES: dict[str, Rule] = {}


def require(condition: object, problem: str) -> None:
    if not condition:
        raise NoStaticForm(problem)


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def name_of(node: Node) -> str:
    """`add_` is `add`, and `__and__` is `and`."""
    return str(getattr(node.target, "__name__", node.target)).split(".")[0].strip("_")


@_rule("and or xor iand ior type_as copy fill floor_divide rsub masked_fill where full_like zeros_like ones_like")
@_rule("empty_like zero expand_as")
def _elementwise(c: Call) -> Node:
    require(isinstance(c.node.meta["val"], torch.Tensor), "works on all tokens")
    counts = {name: c.p.value(c.p.expression(each)) for name, each in c.arguments.items() if c.p.is_count(each)}
    with_tensor = getattr(operator_of(c.node).overloadpacket, "Tensor", None)
    require(not counts or with_tensor, "takes the number of tokens")
    made = c.again(with_tensor if counts else None, **counts)
    if name_of(c.node) == "sub" and c.p.fills.get(c.x) == -math.inf and c.source == c.result:
        other = c.node.args[1]  # as where a row's largest score is taken off
        if not (isinstance(other, Node) and c.p.padded_axes(other)):
            c.keeping_fill(made)
    return made


@_rule("clone contiguous alias detach lift_fresh_copy dropout transpose permute t mT movedim swapaxes unsqueeze")
def _moving(c: Call) -> Node:
    return c.keeping_fill(c.again())


@_rule("to to_copy")
def _converting(c: Call) -> Node:
    made = c.again()
    return c.keeping_fill(made) if made.meta["val"].is_floating_point() else made


def _around_padding(shape: Shape) -> list[Size]:
    """The padded axes, and the number of elements between them."""
    runs: list[Size] = [1]
    for size in shape:
        runs[-1:] = [runs[-1], size, 1] if follows_tokens(size) else [sympy.expand(runs[-1] * size)]
    return runs


@_rule("view reshape unsafe_view flatten unflatten view_as reshape_as squeeze")
def _reshaping(c: Call) -> Node:
    require(_around_padding(c.source) == _around_padding(c.result), "merges the tokens' axis with another")
    require(c.x.meta["val"].dtype == c.node.meta["val"].dtype, "reads bits as another type")
    return c.keeping_fill(c.p.call(aten.reshape.default, c.x, c.p.shape(c.result)))


@_rule("expand broadcast_to")
def _expanding(c: Call) -> Node:
    return c.keeping_fill(c.p.call(aten.expand.default, c.x, c.p.shape(c.result)))


@_rule("repeat")
def _repeating(c: Call) -> Node:
    source = (1,) * (len(c.result) - len(c.source)) + c.source
    repeats = []
    for before, after, count in zip(source, c.result, c.arguments["repeats"], strict=True):
        require(before in (1, after) or not follows_tokens(after), "repeats along the tokens")
        repeats.append(c.p.size(after) if before == 1 else count)
    return c.keeping_fill(c.again(repeats=repeats))


@_rule("zeros ones empty new_zeros new_ones new_empty full new_full scalar_tensor")
def _creating(c: Call) -> Node:
    number = c.arguments.get("fill_value", c.arguments.get("s"))
    if not c.p.is_count(number):
        return c.again(size=c.p.shape(c.result))
    value = c.p.call(aten.to.dtype, c.p.value(c.p.expression(number)), c.node.meta["val"].dtype)
    return c.p.call(aten.clone.default, c.p.call(aten.expand.default, value, c.p.shape(c.result)))


@_rule("arange")
def _counting(c: Call) -> Node:
    start, step = (c.p.expression(c.arguments.get(name, default)) for name, default in (("start", 0), ("step", 1)))
    (length,) = c.result
    require(not (follows_tokens(length) and tail_of(length)), "counts past the last token")
    made = c.p.call(aten.arange.default, c.p.size(length))
    made = made if step == 1 else c.p.call(aten.mul.Tensor, made, c.p.value(step))
    made = made if start == 0 else c.p.call(aten.add.Tensor, made, c.p.value(start))
    dtype = c.node.meta["val"].dtype
    return made if dtype == torch.int64 else c.p.call(aten.to.dtype, made, dtype)


@_rule("split split_with_sizes chunk unbind flip topk sort argsort argmax argmin mean var linalg_vector_norm")
@_rule("repeat_interleave roll")
def _along_other_axes(c: Call) -> Node:
    require(set(c.axes).isdisjoint(c.p.padded_axes(c.x)), "works along the tokens")
    return c.again()


@_rule("linear layer_norm rms_norm view_as_complex view_as_real")
def _along_last_axis(c: Call) -> Node:
    count = len(c.arguments.get("normalized_shape", [None]))
    others = [each for each in c.node.all_input_nodes if each is not c.x and c.p.padded_axes(each)]
    require(not others and not any(map(follows_tokens, c.source[-count:])), "works along the tokens")
    return c.again()


@_rule("stack")
def _stacking(c: Call) -> Node:
    return c.again()


@_rule(" ".join(_FILLS))
def _reducing(c: Call) -> Node:
    return c.again(self=c.p.filled(c.x, c.axes, _FILLS[name_of(c.node)]))


@_rule("max min")
def _extreme(c: Call) -> Node:
    if "other" in c.arguments:
        return _elementwise(c)
    uses_index = any(user.target is operator.getitem and user.args[1] == 1 for user in c.node.users)
    has_tail = any(follows_tokens(c.source[axis]) and tail_of(c.source[axis]) for axis in c.axes)
    require(not (uses_index and has_tail), "gives an index past the last token")
    return c.again(self=c.p.filled(c.x, c.axes, -math.inf if name_of(c.node) == "max" else math.inf))


@_rule("softmax log_softmax")
def _softmax(c: Call) -> Node:
    made = c.again(self=c.p.filled(c.x, c.axes, -math.inf))
    if name_of(c.node) == "softmax" and c.axes == c.p.padded_axes(c.x):
        c.p.fills[made] = 0
    return made


def _require_no_tail(c: Call) -> None:
    require(not any(follows_tokens(size) and tail_of(size) for size in c.source), "reaches past the last token")


@_rule("cumsum cumprod")
def _accumulating(c: Call) -> Node:
    _require_no_tail(c)
    return c.again()


@_rule("tril triu")
def _triangle(c: Call) -> Node:
    _require_no_tail(c)
    p, diagonal = c.p, c.arguments["diagonal"]
    if not p.is_count(diagonal):
        return c.again()
    rows, columns = (p.along(p.counting(size), axis, 2) for axis, size in enumerate(c.source[-2:]))
    compare = aten.gt.Tensor if name_of(c.node) == "tril" else aten.lt.Tensor
    dropped = p.call(compare, p.call(aten.sub.Tensor, columns, rows), p.value(p.expression(diagonal)))
    return p.call(aten.masked_fill.Scalar, c.x, dropped, 0)


@_rule("matmul bmm mm baddbmm")
def _multiplying(c: Call) -> Node:
    (left_name, left), (right_name, right) = [each for each in c.arguments.items() if isinstance(each[1], Node)][-2:]
    inner = len(c.p.shapes[left]) - 1, max(len(c.p.shapes[right]) - 2, 0)
    return c.again(**{left_name: c.p.filled(left, inner[:1], 0), right_name: c.p.filled(right, inner[1:], 0)})


@_rule("einsum")
def _einsum(c: Call) -> Node:
    return c.again(tensors=[c.p.cleared(each) for each in c.arguments["tensors"]])


@_rule("scaled_dot_product_attention")
def _attending(c: Call) -> Node:
    p, key, value, mask = c.p, *(c.arguments[name] for name in ("key", "value", "attn_mask"))
    require(mask is not None and p.shapes[mask][-1] == p.shapes[key][-2], "has no mask over the tokens")
    mask = p.filled(mask, [len(p.shapes[mask]) - 1], -math.inf)
    return c.again(key=p.cleared(key), value=p.cleared(value), attn_mask=mask)


def _from_start(c: Call, index: object, size: Size) -> Size:
    """An index as Python reads it, where a negative one counts from the end."""
    place = sympy.sympify(c.p.expression(index) or 0)
    if c.p.proves(place >= 0):
        return place
    require(c.p.proves(place < 0), f"indexes by {place}, which may have either sign")
    return size + place if c.p.proves(size + place >= 0) else sympy.Max(size + place, 0)


def _run_of(c: Call, axis: int, start: Size, length: Size, step: int = 1) -> Node:
    """`length` entries from `start` on. For the padding among them, any will do."""
    p, size = c.p, c.source[axis]
    if follows_tokens(size) and start == 0 and step == 1 and follows_tokens(length):
        whole = tail_of(length) == tail_of(size)
        require(whole or not tail_of(length), "cuts through what follows the last token")
        made = p.call(aten.alias.default, c.x) if whole else p.call(aten.slice.Tensor, c.x, axis, 0, p.size(T))
        return c.keeping_fill(made) if length in (size, T) else made
    _require_no_tail(c)
    places = p.counting(length) if step == 1 else p.call(aten.mul.Tensor, p.counting(length), step)
    places = places if start == 0 else p.call(aten.add.Tensor, places, p.value(start))
    stays_inside = start == 0 and step == 1 and isinstance(size, int) and size >= p.length
    if follows_tokens(length) and not stays_inside:
        last = p.call(aten.sub.Tensor, p.call(aten.scalar_tensor.default, p.size(size), dtype=torch.int64), 1)
        places = p.call(aten.minimum.default, places, last)
    return p.call(aten.index_select.default, c.x, axis, places)


@_rule("slice narrow")
def _slicing(c: Call) -> Node:
    (axis,), bounds = c.axes, [c.arguments.get(name) for name in ("start", "end", "length")]
    if not follows_tokens(c.source[axis]) and not any(map(c.p.is_count, bounds)):
        return c.keeping_fill(c.again())
    start = _from_start(c, c.arguments["start"], c.source[axis])
    return _run_of(c, axis, start, c.result[axis], c.arguments.get("step", 1))


@_rule("select")
def _selecting(c: Call) -> Node:
    (axis,), index = c.axes, c.arguments["index"]
    if not follows_tokens(c.source[axis]) and not c.p.is_count(index):
        return c.keeping_fill(c.again())
    return c.p.call(aten.squeeze.dim, _run_of(c, axis, _from_start(c, index, c.source[axis]), 1), axis)


@_rule("slice_scatter")
def _assigning(c: Call) -> Node:
    written = c.arguments["src"]
    if c.p.shapes[written] == c.source:
        return c.p.call(aten.copy.default, c.x, written)
    return _along_other_axes(c)


@_rule("pad constant_pad_nd")
def _padding(c: Call) -> Node:
    amounts = [c.p.expression(each) for each in c.arguments["pad"]]
    moved = [len(c.source) - 1 - place // 2 for place, amount in enumerate(amounts) if amount != 0]
    require(set(moved).isdisjoint(c.p.padded_axes(c.x)) and not any(map(follows_tokens, amounts)), "pads the tokens")
    return c.again()


@_rule("cat concat concatenate")
def _joining(c: Call) -> Node:
    p, axis = c.p, c.arguments["dim"] % len(c.result)
    parts = [each for each in c.x if p.shapes[each] != (0,)]  # torch lets an empty vector stand among any tensors
    if not follows_tokens(c.result[axis]):
        return c.again()
    if len(parts) == 1:
        return p.call(aten.clone.default, parts[0])
    first, *rest = parts
    before = p.shapes[first][axis]
    is_appending = follows_tokens(before) and not any(follows_tokens(p.shapes[each][axis]) for each in rest)
    require(is_appending and (before == T or not tail_of(c.result[axis])), "joins tokens in a way of its own")
    if before == T:  # such as scores and their sinks, on their way to a softmax
        fill = -math.inf if first.meta["val"].is_floating_point() else 0.0
        made = c.again(tensors=[p.filled(first, [axis], fill), *rest])
    else:
        fill, dtype = 0.0, c.node.meta["val"].dtype
        require(len(rest) == 1 and all(each.meta["val"].dtype == dtype for each in parts), "appends unlike parts")
        new = p.shapes[rest[0]]
        places = p.along(p.call(aten.add.Tensor, p.counting(new[axis]), p.value(before)), axis, len(new))
        places = p.call(aten.expand.default, places, p.shape(new))
        made = p.call(aten.scatter.src, p.filled(first, [axis], fill), axis, places, rest[0])
    if p.padded_axes(c.node) == [axis]:
        p.fills[made] = fill
    return made


def _safe_index(c: Call, index: Node, size: Size) -> Node:
    """Within the axis, in its own padding too. A negative one counts from the last token."""
    p = c.p
    require(index.meta["val"].dtype in (torch.int64, torch.int32), "selects by a mask")
    index = p.cleared(index)
    if not follows_tokens(size):
        return index
    require(not tail_of(size), "reaches past the last token")
    from_end = p.call(aten.add.Tensor, index, p.value(size))
    return p.call(aten.where.self, p.call(aten.lt.Scalar, index, 0), from_end, index)


@_rule("index")
def _indexing(c: Call) -> Node:
    indices = zip(c.arguments["indices"], c.source, strict=False)
    return c.again(indices=[None if index is None else _safe_index(c, index, size) for index, size in indices])


@_rule("index_select gather")
def _gathering(c: Call) -> Node:
    (axis,) = c.axes
    return c.again(index=_safe_index(c, c.arguments["index"], c.source[axis]))


@_rule("embedding")
def _embedding(c: Call) -> Node:
    return c.again(indices=_safe_index(c, c.arguments["indices"], c.source[0]))


def rewritten(p: Padding, node: Node) -> Node:
    """Raises NoStaticForm."""
    if node.target is operator.getitem:
        return p.call(node.target, *node.args)
    require(isinstance(node.target, Operator), "works on all tokens")
    is_elementwise = torch.Tag.pointwise in operator_of(node).tags
    rule = _RULES.get(name_of(node), _elementwise if is_elementwise else None)
    if rule is None:
        raise NoStaticForm("works on all tokens")
    return rule(Call(p, node))
