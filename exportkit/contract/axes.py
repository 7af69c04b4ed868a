"""The names of the sizes that vary from call to call."""

BATCH = "batch_size"
SEQUENCE = "sequence_length"
PAST = "past_sequence_length"
TOTAL = "total_sequence_length"
ENCODED = "encoder_sequence_length"  # of what cross-attention reads
PAST_ENCODED = f"past_{ENCODED}"  # the same, or 0

CALL_SIZES = (BATCH, SEQUENCE, TOTAL)  # the past's length follows from these


class Capacity(int):
    """The size of an axis that has room for all the tokens of a static cache."""
