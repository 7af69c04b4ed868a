"""The types of each task, and a tiny model of each, exported as a user would."""

import transformers
from transformers.models.auto import modeling_auto

import exportkit
from exportkit.contract.options import HEAD_TASKS, TEXT_GENERATION
from models.heads import head_types, tiny_head_model
from models.seq2seq import tiny_seq2seq_model, tiny_speech_model
from models.tiny import types
from models.vision import tiny_vision_model

VISION, SPEECH, SEQ2SEQ = "image-text-to-text", "automatic-speech-recognition", "text2text-generation"
_WHOLE = {
    VISION: (tiny_vision_model, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
    SPEECH: (tiny_speech_model, modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES),
    SEQ2SEQ: (tiny_seq2seq_model, modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
}


def task_types(task):
    if task == TEXT_GENERATION:
        return list(types())
    return head_types(task) if task in HEAD_TASKS else list(_WHOLE[task][1])


def export_tiny(task, model_type, folder, **options):
    """The model, its processor or tokenizer if it has one, and what `export` returned."""
    if task in HEAD_TASKS:
        model, processor = tiny_head_model(model_type, task), None
    else:
        model, processor = _WHOLE[task][0](model_type)
        options["tokenizer" if isinstance(processor, transformers.PreTrainedTokenizerBase) else "processor"] = processor
    return model, processor, exportkit.export(model, folder, task=task, **options)
