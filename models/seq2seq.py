"""Tiny random text-to-text and speech-to-text models, each with a working tokenizer or processor."""

import atexit
import base64
import functools
import inspect
import json
import shutil
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers.models.auto.feature_extraction_auto import FEATURE_EXTRACTOR_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

from exportkit.tasks import texts
from models.tiny import SPECIAL_TOKENS, Unbuilt, _few_layers, _table, randomize

WORD_PIECES = 400
VOCABULARY = 512
PAD, BOS, EOS = "<pad>", "<s>", "</s>"
WHISPER_LANGUAGES = ("<|en|>", "<|zh|>", "<|de|>", "<|es|>")  # its tokenizer counts on this order
WHISPER_CONTROLS = (
    *("<|endoftext|>", "<|startoftranscript|>", *WHISPER_LANGUAGES, "<|translate|>", "<|transcribe|>"),
    *("<|startoflm|>", "<|startofprev|>", "<|nospeech|>", "<|notimestamps|>"),
)
TEKKEN_AUDIO = {24: "[AUDIO]", 25: "[BEGIN_AUDIO]", 34: "[TRANSCRIBE]"}

Recipe = dict[str, Any]  # a type's table in seq2seq.toml


@functools.cache
def _word_pieces() -> tuple[list[str], list[tuple[str, str]]]:
    """A byte-level vocabulary for English, and its merges."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=WORD_PIECES, initial_alphabet=alphabet, show_progress=False)
    learner.train_from_iterator([texts.read("calibration")], trainer)
    learned = json.loads(learner.to_str())["model"]
    return sorted(learned["vocab"], key=learned["vocab"].get), [tuple(pair) for pair in learned["merges"]]


def _numbered(tokens: list[str]) -> dict[str, int]:
    return {token: number for number, token in enumerate(tokens)}


def _tokenizer(recipe: Recipe) -> Any:
    pieces, merges = _word_pieces()
    special = [PAD, BOS, EOS, *recipe.get("tokens", [])]
    unused = [f"<unused{number}>" for number in range(len(special) + len(pieces), VOCABULARY)]
    backend = Tokenizer(models.BPE(_numbered(special + pieces + unused), merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(special)
    if "processor" not in recipe:
        backend.post_processor = processors.TemplateProcessing(f"$A {EOS}", special_tokens=[(EOS, special.index(EOS))])
    return transformers.TokenizersBackend(
        tokenizer_object=backend,
        pad_token=PAD,
        bos_token=BOS,
        eos_token=EOS,
        model_input_names=["input_ids", "attention_mask"],
        **recipe.get("tokenizer", {}),
    )


def _whisper_tokenizer(positions: int) -> Any:
    """Text, then control tokens, then a timestamp for each of the encoder's positions: Whisper relies on that order."""
    pieces, merges = _word_pieces()
    vocabulary = _numbered([*pieces, *WHISPER_CONTROLS])
    tokenizer = transformers.WhisperTokenizer(
        vocabulary, merges, pad_token=WHISPER_CONTROLS[0], extra_special_tokens=list(WHISPER_CONTROLS[1:])
    )
    tokenizer.add_tokens([f"<|{0.02 * position:.2f}|>" for position in range(positions + 1)])
    return tokenizer


def _tekken_tokenizer(audio: dict[str, Any]) -> Any:
    """Mistral's tokenizer, with a token for each byte. It lives in a file, which saving copies."""
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    controls = {token["rank"]: token["token_str"] for token in Tekkenizer.DEPRECATED_SPECIAL_TOKENS} | TEKKEN_AUDIO
    special = [controls.get(rank, f"<SPECIAL_{rank}>") for rank in range(max(controls) + 1)]
    sizes = {"default_vocab_size": len(special) + 256, "default_num_special_tokens": len(special)}
    contents = {
        "config": {"version": "v7", "pattern": r"\s?\S+|\s+", **sizes},
        "vocab": [
            {"rank": byte, "token_bytes": base64.b64encode(bytes([byte])).decode(), "token_str": None}
            for byte in range(256)
        ],
        "special_tokens": [{"rank": rank, "token_str": each, "is_control": True} for rank, each in enumerate(special)],
        "audio": audio,
    }
    path = Path(tempfile.mkdtemp()) / "tekken.json"
    atexit.register(shutil.rmtree, path.parent)
    path.write_text(json.dumps(contents), encoding="utf-8")
    return transformers.MistralCommonBackend(path)


def _resolved(value: Any, tokenizer: Any) -> Any:
    """A value of seq2seq.toml, with None for "none" and a token's id for "id:" and the token."""
    if isinstance(value, dict):
        return {name: _resolved(each, tokenizer) for name, each in value.items()}
    if isinstance(value, list):
        return [_resolved(each, tokenizer) for each in value]
    if isinstance(value, str) and value.startswith("id:"):
        return tokenizer.get_vocab()[value.removeprefix("id:")]
    return None if value == "none" else value


def _shrunk(default: Any, overrides: dict[str, Any], vocabulary: int) -> Any:
    """A tiny config of the class of `default`, and of each of its parts."""
    accepted = inspect.signature(type(default).__init__).parameters
    defaults = {name: value for name, value in default.to_dict().items() if name in accepted}
    general = _table("seq2seq.toml")["general"]
    fields = _few_layers(defaults)
    for size, names in [*_table("shrink.toml")["values"].items(), *general["values"].items()]:
        fields |= {name: int(size) for name in names if isinstance(defaults.get(name), int) and defaults[name]}
    if "num_key_value_heads" in fields and defaults["num_key_value_heads"] == defaults.get("num_attention_heads"):
        fields["num_key_value_heads"] = fields["num_attention_heads"]
    fields |= {name: vocabulary for name in general["vocabularies"] if name in defaults}
    fields |= {name: value for name, value in general["fields"].items() if name in defaults}
    fields |= {name: token for name, token in SPECIAL_TOKENS.items() if name in defaults}
    for name in ("decoder_start_token_id", "forced_eos_token_id"):  # each stays the special token that it was
        if defaults.get(name) is not None:
            same = [token for role, token in SPECIAL_TOKENS.items() if defaults.get(role) == defaults[name]]
            fields[name] = same[-1] if same else SPECIAL_TOKENS["bos_token_id"]
    fields |= overrides
    for name in default.sub_configs:
        if (part := getattr(default, name, None)) is not None and fields.get(name, {}) is not None:
            fields[name] = _shrunk(part, overrides.get(name, {}), vocabulary).to_dict()
    return type(default)(**fields)


def _processor(model_type: str, recipe: Recipe, tokenizer: Any) -> Any:
    settings = dict(recipe["processor"])
    features = dict(recipe.get("features", {}))
    extractor_class = features.pop("class", None) or FEATURE_EXTRACTOR_MAPPING_NAMES[model_type]
    processor_class = settings.pop("class", None) or PROCESSOR_MAPPING_NAMES[model_type]
    extractor = getattr(transformers, extractor_class)(**features)
    if "alignment_tokenizer" in inspect.signature(getattr(transformers, processor_class)).parameters:
        settings["alignment_tokenizer"] = _tokenizer(recipe)
    return getattr(transformers, processor_class)(feature_extractor=extractor, tokenizer=tokenizer, **settings)


def _randomize(model: Any, seed: int) -> None:
    """Frozen parameters are sinusoids that loading computes anew, so they stay."""
    frozen = {name: each.clone() for name, each in model.named_parameters() if not each.requires_grad}
    randomize(model, seed)
    model.load_state_dict(frozen, strict=False)
    for name, buffer in model.named_buffers():
        if name.endswith(("final_logits_bias", "running_mean", "embed_sum")):
            buffer.normal_(std=0.2)


def _build(auto_class: Any, model_type: str, recipe: Recipe, seed: int) -> tuple[Any, Any]:
    if "unbuilt" in recipe:
        raise Unbuilt(f"{model_type}: {recipe['unbuilt']}")
    if recipe.get("timestamps"):
        tokenizer = _whisper_tokenizer(recipe["config"]["max_source_positions"])
    elif "tekken" in recipe:
        if not find_spec("mistral_common"):
            raise Unbuilt(f"{model_type}: its processor takes sound only through mistral-common")
        tokenizer = _tekken_tokenizer(recipe["tekken"])
    else:
        tokenizer = _tokenizer(recipe)
    recipe = _resolved(recipe, tokenizer)
    processor = _processor(model_type, recipe, tokenizer) if "processor" in recipe else tokenizer
    config = _shrunk(transformers.AutoConfig.for_model(model_type), recipe.get("config", {}), len(tokenizer))
    torch.manual_seed(seed)
    model = auto_class.from_config(config, attn_implementation="eager")
    _randomize(model, seed)
    if "generation" in recipe:
        model.generation_config = transformers.GenerationConfig(**model.generation_config.to_diff_dict())
        for name, value in (recipe["generation"] | {"_from_model_config": False}).items():
            setattr(model.generation_config, name, value)
    return model.float().eval(), processor


def _recipe(model_type: str, task: str) -> Recipe:
    recipes = _table("seq2seq.toml")
    recipe = recipes.get(model_type, {})
    return recipe | recipe.get(task, {})


def tiny_seq2seq_model(model_type: str, seed: int = 0) -> tuple[Any, Any]:
    """A seeded tiny model in eval mode with eager attention, and its tokenizer, or its processor if it takes sound."""
    return _build(transformers.AutoModelForSeq2SeqLM, model_type, _recipe(model_type, "text"), seed)


def tiny_speech_model(model_type: str, seed: int = 0) -> tuple[Any, Any]:
    """A seeded tiny speech-to-text model in eval mode with eager attention, and its processor."""
    return _build(transformers.AutoModelForSpeechSeq2Seq, model_type, _recipe(model_type, "speech"), seed)
