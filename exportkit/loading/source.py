"""Where a model comes from: a checkpoint or a live module. Either gives a reference and a model to trace."""

from __future__ import annotations

import copy
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
import transformers

from exportkit.compat.torch import uncompiled
from exportkit.compat.transformers import DTYPE_ARGUMENT, STEPS_OF_GENERATE, plain_attention, use_eager_code
from exportkit.contract.manifest import Origin
from exportkit.contract.options import HEAD_TASKS, TEXT_GENERATION, PathLike, Task
from exportkit.errors import InputError, brief
from exportkit.loading import live, merging
from exportkit.loading.adapter import Adapter, find_parts, refuse_adapter_task
from exportkit.loading.checkpoint import ADAPTER_CONFIG, Checkpoint
from exportkit.loading.computed import computing_tensors, differing_buffer, is_custom, without_weights
from exportkit.loading.config import auto_class, read_config
from exportkit.loading.custom import (
    as_if_unused,
    has_model_code,
    import_model_code,
    refuse_skipped_hooks,
    why_it_fails,
    writes_to_weights,
)
from exportkit.loading.generation import as_json_holds, saved_generation_config
from exportkit.loading.hooks import carry_hooks, hooked_modules, refuse_hooks_that_know_their_module
from exportkit.loading.placeholders import streamed
from exportkit.loading.processor import ProcessorSource, has_processor
from exportkit.loading.quantized import (
    find_codes,
    refuse_quantized_config,
    refuse_quantized_modules,
    refuse_quantized_weights,
)
from exportkit.loading.sentence import Sentence
from exportkit.loading.stored import pickled_headers, stored_tensors
from exportkit.loading.tables import own_modules
from exportkit.loading.task import builder_for, task_of, whole_tasks
from exportkit.loading.tokenizer import TokenizerSource, folders_at_hand, live_tokenizer, saved_tokenizer
from exportkit.loading.unused import account_for, names_language_model, refuse_other_task
from exportkit.loading.weights import Skeleton
from exportkit.patching.engine import for_loading
from exportkit.system.files import plain_json

ModelLike = PathLike | torch.nn.Module
_CUSTOM_GENERATE = "custom_generate/generate.py"  # with trust_remote_code, transformers runs it as `generate`
_LOADING = threading.Lock()  # from_pretrained swaps functions of torch and transformers while it runs


class Source(ABC):
    name: str
    config: transformers.PretrainedConfig
    generation_config: transformers.GenerationConfig
    origin: Origin
    parameter_count: int
    notes: list[str]
    tokenizer: TokenizerSource
    trust_remote_code: bool = False
    task: Task = TEXT_GENERATION
    model_class: type
    processor: ProcessorSource = ProcessorSource()
    sentence: Sentence | None = None  # what a sentence-transformers model has after its transformer

    @abstractmethod
    def eager(self) -> transformers.PreTrainedModel:
        """A fresh reference: the unpatched model in fp32, with plain attention."""

    @abstractmethod
    def skeleton(self) -> Skeleton:
        """A fresh model to trace, with any adapter merged that can be."""

    @abstractmethod
    def merged(self) -> transformers.PreTrainedModel:
        """The same, with all its weights in memory."""

    def _merge(self, adapted: transformers.PreTrainedModel) -> transformers.PreTrainedModel | None:
        """None if the adapter has to stay apart."""
        try:
            return merging.merged(adapted)
        except merging.NotMerged as reason:
            note = f"The adapter stays apart from the weights, which is slower, because {reason}."
            if note not in self.notes:
                self.notes.append(note)
            return None

    def _refuse_own_code(self, has_own_code: bool) -> None:
        """How a graph treats such code at every size is established for a plain decoder only."""
        if has_own_code and self.task != TEXT_GENERATION:
            raise InputError(
                f"{self.name} has hooks or code of its own, which exportkit takes only for text-generation, not for "
                f"{self.task}. Remove them, or use transformers' own class for this model."
            )

    def _describe(self, model_class: type, dtypes: set[str], replaced: Iterable[str]) -> None:
        """`replaced` are the attributes that the model has besides those of its class."""
        stored = " and ".join(sorted(dtypes))
        self.notes = [f"The source has {stored} weights, which were upcast to fp32 on loading."] if dtypes else []
        self.model_class = model_class
        if self.task != TEXT_GENERATION:
            return
        if self.config.get_text_config() is not self.config:
            whole = "".join(f" For the whole, pass --task {task}." for task in whole_tasks(self.config)[:1])
            self.notes.append(
                f"Only the text decoder of this multimodal {self.config.model_type} model was exported.{whole}"
            )
        own = {name for each in model_class.__mro__ if is_custom(each) for name in vars(each)} | set(replaced)
        if steps := [name for name in STEPS_OF_GENERATE if name in own]:
            self.notes.append(
                f"The model has its own {' and '.join(steps)}, which no graph holds. The export generates as "
                "transformers does, and only the model's forward is checked."
            )


class LiveSource(Source):
    def __init__(self, model: torch.nn.Module, trust_remote_code: bool, task: Task | None = None) -> None:
        self.trust_remote_code = trust_remote_code  # for its tokenizer
        self._model: Any = uncompiled(model)  # a transformers model, or peft's wrapper around one
        self._wrappers = [model] if model is not self._model else []
        self._wrappers += merging.wrappers_of(self._model) if merging.is_adapted(self._model) else []
        inner = merging.unwrapped(self._model)
        self.name = type(inner).__name__
        if not isinstance(inner, transformers.PreTrainedModel):
            raise InputError(f"{self.name} is no transformers model. Pass one from AutoModelForCausalLM.")
        self.config = inner.config
        refuse_quantized_config(self.name, self.config.to_dict())
        refuse_quantized_modules(self.name, inner)
        self.task = task or task_of(self.config, [self.name])
        self._refuse_own_code(bool(own_modules(inner) or any(map(hooked_modules, (inner, *self._wrappers)))))
        self._refuse_other_task(inner)
        # whether its copies share their weights with the caller's model
        self._shares = live.has_weights_to_share(inner) and not writes_to_weights(live.eager_copy(inner))
        if hooked_modules(inner):
            refuse_hooks_that_know_their_module(self.eager(), inner)
        if merging.is_adapted(self._model):
            merging.refuse_acting_wrapper(self._model)
        # peft generates with the wrapper's settings, which are the model's unless they were set on the wrapper
        settings = getattr(self._model, "generation_config", None) or transformers.GenerationConfig()
        self.generation_config = as_json_holds(settings)
        self.origin = Origin()
        self.parameter_count = sum(parameter.numel() for parameter in inner.parameters())
        self.tokenizer = live_tokenizer(inner, self.generation_config, trust_remote_code)
        names = {torch.bfloat16: "bf16", torch.float16: "fp16"}
        dtypes = {names[each.dtype] for each in inner.parameters() if each.dtype in names}
        self._describe(type(inner), dtypes, vars(inner))
        folder = next(iter(folders_at_hand(inner)), None)
        self.notes += _doubts(inner, folder)
        if self.task not in (TEXT_GENERATION, *HEAD_TASKS):
            self.processor = ProcessorSource(folder)

    def _refuse_other_task(self, inner: transformers.PreTrainedModel) -> None:
        if merging.is_adapted(self._model):
            refuse_adapter_task("This", merging.task_of(self._model))
        if self.task in HEAD_TASKS:
            return
        refuse_other_task("This model", [self.name])
        builder = transformers.AutoModelForCausalLM
        if self.task != TEXT_GENERATION:
            builder = builder_for(self.name, self.config, self.task)
        elif self.config.model_type in transformers.CONFIG_MAPPING:
            auto_class(self.name, self.config, False)
        if inner.get_output_embeddings() is None and not inner.can_generate():
            raise InputError(f"{self.name} has no language-model head. Load it with {builder.__name__}.")

    def eager(self) -> transformers.PreTrainedModel:
        model = merging.unwrapped(live.eager_copy(self._model, share=self._shares))
        carry_hooks(self._wrappers, model)
        return model

    def merged(self) -> transformers.PreTrainedModel:
        model = self._merge(live.eager_copy(self._model, share=self._shares and not merging.is_adapted(self._model)))
        if model is None:
            model = self.eager()
        else:
            carry_hooks(self._wrappers, model)
        as_if_unused(model)
        return model

    def skeleton(self) -> Skeleton:
        return Skeleton(self.merged())


def _doubts(model: transformers.PreTrainedModel, folder: Path | None) -> list[str]:
    """Signs that a live model was loaded wrongly. It is its owner's, and is exported as it is."""
    notes = []
    with _LOADING:
        buffer = differing_buffer(model)
    if buffer:
        notes.append(
            f"The buffer {buffer} does not hold what the model's __init__ computes, and was exported as it is. "
            "transformers 5 leaves such buffers of custom code unset. Unless you set it, pass the model's folder."
        )
    with suppress(InputError):  # the folder is no longer whole
        if folder and (evidence := find_codes(stored_tensors(sorted(folder.glob("model*.safetensors"))), model)):
            notes.append(f"The model's checkpoint is quantized, {evidence}. Unless you decoded it, it is misread.")
    return notes


class CheckpointSource(Source):
    def __init__(
        self, checkpoint: Checkpoint, adapter: Adapter | None, trust_remote_code: bool, task: Task | None = None
    ) -> None:
        self._checkpoint, self._adapter, self.trust_remote_code = checkpoint, adapter, trust_remote_code
        self.name = checkpoint.name
        self.config = read_config(checkpoint, trust_remote_code)
        self.task = task or task_of(self.config, self.config.architectures or [])
        if self.task == TEXT_GENERATION:
            builder = auto_class(self.name, self.config, trust_remote_code)
        else:
            builder = builder_for(self.name, self.config, self.task)
            self._refuse_own_code(trust_remote_code and has_model_code(self.config, builder))
        self._refuse_other_task()
        files = checkpoint.weight_files(getattr(self.config, "transformers_weights", None))
        self._stored = stored_tensors(files) if files[0].suffix == ".safetensors" else None
        outline = self._outline(builder)
        self._class, self._model_config = type(outline), outline.config
        refuse_quantized_weights(self.name, self._stored or pickled_headers(files), outline)
        # a from_pretrained of the model's own may read more from the folder than its tensors
        self._loads_itself = any("from_pretrained" in vars(each) for each in self._class.__mro__ if is_custom(each))
        self.parameter_count = sum(parameter.numel() for parameter in outline.parameters())
        if self.parameter_count > (size := sum(path.stat().st_size for path in files)):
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
        dtypes = {names[each.dtype] for each in (self._stored or {}).values() if each.dtype in names}
        has_generate = trust_remote_code and checkpoint.fetch([_CUSTOM_GENERATE])[0].is_file()
        self._describe(self._class, dtypes, ["generate"] if has_generate else [])
        self.notes += [*checkpoint.notes, *(tuned.notes if tuned else ())]
        if companion and companion is not tuned:
            self.notes.append(f"The adapter's tokenizer and generation settings were looked for in {companion.name}.")
        if adapter:
            is_its_own = companion is not None and self.tokenizer.folder == companion.folder
            self.notes += adapter.notes_on_base(checkpoint)
            self.notes += adapter.fit(outline, self.config, self.tokenizer if tuned else None, is_its_own)

    def _outline(self, builder: type[transformers.AutoModel]) -> transformers.PreTrainedModel:
        """The model without its weights."""
        config, has_code = copy.deepcopy(self.config), self.trust_remote_code and has_model_code(self.config, builder)

        def build() -> transformers.PreTrainedModel:
            options = {"trust_remote_code": self.trust_remote_code, "attn_implementation": "eager"}
            return builder.from_config(copy.deepcopy(config), **options)

        try:
            if not has_code:
                with _LOADING, torch.device("meta"):
                    return build()
            import_model_code(config, builder, self._checkpoint.folder)
            with for_loading(), _LOADING:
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
        refuse_other_task(self.name, classes)
        if (self._checkpoint.folder / "modules.json").is_file() and not names_language_model(classes):
            raise InputError(
                f"{self.name} is a sentence-transformers model, and exporting it as a language model would drop its "
                "pooling and its head. exportkit takes causal language models only. Pass one."
            )

    def _from_pretrained(
        self, folder: Path | None, state: dict[str, torch.Tensor] | None
    ) -> tuple[transformers.PreTrainedModel, dict[str, list[str]]]:
        is_own = is_custom(self._class)
        try:
            with ExitStack() as stack:
                for context in (for_loading(), _LOADING, computing_tensors(self._class)) if is_own else (_LOADING,):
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
            raise InputError(
                f"The weights of {self.name} can't be loaded ({brief(error)}). Download them again."
            ) from error

    def _load(self, state: dict[str, torch.Tensor] | None) -> transformers.PreTrainedModel:
        if state is None:  # transformers would apply an adapter that it finds there, before we do
            with plain_json(self._checkpoint.folder, without=[ADAPTER_CONFIG]) as folder:
                model, loading_info = self._from_pretrained(folder, None)
        else:
            model, loading_info = self._from_pretrained(None, state)
        for kind, what in (("missing_keys", "missing weights"), ("mismatched_keys", "weights of the wrong shape")):
            if names := sorted(key if isinstance(key, str) else key[0] for key in loading_info[kind]):
                more = f" and {len(names) - 3} more" if len(names) > 3 else ""
                raise InputError(
                    f"{self.name} has {what}: {', '.join(names[:3])}{more}. exportkit never fills weights at "
                    "random. Pass a whole checkpoint of a causal language model, with its own config.json."
                )
        if unused := sorted(loading_info["unexpected_keys"]):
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

    def skeleton(self) -> Skeleton:
        if self._stored and not self._adapter and not self._loads_itself:
            if skeleton := streamed(self._stored, self._load):
                return skeleton
        return Skeleton(self.merged())


def open_source(
    model: ModelLike,
    *,
    revision: str | None = None,
    adapter: PathLike | None = None,
    trust_remote_code: bool = False,
    task: Task | None = None,
) -> Source:
    """Without a `task`, the model's class or its config's `architectures` name it."""
    if isinstance(model, torch.nn.Module):
        if revision or adapter:
            raise InputError(
                "`revision` and `adapter` apply to a Hub id or a folder. Apply them to a live model yourself."
            )
        return LiveSource(model, trust_remote_code, task)
    return CheckpointSource(*find_parts(model, revision, adapter, trust_remote_code), trust_remote_code, task)
