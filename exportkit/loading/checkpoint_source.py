"""A model in a folder or on the Hub, with any adapter. It is loaded anew for each use."""

from __future__ import annotations

import copy
from contextlib import ExitStack
from pathlib import Path

import torch
import transformers

from exportkit import progress
from exportkit.compat.transformers import DTYPE_ARGUMENT, plain_attention, use_eager_code
from exportkit.contract.manifest import Origin
from exportkit.contract.options import HEAD_TASKS, TEXT_GENERATION, Task
from exportkit.errors import InputError, brief
from exportkit.loading import merging
from exportkit.loading.adapter import Adapter, refuse_adapter_task
from exportkit.loading.adapting import true_values
from exportkit.loading.checkpoint import ADAPTER_CONFIG, Checkpoint
from exportkit.loading.computed import computing_tensors, is_custom, without_weights
from exportkit.loading.config import auto_class, read_config
from exportkit.loading.custom import (
    has_model_code,
    import_model_code,
    refuse_skipped_hooks,
    why_it_fails,
)
from exportkit.loading.experts import odd_expert
from exportkit.loading.files import can_be_mapped, stored_tensors
from exportkit.loading.generation import saved_generation_config
from exportkit.loading.lazy import WeightWritten, make_lazy
from exportkit.loading.model_source import LOADING, Source
from exportkit.loading.placeholders import streamed
from exportkit.loading.processor import ProcessorSource, has_processor
from exportkit.loading.quantized import (
    refuse_quantized_weights,
)
from exportkit.loading.schemes import dequantized
from exportkit.loading.schemes.settings import named_weights
from exportkit.loading.sentence import is_sentence_model, read_sentence
from exportkit.loading.sizes import sizes_of
from exportkit.loading.task import (
    CLASSIFICATION,
    FEATURE_EXTRACTION,
    builder_for,
    require_classifier,
    task_of,
    without_trained_head,
)
from exportkit.loading.tokenizer import saved_tokenizer
from exportkit.loading.unused import (
    account_for,
    names_language_model,
    names_other_task,
    refuse_other_task,
    without_heads,
)
from exportkit.loading.weights import Skeleton
from exportkit.patching.engine import for_loading
from exportkit.system.files import plain_json
from exportkit.system.resources import CHECK_PEAK, require_memory_for_check, size_text

_CUSTOM_GENERATE = "custom_generate/generate.py"  # with trust_remote_code, transformers runs it as `generate`


class CheckpointSource(Source):
    def __init__(
        self, checkpoint: Checkpoint, adapter: Adapter | None, trust_remote_code: bool, task: Task | None = None
    ) -> None:
        self._checkpoint, self._adapter, self.trust_remote_code = checkpoint, adapter, trust_remote_code
        self.name = checkpoint.name
        self.config = read_config(checkpoint, trust_remote_code)
        holders = (adapter.checkpoint, checkpoint) if adapter else (checkpoint,)
        self._with_modules = next(filter(is_sentence_model, holders), None)
        self.task = task or self._own_task()
        builder = self._builder()
        self._refuse_other_task()
        files = checkpoint.weight_files(getattr(self.config, "transformers_weights", None) or named_weights(checkpoint))
        self._headers = stored_tensors(files)
        self._stored = self._headers if all(map(can_be_mapped, files)) else None
        outline, on_labels = self._outline(builder), []
        if adapter and builder is transformers.AutoModelForSequenceClassification:
            on_labels = adapter.fit_labels(outline, self.config)
            outline = self._outline(builder)
        self._class, self._model_config = type(outline), outline.config
        plain, on_scheme = dequantized(checkpoint, self._stored or {}, outline)
        if on_scheme:
            self.quantized = {key: each for key, each in plain.items() if each is not self._headers.get(key)}
            self._stored = self._headers = plain
        refuse_quantized_weights(self.name, self._headers, outline)
        # a from_pretrained of the model's own may read more from the folder than its tensors
        self._loads_itself = any("from_pretrained" in vars(each) for each in self._class.__mro__ if is_custom(each))
        if on_scheme and self._loads_itself:
            raise InputError(f"{self.name} is quantized, and has its own from_pretrained. Pass the unquantized one.")
        self.sizes = sizes_of(outline, self._headers.values())
        self.streams = self._stored is not None and not self._loads_itself
        size = sum(path.stat().st_size for path in files)
        if self.parameter_count > size * (8 if on_scheme else 1):  # a code has at least one bit
            raise InputError(
                f"{self.name} has missing weights: its config describes {self.parameter_count:,} parameters, and its "
                f"files hold {size:,} bytes. Download it again, or correct config.json."
            )
        tuned = adapter.checkpoint if adapter and adapter.checkpoint is not checkpoint else None
        companion = adapter.companion(trust_remote_code) if adapter and tuned else None
        self.generation_config = saved_generation_config(checkpoint, self.config, companion)
        self.tokenizer = saved_tokenizer(checkpoint, companion, trust_remote_code)
        if self.task not in (TEXT_GENERATION, *HEAD_TASKS):
            is_tuned = companion is not None and has_processor(companion.folder)
            self.processor = ProcessorSource((companion if companion and is_tuned else checkpoint).folder)
        self.origin = Origin(checkpoint.name, checkpoint.revision, *((tuned.name, tuned.revision) if tuned else ()))
        names = {"BF16": "bf16", "F16": "fp16"}
        dtypes = {names[each.dtype] for each in self._headers.values() if each.dtype in names}
        has_generate = trust_remote_code and checkpoint.fetch([_CUSTOM_GENERATE])[0].is_file()
        self._describe(self._class, dtypes, ["generate"] if has_generate else [])
        self.notes += [*checkpoint.notes, *(tuned.notes if tuned else ()), *on_labels, *on_scheme]
        self._add_sentence_modules()
        if self.task in HEAD_TASKS and builder.__name__ in getattr(self.config, "auto_map", {}):
            self.notes.append(
                f"{self.name} comes with code of its own, and was exported as transformers' {self._class.__name__}. "
                "If that code attends or pools in another way, this is not the model that was trained."
            )
        if companion and companion is not tuned:
            self.notes.append(f"The adapter's tokenizer and generation settings were looked for in {companion.name}.")
        if adapter:
            is_its_own = companion is not None and self.tokenizer.folder == companion.folder
            self.notes += adapter.notes_on_base(checkpoint)
            self.notes += adapter.fit(outline, self.config, self.tokenizer if tuned else None, is_its_own)

    def _own_task(self) -> Task:
        classes = self.config.architectures or []
        if self._adapter and self._adapter.classifies:
            return CLASSIFICATION
        if self._with_modules and not names_other_task(classes):
            is_adapters = self._with_modules is not self._checkpoint
            if not names_language_model(classes) or (is_adapters and not self._adapts_a_head()):
                return FEATURE_EXTRACTION
        return task_of(self.config, classes)

    def _adapts_a_head(self) -> bool:
        """Whether the adapter's names are those of a model around the base model."""
        if self._adapter is None:
            return False
        base = self._outline(builder_for(self.name, self.config, FEATURE_EXTRACTION))
        return self._adapter.lies_under(base.base_model_prefix)

    def _builder(self) -> type[transformers.AutoModel]:
        """An adapter goes onto the kind of model that it was trained on, even if only its base model is wanted."""
        if self.task == TEXT_GENERATION:
            return auto_class(self.name, self.config, self.trust_remote_code)
        builder = builder_for(self.name, self.config, self.task)
        self._refuse_own_code(self.trust_remote_code and has_model_code(self.config, builder))
        if self.task == FEATURE_EXTRACTION and self._adapter and self._adapts_a_head():
            if self._adapter.classifies:
                return builder_for(self.name, self.config, CLASSIFICATION)
            builder = auto_class(self.name, self.config, False)
            self._refuse_own_code(self.trust_remote_code and has_model_code(self.config, builder))
        return builder

    def _add_sentence_modules(self) -> None:
        if self._with_modules and self.task == FEATURE_EXTRACTION:
            self.sentence = read_sentence(self._with_modules)
            self.notes += self.sentence.notes
        elif self._with_modules and self.task == TEXT_GENERATION:
            self.notes.append(
                f"{self._with_modules.name} is also a sentence-transformers model. For its embeddings, pass --task "
                f"{FEATURE_EXTRACTION}."
            )

    def _outline(self, builder: type[transformers.AutoModel]) -> transformers.PreTrainedModel:
        """The model without its weights."""
        config, has_code = copy.deepcopy(self.config), self.trust_remote_code and has_model_code(self.config, builder)

        def build() -> transformers.PreTrainedModel:
            options = {"trust_remote_code": self.trust_remote_code, "attn_implementation": "eager"}
            return builder.from_config(copy.deepcopy(config), **options)

        try:
            if not has_code:
                with LOADING, torch.device("meta"):
                    return build()
            import_model_code(config, builder, self._checkpoint.folder)
            with for_loading(), LOADING:
                return without_weights(build)
        except Exception as error:
            if has_code:
                problem = why_it_fails(error, getattr(self.config, "transformers_version", None))
                raise InputError(f"The code of {self.name} can't be built: {problem}") from error
            raise InputError(
                f"{self.name} can't be built from its config.json ({brief(error)}). Correct it."
            ) from error

    def _refuse_other_task(self) -> None:
        classes = self.config.architectures or []
        if self._adapter:
            refuse_adapter_task(self._adapter.name, self._adapter.task_type, generates=self.task not in HEAD_TASKS)
        if self.task == CLASSIFICATION:
            require_classifier(self.name, self.config, classes)
        if self.task in HEAD_TASKS:
            return
        refuse_other_task(self.name, classes)
        if is_sentence_model(self._checkpoint) and not names_language_model(classes):
            raise InputError(
                f"{self.name} is a sentence-transformers model, and exporting it as a language model would drop its "
                "pooling and its head. Drop --task."
            )

    def _from_pretrained(
        self, folder: Path | None, state: dict[str, torch.Tensor] | None
    ) -> tuple[transformers.PreTrainedModel, dict[str, list[str]]]:
        is_own = is_custom(self._class)
        try:
            with ExitStack() as stack:
                for context in (for_loading(), LOADING, computing_tensors(self._class)) if is_own else (LOADING,):
                    stack.enter_context(context)
                return self._class.from_pretrained(
                    folder,
                    config=copy.deepcopy(self._model_config),
                    state_dict=state,
                    output_loading_info=True,
                    ignore_mismatched_sizes=True,
                    attn_implementation=plain_attention(self.config),
                    weights_only=True,
                    **{DTYPE_ARGUMENT: torch.float32},
                )
        except MemoryError:
            raise
        except Exception as error:
            if is_own:
                problem = why_it_fails(error, getattr(self.config, "transformers_version", None))
                raise InputError(f"The weights of {self.name} can't be loaded into its code: {problem}") from error
            problem = odd_expert(self._headers) or brief(error)
            raise InputError(f"The weights of {self.name} can't be loaded ({problem}). Download them again.") from error

    def _refuse_unset(self, model: transformers.PreTrainedModel, what: str, names: list[str]) -> None:
        """Only a classifier's head may be left to an adapter."""
        is_head = not any(name.startswith(f"{model.base_model_prefix}.") for name in names)
        is_classifier = names_other_task([type(model).__name__])
        if not names or (is_head and is_classifier and self._adapter and all(map(self._adapter.holds, names))):
            return
        if is_head and is_classifier and not any(name in self._headers for name in names):
            raise without_trained_head(self.name)
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        kind = "" if self.task in HEAD_TASKS else " of a causal language model"
        other = f" Or pass --task {FEATURE_EXTRACTION}." if is_head and self.task == TEXT_GENERATION else ""
        raise InputError(
            f"{self.name} has {what}: {', '.join(names[:3])}{more}. exportkit never fills weights at random. "
            f"Pass a whole checkpoint{kind}, with its own config.json.{other}"
        )

    def _load(self, state: dict[str, torch.Tensor] | None) -> transformers.PreTrainedModel:
        if state is None:  # transformers would apply an adapter that it finds there, before we do
            with plain_json(self._checkpoint.folder, without=[ADAPTER_CONFIG]) as folder:
                model, loading_info = self._from_pretrained(folder, None)
        else:
            model, loading_info = self._from_pretrained(None, state)
        for kind, what in (("missing_keys", "missing weights"), ("mismatched_keys", "weights of the wrong shape")):
            self._refuse_unset(
                model, what, sorted(key if isinstance(key, str) else key[0] for key in loading_info[kind])
            )
        if unused := without_heads(sorted(loading_info["unexpected_keys"]), self._headers, model):
            note = account_for(self.name, unused, model, self.config)
            if note not in self.notes:
                self.notes.append(note)
        refuse_skipped_hooks(self.name, model)
        use_eager_code(model)
        return model.requires_grad_(False).eval()

    def _adapted(self) -> transformers.PreTrainedModel:
        stored = None if self._loads_itself else self._stored
        model = self._load({key: tensor.load() for key, tensor in stored.items()} if stored else None)
        return self._adapter.applied_to(model) if self._adapter else model

    def eager(self) -> transformers.PreTrainedModel:
        return merging.unwrapped(self._adapted())

    def merged(self) -> transformers.PreTrainedModel:
        model = self._merge(self._adapted())
        return self.eager() if model is None else model

    def _streamed(self, *, merged: bool) -> Skeleton | None:
        """None if the model has to be loaded whole."""
        base = streamed(self._stored, self._load) if self._stored and self.streams else None
        if base is None or self._adapter is None:
            return base
        try:
            with true_values(base.model, base.placeholders):
                adapted = self._adapter.applied_to(base.model)
                model = self._merge(adapted, base.placeholders) if merged else merging.unwrapped(adapted)
        except (InputError, WeightWritten) as error:
            if isinstance(error.__cause__ or error, WeightWritten):
                return None
            raise
        return self._streamed(merged=False) if model is None else Skeleton(model, base.placeholders)

    def skeleton(self) -> Skeleton:
        if skeleton := self._streamed(merged=True):
            return skeleton
        if self.streams and self.sizes.is_large:
            size = size_text(4 * self.parameter_count)
            progress.step(f"This model's weights can't stay in their files, and take {size} more")
        return Skeleton(self.merged())

    def lazy(self, *, merged: bool = False) -> transformers.PreTrainedModel:
        if skeleton := self._streamed(merged=merged):
            make_lazy(skeleton.model, skeleton.placeholders)
            return skeleton.model
        require_memory_for_check(4 * self.parameter_count * CHECK_PEAK)
        return super().lazy(merged=merged)
