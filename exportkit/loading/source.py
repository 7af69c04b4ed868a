"""Where a model comes from: a checkpoint or a live module. Either gives a reference and a model to trace."""

from __future__ import annotations

import copy
import threading
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import try_to_load_from_cache

from exportkit.compat.torch import uncompiled
from exportkit.compat.transformers import DTYPE_ARGUMENT, STEPS_OF_GENERATE, plain_attention, use_eager_code
from exportkit.contract.manifest import Origin
from exportkit.contract.options import PathLike
from exportkit.errors import InputError, brief
from exportkit.loading import live
from exportkit.loading.adapter import find_adapter, refuse_adapter_task, with_adapter
from exportkit.loading.checkpoint import ADAPTER_CONFIG, Checkpoint, find
from exportkit.loading.computed import computing_tensors, differing_buffer, is_custom
from exportkit.loading.config import auto_class, read_config
from exportkit.loading.generation import read_generation_config
from exportkit.loading.hooks import carry_hooks, hooked_modules, refuse_hooks_that_know_their_module
from exportkit.loading.placeholders import streamed
from exportkit.loading.quantized import (
    find_codes,
    refuse_quantized_config,
    refuse_quantized_modules,
    refuse_quantized_weights,
)
from exportkit.loading.stored import pickled_headers, stored_tensors
from exportkit.loading.tokenizer import has_tokenizer
from exportkit.loading.unused import account_for, names_language_model, refuse_other_task
from exportkit.loading.weights import Skeleton
from exportkit.system.files import plain_json

ModelLike = PathLike | torch.nn.Module
_LOADING = threading.Lock()  # from_pretrained swaps functions of torch and transformers while it runs


class Source(ABC):
    name: str
    config: transformers.PretrainedConfig
    generation_config: transformers.GenerationConfig
    origin: Origin
    parameter_count: int
    notes: list[str]
    tokenizer_folder: Path | None
    trust_remote_code: bool = False

    @abstractmethod
    def eager(self) -> transformers.PreTrainedModel:
        """A fresh reference: the unpatched model in fp32, with plain attention."""

    @abstractmethod
    def skeleton(self) -> Skeleton:
        """A fresh model to trace, with any adapter merged."""

    @abstractmethod
    def merged(self) -> transformers.PreTrainedModel:
        """The same, with all its weights in memory."""

    def _describe(self, model_class: type, dtypes: set[str]) -> None:
        stored = " and ".join(sorted(dtypes))
        self.notes = [f"The source has {stored} weights, which were upcast to fp32 on loading."] if dtypes else []
        if self.config.get_text_config() is not self.config:
            self.notes.append(f"Only the text decoder of this multimodal {self.config.model_type} model was exported.")
        own = {name for each in model_class.__mro__ if is_custom(each) for name in vars(each)}
        if steps := [name for name in STEPS_OF_GENERATE if name in own]:
            self.notes.append(
                f"The model has its own {' and '.join(steps)}, which no graph holds. The export generates as "
                "transformers does, and only the model's forward is checked."
            )


class LiveSource(Source):
    def __init__(self, model: torch.nn.Module) -> None:
        self._model: Any = uncompiled(model)  # a transformers model, or peft's wrapper around one
        self._wrappers = [model] if model is not self._model else []
        self._wrappers += live.wrappers_of(self._model) if live.is_adapted(self._model) else []
        inner = live.unwrapped(self._model, merge=False)
        self.name = type(inner).__name__
        if not isinstance(inner, transformers.PreTrainedModel):
            raise InputError(f"{self.name} is no transformers model. Pass one from AutoModelForCausalLM.")
        self.config = inner.config
        refuse_quantized_config(self.name, self.config.to_dict())
        refuse_quantized_modules(self.name, inner)
        if live.is_adapted(self._model):
            refuse_adapter_task("This", live.adapter_task(self._model))
        refuse_other_task("This model", [self.name])
        if self.config.model_type in transformers.CONFIG_MAPPING:
            auto_class(self.name, self.config, False)
        if inner.get_output_embeddings() is None and not inner.can_generate():
            raise InputError(f"{self.name} has no language-model head. Load it with AutoModelForCausalLM.")
        if hooked_modules(inner):
            refuse_hooks_that_know_their_module(self.eager(), inner)
        self.generation_config = getattr(inner, "generation_config", None) or transformers.GenerationConfig()
        self.origin = Origin()
        self.parameter_count = sum(parameter.numel() for parameter in inner.parameters())
        self.tokenizer_folder = _folder_at_hand(inner.name_or_path)
        names = {torch.bfloat16: "bf16", torch.float16: "fp16"}
        self._describe(type(inner), {names[each.dtype] for each in inner.parameters() if each.dtype in names})
        self.notes += _doubts(inner, self.tokenizer_folder)
        if has_tokenizer(self.tokenizer_folder):
            self.notes.append(
                "The tokenizer is the one saved with the model's checkpoint. If you have changed it, as by adding "
                "tokens, save yours into the export."
            )

    def eager(self) -> transformers.PreTrainedModel:
        model = live.unwrapped(live.eager_copy(self._model), merge=False)
        carry_hooks(self._wrappers, model)
        return model

    def merged(self) -> transformers.PreTrainedModel:
        """An adapter stays apart if merging it would remove or move a module that has a hook."""
        adapted = live.eager_copy(self._model, share=not live.is_adapted(self._model))
        hooked = hooked_modules(live.unwrapped(adapted, merge=False))
        model = live.unwrapped(adapted, merge=True)
        if hooked_modules(model) != hooked:
            return self.eager()
        carry_hooks(self._wrappers, model)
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


def _folder_at_hand(name: str) -> Path | None:
    """The folder that a live model was loaded from, if it is on this machine."""
    if name and Path(name).is_dir():
        return Path(name)
    try:
        cached = try_to_load_from_cache(name, "config.json")
    except ValueError:  # no Hub id
        return None
    return Path(cached).parent if isinstance(cached, str) else None


class CheckpointSource(Source):
    def __init__(self, checkpoint: Checkpoint, adapter: Checkpoint | None, trust_remote_code: bool) -> None:
        self._checkpoint, self._adapter, self.trust_remote_code = checkpoint, adapter, trust_remote_code
        self.name = checkpoint.name
        self.config = read_config(checkpoint, trust_remote_code)
        builder = auto_class(self.name, self.config, trust_remote_code)
        self._refuse_other_task()
        files = checkpoint.weight_files(getattr(self.config, "transformers_weights", None))
        self._stored = stored_tensors(files) if files[0].suffix == ".safetensors" else None
        try:
            with _LOADING, torch.device("meta"):
                outline = builder.from_config(
                    copy.deepcopy(self.config), trust_remote_code=trust_remote_code, attn_implementation="eager"
                )
        except Exception as error:
            raise InputError(
                f"{self.name} can't be built from its config.json ({brief(error)}). Correct it."
            ) from error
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
        self.generation_config = self._generation_config()
        self.origin = Origin(
            checkpoint.name, checkpoint.revision, adapter.name if adapter and adapter is not checkpoint else None
        )
        self.tokenizer_folder = (adapter if adapter and has_tokenizer(adapter.folder) else checkpoint).folder
        names = {"BF16": "bf16", "F16": "fp16"}
        self._describe(
            self._class, {names[each.dtype] for each in (self._stored or {}).values() if each.dtype in names}
        )
        if adapter is checkpoint:
            self.notes.append("The adapter in the model's own folder was applied, as transformers applies it.")

    def _refuse_other_task(self) -> None:
        classes = self.config.architectures or []
        refuse_other_task(self.name, classes)
        if (self._checkpoint.folder / "modules.json").is_file() and not names_language_model(classes):
            raise InputError(
                f"{self.name} is a sentence-transformers model, and exporting it as a language model would drop its "
                "pooling and its head. exportkit takes causal language models only. Pass one."
            )

    def _generation_config(self) -> transformers.GenerationConfig:
        path = self._checkpoint.folder / "generation_config.json"
        if path.is_file():
            return read_generation_config(path)
        try:
            return transformers.GenerationConfig.from_model_config(self.config)
        except (ValueError, TypeError) as error:
            raise InputError(f"{self.name} has invalid generation settings ({brief(error)}). Correct them.") from error

    def _from_pretrained(
        self, folder: Path | None, state: dict[str, torch.Tensor] | None
    ) -> tuple[transformers.PreTrainedModel, dict[str, list[str]]]:
        try:
            with _LOADING, computing_tensors(self._class):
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
            way_out = "Correct its code, or its weights" if is_custom(self._class) else "Download them again"
            raise InputError(f"The weights of {self.name} can't be loaded ({brief(error)}). {way_out}.") from error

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
        use_eager_code(model)
        return model.requires_grad_(False).eval()

    def _adapted(self) -> transformers.PreTrainedModel:
        stored = None if self._loads_itself else self._stored
        model = self._load({key: tensor.load() for key, tensor in stored.items()} if stored else None)
        return with_adapter(model, self._adapter) if self._adapter else model

    def eager(self) -> transformers.PreTrainedModel:
        return live.unwrapped(self._adapted(), merge=False)

    def merged(self) -> transformers.PreTrainedModel:
        return live.unwrapped(self._adapted(), merge=True)

    def skeleton(self) -> Skeleton:
        if self._stored and not self._adapter and not self._loads_itself:
            if skeleton := streamed(self._stored, self._load):
                return skeleton
        return Skeleton(self.merged())


def open_source(
    model: ModelLike, *, revision: str | None = None, adapter: PathLike | None = None, trust_remote_code: bool = False
) -> Source:
    if isinstance(model, torch.nn.Module):
        if revision or adapter:
            raise InputError(
                "`revision` and `adapter` apply to a Hub id or a folder. Apply them to a live model yourself."
            )
        return LiveSource(model)
    checkpoint = find(model, revision, ["*.py"] if trust_remote_code else [])
    return CheckpointSource(checkpoint, find_adapter(adapter, checkpoint), trust_remote_code)
