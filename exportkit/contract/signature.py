"""The graphs of an export, and the names, order, types and axes of what each takes and returns.

These are promises to users. Tracing, lowering, writing and running all read them here.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from exportkit.contract.axes import BATCH, PAST, SEQUENCE, TOTAL
from exportkit.contract.options import VARIANTS, Format, GraphOptions, Variant
from exportkit.contract.spec import DecoderSpec
from exportkit.contract.state import GroupAxis, Slot, groups_in

INPUT_IDS, INPUTS_EMBEDS = "input_ids", "inputs_embeds"
ATTENTION_MASK, POSITION_IDS = "attention_mask", "position_ids"
LOGITS, LAST_HIDDEN_STATE, EMBEDDINGS = "logits", "last_hidden_state", "lookup"

# The input and the axis that give each size. It is never a state, which may be a buffer longer than its contents.
SIZE_SOURCES = {BATCH: (POSITION_IDS, 0), SEQUENCE: (POSITION_IDS, 1), TOTAL: (ATTENTION_MASK, 1)}


@dataclass(frozen=True)
class Port:
    """One input or output."""

    name: str
    dtype: str
    axes: tuple[int | str, ...]  # each a size, or the name of one that varies
    slot: Slot | None = None  # the state that it carries

    def shape(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        def size(axis: int | str) -> int:
            if isinstance(axis, GroupAxis):
                return groups_in(sizes[axis.tokens], axis.group)
            return sizes[axis] if isinstance(axis, str) else axis

        return tuple(map(size, self.axes))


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

    def file(self, format: Format, variant: Variant | None = None) -> str:
        suffix = VARIANTS[variant].suffix if variant else ""
        return f"onnx/{self.stem}{suffix}.onnx" if format == "onnx" else f"{self.stem}.pt2"


DECODER = Component("decoder", "model")
EMBED_TOKENS = Component("lookup", "embed_tokens")

_IDS = Port(INPUT_IDS, "int64", (BATCH, SEQUENCE))


def data_file(variant: Variant | None, number: int) -> str:
    """These hold the weights of all components, each stored once."""
    return f"{DECODER.file('onnx', variant)}_data" + (f"_{number}" if number else "")


def decoder_signature(spec: DecoderSpec, options: GraphOptions) -> Signature:
    by_token = (BATCH, SEQUENCE, spec.embedding_size)
    inputs = [
        Port(INPUTS_EMBEDS, "float32", by_token) if options.inputs_embeds else _IDS,
        Port(ATTENTION_MASK, "int64", (BATCH, TOTAL)),
        Port(POSITION_IDS, "int64", (BATCH, SEQUENCE)),
    ]
    outputs = [Port(LOGITS, "float32", (BATCH, 1 if options.logits == "last" else SEQUENCE, spec.vocab_size))]
    for slot in spec.slots:
        inputs.append(Port(slot.past, slot.dtype, slot.layout.sized(BATCH, PAST), slot))
        outputs.append(Port(slot.present, slot.dtype, slot.layout.sized(BATCH, TOTAL), slot))
    if options.hidden_states:
        outputs.append(Port(LAST_HIDDEN_STATE, "float32", by_token))
    return Signature(tuple(inputs), tuple(outputs))


def components(spec: DecoderSpec, options: GraphOptions) -> dict[Component, Signature]:
    """The graphs that an export with these options holds."""
    signatures = {DECODER: decoder_signature(spec, options)}
    if options.inputs_embeds:
        embeddings = Port(EMBEDDINGS, "float32", (BATCH, SEQUENCE, spec.embedding_size))
        signatures[EMBED_TOKENS] = Signature((_IDS,), (embeddings,))
    return signatures
