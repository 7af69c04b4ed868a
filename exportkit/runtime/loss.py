"""The loss that a transformers decoder gives for `labels`."""

from __future__ import annotations

import warnings
from dataclasses import dataclass

import transformers
from torch.nn import functional

from exportkit.errors import InputError
from exportkit.runtime.inputs import as_tensor
from exportkit.runtime.runner import Tensor

LOSS_ARGUMENTS = ("shift_labels", "num_items_in_batch", "ignore_index")  # they come with `labels`
_TRAINING_TERMS = ("output_router_logits", "z_loss_coefficient")  # in a config, these make eager add to the loss


@dataclass(frozen=True)
class Loss:
    """The cross-entropy of each token's logits against its target."""

    targets: Tensor  # [B, tokens with logits]
    ignore_index: int
    divisor: float | None  # of the sum. None is the number of targets

    @classmethod
    def of(
        cls,
        labels: object,
        shape: tuple[int, ...],
        vocab_size: int,
        shift_labels: object = None,
        num_items_in_batch: object = None,
        ignore_index: object = -100,
    ) -> Loss:
        """`shape` is that of the logits, without their width."""
        if not isinstance(ignore_index, int):
            raise InputError(f"ignore_index must be a whole number, not {ignore_index!r}.")
        name, given = ("labels", labels) if shift_labels is None else ("shift_labels", shift_labels)
        targets = as_tensor(name, given, 2)
        if targets.is_floating_point() or targets.shape != shape:
            raise InputError(
                f"{name} must be integers of shape {list(shape)}, one for each token with logits, and is "
                f"{targets.dtype} of shape {list(targets.shape)}."
            )
        targets = targets.long()
        if shift_labels is None:
            targets = functional.pad(targets[:, 1:], (0, 1), value=ignore_index)
        if len(strays := targets[(targets != ignore_index) & ((targets < 0) | (targets >= vocab_size))]):
            raise InputError(
                f"{name} holds {int(strays[0])}, outside the vocabulary, 0 to {vocab_size - 1}. "
                f"Leave a token out with {ignore_index}."
            )
        try:
            divisor = None if num_items_in_batch is None else float(num_items_in_batch)  # type: ignore[arg-type]
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"num_items_in_batch must be one number, not {num_items_in_batch!r}.") from error
        return cls(targets, ignore_index, divisor)

    def warn_of_differences(self, kept: Tensor, config: transformers.PretrainedConfig, has_own: bool) -> None:
        """Where the result is not eager's. `kept` says which of the tokens with logits are no padding."""
        if bool(((self.targets != self.ignore_index) & ~kept).any()):
            warnings.warn(
                "Some labels are predicted from padding, whose logits mean nothing and depend on the attention kernel. "
                f"Set them to {self.ignore_index}: those of the padding, and of the first token after it.",
                stacklevel=5,
            )
        terms = [name for name in _TRAINING_TERMS if getattr(config, name, None)]
        for name in terms:
            warnings.warn(f"The loss is the cross-entropy alone, without the term for {name}.", stacklevel=5)
        if has_own and not terms:
            warnings.warn(
                "The loss is the next-token cross-entropy, and the exported model computes another. If that does not "
                "shift its labels, pass them as `shift_labels` too.",
                stacklevel=5,
            )

    def __call__(self, logits: Tensor) -> Tensor:
        reduction = "mean" if self.divisor is None else "sum"
        loss = functional.cross_entropy(
            logits.float().flatten(0, 1), self.targets.flatten(), ignore_index=self.ignore_index, reduction=reduction
        )
        return loss if self.divisor is None else loss / self.divisor
