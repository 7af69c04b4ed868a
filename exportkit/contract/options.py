"""What a user can ask of an export and of a check, validated before anything is loaded."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from exportkit.errors import InputError
from exportkit.targets import DEFAULT, TARGETS, Kernel, Target, TargetName

PathLike = str | os.PathLike[str]
Format = Literal["onnx", "pt2"]
Dtype = Literal["fp32", "fp16"]
Quantize = Literal["int8", "int4"]
Logits = Literal["all", "last"]
Cache = Literal["dynamic", "window", "static"]
Variant = Literal["fp32", "fp16", "q8", "q4", "q4f16"]  # transformers.js's names
Task = Literal[
    "text-generation",
    "image-text-to-text",
    "text2text-generation",
    "automatic-speech-recognition",
    "text-classification",
    "feature-extraction",
]
TEXT_GENERATION: Task = "text-generation"
HEAD_TASKS: tuple[Task, ...] = ("text-classification", "feature-extraction")
Prompt = str | Mapping[str, Any]  # a text, or a chat as {"messages": [...]}, with "tools" if it has any

_SHORTEST_CACHE = 8  # tokens. In fewer, the check has no room for a prompt and the steps after it


class Precision(NamedTuple):
    dtype: Dtype
    quantize: Quantize | None
    suffix: str  # of the graph's file


VARIANTS: dict[Variant, Precision] = {
    "fp32": Precision("fp32", None, ""),
    "fp16": Precision("fp16", None, "_fp16"),
    "q8": Precision("fp32", "int8", "_quantized"),
    "q4": Precision("fp32", "int4", "_q4"),
    "q4f16": Precision("fp16", "int4", "_q4f16"),
}


def as_path(path: PathLike) -> Path:
    """A path as the user typed it, with `~` expanded."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        given = "an empty one" if isinstance(path, str) else type(path).__name__
        raise InputError(f"Expected a path, and got {given}. Check the order of the arguments.")
    return Path(os.path.expanduser(path))


def require_flags(**flags: object) -> None:
    """A string such as "false" would count as true."""
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise InputError(f"`{name}` must be True or False, not {value!r}.")


def require_text(text: str, where: str) -> None:
    """No tokenizer takes a lone surrogate, which JSON's escapes and an undecodable argument can bring."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{where} holds {text[error.start]!a}, which is no character: text was cut inside one, or is in "
            "another encoding. Remove it."
        ) from error


def as_texts(name: str, given: str | Iterable[str]) -> tuple[str, ...]:
    texts = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    for text in texts:
        if not isinstance(text, str):
            raise InputError(f"`{name}` takes strings, not {type(text).__name__}.")
    return texts


def _require_bound(flag: str, value: float | None) -> None:
    if value is not None and (isinstance(value, bool) or not (isinstance(value, int | float) and 0 < value < math.inf)):
        raise InputError(f"{flag} must be a positive number, such as 0.05, not {value!r}.")


@dataclass(frozen=True)
class GraphOptions:
    """The options that shape the graph. The manifest records them."""

    format: Format = "onnx"
    target: TargetName = DEFAULT
    dtype: Dtype = "fp32"
    quantize: Quantize | None = None
    max_kl: float | None = None
    logits: Logits = "all"
    inputs_embeds: bool = False
    hidden_states: bool = False
    variant: Variant | None = None  # which then gives `dtype` and `quantize`
    task: Task = TEXT_GENERATION
    cache: Cache = "dynamic"
    max_length: int | None = None  # of a static cache

    def __post_init__(self) -> None:
        require_flags(inputs_embeds=self.inputs_embeds, hidden_states=self.hidden_states)
        choices = {"format": Format, "target": TargetName, "dtype": Dtype, "logits": Logits, "quantize": Quantize}
        for name, kind in (choices | {"task": Task, "cache": Cache}).items():
            value = getattr(self, name)
            if value not in get_args(kind) and (name, value) != ("quantize", None):
                raise InputError(f"--{name} can't be {value!r}. Choose one of: {', '.join(get_args(kind))}.")
        if self.format == "pt2" and (self.runs_on is not TARGETS[DEFAULT] or self.dtype != "fp32" or self.quantize):
            raise InputError("--target, --dtype and --quantize apply to ONNX only. Drop them, or drop --format pt2.")
        if self.quantize and not self.runs_on.has(Kernel.BLOCK_PRODUCT):
            raise InputError(
                f"--quantize needs onnxruntime's MatMulNBits, which --target {self.target} excludes. Drop one."
            )
        if self.variant and not self.runs_on.for_browsers:
            raise InputError("--variant writes graphs for transformers.js. Add --target web, or use --dtype instead.")
        if self.max_kl is not None and not self.quantize:
            raise InputError("--max-kl is a budget for quantization. Add --quantize int4 or int8, or drop it.")
        _require_bound("--max-kl", self.max_kl)
        if self.task != TEXT_GENERATION:
            refused = {"--format pt2": self.format == "pt2", "--hidden-states": self.hidden_states}
            if not self.generates:
                refused |= {"--logits": self.logits != "all", "--inputs-embeds": self.inputs_embeds}
            for flag in filter(refused.get, refused):
                raise InputError(f"{flag} does not apply to the task {self.task}. Drop it.")
        self._check_cache()

    def _check_cache(self) -> None:
        flag, length = f"--cache {self.cache}", self.max_length
        if length is None and self.cache == "static":
            raise InputError(
                f"{flag} needs --max-length N: the most tokens that it holds, prompt and padding included."
            )
        if length is not None and self.cache != "static":
            raise InputError("--max-length is the size of a static cache. Add --cache static, or drop it.")
        if length is not None and (type(length) is not int or not _SHORTEST_CACHE <= length < 2**31):
            raise InputError(
                f"--max-length must be a whole number from {_SHORTEST_CACHE} to 2**31 - 1, not {length!r}."
            )
        if self.cache == "dynamic":
            return
        if self.task != TEXT_GENERATION:
            raise InputError(f"{flag} applies to text-generation only, and not to the task {self.task}. Drop it.")
        if self.runs_on.for_browsers:
            raise InputError(
                f"--target {self.target} is for transformers.js, which can't feed the buffers of {flag}. "
                "Drop one, or use --target portable and feed the graph yourself."
            )
        if self.runs_on.captures_graphs:
            raise InputError(
                f"The attention of --target {self.target} has no form for {flag}. Drop --cache: that graph takes "
                "buffers and a mask of a fixed length as it is. Or use --target portable."
            )

    @property
    def generates(self) -> bool:
        return self.task not in HEAD_TASKS

    @property
    def has_parts(self) -> bool:
        """Whether an encoder stands before the decoder."""
        return self.generates and self.task != TEXT_GENERATION

    @property
    def runs_on(self) -> Target:
        return TARGETS[self.target]

    @property
    def rounds_weights(self) -> bool:
        return self.dtype != "fp32" or self.quantize is not None

    @property
    def weighs_matrices(self) -> bool:
        """Whether it takes the cost of rounding each matrix to choose that one's bits."""
        return self.quantize == "int4" or self.max_kl is not None

    @property
    def arguments(self) -> dict[str, object]:
        """What `export` has to be given for these options."""
        implied = asdict(GraphOptions(dtype=self.runs_on.default_dtype))
        if self.variant:
            implied |= {"dtype": self.dtype, "quantize": self.quantize}
        return {name: value for name, value in asdict(self).items() if value != implied[name]}


def require_variant(name: object) -> None:
    if name not in get_args(Variant):
        raise InputError(f"--variant can't be {name!r}. Choose from: {', '.join(VARIANTS)}.")


def graphs_for(
    common: GraphOptions,
    dtype: Dtype | None,
    quantize: Quantize | None,
    max_kl: float | None,
    variants: str | Iterable[str] | None,
) -> list[GraphOptions]:
    """The options of each graph that an export writes. The first is its default."""
    if common.cache == "window" and common.format == "pt2":
        raise InputError("--cache window applies to ONNX only. Drop it, use --cache static, or drop --format pt2.")
    names = () if variants is None else dict.fromkeys(as_texts("variant", variants))
    if not names:
        dtype = common.runs_on.default_dtype if dtype is None else dtype
        return [replace(common, dtype=dtype, quantize=quantize, max_kl=max_kl)]
    if dtype is not None or quantize is not None:
        raise InputError("A --variant names its own precision. Drop --dtype and --quantize.")
    for name in names:
        require_variant(name)
    chosen = {variant: VARIANTS[variant] for name in names for variant in VARIANTS if variant == name}
    if max_kl is not None and not any(each.quantize for each in chosen.values()):
        raise InputError("--max-kl is a budget for quantization. Add --variant q8, q4 or q4f16, or drop it.")
    return [
        replace(common, dtype=each.dtype, quantize=each.quantize, max_kl=each.quantize and max_kl, variant=variant)
        for variant, each in chosen.items()
    ]


@dataclass(frozen=True)
class CheckOptions:
    """Which scenarios a check runs, on what text, and within which bounds if they are the user's own."""

    only: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()
    thorough: bool = False
    prompts: tuple[Prompt, ...] = ()
    seed: int = 0
    max_kl: float | None = None
    tolerance: float | None = None

    def __post_init__(self) -> None:
        _require_bound("--max-kl", self.max_kl)
        _require_bound("--tolerance", self.tolerance)

    @property
    def gates(self) -> dict[str, float]:
        bounds = {"max_kl": self.max_kl, "tolerance": self.tolerance}
        return {name: float(value) for name, value in bounds.items() if value is not None}
