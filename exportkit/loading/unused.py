"""Tell what a language model may leave out of a checkpoint from a trained part that it must not drop.

A tensor may be left out only where the next token's logits never depended on it, or where the config asks for fewer
layers. The reference is loaded as the graph's source is, so no check could notice any other loss.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence

import torch
import transformers

from exportkit.compat.torch import unsaved_buffers
from exportkit.errors import InputError
from exportkit.loading.computed import is_custom
from exportkit.loading.stored import leaf

# Tables that older versions saved, and that the model now computes.
OLD_BUFFERS = re.compile(
    r"(inv_freq|position_ids|_cached|freqs_cis|\.freqs|\.slopes|_float_tensor|_extra_state|\.version"
    r"|masked_bias|causal_mask|(attn|attention|transformer)\.(bias|mask))$"
)
_EXTRA_HEADS = re.compile(r"mtp|nextn|medusa|draft|eagle|pooler")
_MODALITIES = re.compile(r"(^|[._])(vision|visual|image|video|audio|speech)")
_PROJECTORS = re.compile(r"projector|multi_modal")
_ADAPTERS = re.compile(r"lora_|ia3_|adapter|modules_to_save")
_TASK_HEADS = re.compile(r"(^|\.)(score|classifier|classification_head|qa_outputs)\.")
_OTHER_TASK = re.compile(r"Classification|QuestionAnswering|MultipleChoice|Reward|Regression|Retrieval")
_LANGUAGE_MODEL = re.compile(r"CausalLM|LMHead|DoubleHeads|Generation")
_LANGUAGE_HEAD = re.compile(r"(lm_head|embed_out)\.")
_NO_SUCH_TASK = (
    "exportkit has no task for that head. Pass the model that this was tuned from, or --task feature-extraction for "
    "its hidden states"
)


def names_other_task(classes: Iterable[str]) -> bool:
    return any(_OTHER_TASK.search(each) and not _LANGUAGE_MODEL.search(each) for each in classes)


def refuse_other_task(name: str, classes: Iterable[str]) -> None:
    for each in classes:
        if names_other_task([each]):
            way_out = "Drop --task" if each.endswith("ForSequenceClassification") else _NO_SUCH_TASK
            raise InputError(
                f"{name} is a {each}, and exporting it as a language model would drop its trained head. {way_out}."
            )


def names_language_model(classes: Iterable[str]) -> bool:
    return any(map(_LANGUAGE_MODEL.search, classes))


def _owner(key: str, modules: dict[str, torch.nn.Module], prefix: str) -> torch.nn.Module:
    """The innermost module on a tensor's path. A checkpoint of the base model leaves out `prefix`."""
    parts = key.split(".")
    paths = (".".join([*start, *parts[:end]]) for end in range(len(parts), 0, -1) for start in ([], [prefix]))
    return next((modules[path] for path in paths if path in modules), modules[""])


def _is_base(model: transformers.PreTrainedModel) -> bool:
    return not is_custom(type(model)) and model.base_model is model and not model.can_generate()


def without_heads(unused: Sequence[str], stored: Collection[str], model: transformers.PreTrainedModel) -> list[str]:
    """Whoever asks for a base model asks to drop what a checkpoint holds outside it."""
    if not _is_base(model):
        return list(unused)
    prefix = f"{model.base_model_prefix}."
    is_prefixed = any(key.startswith(prefix) for key in stored)
    outside = {key for key in stored if (not key.startswith(prefix) if is_prefixed else _LANGUAGE_HEAD.match(key))}
    return [key.removeprefix(prefix) for key in unused if key not in outside]


def _meaning(
    key: str, owner: torch.nn.Module, model: transformers.PreTrainedModel, is_language_model: bool
) -> str | None:
    """What is lost with this tensor, and the way out. None if it may be left out."""
    if OLD_BUFFERS.search(key) or leaf(key) in unsaved_buffers(owner):
        return None
    if _MODALITIES.search(key) or isinstance(owner, torch.nn.ModuleList):
        return None
    in_layer = owner is not model and not isinstance(owner, transformers.PreTrainedModel)
    if not in_layer and (_EXTRA_HEADS.search(key) or _PROJECTORS.search(key)):
        return None
    if _ADAPTERS.search(key):
        return "It belongs to an adapter that was never merged. Merge it, or save it apart and pass it as --adapter."
    if in_layer:
        return "It is part of a layer, such as a bias that config.json turns off. Correct the config, or remove it."
    if _TASK_HEADS.search(key) or not is_language_model:
        return "It is the head of another task. Name the model's own class in the `architectures` of config.json."
    if owner is not model or _is_base(model):
        return "It is part of the decoder, but config.json has no place for it. Correct the config, or remove it."
    return None


def account_for(
    name: str, unused: Sequence[str], model: transformers.PreTrainedModel, config: transformers.PretrainedConfig
) -> str:
    """A note on the tensors that loading left over, or an error if one matters. `config` is the checkpoint's."""
    modules = dict(model.named_modules(remove_duplicate=False))
    owners = {key: _owner(key, modules, model.base_model_prefix) for key in unused}
    classes = config.architectures or []
    is_language_model = names_language_model(classes) or type(model).__name__ in classes
    is_multimodal = config.get_text_config() is not config
    for key, owner in owners.items():
        if is_multimodal and isinstance(owner, transformers.PreTrainedModel) and not _TASK_HEADS.search(key):
            continue
        if meaning := _meaning(key, owner, model, is_language_model):
            raise InputError(f"{name} holds {key}, which {type(model).__name__} would drop. {meaning}")
    layers = [key for key, owner in owners.items() if isinstance(owner, torch.nn.ModuleList)]
    note = f"The model does not use {len(unused)} of the checkpoint's tensors, such as {(layers or unused)[0]}."
    if layers:
        note += (
            " config.json sets fewer layers than are stored: unless the rest only predict further tokens, correct it."
        )
    return note
