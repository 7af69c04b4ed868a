"""Tiny random classifiers and embedders, of any decoder type that has such a head."""

from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from models.tiny import randomize, tiny_config, tiny_model, types

CLASSIFIER, EMBEDDER = "text-classification", "feature-extraction"
LABELS = ("negative", "neutral", "positive")


def head_types(task: str) -> list[str]:
    """The decoder types of types.tsv for which transformers has a model of this task."""
    tables = {
        CLASSIFIER: modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
        EMBEDDER: modeling_auto.MODEL_MAPPING_NAMES,
    }
    return [name for name in types() if name in tables[task]]


def tiny_head_model(model_type: str, task: str, seed: int = 0, **settings: Any) -> Any:
    """Seeded, in eval mode, with eager attention. A classifier has three labels and pads with token 0."""
    if task == EMBEDDER:
        return tiny_model(model_type, seed, **settings).base_model
    torch.manual_seed(seed)
    labels = {} if "num_labels" in settings else {"id2label": dict(enumerate(LABELS))}
    config = tiny_config(model_type, **labels | settings)
    config.get_text_config().pad_token_id = settings.get("pad_token_id", 0)
    model = transformers.AutoModelForSequenceClassification.from_config(config, attn_implementation="eager")
    randomize(model, seed)
    return model.float().eval()
