"""Which task a model is exported for, and the transformers class that builds it for that task."""

from __future__ import annotations

from collections.abc import Sequence

import transformers
from transformers.models.auto import modeling_auto

from exportkit.compat.transformers import SPLITS_WHOLE_MODELS
from exportkit.contract.options import HEAD_TASKS, TEXT_GENERATION, Task
from exportkit.errors import InputError
from exportkit.loading.config import auto_class
from exportkit.loading.unused import names_language_model, names_other_task

CLASSIFICATION: Task = "text-classification"
FEATURE_EXTRACTION: Task = "feature-extraction"
_OF_PICTURES: Task = "image-text-to-text"

# The Auto class of each task, and the name of transformers' table of the types that it builds.
_BUILDERS: dict[Task, tuple[str, str]] = {
    "image-text-to-text": ("AutoModelForImageTextToText", "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES"),
    "automatic-speech-recognition": ("AutoModelForSpeechSeq2Seq", "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES"),
    "text2text-generation": ("AutoModelForSeq2SeqLM", "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES"),
    "text-classification": ("AutoModelForSequenceClassification", "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES"),
    "feature-extraction": ("AutoModel", "MODEL_MAPPING_NAMES"),
}


def class_name(task: Task, config: transformers.PretrainedConfig) -> str | None:
    return getattr(modeling_auto, _BUILDERS[task][1]).get(config.model_type)


def whole_tasks(config: transformers.PretrainedConfig) -> list[Task]:
    """Those for which transformers builds this type with an encoder before its decoder."""
    has_parts = getattr(config, "is_encoder_decoder", False) or config.get_text_config() is not config
    has_parts = has_parts or (bool(getattr(config, "sub_configs", None)) and bool(class_name(_OF_PICTURES, config)))
    return [task for task in _BUILDERS if has_parts and task not in HEAD_TASKS and class_name(task, config)]


def _has_text_decoder(config: transformers.PretrainedConfig) -> bool:
    tables = (modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
    is_listed = any(config.model_type in table for table in tables) or hasattr(config, "auto_map")
    return is_listed and not getattr(config, "is_encoder_decoder", False)


def task_of(config: transformers.PretrainedConfig, classes: Sequence[str]) -> Task:
    """Where none was asked for. `classes` are the config's `architectures`. A multimodal model gives its decoder."""
    if not names_language_model(classes) and any("ForSequenceClassification" in name for name in classes):
        return CLASSIFICATION
    if _has_text_decoder(config):
        return TEXT_GENERATION
    tasks = whole_tasks(config)
    named = (task for task in tasks if class_name(task, config) in classes)
    return next(named, tasks[0] if tasks else TEXT_GENERATION)


def live_task_of(model: transformers.PreTrainedModel) -> Task:
    """A checkpoint of a base model may have a tied language-model head. A live one has none."""
    name = type(model).__name__
    is_base = name == class_name(FEATURE_EXTRACTION, model.config) and not model.can_generate()
    task = task_of(model.config, [name])
    return FEATURE_EXTRACTION if is_base and task == TEXT_GENERATION else task


def require_classifier(name: str, config: transformers.PretrainedConfig, classes: Sequence[str]) -> None:
    """A class of another name may hold the same weights, and use them in its own way."""
    own = class_name(CLASSIFICATION, config)
    for each in classes:
        if each != own and names_other_task([each]):
            raise InputError(
                f"{name} is a {each}, and the task {CLASSIFICATION} takes transformers' own {own}. For its hidden "
                f"states, pass --task {FEATURE_EXTRACTION}."
            )


def without_trained_head(name: str) -> InputError:
    return InputError(
        f"{name} has no trained classification head, and exportkit never fills weights at random. Pass a model or an "
        "adapter that was tuned for classification, or drop --task."
    )


def builder_for(name: str, config: transformers.PretrainedConfig, task: Task) -> type[transformers.AutoModel]:
    """For any task but text generation."""
    if task in HEAD_TASKS and config.model_type in transformers.CONFIG_MAPPING:
        auto_class(name, config, False)  # refuses what is no decoder
    if not (class_name(task, config) if task in HEAD_TASKS else task in whole_tasks(config)):
        way_out = f"Pass --task {others[0]}" if (others := whole_tasks(config)) else "Drop --task"
        raise InputError(f"transformers has no {task} model of the type of {name} ({config.model_type}). {way_out}.")
    if task not in HEAD_TASKS and not SPLITS_WHOLE_MODELS:
        raise InputError(
            f"The task {task} needs transformers 5.27 or later, not {transformers.__version__}. Upgrade it."
        )
    return getattr(transformers, _BUILDERS[task][0])
