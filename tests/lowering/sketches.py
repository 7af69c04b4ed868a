"""Small graphs for trying a pass: it must leave their results as they are."""

import collections

import numpy as np
import onnx_ir as ir
import onnxruntime
import torch
from helpers import assert_close

from exportkit.contract.options import GraphOptions
from exportkit.contract.spec import DecoderSpec
from exportkit.contract.state import Slot
from exportkit.loading.weights import InMemory, Weight
from exportkit.lowering.emitter import BOOL, FLOAT
from exportkit.lowering.graph import Graph, extracted
from exportkit.lowering.nodes import Linear
from exportkit.lowering.passes import order
from exportkit.lowering.passes.attention import spell_out_attention
from exportkit.lowering.passes.storage import store_weights
from exportkit.lowering.tensors import add_weight
from exportkit.tracing.sizes import B, S

HEADS, SIZE, WIDTH, WINDOW = 2, 16, 32, 600
LOWEST = float(np.finfo(np.float32).min)
SIZES = [(2, 3, 0), (1, 1, 4), (2, 7, 900)]  # rows, new tokens, past ones


class Sketch:
    """A graph under construction, with the tokens' embeddings as `x`."""

    def __init__(self, **options):
        slots = tuple(Slot(0, name, (HEADS, None, SIZE)) for name in ("key", "value"))
        spec = DecoderSpec(slots, 50, 50, WIDTH, thresholds={"sliding-window": WINDOW})
        self.graph = Graph.empty(spec, GraphOptions(**options))
        self.g, self.random = self.graph.g, np.random.default_rng(0)
        self.ids, self.mask, self.positions = map(
            self.graph.inputs.get, ("input_ids", "attention_mask", "position_ids")
        )
        self.x = self.g.op("Gather", self.normal(50, WIDTH), self.ids, axis=0, shape=(B, S, WIDTH))

    def __getattr__(self, op_type):
        result = BOOL if op_type in ("Equal", "Less", "LessOrEqual", "Greater") else None
        return lambda *operands: self.g.math(op_type, *operands, result=result)

    def normal(self, *shape):
        return self.g.const(self.random.normal(size=shape), FLOAT)

    def weight(self, name, *shape):
        tensor = torch.tensor(self.random.normal(size=shape) / 4, dtype=torch.float32)
        return add_weight(self.g, Weight(name, tensor, InMemory(tensor)), FLOAT)

    def linear(self, x, weight):
        return Linear(x, (weight,), transposed=False).emit(self.g)

    def heads(self, x):
        return self.g.swap(self.g.reshape(x, (B, S, HEADS, SIZE)), 1, 2)


def outputs_of(graph, sizes):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    model = extracted(list(graph.g.graph.outputs), "sketch")
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), options)
    for batch, new, past in sizes:
        random, mask = np.random.default_rng(1), np.ones((batch, past + new), np.int64)
        mask[1:, :2] = 0
        feed = {"input_ids": random.integers(50, size=(batch, new)), "attention_mask": mask}
        feed["position_ids"] = (mask.cumsum(1) - 1).clip(0)[:, past:]
        feed |= {
            slot.past: random.normal(size=slot.layout.sized(batch, past)).astype(np.float32)
            for slot in graph.spec.slots
        }
        result = session.run(None, {each.name: feed[each.name] for each in session.get_inputs()})[0]
        yield result[mask[:, past:] == 1]


def run(graph, *passes):
    graph.prune()
    order.run_passes(graph, passes)


def reasons(graph):
    return [each.reason for each in graph.refusals]


def rewritten(draw, *passes, sizes=SIZES, **options):
    """The graph that `draw` makes, after these passes. Its result, [B, S, ...], must be what it was without them."""
    graphs = []
    for chosen in ((), passes):
        sketch = Sketch(**options)
        result = draw(sketch)
        sketch.graph.add_output("logits", result)
        sketch.g.graph.outputs.insert(0, sketch.g.graph.outputs.pop())
        sketch.graph.output_names.insert(0, sketch.graph.output_names.pop())
        run(sketch.graph, *chosen, spell_out_attention, store_weights)
        graphs.append(sketch.graph)
    for before, after in zip(*(outputs_of(graph, sizes) for graph in graphs), strict=True):
        assert_close(after, before)
    return graphs[1]


def counts(graph):
    return collections.Counter(node.op_type for node in graph.g.graph)


FUSED, NO_MATCH = "fused", []


def outcome(graph, op_type):
    """FUSED if the graph has one such node, and else the reasons for which rules refused."""
    return FUSED if counts(graph)[op_type] == 1 else reasons(graph)


def angles(s):
    positions = s.g.reshape(s.g.cast(s.positions, FLOAT), (B, 1, S, 1))
    return s.Mul(positions, s.g.const(np.geomspace(1, 1e-3, SIZE // 2), FLOAT))


def doubled(s):
    return s.g.concat([angles(s), angles(s)], -1)


def from_table(s, last_row=0.0):
    table = np.tile(np.arange(907)[:, None] * np.geomspace(1, 1e-3, SIZE // 2), 2)
    table[-1, 0] += last_row
    rows = s.g.op("Gather", s.g.const(table, FLOAT), s.positions, axis=0, shape=(B, S, SIZE))
    return s.g.reshape(rows, (B, 1, S, SIZE))


def rotated(s, x, table=doubled, negate=1):
    halves = [s.g.slice(x, -1, start, SIZE // 2) for start in (0, SIZE // 2)]
    halves[negate] = s.Neg(halves[negate])
    return s.Add(s.Mul(x, s.Cos(table(s))), s.Mul(s.g.concat(halves[::-1], -1), s.Sin(table(s))))
