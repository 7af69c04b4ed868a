"""Where a model comes from: a checkpoint or a live module. Either gives a reference and a model to trace."""

from __future__ import annotations

import copy
import pickle
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import try_to_load_from_cache

from exportkit import compat
from exportkit.errors import InputError, brief
from exportkit.files import read_json
from exportkit.loading import live
from exportkit.loading.checkpoint import Checkpoint, find
from exportkit.loading.config import auto_class, read_config, refuse_quantized
from exportkit.loading.tokenizer import has_tokenizer
from exportkit.loading.weights import Skeleton, placeholders, stored_tensors
from exportkit.manifest import Origin
from exportkit.options import PathLike

ModelLike = PathLike | torch.nn.Module


class Source(ABC):
    name: str
    config: Any
    generation_config: Any
    origin: Origin
    parameter_count: int
    notes: list[str]
    tokenizer_folder: Path | None
    trust_remote_code: bool = False

    @abstractmethod
    def eager(self) -> Any:
        """A fresh reference: the unpatched model in fp32, with plain attention."""

    @abstractmethod
    def skeleton(self) -> Skeleton:
        """A fresh model to trace, with any adapter merged."""

    @abstractmethod
    def whole(self) -> Any:
        """The same, holding all its weights."""

    def _describe(self, dtypes: set[str]) -> None:
        stored = " and ".join(sorted(dtypes))
        self.notes = [f"The source has {stored} weights, which were upcast to fp32 on loading."] if dtypes else []
        if self.config.get_text_config() is not self.config:
            self.notes.append(f"Only the text decoder of this multimodal {self.config.model_type} model was exported.")


class LiveSource(Source):
    def __init__(self, model: Any) -> None:
        self._model = getattr(model, "_orig_mod", model)  # through torch.compile's wrapper
        inner = live.unwrapped(self._model, merge=False)
        self.name = type(inner).__name__
        if not isinstance(inner, transformers.PreTrainedModel):
            raise InputError(f"{self.name} is no transformers model. Pass one from AutoModelForCausalLM.")
        self.config = inner.config
        refuse_quantized(self.name, getattr(self.config, "quantization_config", None))
        if self.config.model_type in transformers.CONFIG_MAPPING:
            auto_class(self.name, self.config, False)
        if inner.get_output_embeddings() is None and not inner.can_generate():
            raise InputError(f"{self.name} has no language-model head. Load it with AutoModelForCausalLM.")
        self.generation_config = getattr(inner, "generation_config", None) or transformers.GenerationConfig()
        self.origin = Origin()
        self.parameter_count = sum(parameter.numel() for parameter in inner.parameters())
        self.tokenizer_folder = _folder_at_hand(inner.name_or_path)
        names = {torch.bfloat16: "bf16", torch.float16: "fp16"}
        self._describe({names[parameter.dtype] for parameter in inner.parameters() if parameter.dtype in names})
        if has_tokenizer(self.tokenizer_folder):
            self.notes.append(
                "The tokenizer is the one saved with the model's checkpoint. If you have changed it, as by adding "
                "tokens, save yours into the export."
            )

    def eager(self) -> Any:
        return live.unwrapped(live.eager_copy(self._model), merge=False)

    def whole(self) -> Any:
        return live.unwrapped(live.eager_copy(self._model, share=not live.is_adapted(self._model)), merge=True)

    def skeleton(self) -> Skeleton:
        return Skeleton(self.whole())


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
        files = checkpoint.weight_files()
        self._stored = stored_tensors(files) if files[0].suffix == ".safetensors" else None
        try:
            with torch.device("meta"):
                outline = builder.from_config(
                    copy.deepcopy(self.config), trust_remote_code=trust_remote_code, attn_implementation="eager"
                )
        except Exception as error:
            raise InputError(
                f"{self.name} can't be built from its config.json ({brief(error)}). Correct it."
            ) from error
        self._class, self._model_config = type(outline), outline.config
        self.parameter_count = sum(parameter.numel() for parameter in outline.parameters())
        if self.parameter_count > (size := sum(path.stat().st_size for path in files)):
            raise InputError(
                f"{self.name} has missing weights: its config describes {self.parameter_count:,} parameters, and its "
                f"files hold {size:,} bytes. Download it again, or correct config.json."
            )
        self.generation_config = self._generation_config()
        self.origin = Origin(checkpoint.name, checkpoint.revision, adapter.name if adapter else None)
        self.tokenizer_folder = (adapter if adapter and has_tokenizer(adapter.folder) else checkpoint).folder
        names = {"BF16": "bf16", "F16": "fp16"}
        self._describe({names[tensor.dtype] for tensor in (self._stored or {}).values() if tensor.dtype in names})

    def _generation_config(self) -> Any:
        path = self._checkpoint.folder / "generation_config.json"
        try:
            if path.is_file():
                return transformers.GenerationConfig.from_dict(read_json(path))
            return transformers.GenerationConfig.from_model_config(self.config)
        except (ValueError, TypeError) as error:
            raise InputError(f"{path} is invalid ({brief(error)}). Correct it, or remove it.") from error

    def _load(self, state: dict[str, torch.Tensor] | None) -> Any:
        try:
            model, found = self._class.from_pretrained(
                self._checkpoint.folder if state is None else None,
                config=copy.deepcopy(self._model_config),
                state_dict=state,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                attn_implementation="eager",
                weights_only=True,
                **{compat.DTYPE_ARGUMENT: torch.float32},
            )
        except pickle.UnpicklingError as error:
            raise InputError(
                f"{self.name} has a pytorch_model.bin that is damaged or holds more than weights, and loading the "
                "rest could run code. Use a safetensors copy."
            ) from error
        except (OSError, RuntimeError, ValueError, EOFError, KeyError) as error:
            raise InputError(
                f"The weights of {self.name} can't be loaded ({brief(error)}). Download them again."
            ) from error
        for kind, what in (("missing_keys", "missing weights"), ("mismatched_keys", "weights of the wrong shape")):
            if names := sorted(key if isinstance(key, str) else key[0] for key in found[kind]):
                more = f" and {len(names) - 3} more" if len(names) > 3 else ""
                raise InputError(
                    f"{self.name} has {what}: {', '.join(names[:3])}{more}. exportkit never fills weights at "
                    "random. Pass a whole checkpoint of a causal language model, with its own config.json."
                )
        if unused := sorted(found["unexpected_keys"]):
            note = f"The model does not use {len(unused)} of the checkpoint's tensors, such as {unused[0]}."
            self.notes += [note] * (note not in self.notes)
        compat.use_eager_code(model)
        return model.requires_grad_(False).eval()

    def _adapted(self) -> Any:
        model = self._load({key: tensor.load() for key, tensor in self._stored.items()} if self._stored else None)
        return _with_adapter(model, self._adapter) if self._adapter else model

    def eager(self) -> Any:
        return live.unwrapped(self._adapted(), merge=False)

    def whole(self) -> Any:
        return live.unwrapped(self._adapted(), merge=True)

    def skeleton(self) -> Skeleton:
        if self._stored and not self._adapter:
            zeros = placeholders(self._stored)
            small = {key: tensor.load() for key, tensor in self._stored.items() if key not in zeros}
            model = self._load(zeros | small)
            stored = {tensor.data_ptr(): self._stored[key] for key, tensor in zeros.items()}
            if _untouched(model, stored, small):
                return Skeleton(model, stored)
        return Skeleton(self.whole())


def _untouched(model: torch.nn.Module, stored: dict[int, Any], small: dict[str, torch.Tensor]) -> bool:
    """Whether loading only renamed tensors. If it stacked, split or copied any, zeros may have spread."""
    kept = {tensor.data_ptr(): tuple(tensor.shape) for tensor in small.values()}
    kept |= {address: tensor.shape for address, tensor in stored.items()}
    return all(
        kept.get(tensor.data_ptr()) == tuple(tensor.shape) and tensor.is_contiguous()
        for tensor in model.state_dict().values()
    )


def _with_adapter(model: Any, adapter: Checkpoint) -> Any:
    try:
        import peft
    except ImportError as error:
        raise InputError("--adapter needs peft. Install it with `pip install peft`.") from error
    try:
        adapted = peft.PeftModel.from_pretrained(model, str(adapter.folder))
        stored = peft.load_peft_weights(str(adapter.folder), device="cpu")
        needed = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    except Exception as error:
        raise InputError(
            f"{adapter.name} does not fit this model ({brief(error)}). Pass its own base model."
        ) from error
    if missing := sorted(set(needed) - set(stored)):
        raise InputError(f"{adapter.name} has missing weights, such as {missing[0]}. Pass its own base model.")
    return adapted.eval()


def open_source(
    model: ModelLike, *, revision: str | None = None, adapter: PathLike | None = None, trust_remote_code: bool = False
) -> Source:
    if isinstance(model, torch.nn.Module):
        if revision or adapter:
            raise InputError(
                "`revision` and `adapter` apply to a Hub id or a folder. Apply them to a live model yourself."
            )
        return LiveSource(model)
    found = None if adapter is None else find(adapter, extra=["adapter_model.safetensors"])
    if found and not all(any(found.folder.glob(name)) for name in ("adapter_config.json", "adapter_model.*")):
        raise InputError(f"{found.name} lacks adapter_config.json or its weights. Pass a folder that peft saved.")
    return CheckpointSource(find(model, revision, ["*.py"] if trust_remote_code else []), found, trust_remote_code)
