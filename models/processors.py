"""A vision-language type's real processor, around a tiny tokenizer and an image processor for tiny pictures."""

import functools
import inspect
from typing import Any

import tokenizers
import transformers
from transformers.models.auto import feature_extraction_auto, image_processing_auto, processing_auto
from transformers.models.auto import video_processing_auto as video_auto

from exportkit.tasks import texts

VOCABULARY = 512
BASIC_TOKENS = {"pad_token": "<pad>", "bos_token": "<bos>", "eos_token": "<eos>", "unk_token": "<unk>"}
TEMPLATE = (
    "{% for message in messages %}{{ message.role + ': ' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ 'PICTURE' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}{{ '\\n' }}{% endfor %}{{ 'assistant:' if add_generation_prompt else '' }}"
)
CLASS_NAMES = {
    "processor": processing_auto.PROCESSOR_MAPPING_NAMES,
    "image_processor": image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES,
    "video_processor": video_auto.VIDEO_PROCESSOR_MAPPING_NAMES,
    "feature_extractor": feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING_NAMES,
}


@functools.cache
def _trained(special: tuple[str, ...]) -> str:
    """Byte-level BPE, so that any text can be encoded. The special tokens come first."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=list(special), initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator([texts.read("calibration")], trainer)
    return core.to_str()


def _tokenizer(plan: dict[str, Any]) -> Any:
    special = dict.fromkeys([*BASIC_TOKENS.values(), *plan["tokens"].values(), *plan.get("more_tokens", [])])
    core = tokenizers.Tokenizer.from_str(_trained(tuple(special)))
    if plan.get("adds_bos"):
        core.post_processor = tokenizers.processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        extra_special_tokens={f"{name}_token": token for name, token in plan["tokens"].items()},
        model_input_names=["input_ids", "attention_mask"],
        **BASIC_TOKENS | plan.get("tokenizer", {}),
    )


def _class(role: str, model_type: str, plan: dict[str, Any]) -> Any:
    """The class that the recipe names, or else that of the type, or else that of the type that it is like."""
    name = plan.get("classes", {}).get(role) or CLASS_NAMES[role].get(model_type) or CLASS_NAMES[role][plan["like"]]
    return getattr(transformers, name.get("torchvision") or name["pil"] if isinstance(name, dict) else name)


def _picture_settings(default: dict[str, Any], sizes: dict[str, int]) -> dict[str, Any]:
    """Settings for an image or video processor: one small square, or 4 to 64 tokens where the size is free."""
    side, patch = sizes["image_size"], sizes["patch_size"]
    settings = {name: patch for name in ["patch_size"] if name in default}
    for name, length in {"size": side, "crop_size": side, "patch_size": patch}.items():
        if isinstance(default.get(name), dict):
            settings[name] = dict.fromkeys(default[name], length)
    if "merge_size" in default and set(settings.get("size", ())) == {"shortest_edge", "longest_edge"}:
        token = (patch * default["merge_size"]) ** 2  # these edges count pixels
        settings["size"] = {"shortest_edge": 4 * token, "longest_edge": 64 * token}
    return settings


def _part(role: str, model_type: str, plan: dict[str, Any]) -> Any:
    if role.endswith("tokenizer"):
        return _tokenizer(plan)
    kind = _class(role, model_type, plan)
    own = plan.get(role, {})
    settings = {} if role == "feature_extractor" else _picture_settings(kind(**own).to_dict(), plan["sizes"])
    return kind(**settings | own)


def tiny_processor(model_type: str, plan: dict[str, Any]) -> Any:
    """The processor that `plan`, an entry of vision.toml, describes."""
    kind = _class("processor", model_type, plan)
    arguments = {role: _part(role, model_type, plan) for role in kind.get_attributes()} | plan.get("processor", {})
    if "patch_size" in inspect.signature(kind.__init__).parameters:
        arguments.setdefault("patch_size", plan["sizes"]["patch_size"])
    processor = kind(**arguments)
    if plan["picture"] is not None:
        processor.chat_template = TEMPLATE.replace("PICTURE", plan["picture"].format(**plan["tokens"]))
    return processor
