"""Read a sentence-transformers model's files. What they state is followed, or refused by name."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from exportkit.contract.manifest import SENTENCE_MODULES as MODULES
from exportkit.errors import InputError, brief
from exportkit.loading.checkpoint import CONFIG, Checkpoint
from exportkit.loading.files import stored_tensors
from exportkit.loading.pooling import POOLINGS, Dense, Normalize, SentenceHead
from exportkit.system.files import plain_bytes, read_json, require_inside

_MODEL_SETTINGS, _TRANSFORMER_SETTINGS = "config_sentence_transformers.json", "sentence_bert_config.json"
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_WAY_OUT = (
    f"For the hidden states alone, pass a copy of the folder without its {MODULES}, and --task feature-extraction."
)

# The old format's flags, in the order in which their results are joined.
_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}

# A file's settings, each with the values that are followed: those of a type, or those listed.
Known = Mapping[str, type | tuple[object, ...]]
_ON_EMBEDDING: Known = dict.fromkeys(("module_input_name", "module_output_name"), ("sentence_embedding",))
_POOLING: Known = {
    **dict.fromkeys((*_FLAGS, "include_prompt"), bool),
    **dict.fromkeys(("embedding_dimension", "word_embedding_dimension"), int),
    "pooling_mode": object,
}
_DENSE: Known = {
    **_ON_EMBEDDING,
    **{"in_features": int, "out_features": int, "bias": bool, "activation_function": str, "use_residual": bool},
}
_TRANSFORMER: Known = {
    **dict.fromkeys(("max_seq_length", "query_length", "document_length"), int),
    **dict.fromkeys(("model_args", "model_kwargs", "config_args", "config_kwargs"), ({},)),
    **dict.fromkeys(("tokenizer_args", "processor_kwargs", "processing_kwargs", "modality_config"), dict),
    **{"do_lower_case": bool, "unpad_inputs": bool},
    **{"transformer_task": ("feature-extraction",), "module_output_name": ("token_embeddings",)},
}
_MODEL: Known = {
    **{"__version__": dict, "prompts": dict, "default_prompt_name": str, "similarity_fn_name": str},
    **{"truncate_dim": int, "model_type": ("SentenceTransformer",)},
}
_HIDDEN_STATES = {"method": "forward", "method_output_name": "last_hidden_state"}
_OF_TEXT = ("text", "message")  # among the modalities
# These act on the text, before the graph.
_ON_TEXT = ("max_seq_length", "query_length", "document_length", "do_lower_case", "prompts", "default_prompt_name")
_ON_TOKENIZER = ("tokenizer_args", "processor_kwargs", "processing_kwargs")


@dataclass(frozen=True)
class Sentence:
    head: SentenceHead
    files: dict[str, Path]  # by their names in the model's folder
    notes: list[str]

    def write(self, folder: Path) -> None:
        for name, path in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(plain_bytes(path) if path.suffix == ".json" else path.read_bytes())


def is_sentence_model(checkpoint: Checkpoint) -> bool:
    return (checkpoint.folder / MODULES).is_file()


def _refusal(path: Path, name: str, value: object) -> InputError:
    return InputError(f"{path} sets {name} to {value!r}, which exportkit can't follow. {_WAY_OUT}")


def _activation(path: Path, name: str) -> torch.nn.Module:
    kind = getattr(torch.nn, name.rpartition(".")[2], None)
    if not isinstance(kind, type) or name not in (f"{kind.__module__}.{kind.__name__}", f"torch.nn.{kind.__name__}"):
        raise _refusal(path, "activation_function", name)
    try:
        return kind()
    except TypeError as error:
        raise _refusal(path, "activation_function", name) from error


class _Reader:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self.files = checkpoint, {MODULES: checkpoint.folder / MODULES}

    def _refuse(self, problem: str) -> InputError:
        return InputError(f"{self._checkpoint.name} is a sentence-transformers model {problem}. {_WAY_OUT}")

    def modules(self) -> list[tuple[str, str]]:
        """The kind and the folder of each after the transformer."""
        try:
            listed = [(str(each["type"]), str(each["path"])) for each in json.loads(self.files[MODULES].read_bytes())]
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise InputError(f"{self.files[MODULES]} is no list of modules ({brief(error)}). Restore it.") from error
        kinds = [name.rpartition(".")[2] if name.startswith("sentence_transformers.") else None for name, _ in listed]
        for place, (kind, (name, _)) in enumerate(zip(kinds, listed, strict=True)):
            if kind not in (("Transformer",), ("Pooling",), ("Dense", "Normalize", "Dropout"))[min(place, 2)]:
                raise self._refuse(
                    f"with {name} as module {place}. exportkit takes a Transformer, a Pooling, and then any of Dense, "
                    "Normalize and Dropout"
                )
        if len(listed) < 2:
            raise self._refuse("without a Pooling")
        if listed[0][1] not in ("", "."):
            raise self._refuse(f"whose Transformer lies in {listed[0][1]}, and not beside its {MODULES}")
        for _, folder in listed[1:]:
            require_inside(folder, self.files[MODULES])
        return [(str(kind), folder) for kind, (_, folder) in zip(kinds[1:], listed[1:], strict=True)]

    def settings(self, name: str, known: Known, is_needed: bool = False) -> dict[str, Any]:
        """Those that are set."""
        (path,) = self._checkpoint.fetch([name])
        if not path.is_file():
            if is_needed:
                raise InputError(f"{self._checkpoint.name} lacks {name}. Download it again.")
            return {}
        self.files[name] = path
        data = {key: value for key, value in read_json(path).items() if value is not None}
        for key, value in data.items():
            allowed = known.get(key, ())
            if not (value in allowed if isinstance(allowed, tuple) else isinstance(value, allowed)):
                raise _refusal(path, key, value)
        return data

    def transformer(self) -> dict[str, Any]:
        settings = self.settings(_TRANSFORMER_SETTINGS, _TRANSFORMER)
        for modality, call in settings.get("modality_config", {}).items():
            if modality in _OF_TEXT and not (isinstance(call, dict) and _HIDDEN_STATES.items() <= call.items()):
                raise _refusal(self.files[_TRANSFORMER_SETTINGS], f"modality_config.{modality}", call)
        return settings

    def pooling(self, folder: str) -> tuple[list[str], bool]:
        """The modes, and whether a prompt's tokens count."""
        settings = self.settings(name := f"{folder}/{CONFIG}", _POOLING, is_needed=True)
        given = settings.get("pooling_mode", [mode for flag, mode in _FLAGS.items() if settings.get(flag)] or "mean")
        modes = given if isinstance(given, list) else [given]
        if not modes or not all(isinstance(mode, str) and mode in POOLINGS for mode in modes):
            raise _refusal(self.files[name], "pooling_mode", given)
        return modes, settings.get("include_prompt", True)

    def dense(self, folder: str) -> Dense:
        settings = self.settings(name := f"{folder}/{CONFIG}", _DENSE, is_needed=True)
        activation = _activation(self.files[name], settings.get("activation_function", "torch.nn.Tanh"))
        if (path := self._checkpoint.first_of([f"{folder}/{each}" for each in _WEIGHTS])) is None:
            raise InputError(f"{self._checkpoint.name} lacks the weights of {folder}. Download it again.")
        self.files[f"{folder}/{path.name}"] = path
        try:
            if path.suffix == ".safetensors":
                state = {key: tensor.load() for key, tensor in stored_tensors([path]).items()}
            else:
                state = torch.load(path, map_location="cpu", weights_only=True)
            with torch.device("meta"):
                sizes = settings["in_features"], settings["out_features"]
                dense = Dense(sizes, settings.get("bias", True), activation, settings.get("use_residual", False))
            dense.load_state_dict(state, assign=True)
        except Exception as error:
            raise InputError(f"{path} does not fit its {CONFIG} ({brief(error)}). Download it again.") from error
        return dense.float()


def _notes(settings: Mapping[str, Any], include_prompt: bool) -> list[str]:
    settings = {**settings, "prompts": {name: text for name, text in settings.get("prompts", {}).items() if text}}
    notes = []
    stated = [f"{name} {settings[name]!r}" for name in (*_ON_TEXT, *_ON_TOKENIZER) if settings.get(name)]
    if "message" in settings.get("modality_config", {}):
        stated.append("the chat template")
    if stated:
        notes.append(
            f"The graph takes token ids. Apply to the text what sentence-transformers would: {'; '.join(stated)}."
        )
    if not include_prompt:
        notes.append("The pooling leaves out a prompt. Pass the number of its tokens as the input prompt_length.")
    return notes


def read_sentence(checkpoint: Checkpoint) -> Sentence:
    reader = _Reader(checkpoint)
    (_, pooling), *others = reader.modules()
    settings = reader.transformer() | reader.settings(_MODEL_SETTINGS, _MODEL)
    modes, include_prompt = reader.pooling(pooling)
    layers: list[torch.nn.Module] = []
    for kind, folder in others:
        if kind == "Dense":
            layers.append(reader.dense(folder))
        elif kind == "Normalize":
            reader.settings(f"{folder}/{CONFIG}", _ON_EMBEDDING)
            layers.append(Normalize())
        else:
            reader.settings(f"{folder}/{CONFIG}", {"dropout": object})
    head = SentenceHead(modes, include_prompt, layers, settings.get("truncate_dim"))
    return Sentence(head.requires_grad_(False).eval(), reader.files, _notes(settings, include_prompt))
