"""For browsers, the graphs of a model with an encoder take what transformers.js feeds them."""

from __future__ import annotations

from dataclasses import replace

from exportkit.contract.axes import BATCH, PAST
from exportkit.contract.signature import ATTENTION_MASK, INPUT_IDS, POSITION_IDS
from exportkit.lowering.emitter import BOOL, INT64
from exportkit.lowering.graph import Graph

_PIXEL_MASK = "pixel_attention_mask"


def take_pixel_mask_as_booleans(graph: Graph) -> bool:
    mask, encoder = graph.inputs.get(_PIXEL_MASK), graph.spec.encoder
    if not graph.target.for_browsers or encoder is None or mask is None or mask.dtype in (None, BOOL):
        return False
    readers, dtype = list(mask.uses()), mask.dtype or INT64
    mask.dtype = BOOL
    for node, index in readers:
        node.replace_input_with(index, graph.g.cast(mask, dtype))
    inputs = tuple(replace(port, dtype="bool") if port.name == _PIXEL_MASK else port for port in encoder.inputs)
    graph.spec = replace(graph.spec, encoder=replace(encoder, inputs=inputs))
    return True


def count_own_tokens(graph: Graph) -> bool:
    """An encoder-decoder's decoder would get the encoder's mask as `attention_mask`, and positions made from that.

    So it takes neither: every token is real, and the length of the past says where the new ones stand. No later pass
    may ask for a size, which would be read from those inputs.
    """
    g, spec = graph.g, graph.spec
    if not (graph.target.for_browsers and spec.read_only and spec.growing):
        return False
    slot, ids = spec.growing[0], graph.inputs[INPUT_IDS]
    places = ((ids, 0), (ids, 1), (graph.inputs[slot.past], slot.layout.sized(BATCH, PAST).index(PAST)))
    rows, new, past = (
        g.op("Shape", value, start=axis, end=axis + 1, dtype=INT64, shape=(1,)) for value, axis in places
    )
    total = g.math("Add", past, new)
    positions = g.op("Range", g.op("Squeeze", past), g.op("Squeeze", total), g.const(1))
    for name, row, length in ((ATTENTION_MASK, g.const(1), total), (POSITION_IDS, positions, new)):
        graph.replace(graph.inputs[name], g.op("Expand", row, g.op("Concat", rows, length, axis=0)))
    graph.spec = replace(spec, counts_tokens=True)
    graph.note(
        "The decoder takes no attention_mask and no position_ids, because transformers.js would feed it the encoder's. "
        "So its own prompt can't be padded."
    )
    return True
