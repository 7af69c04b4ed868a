"""The one description of a decoder's state. Graph names, axes and empty states all come from it."""

from __future__ import annotations

from dataclasses import dataclass, field

from exportkit.contract.guards import Guard

BATCH = "batch_size"
SEQUENCE = "sequence_length"
PAST = "past_sequence_length"
TOTAL = "total_sequence_length"

ROPE_SWITCH = "rope-switch"


@dataclass(frozen=True)
class Slot:
    """One tensor of the cache."""

    layer: int
    name: str
    shape: tuple[int | None, ...]  # the axes after the batch; None is the one that grows with the sequence
    dtype: str = "float32"

    @property
    def key(self) -> str:
        return f"{self.layer}.{self.name}"

    @property
    def past(self) -> str:
        return f"past_key_values.{self.key}"

    @property
    def present(self) -> str:
        return f"present.{self.key}"

    @property
    def axis(self) -> int | None:
        """The sequence axis, or None for a state of fixed size."""
        return self.shape.index(None) + 1 if None in self.shape else None

    def sized(self, batch: int, length: int) -> tuple[int, ...]:
        return (batch, *(length if size is None else size for size in self.shape))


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

    def refusal(self, batch: int, new: int, total: int) -> str | None:
        """Why the graph raises on a call of these sizes, if it does."""
        if self.max_length and total > self.max_length:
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
    def is_plain(self) -> bool:
        """Whether the cache holds keys and values and nothing else."""
        return all(slot.name in ("key", "value") for slot in self.slots)
