"""What is known of one decoder: its states, its vocabulary, and the lengths at which it changes or ends."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from exportkit.contract.axes import BATCH, SEQUENCE, TOTAL
from exportkit.contract.guards import Guard
from exportkit.contract.port import Port
from exportkit.contract.state import Bounded, Growing, ReadOnly, Slot

ROPE_SWITCH, SLIDING_WINDOW, SCAN_CHUNK = "rope-switch", "sliding-window", "scan-chunk"  # among the thresholds
ATTENTION_CHUNK = "attention-chunk"
COMPRESSION = "compression"  # so are `compression-4` and the like, for each size of a group

Modality = Literal["text", "image", "audio"]


@dataclass(frozen=True)
class EncoderSpec:
    """A graph without a state. It takes what the processor gives, under the processor's names."""

    modality: Modality
    # How the decoder reads its result. One that feeds the prompt takes a picture or a sound at a time, and its rows
    # replace the embeddings of the placeholders. A classifier or an embedder has no decoder after it.
    feeds: Literal["cross-attention", "prompt"] | None
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    ignored: tuple[str, ...] = ()  # what else the processor gives, on which no result depends
    by_token: tuple[str, ...] = ()  # what the processor gives for each token of the prompt, beside ids and mask
    placeholder: int | None = None  # the token
    skips_blanks: bool = False  # an item of nothing but zeros is padding, and has no rows
    padding: int | None = None  # the token that the model masks when it is given no mask, if it does
    pad_token_id: int | None = None  # a classifier reads each row at its last token that is not this one
    output_class: str | None = None  # what a classifier or an embedder returns in transformers

    @property
    def needs_mask(self) -> bool:
        """Without one, the model would make a mask in a way of its own."""
        return any(port.name == "attention_mask" and port.fill is None for port in self.inputs)

    @property
    def takes_one_row(self) -> bool:
        """Without a padding token, transformers' classifiers can't tell where a row ends, and take only one."""
        return self.feeds is None and self.outputs[0].name == "logits" and self.pad_token_id is None


@dataclass(frozen=True)
class DecoderSpec:
    """What running the model showed about it."""

    slots: tuple[Slot, ...]
    vocab_size: int  # width of the logits
    token_count: int  # rows of the embedding table
    embedding_size: int
    max_positions: int | None = None  # rows of a position table, where the model has one
    max_length: int | None = None  # most tokens, padding included, that the traced code is right for
    thresholds: dict[str, int] = field(default_factory=dict)  # lengths at which the model's behaviour changes
    refill_at: int | None = None  # generate() recomputes the cache when a sequence outgrows this length
    guards: tuple[Guard, ...] = ()  # the graph raises where one of them is false
    splits_calls: bool = True  # a long call may run as several shorter ones
    context_length: int | None = None  # the positions that the config states. Most models run on past them
    attention_heads: int = 1
    sees_later_padding: bool = False  # padding after a token changes its result, so such a call is never split
    has_own_loss: bool = False  # for `labels`, the model gives another than the next-token cross-entropy
    encoder: EncoderSpec | None = None
    extra_inputs: tuple[Port, ...] = ()  # after the states: the encoder's result, or more about each new token
    position_axes: int = 0  # a token's positions, where it has several, as its frame, row and column in a picture
    counts_tokens: bool = False  # the graph takes no mask and no positions: each token is real, and follows the past
    is_static: bool = False  # the mask and the growing states always have room for `max_length` tokens

    def __post_init__(self) -> None:
        _ = self.growing, self.bounded, self.read_only  # before Dynamo comes to them, as in Slot

    def refusal(self, batch: int, new: int, total: int) -> str | None:
        """Why the graph raises on a call of these sizes, if it does."""
        if self.max_length and total > self.max_length:
            if self.is_static:
                return (
                    f"This export's static cache holds {self.max_length} tokens (--max-length), padding included, "
                    f"and the sequence has reached {total}."
                )
            return f"This model can represent {self.max_length} tokens, and the sequence has reached {total}."
        for guard in self.guards:
            if not guard.holds({BATCH: batch, SEQUENCE: new, TOTAL: total}):
                return f"{guard.note} This call has {BATCH} {batch}, {SEQUENCE} {new} and {TOTAL} {total}."
        return None

    @property
    def limit(self) -> int | None:
        """The longest unpadded sequence that the graph can represent."""
        return min((size for size in (self.max_positions, self.max_length) if size), default=None)

    @property
    def token_types(self) -> list[Port]:
        """The decoder's inputs among what the processor gives for each token."""
        return [port for port in self.extra_inputs if self.encoder and port.name in self.encoder.by_token]

    @cached_property
    def growing(self) -> tuple[Slot, ...]:
        """The states that have an entry for each token."""
        return tuple(slot for slot in self.slots if isinstance(slot.layout, Growing))

    @cached_property
    def bounded(self) -> tuple[Slot, ...]:
        """Those among them that lie in a buffer of a fixed size."""
        return tuple(slot for slot in self.slots if isinstance(slot.layout, Bounded))

    @property
    def windows(self) -> list[int]:
        """The sizes of the windows that are all that some states keep."""
        return sorted({slot.window for slot in self.slots if slot.window})

    @cached_property
    def read_only(self) -> tuple[Slot, ...]:
        """The states of cross-attention."""
        return tuple(slot for slot in self.slots if isinstance(slot.layout, ReadOnly))

    @property
    def is_plain(self) -> bool:
        """Whether the cache holds keys and values and nothing else."""
        return all(slot.role.is_attention for slot in self.slots)
