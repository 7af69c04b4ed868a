"""What transformers.js 4.3 needs of a model with an encoder.

Here the config's `model_type` also picks the class, and with it the files and the inputs that reach each graph. A model
that it does not know goes by the name of one that is fed the same inputs.
"""

from __future__ import annotations

from typing import Any

from exportkit.contract.signature import ATTENTION_MASK, ENCODER_MASK, INPUT_IDS
from exportkit.contract.spec import DecoderSpec, EncoderSpec

Config = dict[str, Any]

# The encoder-decoders that it knows, by the field in which it looks for the count of the decoder's layers.
_ENCODER_DECODERS = {
    "num_decoder_layers": "longt5 mt5 t5",
    "decoder_layers": "bart blenderbot blenderbot-small m2m_100 marian mbart whisper",
    "decoder_num_hidden_layers": "moonshine",
}
_LAYER_FIELD = {model_type: field for field, types in _ENCODER_DECODERS.items() for model_type in types.split()}
# Those with pictures or sounds in the prompt whose states it names as those of their `text_config`.
_PROMPTED = "gemma3 glm_ocr idefics3 lighton_ocr llava mistral3 paligemma qwen2_5_vl qwen3_vl smolvlm voxtral"
_WITH_POSITION_AXES = "glm_ocr qwen2_vl qwen2_5_vl qwen3_vl"
_STAND_INS = {
    "cross-attention": ("t5", {INPUT_IDS, ATTENTION_MASK}),
    "prompt": ("llava", {"pixel_values"}),
}


def _encoder(spec: DecoderSpec) -> EncoderSpec:
    assert spec.encoder is not None
    return spec.encoder


def _type_for(config: Config, spec: DecoderSpec) -> str | None:
    """The model's own, or one that is fed as it must be."""
    encoder, own = _encoder(spec), config.get("model_type")
    if spec.position_axes:
        return own if own in _WITH_POSITION_AXES.split() else None
    if own in (_LAYER_FIELD if spec.read_only else _PROMPTED.split()):
        return own
    other, fed = _STAND_INS[str(encoder.feeds)]
    return other if {port.name for port in encoder.inputs} <= fed else None


def why_it_cannot_run(config: Config, spec: DecoderSpec) -> str | None:
    if any(port.name == ENCODER_MASK for port in _encoder(spec).outputs):
        return "it would give the decoder the input's mask, and this encoder makes its own"
    if spec.extra_inputs and not spec.read_only:
        return f"it does not give a decoder {' and '.join(port.name for port in spec.extra_inputs)}"
    if not all(slot.role.is_attention or slot in spec.read_only for slot in spec.slots):
        return "beside an encoder, it feeds a decoder no other states than keys and values"
    if _type_for(config, spec) is None:
        return "it knows no model that takes these inputs"
    return None


def limits(spec: DecoderSpec) -> list[str]:
    encoder = _encoder(spec)
    if encoder.feeds != "prompt":
        return []
    most = "one prompt" if encoder.skips_blanks else f"one {'picture' if encoder.modality == 'image' else 'sound'}"
    return [f"In transformers.js, pass {most} at a time: it runs the encoder once, and that graph takes no more."]


def changes(config: Config, spec: DecoderSpec) -> Config:
    """What its config must say otherwise than the model's own."""
    if _encoder(spec).feeds is None:  # it has a classifier's class for few decoders, and BERT's takes any graph
        return {"model_type": "bert"}
    model_type, count = str(_type_for(config, spec)), 1 + max(slot.layer for slot in spec.slots)
    wanted: Config = {"model_type": model_type}
    if spec.read_only:
        wanted |= {"is_encoder_decoder": True, _LAYER_FIELD[model_type]: count}
    else:
        layers = {"model_type": "llama", "num_hidden_layers": count}
        wanted |= {"text_config": config.get("text_config", {}) | layers}
        wanted |= {} if model_type in _PROMPTED.split() else {"num_hidden_layers": count}
        token = f"{_encoder(spec).modality}_token"
        if config.get(f"{token}_index", config.get(f"{token}_id")) != _encoder(spec).placeholder:
            wanted |= dict.fromkeys((f"{token}_index", f"{token}_id"), _encoder(spec).placeholder)
    return {key: value for key, value in wanted.items() if config.get(key) != value}
