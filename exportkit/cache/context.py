"""What a decoder with cross-attention reads when it is probed or checked apart from its encoder."""

from __future__ import annotations

import torch

_LENGTH = 5


def stand_in_context(batch: int, width: int) -> torch.Tensor:
    """Fixed, arbitrary results of an encoder, the same in each row.

    They are no larger than T5's, whose unscaled attention would amplify rounding a hundredfold on larger ones.
    """
    return (torch.arange(_LENGTH * width).sin() / 4).view(1, _LENGTH, width).repeat(batch, 1, 1)
