"""The names of the sizes that vary from call to call."""

BATCH = "batch_size"
SEQUENCE = "sequence_length"
PAST = "past_sequence_length"
TOTAL = "total_sequence_length"

CALL_SIZES = (BATCH, SEQUENCE, TOTAL)  # the past's length follows from these
