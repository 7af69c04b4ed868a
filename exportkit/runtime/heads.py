"""An exported classifier or embedder, which answers as the model's own class does."""

from __future__ import annotations

import dataclasses
import sys
import warnings
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import torch
import transformers
from transformers import modeling_outputs
from transformers.loss.loss_utils import ForSequenceClassificationLoss
from transformers.utils import ModelOutput

from exportkit.compat.generating import Unmovable
from exportkit.contract.manifest import Manifest
from exportkit.contract.signature import ATTENTION_MASK, INPUT_IDS, LOGITS, PROMPT_LENGTH, SENTENCE_EMBEDDING
from exportkit.errors import InputError, brief
from exportkit.runtime.configs import read_config
from exportkit.runtime.encoder import EncoderRunner
from exportkit.runtime.graph_file import GraphEdit
from exportkit.runtime.inputs import as_mask, as_tensor, checked_tokens
from exportkit.runtime.runner import Tensor
from exportkit.runtime.session import SessionSettings


@cache
def _with_embedding(kind: Any) -> type[ModelOutput]:
    return dataclasses.make_dataclass(
        f"{kind.__name__}AndEmbedding", [(SENTENCE_EMBEDDING, Tensor | None, None)], bases=(kind,)
    )


def _output_class(model_class: str, name: str | None, classifies: bool) -> type[ModelOutput]:
    """The plainest one, where the installed transformers lacks the model's."""
    module = sys.modules[getattr(transformers, model_class, modeling_outputs.BaseModelOutput).__module__]
    kind = vars(module).get(name or "") or vars(modeling_outputs).get(name or "")
    if isinstance(kind, type) and issubclass(kind, ModelOutput):
        return kind
    return modeling_outputs.SequenceClassifierOutput if classifies else modeling_outputs.BaseModelOutput


class ExportedHead(Unmovable, transformers.PreTrainedModel):
    """What `exportkit.load` returns for these tasks. Several threads may use one at once."""

    def __init__(self, config: transformers.PretrainedConfig, manifest: Manifest, runner: EncoderRunner) -> None:
        super().__init__(transformers.PretrainedConfig())  # which asks for no attention kernel
        self.config, self.manifest, self.encoder_runner = config, manifest, runner
        self._outputs = [port.name for port in runner.spec.outputs]
        kind: Any = _output_class(type(self).__name__, runner.spec.output_class, LOGITS in self._outputs)
        self._returned = _with_embedding(kind) if SENTENCE_EMBEDDING in self._outputs else kind

    def _require_same_padding(self) -> None:
        """The graph holds the id by which it finds each row's last token."""
        own = self.encoder_runner.spec.pad_token_id
        if LOGITS in self._outputs and (now := getattr(self.config.get_text_config(), "pad_token_id", None)) != own:
            raise InputError(
                f"The config's pad_token_id is {now}, and the graph was exported with {own}. Set it in the source "
                "model's config, and export again."
            )

    def _require_sizes(self, ids: Tensor) -> None:
        spec, (batch, length) = self.manifest.spec, ids.shape
        if batch > 1 and self.encoder_runner.spec.takes_one_row:
            raise InputError(
                f"This classifier has no pad_token_id, so it takes one row at a time, and got {batch}. For batches, "
                "set pad_token_id in the source model's config, and export again."
            )
        if spec.limit and length > spec.limit:
            raise InputError(f"This model can represent {spec.limit} tokens, and the input has {length}. Truncate it.")
        if refusal := spec.refusal(batch, length, length):
            raise InputError(f"{refusal} Truncate the input.")

    def _prompt_length(self, given: object, batch: int) -> Tensor:
        lengths = as_tensor(PROMPT_LENGTH, [given] if isinstance(given, int) else given, 1)
        if lengths.is_floating_point() or int(lengths.min()) < 0:
            raise InputError(f"{PROMPT_LENGTH} must be a count of tokens, or one for each row, not {given!r}.")
        return lengths.expand(batch) if len(lengths) == 1 else lengths

    def _loss(self, logits: Tensor, labels: object) -> Tensor:
        try:
            return ForSequenceClassificationLoss(
                labels=torch.as_tensor(labels), pooled_logits=logits, config=self.config
            )
        except (IndexError, TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"labels do not fit logits of shape {list(logits.shape)} ({brief(error)}).") from error

    def forward(
        self,
        input_ids: object = None,
        attention_mask: object = None,
        *,
        labels: object = None,
        prompt_length: object = None,
        use_cache: bool | None = None,
        return_dict: bool | None = None,
        **unsupported: object,
    ) -> ModelOutput | tuple[Tensor, ...]:
        """Positions count from each row's start, padding included, as the model's do. No cache is returned.

        `prompt_length` counts the tokens of a sentence-transformers prompt, for a pooling that leaves them out.
        """
        needs = {"labels": (labels, LOGITS), PROMPT_LENGTH: (prompt_length, SENTENCE_EMBEDDING)}
        unsupported |= {name: value for name, (value, output) in needs.items() if output not in self._outputs}
        for name, value in (unsupported | {"use_cache": use_cache}).items():
            if value is not None and (value is not False or name == "is_causal"):
                raise InputError(f"An export for {self.manifest.options.task} takes no `{name}`. Drop the argument.")
        if input_ids is None:
            raise InputError("Pass input_ids.")
        ids = checked_tokens(self.manifest, input_ids, None)
        self._require_same_padding()
        self._require_sizes(ids)
        given = {INPUT_IDS: ids} | ({} if attention_mask is None else {ATTENTION_MASK: attention_mask})
        if prompt_length is not None:
            given[PROMPT_LENGTH] = self._prompt_length(prompt_length, len(ids))
        results = self.encoder_runner.run(given)
        if attention_mask is not None and not as_mask(attention_mask).any(dim=1).all():
            warnings.warn(
                "A row is all padding, so its result means nothing and can differ from eager's.", stacklevel=4
            )
        loss = {} if labels is None else {"loss": self._loss(results[LOGITS], labels)}
        output = self._returned(**loss, **{name: results[name] for name in self._outputs})
        return output.to_tuple() if return_dict is False else output

    def save_pretrained(self, *args: object, **kwargs: object) -> NoReturn:
        raise InputError(f"An export holds its weights in its graph. Copy the folder {self.name_or_path} instead.")


def open_head(folder: Path, manifest: Manifest, settings: SessionSettings, *edits: GraphEdit) -> ExportedHead:
    """Under the name of the model's class, which transformers' pipelines look for."""
    config = read_config(folder)
    name = str((getattr(config, "architectures", None) or [ExportedHead.__name__])[0])
    kind: Any = type(name, (ExportedHead,), {})
    model = kind(config, manifest, EncoderRunner(folder, manifest, settings, *edits))
    model.name_or_path = str(folder)
    return model.eval()
