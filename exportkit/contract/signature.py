"""The graphs of an export, and the names, order, types and axes of what each takes and returns.

These are promises to users. Tracing, lowering, writing and running all read them here.
"""

from __future__ import annotations

from dataclasses import dataclass

from exportkit.contract.axes import BATCH, PAST, SEQUENCE, TOTAL, Capacity
from exportkit.contract.options import VARIANTS, GraphOptions
from exportkit.contract.port import Port
from exportkit.contract.spec import DecoderSpec, EncoderSpec
from exportkit.contract.state import Slot

INPUT_IDS, INPUTS_EMBEDS = "input_ids", "inputs_embeds"
ATTENTION_MASK, POSITION_IDS = "attention_mask", "position_ids"
PAST_LENGTH = "past_length"  # how many tokens a static cache holds
LOGITS, LAST_HIDDEN_STATE, EMBEDDINGS = "logits", "last_hidden_state", "lookup"
ENCODER_STATES, ENCODER_MASK = "encoder_hidden_states", "encoder_attention_mask"
SENTENCE_EMBEDDING, PROMPT_LENGTH = "sentence_embedding", "prompt_length"  # of a sentence-transformers model
LAYER_FEATURES = "layer_features"  # what a picture adds to the decoder's layers, beside its embeddings

# The input and the axis that give each size. It is never a state, which may be a buffer longer than its contents.
SIZE_SOURCES = {BATCH: (POSITION_IDS, -2), SEQUENCE: (POSITION_IDS, -1), TOTAL: (ATTENTION_MASK, -1)}


@dataclass(frozen=True)
class Signature:
    """In the order in which a torch program takes and returns them."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]

    @property
    def input_names(self) -> list[str]:
        return [port.name for port in self.inputs]

    @property
    def output_names(self) -> list[str]:
        return [port.name for port in self.outputs]

    @property
    def slots(self) -> tuple[Slot, ...]:
        return tuple(port.slot for port in self.inputs if port.slot)


@dataclass(frozen=True)
class Component:
    """One graph of an export."""

    name: str  # inside its ONNX file
    stem: str  # of its file's name

    def file(self, options: GraphOptions) -> str:
        stem = "decoder_model_merged" if self == DECODER and options.has_parts else self.stem
        suffix = VARIANTS[options.variant].suffix if options.variant else ""
        return f"onnx/{stem}{suffix}.onnx" if options.format == "onnx" else f"{stem}.pt2"


DECODER = Component("decoder", "model")  # also the only graph of a classifier or an embedder
EMBED_TOKENS = Component("lookup", "embed_tokens")
ENCODER = Component("encoder", "encoder_model")
_PROMPT_ENCODERS = {"image": Component("vision", "vision_encoder"), "audio": Component("audio", "audio_encoder")}

_IDS = Port(INPUT_IDS, "int64", (BATCH, SEQUENCE))
PAST_LENGTH_PORT = Port(PAST_LENGTH, "int64", (1,))


def data_file(options: GraphOptions, number: int, component: Component = DECODER) -> str:
    """The decoder's hold the weights of all components, each stored once. Only for a browser has each its own."""
    return f"{component.file(options)}_data" + (f"_{number}" if number else "")


def decoder_signature(spec: DecoderSpec, options: GraphOptions) -> Signature:
    by_token = (BATCH, SEQUENCE, spec.embedding_size)
    places = [
        Port(ATTENTION_MASK, "int64", (BATCH, Capacity(spec.max_length or 0) if spec.is_static else TOTAL)),
        Port(POSITION_IDS, "int64", (spec.position_axes, BATCH, SEQUENCE) if spec.position_axes else (BATCH, SEQUENCE)),
    ]
    inputs = [Port(INPUTS_EMBEDS, "float32", by_token) if options.inputs_embeds else _IDS]
    inputs += [] if spec.counts_tokens else places
    outputs = [Port(LOGITS, "float32", (BATCH, 1 if options.logits == "last" else SEQUENCE, spec.vocab_size))]
    for slot in spec.slots:
        inputs.append(Port(slot.past, slot.dtype, slot.layout.sized(BATCH, PAST), slot))
        outputs.append(Port(slot.present, slot.dtype, slot.layout.sized(BATCH, TOTAL), slot))
    if options.hidden_states:
        outputs.append(Port(LAST_HIDDEN_STATE, "float32", by_token))
    inputs += [PAST_LENGTH_PORT] if spec.is_static else []
    return Signature((*inputs, *spec.extra_inputs), tuple(outputs))


def decoder_components(spec: DecoderSpec, options: GraphOptions) -> dict[Component, Signature]:
    """The decoder, and its lookup if that is apart. They come from one trace."""
    signatures = {DECODER: decoder_signature(spec, options)}
    if options.inputs_embeds:
        name = INPUTS_EMBEDS if options.has_parts else EMBEDDINGS
        signatures[EMBED_TOKENS] = Signature((_IDS,), (Port(name, "float32", (BATCH, SEQUENCE, spec.embedding_size)),))
    return signatures


def encoder_component(encoder: EncoderSpec) -> Component:
    if encoder.feeds == "prompt":
        return _PROMPT_ENCODERS[encoder.modality]
    return ENCODER if encoder.feeds else DECODER


def encoder_components(spec: DecoderSpec) -> dict[Component, Signature]:
    encoder = spec.encoder
    return {encoder_component(encoder): Signature(encoder.inputs, encoder.outputs)} if encoder else {}


def components(spec: DecoderSpec, options: GraphOptions) -> dict[Component, Signature]:
    """The graphs that an export with these options holds."""
    return (decoder_components(spec, options) if options.generates else {}) | encoder_components(spec)
