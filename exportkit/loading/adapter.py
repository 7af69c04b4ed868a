"""Put a saved peft adapter on its base model, whole or not at all."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers

from exportkit.contract.options import PathLike, as_path
from exportkit.contract.tokenizer_files import has_tokenizer
from exportkit.errors import InputError, brief
from exportkit.loading.checkpoint import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, Checkpoint, find
from exportkit.loading.files import stored_tensors
from exportkit.loading.hub import Location, cached_snapshots
from exportkit.loading.merging import refuse_acting_wrapper
from exportkit.loading.tokenizer import TokenizerSource
from exportkit.loading.unused import names_other_task
from exportkit.loading.vocabulary import resize, tables, token_count
from exportkit.system.files import plain_json, read_json

_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_CLASSIFIES, _OTHER_TASKS = "SEQ_CLS", ("TOKEN_CLS", "QUESTION_ANS")
_PREFIX = "base_model.model."
# What peft saves under a table's name: the whole table, and LoRA's factors with their axis of tokens.
_WHOLE = ("weight", "base_layer.weight", "modules_to_save.weight", "token_adapter.base_layer.weight")
_TOKEN_AXES = dict.fromkeys(_WHOLE, 0) | {"lora_B.weight": 0, "lora_embedding_A": 1}


def refuse_adapter_task(name: str, task: object, generates: bool = False) -> None:
    """`generates` says that the export is to be a language model."""
    if task in _OTHER_TASKS or (generates and task == _CLASSIFIES):
        way_out = "Drop --task" if task == _CLASSIFIES else "Pass a CAUSAL_LM or a SEQ_CLS adapter"
        raise InputError(
            f"{name} is a {getattr(task, 'value', task)} adapter, and exporting it as a language model would drop its "
            f"trained head. {way_out}."
        )


def _weights_file(checkpoint: Checkpoint) -> Path | None:
    """None if the folder holds no whole adapter."""
    return checkpoint.first_of(_WEIGHTS) if (checkpoint.folder / ADAPTER_CONFIG).is_file() else None


def _has_companions(checkpoint: Checkpoint) -> bool:
    return has_tokenizer(checkpoint.folder) or (checkpoint.folder / GENERATION_CONFIG).is_file()


class Adapter:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.name = checkpoint, checkpoint.name
        if (weights := _weights_file(checkpoint)) is None:
            raise InputError(f"{self.name} lacks {ADAPTER_CONFIG} or its weights. Pass a folder that peft saved.")
        self._weights = weights
        self._settings: dict[str, Any] = read_json(checkpoint.folder / ADAPTER_CONFIG)
        self.task_type: object = self._settings.get("task_type")
        self.classifies = self.task_type == _CLASSIFIES
        refuse_adapter_task(self.name, self.task_type)
        if str(self._settings.get("init_lora_weights")).startswith("pissa_niter"):
            raise InputError(
                f"{self.name} changes its base by a randomized SVD, so peft loads another model each time. Pass the "
                "live model, or save the adapter as plain LoRA, with peft's path_initial_model_for_weight_conversion."
            )
        self._base_name = str(self._settings.get("base_model_name_or_path") or "")
        self._base_revision: str | None = self._settings.get("revision")
        self._token_count: int | None = None  # where it is not the base's

    def find_base(self, trust_remote_code: bool) -> Checkpoint:
        way_out = "the base model, with this as --adapter."
        if not self._base_name:
            raise InputError(f"{self.name} is an adapter, and its {ADAPTER_CONFIG} names no base. Pass {way_out}")
        try:
            revision = None if as_path(self._base_name).exists() else self._base_revision
            return find(self._base_name, revision, with_code=trust_remote_code)
        except InputError as error:
            raise InputError(f"Can't find the base of the adapter {self.name}: {error} Or pass {way_out}") from error

    def companion(self, trust_remote_code: bool) -> Checkpoint:
        """Where its tokenizer and settings are. peft saves a named adapter in a subfolder, below them."""
        own = self.checkpoint
        if _has_companions(own):
            return own
        above = own.repository(with_code=trust_remote_code) if own.location else Checkpoint(own.folder.parent)
        return above if above and _has_companions(above) and not (above.folder / CONFIG).is_file() else own

    def _is_made_for(self, base: Checkpoint) -> bool:
        named, location = as_path(self._base_name), Location.parse(self._base_name)
        if named.exists():
            return named.resolve() == base.folder
        if location and self._base_revision:
            return location.at(self._base_revision).cached_snapshot([CONFIG]) == base.folder
        return self._base_name.lower() == base.name.lower() or base.folder in cached_snapshots(self._base_name)

    def notes_on_base(self, base: Checkpoint) -> list[str]:
        if base is self.checkpoint:
            return ["The adapter in the model's own folder was applied, as transformers applies it."]
        notes = []
        if (base.folder / ADAPTER_CONFIG).is_file() and base.folder != self.checkpoint.folder:
            notes.append(f"The adapter in {base.name} itself was left out, and {self.name} was applied in its place.")
        if not self._base_name or self._is_made_for(base):
            return notes
        named = "@".join(filter(None, (self._base_name, self._base_revision)))
        return [
            *notes,
            f"The adapter's config names {named} as its base, and it was applied to {base.pinned_name}. Unless those "
            "have the same weights, this is not the model that was trained.",
        ]

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return {key.removeprefix(_PREFIX): header.shape for key, header in stored_tensors([self._weights]).items()}

    def holds(self, name: str) -> bool:
        """Whether it stores this tensor of the model whole, as it does a trained head."""
        return name in self._shapes

    def lies_under(self, prefix: str) -> bool:
        """Whether it was trained on a model that has its base model under this name."""
        return any(key.startswith(f"{prefix}.") for key in self._shapes)

    def fit_labels(self, outline: transformers.PreTrainedModel, config: transformers.PretrainedConfig) -> list[str]:
        """Make `config` describe the classifier that was trained. Returns notes.

        peft saves neither the labels' names nor the padding token. A config.json beside the adapter may hold them.
        """
        inner = f"{outline.base_model_prefix}."
        head = [name for name, each in outline.named_parameters() if each.ndim == 2 and not name.startswith(inner)]
        if not head or not self.holds(head[-1]):
            return []
        count, path = self._shapes[head[-1]][0], self.checkpoint.folder / CONFIG
        saved = read_json(path) if path.is_file() else {}
        names, padding, notes = saved.get("id2label"), saved.get("pad_token_id"), []
        if isinstance(names, dict) and set(names) == set(map(str, range(count))):
            config.id2label = {int(number): name for number, name in names.items()}
            config.label2id = {name: number for number, name in config.id2label.items()}
        elif count != config.num_labels or not names_other_task(config.architectures or []):
            config.num_labels = count
            notes.append(f"The adapter's {count} labels have no names. Set id2label in the export's {CONFIG}.")
        if type(padding) is int and padding != getattr(config.get_text_config(), "pad_token_id", None):
            config.get_text_config().pad_token_id = padding
            notes.append(f"pad_token_id is {padding}, as in the {CONFIG} beside the adapter.")
        return notes

    def _stored_counts(self, table: str) -> Iterator[int]:
        for suffix, axis in _TOKEN_AXES.items():
            yield from self._shapes.get(f"{table}.{suffix}", ())[axis : axis + 1]

    def _trained_tokens(self) -> list[int]:
        indices = self._settings.get("trainable_token_indices") or self._settings.get("token_indices") or []
        return [token for each in indices.values() for token in each] if isinstance(indices, dict) else indices

    def _needed_count(self, outline: transformers.PreTrainedModel, count: int, own: TokenizerSource | None) -> int:
        """Stored tables tell it, also where they were padded or cut. Or else the table grows to hold every token."""
        stored = [(rows, table) for name, table in tables(outline).items() for rows in self._stored_counts(name)]
        if stored:
            return next((rows for rows, table in stored if rows != len(table.weight)), count)
        tokenizer = own.loaded if own else None
        return max(count, len(tokenizer or ()), *(token + 1 for token in self._trained_tokens()))

    def fit(
        self,
        outline: transformers.PreTrainedModel,
        config: transformers.PretrainedConfig,
        saved: TokenizerSource | None,
        is_its_own: bool,
    ) -> list[str]:
        """Size the vocabulary, and make `config` describe the adapted model. Returns notes.

        `outline` is the base. `saved` is the tokenizer, the adapter's own or the base's. It is None for an adapter in
        the model's own folder: transformers resizes nothing for the tokenizer there.
        """
        text_config = config.get_text_config()
        if ranges := self._settings.get("layer_replication"):
            text_config.num_hidden_layers = sum(end - start for start, end in ranges)
        if (count := token_count(outline)) is None:
            return []
        own = saved if is_its_own else None
        needed = self._needed_count(outline, count, own)
        if needed == count:
            return []
        self._token_count = text_config.vocab_size = needed
        note = f"The embedding table was resized from {count:,} to {needed:,} rows for the adapter."
        whole = [any(f"{name}.{suffix}" in self._shapes for suffix in _WHOLE) for name in tables(outline)]
        is_tied = getattr(text_config, "tie_word_embeddings", False)
        is_trained = set(range(count, needed)) <= set(self._trained_tokens())
        if needed > count and not all(whole) and not (is_tied and is_trained):
            note += " New rows that it does not store hold the mean of the old, as in peft."
        if needed > count and saved and not own:
            saved.notes.append(
                "The adapter has more tokens than its base, and no tokenizer of its own. Pass the one that it was "
                "trained with as --tokenizer."
            )
        return [note]

    def applied_to(self, model: transformers.PreTrainedModel) -> torch.nn.Module:
        try:
            import peft
        except ImportError as error:
            raise InputError(f"The adapter in {self.name} needs peft. Install it with `pip install peft`.") from error
        with plain_json(self.checkpoint.folder) as folder:
            try:
                if self._token_count:
                    resize(model, self._token_count)
                adapted = peft.PeftModel.from_pretrained(model, str(folder))
                # only this call tells
                unused = adapted.load_adapter(str(folder), adapted.active_adapter).unexpected_keys
                needed = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
                if unused:  # peft saves a trained head under two names, and reads one
                    unused = set(unused) - set(peft.get_peft_model_state_dict(adapted, save_embedding_layers=True))
            except Exception as error:
                raise InputError(
                    f"{self.name} does not fit this model ({brief(error)}). Pass its own base model."
                ) from error
        if missing := sorted(key for key in needed if key.removeprefix(_PREFIX) not in self._shapes):
            raise InputError(f"{self.name} has missing weights, such as {missing[0]}. Pass its own base model.")
        if unused:
            raise InputError(
                f"{self.name} holds {min(unused)}, which this model would drop. Pass its own base model, and the "
                f"{ADAPTER_CONFIG} that it was trained with."
            )
        refuse_acting_wrapper(adapted.eval())
        return adapted


def find_parts(
    model: PathLike, revision: str | None, adapter: PathLike | None, trust_remote_code: bool
) -> tuple[Checkpoint, Adapter | None]:
    """The base model, and the adapter: the one that is named, `model` itself, or one in the model's own folder."""
    checkpoint = find(model, revision, with_code=trust_remote_code)
    if adapter is not None:
        return checkpoint, Adapter(find(adapter, with_code=trust_remote_code))
    if not (checkpoint.folder / ADAPTER_CONFIG).is_file():
        return checkpoint, None
    if checkpoint.is_whole_model():
        return checkpoint, Adapter(checkpoint) if _weights_file(checkpoint) else None
    alone = Adapter(checkpoint)
    return alone.find_base(trust_remote_code), alone
