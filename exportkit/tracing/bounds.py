"""What a bounded cache asks of a model, as far as that is known before tracing."""

from __future__ import annotations

from exportkit.contract.options import GraphOptions
from exportkit.contract.spec import ATTENTION_CHUNK, SLIDING_WINDOW, DecoderSpec
from exportkit.contract.state import Grouped
from exportkit.errors import InputError


def possible_windows(spec: DecoderSpec) -> list[int]:
    """Within which a layer's mask may stay, narrowest first. Some models' windows leave out the query's own token."""
    stated = [spec.thresholds[name] for name in (SLIDING_WINDOW, ATTENTION_CHUNK) if name in spec.thresholds]
    useful = [size for size in stated if size < (spec.context_length or size + 1)]
    return sorted({*useful, *(size + 1 for size in useful)})


def require_room(spec: DecoderSpec, length: int) -> None:
    if spec.limit and length > spec.limit:
        raise InputError(f"--max-length is {length}, and this model can represent {spec.limit} tokens. Lower it.")


def require_boundable(spec: DecoderSpec, options: GraphOptions) -> None:
    if options.cache == "window" and not (spec.growing and possible_windows(spec)):
        raise InputError(
            "--cache window needs sliding layers, and this model has none with a window shorter than its context. "
            "Drop it, or use --cache static."
        )
    if options.max_length:
        require_room(spec, options.max_length)
        for slot in (slot for slot in spec.slots if isinstance(slot.layout, Grouped)):
            raise InputError(
                f"--cache static has no form for {slot.past}, which pools every {slot.group} tokens. Drop it."
            )
