"""Short runs of the unpatched model that show how it may be fed, and what it does with `labels`."""

from __future__ import annotations

from dataclasses import replace

import torch
import transformers

from exportkit.errors import ExportError, brief
from exportkit.tasks.probe import SAME_ANSWER, Probe, call, is_models_own, trying

Tensor = torch.Tensor

_TOKENS = 6


def _ids(probed: Probe) -> Tensor:
    return torch.arange(3, 3 + _TOKENS)[None] % probed.spec.token_count


def _logits(model: transformers.PreTrainedModel, mask: Tensor, **tokens: Tensor) -> Tensor:
    positions = torch.arange(mask.shape[1])[None]
    logits = call(model, None, **tokens, attention_mask=mask, position_ids=positions, use_cache=False)["logits"]
    return logits.nan_to_num(0, 0, 0).masked_fill(logits < -1e30, 0)  # a token that is ruled out has no scale


def _differ(actual: Tensor, expected: Tensor) -> bool:
    return bool((actual - expected).abs().max() > SAME_ANSWER * expected.abs().max())


def with_padding_tried(model: transformers.PreTrainedModel, probed: Probe) -> Probe:
    """Note whether padding changes the tokens before it, as in code that takes all padding to be on the left."""
    ids = _ids(probed)
    masks = torch.ones_like(ids), (torch.arange(_TOKENS) < _TOKENS - 1).long()[None]
    with trying(model, probed):
        try:
            plain, padded = (_logits(model, mask, input_ids=ids)[:, :-1] for mask in masks)
        except Exception as error:
            if not is_models_own(error):
                raise
            return probed  # it has no answer that splitting a call could change
    return replace(probed, spec=replace(probed.spec, sees_later_padding=_differ(padded, plain)))


def with_loss_tried(model: transformers.PreTrainedModel, probed: Probe) -> Probe:
    """Note whether the model has a loss of its own, as one that does not shift its labels does."""
    ids = _ids(probed)
    inputs = {"attention_mask": torch.ones_like(ids), "position_ids": torch.arange(_TOKENS)[None], "use_cache": False}
    with trying(model, probed):
        try:
            output = call(model, None, input_ids=ids, labels=ids, **inputs)
        except Exception as error:
            if not is_models_own(error):
                raise
            return probed  # it has no loss to differ from
    if (loss := output.get("loss")) is None:
        return probed
    usual = torch.nn.functional.cross_entropy(output["logits"][0, :-1].float(), ids[0, 1:])
    return replace(probed, spec=replace(probed.spec, has_own_loss=_differ(loss, usual)))


def require_embeddings_suffice(model: transformers.PreTrainedModel, probed: Probe) -> None:
    """Refuse a model that needs its token ids for more than one lookup."""
    ids, name = _ids(probed), type(model).__name__
    mask, way_out = torch.ones_like(ids), "Export it without --inputs-embeds."
    with trying(model, probed):
        embeddings = model.get_input_embeddings()(ids)
        try:
            # First one that is no token's: some models search their table for the id, at great cost for each token.
            _logits(model, mask[:, :1], inputs_embeds=embeddings[:, :2].mean(dim=1, keepdim=True))
            from_embeddings = _logits(model, mask, inputs_embeds=embeddings)
        except Exception as error:
            if not is_models_own(error):
                raise
            raise ExportError(f"{name} can't run on embeddings alone ({brief(error)}). {way_out}") from error
        if _differ(from_embeddings, _logits(model, mask, input_ids=ids)):
            raise ExportError(
                f"{name} answers differently from embeddings than from token ids, as when its layers have tables of "
                f"their own. A graph that takes embeddings would not answer as the model does. {way_out}"
            )
