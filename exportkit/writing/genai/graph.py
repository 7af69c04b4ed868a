"""Whether genai can drive a graph's cache, how its config describes that graph, and what then goes wrong."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from exportkit.contract.manifest import Manifest
from exportkit.contract.signature import DECODER, LOGITS, POSITION_IDS
from exportkit.contract.spec import ATTENTION_CHUNK, SLIDING_WINDOW, DecoderSpec
from exportkit.contract.state import CONVOLUTION, KEY, RECURRENT, VALUE, Fixed, Role, Slot

_WINDOWS = (SLIDING_WINDOW, ATTENTION_CHUNK)  # the thresholds that count padding as tokens
_WORDS = {KEY: "key", VALUE: "value", CONVOLUTION: "conv", RECURRENT: "recurrent"}  # as in `past_conv_names`
_VIEWS = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")  # their output may be their input's memory
_IN_PLACE = ("LinearAttention", "Scan", "Add", "Mul")  # right when the new state is written over the old


def _by_layer(spec: DecoderSpec, role: Role) -> dict[int, Slot]:
    return {slot.layer: slot for slot in spec.slots if slot.role is role}


def _readers(value: ir.Value) -> Iterator[ir.Node]:
    """The nodes that read its elements."""
    for node in value.consumers():
        if node.op_type in _VIEWS:
            yield from _readers(node.outputs[0])
        elif node.op_type != "Shape":
            yield node


def _is_overwritten_safely(past: ir.Value, present: ir.Value) -> bool:
    """Whether all that reads the old state must have run before the new one is written."""
    writer = present.producer()
    while writer and writer.op_type in _VIEWS and writer.inputs[0]:
        writer = writer.inputs[0].producer()
    earlier: set[ir.Node] = set()
    waiting = list(writer.predecessors()) if writer else []
    while waiting:
        if (node := waiting.pop()) not in earlier:
            earlier.add(node)
            waiting += node.predecessors()

    return all(node in earlier or (node is writer and node.op_type in _IN_PLACE) for node in _readers(past))


def why_it_cannot_run(manifest: Manifest, graph: ir.Graph) -> str | None:
    """Why genai can't run the graph, if it can't.

    Beside keys and values it has two kinds of cache: a convolution's state with a recurrent one, each pair updated in
    place, or a convolution's state alone in each layer that has no attention.
    """
    spec = manifest.spec
    if manifest.options.inputs_embeds:
        return "it feeds token ids, and this graph takes embeddings"
    if manifest.options.cache != "dynamic":
        return f"it can't feed the buffers of --cache {manifest.options.cache}"
    for slot in spec.slots:
        if slot.role not in _WORDS or slot.suffix or isinstance(slot.layout, Fixed) == slot.role.is_attention:
            return f"it has no state like {slot.past}"
    keys, values, convolutions, recurrents = (_by_layer(spec, role) for role in _WORDS)
    if {n: slot.shape for n, slot in keys.items()} != {n: slot.shape for n, slot in values.items()}:
        return "it gives a layer's values the shape of its keys, and here they differ"
    if len({slot.dtype for slot in spec.growing}) > 1:
        return "it keeps all keys and values in one type, and here they differ"
    for states, axes in ((convolutions, (2,)), (recurrents, (1, 2, 3))):
        if len({(slot.shape, slot.dtype) for slot in states.values()}) > 1:
            return f"it gives every layer's {next(iter(states.values())).name} one shape and type, and here they differ"
        if odd := next((slot for slot in states.values() if len(slot.shape) not in axes), None):
            return f"it has no state with the axes of {odd.past}"
    if recurrents:
        if recurrents.keys() != convolutions.keys():
            return f"it needs a {CONVOLUTION.name} and a {RECURRENT.name} in the same layers"
        ports = {value.name: value for value in (*graph.inputs, *graph.outputs)}
        for slot in (*convolutions.values(), *recurrents.values()):
            if not _is_overwritten_safely(ports[slot.past], ports[slot.present]):
                return f"it would write {slot.present} over {slot.past}, which the graph may still have to read"
    elif convolutions:
        layers = sorted([*keys, *convolutions])
        if layers != list(range(len(layers))) or len({slot.shape for slot in keys.values()}) > 1:
            return f"it needs in each layer either a {CONVOLUTION.name}, or keys and values of one shape"
    return None


def describe_graph(manifest: Manifest) -> dict[str, object]:
    spec = manifest.spec
    keys = _by_layer(spec, KEY)
    kv_heads, _, head_size = next((slot.shape for slot in keys.values()), (1, None, 1))  # a layer's own shape wins
    layers = sorted({slot.layer for slot in spec.slots})
    inputs = {port.name: port.name for port in manifest.components[DECODER].inputs if not port.slot}
    outputs = {LOGITS: LOGITS}
    for slot in (slot for slot in spec.slots if not slot.role.is_attention):
        inputs[f"past_{_WORDS[slot.role]}_names"] = slot.past.replace(f".{slot.layer}", ".%d")
        outputs[f"present_{_WORDS[slot.role]}_names"] = slot.present.replace(f".{slot.layer}", ".%d")
    decoder: dict[str, object] = {
        "filename": manifest.file(DECODER),
        "session_options": {"provider_options": []},
        "hidden_size": spec.embedding_size,
        "head_size": head_size,
        "num_attention_heads": spec.attention_heads,
        "num_key_value_heads": kv_heads,
        "num_hidden_layers": len(layers),
        "inputs": inputs,
        "outputs": outputs,
    }
    model: dict[str, object] = {"type": "decoder", "vocab_size": spec.vocab_size, "decoder": decoder}
    if _by_layer(spec, CONVOLUTION) and not _by_layer(spec, RECURRENT):
        model["type"] = "lfm2"  # genai's name for that kind of cache
        decoder["layer_types"] = ["full_attention" if layer in keys else "conv" for layer in layers]
    return model


def reorders_beams(spec: DecoderSpec) -> bool:
    """It leaves recurrent states in their rows."""
    return not _by_layer(spec, RECURRENT)


def batch_note(spec: DecoderSpec, graph: ir.Graph, context: int) -> str | None:
    """It pads on the right, which leaves a gap between a shorter prompt and its answer."""
    if not spec.is_plain:
        beams = "" if reorders_beams(spec) else " Its beam search is wrong for this model."
        return f"Give onnxruntime-genai one prompt at a time: this model's states can't skip its padding.{beams}"
    (positions,) = (value for value in graph.inputs if value.name == POSITION_IDS)
    if not any(_readers(positions)):
        return f"This model ignores {POSITION_IDS}, so onnxruntime-genai's padding may change a batch's answers."
    if (window := min(spec.thresholds.get(name, context) for name in _WINDOWS)) < context:
        return f"Beyond {window} tokens, onnxruntime-genai's padding takes up part of the attention window in a batch."
    return None
