"""Which task a model is exported for, and the transformers class that builds it for that task."""

from __future__ import annotations

from collections.abc import Sequence

import transformers
from transformers.models.auto import modeling_auto

from exportkit.compat.transformers import SPLITS_WHOLE_MODELS
from exportkit.contract.options import HEAD_TASKS, TEXT_GENERATION, Task
from exportkit.errors import InputError
from exportkit.loading.unused import names_language_model

# The Auto class of each task, and the name of transformers' table of the types that it builds.
_BUILDERS: dict[Task, tuple[str, str]] = {
    "image-text-to-text": ("AutoModelForImageTextToText", "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES"),
    "automatic-speech-recognition": ("AutoModelForSpeechSeq2Seq", "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES"),
    "text2text-generation": ("AutoModelForSeq2SeqLM", "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES"),
    "text-classification": ("AutoModelForSequenceClassification", "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES"),
    "feature-extraction": ("AutoModel", "MODEL_MAPPING_NAMES"),
}


def _class_name(task: Task, config: transformers.PretrainedConfig) -> str | None:
    return getattr(modeling_auto, _BUILDERS[task][1]).get(config.model_type)


def whole_tasks(config: transformers.PretrainedConfig) -> list[Task]:
    """Those for which transformers builds this type with an encoder before its decoder."""
    has_parts = getattr(config, "is_encoder_decoder", False) or config.get_text_config() is not config
    return [task for task in _BUILDERS if has_parts and task not in HEAD_TASKS and _class_name(task, config)]


def _has_text_decoder(config: transformers.PretrainedConfig) -> bool:
    tables = (modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
    is_listed = any(config.model_type in table for table in tables) or hasattr(config, "auto_map")
    return is_listed and not getattr(config, "is_encoder_decoder", False)


def task_of(config: transformers.PretrainedConfig, classes: Sequence[str]) -> Task:
    """Where none was asked for. `classes` are the config's `architectures`. A multimodal model gives its decoder."""
    if not names_language_model(classes) and any("ForSequenceClassification" in name for name in classes):
        return "text-classification"
    if _has_text_decoder(config):
        return TEXT_GENERATION
    tasks = whole_tasks(config)
    named = (task for task in tasks if _class_name(task, config) in classes)
    return next(named, tasks[0] if tasks else TEXT_GENERATION)


def builder_for(name: str, config: transformers.PretrainedConfig, task: Task) -> type[transformers.AutoModel]:
    """For any task but text generation."""
    if not (_class_name(task, config) if task in HEAD_TASKS else task in whole_tasks(config)):
        way_out = f"Pass --task {others[0]}" if (others := whole_tasks(config)) else "Drop --task"
        raise InputError(f"transformers has no {task} model of the type of {name} ({config.model_type}). {way_out}.")
    if task not in HEAD_TASKS and not SPLITS_WHOLE_MODELS:
        raise InputError(
            f"The task {task} needs transformers 5.27 or later, not {transformers.__version__}. Upgrade it."
        )
    return getattr(transformers, _BUILDERS[task][0])
