"""The tensors that a decoder carries from one call to the next.

Each is a `Slot`. Its layout says how its shape follows the sequence, and its role says what it holds. Other code asks
these two, and never tests a slot's name. Both follow from the fields that a manifest stores, so a folder of any format
version has them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Protocol, Self, TypeVar

from exportkit.contract.axes import ENCODED, PAST, PAST_ENCODED, Capacity

Size = TypeVar("Size")  # a number, or the name of an axis


class Sliceable(Protocol):
    """A torch tensor or a numpy array."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, index: tuple[slice, ...], /) -> Self: ...


Array = TypeVar("Array", bound=Sliceable)


class GroupAxis(str):
    """The name of an axis with one entry for every `group` tokens of another, as in `past_sequence_length_by_4`."""

    tokens: str
    group: int

    @classmethod
    def of(cls, tokens: str, group: int) -> GroupAxis:
        axis = cls(f"{tokens}_by_{group}")
        axis.tokens, axis.group = tokens, group
        return axis


def groups_in(length: Any, group: int) -> Any:
    """How many groups a number of tokens has begun."""
    return (length + group - 1) // group


@dataclass(frozen=True)
class Layout(ABC):
    """How a state's shape follows the sequence. Its empty value is zeros, of the shape that it has at length 0."""

    shape: tuple[int | None, ...]  # the axes after the batch; None is the one that follows the sequence

    can_crop: ClassVar[bool]  # whether the state after fewer tokens is a part of this one

    @property
    def sequence_axis(self) -> int | None:
        """The axis with one entry for each token."""
        return self.shape.index(None) + 1 if None in self.shape else None

    def sized(self, batch: Size, length: Size) -> tuple[Size | int, ...]:
        """The whole shape, after `length` tokens."""
        return (batch, *(length if size is None else size for size in self.shape))

    @abstractmethod
    def filled(self, buffer: Array, length: int) -> Array:
        """A view of what the first `length` tokens left, in a buffer that may have room for more."""

    @abstractmethod
    def newest(self, state: Array, count: int) -> Array:
        """A view of what the last `count` tokens wrote."""


class Growing(Layout):
    """One entry for each token. A step appends, and leaves the earlier entries alone."""

    can_crop = True

    def _along_sequence(self, state: Array, part: slice) -> Array:
        before = (slice(None),) * (self.shape.index(None) + 1)
        return state[(*before, part)]

    def filled(self, buffer: Array, length: int) -> Array:
        return self._along_sequence(buffer, slice(length))

    def newest(self, state: Array, count: int) -> Array:
        return self._along_sequence(state, slice(-count, None))


@dataclass(frozen=True)
class Bounded(Growing):
    """A buffer of one size at every length. Its entries lie in order from slot 0 on, and the rest is never read."""

    capacity: int

    def sized(self, batch: Size, length: Size) -> tuple[Size | int, ...]:
        return (batch, *(self.capacity if size is None else size for size in self.shape))

    def dropped(self, length: int) -> int:
        """How many of the oldest tokens have no entry any more, after `length` tokens."""
        return 0

    def filled(self, buffer: Array, length: int) -> Array:
        return super().filled(buffer, length - self.dropped(length))


class Static(Bounded):
    """It has room for every token that the graph takes."""

    def sized(self, batch: Size, length: Size) -> tuple[Size | int, ...]:
        capacity = Capacity(self.capacity) if isinstance(length, str) else self.capacity
        return (batch, *(capacity if size is None else size for size in self.shape))


@dataclass(frozen=True)
class Window(Bounded):
    """The newest tokens, at least `window` of them. When the buffer overflows, a `stride` of the oldest is dropped.

    So what it holds follows from the length alone. This is the layout of GroupQueryAttention's `sliding_window_cache`.
    """

    window: int

    @property
    def stride(self) -> int:
        return self.capacity - self.window + 1

    def dropped(self, length: int) -> int:
        return max(length - self.window, 0) // self.stride * self.stride


class Fixed(Layout):
    """One size at every length. A step writes all of it anew."""

    can_crop = False

    def filled(self, buffer: Array, length: int) -> Array:
        return buffer

    def newest(self, state: Array, count: int) -> Array:
        return state


class ReadOnly(Fixed):
    """An entry for each of the encoder's results. The step that is given it empty writes it, and no later one does."""

    can_crop = True

    @property
    def sequence_axis(self) -> None:
        return None

    def sized(self, batch: Size, length: Size) -> tuple[Size | int, ...]:
        """No number of tokens tells its length, so for a number it is the empty one."""
        entries: Any = (PAST_ENCODED if length == PAST else ENCODED) if isinstance(length, str) else 0
        return super().sized(batch, entries)


@dataclass(frozen=True)
class Grouped(Layout):
    """[batch, entries, width], with one entry for every `group` tokens, rounded up. A step returns all of it anew.

    A row's groups count no padding. So its complete ones come first, and the entries after those mean nothing.
    """

    group: int

    can_crop = False

    @property
    def sequence_axis(self) -> None:
        return None

    def sized(self, batch: Size, length: Size) -> tuple[Size | int, ...]:
        entries: Any = GroupAxis.of(length, self.group) if isinstance(length, str) else groups_in(length, self.group)
        return super().sized(batch, entries)

    def filled(self, buffer: Array, length: int) -> Array:
        return buffer[:, : groups_in(length, self.group)]

    def newest(self, state: Array, count: int) -> Array:
        return state


@dataclass(frozen=True)
class Role:
    """What a state holds, and what others call it."""

    name: str  # in our graphs. A layer's further states of one role have a suffix, as in `conv_state_1`
    in_transformers: tuple[str, ...] = ()  # the attributes of its caches
    in_other_graphs: tuple[str, ...] = ()
    sequence_axis: int | None = None  # in transformers' caches
    is_attention: bool = False  # [batch, heads, tokens, width], of which the padded tokens' entries mean nothing
    unread_columns: int = 0  # the oldest ones on the last axis, which no step reads, and other exporters leave out

    def __reduce__(self) -> tuple[object, ...]:
        """Roles are told apart with `is`, so a pickle or a copy of one is that same one."""
        return role_of, (self.name,)


KEY = Role("key", ("keys", "key_cache"), ("key",), sequence_axis=2, is_attention=True)
VALUE = Role("value", ("values", "value_cache"), ("value",), sequence_axis=2, is_attention=True)
CONVOLUTION = Role("conv_state", ("conv_states",), ("conv",), unread_columns=1)
RECURRENT = Role("recurrent_state", ("recurrent_states", "linear_cache", "ssm_states"), ("ssm", "recurrent"))
COMPRESSED = Role("compressed_state", ("compressed_states",), sequence_axis=1)
COMPRESSION_TAIL = Role("compression_tail", ("compression_tails",))
CROSS_KEY, CROSS_VALUE = Role("encoder.key"), Role("encoder.value")
UNKNOWN = Role("")  # a state of a model's own, which keeps the name that its cache gives it

ROLES = (KEY, VALUE, CONVOLUTION, RECURRENT, COMPRESSED, COMPRESSION_TAIL, CROSS_KEY, CROSS_VALUE)
ROLE_IN_TRANSFORMERS = {attribute: role for role in ROLES for attribute in role.in_transformers}
ROLE_IN_OTHER_GRAPHS = {word: role for role in ROLES for word in role.in_other_graphs}


def role_of(name: str) -> Role:
    """For a slot's name or key. Only one pair of states in a layer is attention's, so those take no suffix."""
    layer, _, rest = name.partition(".")
    name = rest if layer.isdigit() else name
    for role in ROLES:
        if name == role.name or (name.startswith(f"{role.name}_") and not role.is_attention):
            return role
    return UNKNOWN


def state_key(layer: int | str, name: str) -> str:
    return f"{layer}.{name}"


@dataclass(frozen=True)
class Slot:
    """One tensor of the cache."""

    layer: int
    name: str
    shape: tuple[int | None, ...]  # as in Layout
    dtype: str = "float32"
    alias: str | None = None  # in a graph for transformers.js: `conv.3` stands for past_conv.3 and present_conv.3
    group: int = 1  # tokens for each entry of the axis that follows the sequence
    order: tuple[int, ...] | None = None  # where the model's own cache has each of these axes, if in another order
    prefix: str = ""  # of its name in a graph: `decoder.` beside the states of cross-attention
    capacity: int | None = None  # the entries that the axis which follows the sequence always has, if it is bounded
    window: int | None = None  # in a bounded one that drops its oldest entries: how many tokens it always keeps

    def __post_init__(self) -> None:
        # Filled now, for Dynamo can't trace the lock that a cached_property takes before Python 3.12.
        _ = self.layout, self.role, self.key, self.past, self.present

    @cached_property
    def layout(self) -> Layout:
        if self.role in (CROSS_KEY, CROSS_VALUE):
            return ReadOnly(self.shape)
        if self.group > 1:
            return Grouped(self.shape, self.group)
        if self.capacity:
            return Window(self.shape, self.capacity, self.window) if self.window else Static(self.shape, self.capacity)
        return Growing(self.shape) if None in self.shape else Fixed(self.shape)

    @cached_property
    def role(self) -> Role:
        return role_of(self.name)

    @property
    def unbounded(self) -> Slot:
        """As a dynamic cache has it."""
        return replace(self, capacity=None, window=None)

    @property
    def suffix(self) -> str:
        """What tells it from the layer's other states of its role, if anything."""
        return self.name.removeprefix(self.role.name).lstrip("_")

    @cached_property
    def key(self) -> str:
        return state_key(self.layer, self.name)

    @cached_property
    def past(self) -> str:
        """Its name as a graph's input."""
        return f"past_{self.alias}" if self.alias else f"past_key_values.{self.layer}.{self.prefix}{self.name}"

    @cached_property
    def present(self) -> str:
        """Its name as a graph's output."""
        return f"present_{self.alias}" if self.alias else f"present.{self.layer}.{self.prefix}{self.name}"
