"""Find a decoder's state and limits by running it."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import torch
import transformers

from exportkit.cache.walk import CacheTemplate, Path, is_state, leaves, slot_of
from exportkit.compat.transformers import cache_argument, longrope_switch, returned_cache, rope_settings, starting_cache
from exportkit.contract.spec import ATTENTION_CHUNK, ROPE_SWITCH, SCAN_CHUNK, SLIDING_WINDOW, DecoderSpec
from exportkit.contract.state import CROSS_KEY, CROSS_VALUE, RECURRENT, Slot, groups_in, role_of, state_key
from exportkit.errors import ExportError, ExportkitError, brief
from exportkit.loading.computed import is_custom
from exportkit.loading.custom import why_it_fails
from exportkit.loading.tables import forgetting, own_modules, without_growing_tables
from exportkit.loading.zeros import QuickProducts
from exportkit.patching.engine import restored, unpatched
from exportkit.tasks.part import DecoderPart
from exportkit.tasks.sparse import group_sizes, sparse_thresholds
from exportkit.tasks.standin import StandInWeights

_THRESHOLDS = {
    SLIDING_WINDOW: ("sliding_window", "sliding_window_size", "window_size", "attention_window_size"),
    ATTENTION_CHUNK: ("attention_chunk_size",),
    SCAN_CHUNK: ("mamba_chunk_size", "chunk_size", "block_size"),
    "sparse-budget": ("indexer_budget", "keep_window_size"),
}
_DEFAULT_SCAN_CHUNK = 64  # the delta-rule kernels' own, which no config states
_SUPPLIED = {  # to every call of a graph, though a caller of the model may leave them out
    "position_ids": "position_ids that count from 0",
    "attention_mask": "an attention_mask of ones",
    "use_cache": "use_cache=True",
}
_WRAPPERS = (
    "exportkit.patching.",
    StandInWeights.__module__,
    QuickProducts.__module__,
    "exportkit.system.spill",
    "exportkit.tasks.prompted",
    "exportkit.tasks.encoder_decoder",
)
_MIXED_TYPES = " If an edit refers to your half-precision modules, call model.float() first."
SAME_ANSWER = 1e-3  # of the largest logit

Libraries = Callable[[], AbstractContextManager[None]]


@dataclass(frozen=True)
class Probe:
    spec: DecoderSpec
    cache: CacheTemplate
    libraries: Libraries = unpatched  # what the model runs on as a reference
    has_tables: bool = False  # which calls leave on its modules

    @property
    def has_own_code(self) -> bool:
        return self.libraries is restored

    def model_mask(self, mask: torch.Tensor, length: int) -> torch.Tensor:
        """A model without attention takes the mask of its `length` new tokens only."""
        if self.spec.growing:
            return mask
        # Of a slice, the tracer asks whether it is the whole, and its program then refuses an empty past.
        return mask.index_select(1, torch.arange(mask.shape[1] - length, mask.shape[1], device=mask.device))


def call(model: torch.nn.Module, cache: transformers.Cache | None, **inputs: object) -> transformers.utils.ModelOutput:
    """One forward pass, with the cache and the inputs that this model's forward takes."""
    if cache is None and inputs.get("use_cache", True):
        cache = starting_cache(model)
    if cache is not None:
        inputs[cache_argument(model)] = cache
    return _enter(model, {"use_cache": True, "return_dict": True, **inputs})


def _enter(model: torch.nn.Module, inputs: dict[str, object]) -> transformers.utils.ModelOutput:
    """In a traceback, this frame marks where our code ends and the model's begins."""
    if "position_ids" not in inspect.signature(type(model).forward).parameters:
        inputs.pop("position_ids", None)
    return model(**inputs)


def is_models_own(error: BaseException) -> bool:
    """Whether the model's code raised this in `call`, and neither a hook of ours nor a lack of memory did."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
        return False
    modules = ((frame, frame.f_globals.get("__name__", "")) for frame, _ in traceback.walk_tb(error.__traceback__))
    # a patch only wraps the model's code, and the stand-in weights only its calls of torch
    ours = [frame for frame, name in modules if name.startswith("exportkit.") and not name.startswith(_WRAPPERS)]
    return bool(ours) and ours[-1].f_code is _enter.__code__


def decoder_layers(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """The members of the module list that holds most of the parameters."""
    modules = (
        model.decoder.named_modules(prefix=model.stack) if isinstance(model, DecoderPart) else model.named_modules()
    )
    lists = [(name, module) for name, module in modules if isinstance(module, torch.nn.ModuleList)]
    if not lists:
        return {}
    name, largest = max(lists, key=lambda item: sum(parameter.numel() for parameter in item[1].parameters()))
    return {f"{name}.{index}": layer for index, layer in enumerate(largest)}


def _prefill(
    model: torch.nn.Module,
    batch: int,
    length: int,
    start: int = 0,
    cache: transformers.Cache | None = None,
    **extra: object,
) -> transformers.utils.ModelOutput:
    ones = torch.ones(batch, length, dtype=torch.long, device=next(model.parameters()).device)
    with torch.no_grad():
        return call(model, cache, input_ids=ones, attention_mask=ones, position_ids=ones.cumsum(1) - 1 + start, **extra)


def _graph_order(slot: Slot) -> tuple[int, bool, str]:
    """By layer, with the key and the value before any other state."""
    return slot.layer, not slot.role.is_attention, slot.name


def _axis_order(sizes: list[tuple[int, int]], is_attention: bool) -> tuple[int, ...] | None:
    """The axes with the batch first and, for attention, the tokens last but one. None if they are so already."""
    axes = list(range(len(sizes)))
    if (2, 3) not in sizes:
        return None
    batch = sizes.index((2, 3))
    others = [axis for axis in axes if axis != batch]
    if is_attention and len(tokens := [axis for axis in others if sizes[axis][0] != sizes[axis][1]]) == 1:
        others.remove(tokens[0])
        others.insert(-1, tokens[0])
    return None if [batch, *others] == axes else (batch, *others)


def _slots(
    short: transformers.Cache, long: transformers.Cache, lengths: tuple[int, int], groups: dict[str, int]
) -> dict[Path, Slot]:
    """Compare the caches of two runs, at batch 2 and 3, to tell each tensor's axes apart."""
    others = dict(leaves(long))
    slots = {}
    for path, tensor in leaves(short):
        if not is_state(tensor):
            continue
        layer, name = slot_of(path)
        sizes = list(zip(tensor.shape, others[path].shape, strict=True))
        order = _axis_order(sizes, role_of(name).is_attention)
        sizes = [sizes[axis] for axis in order or range(len(sizes))]
        if role_of(name).is_attention or role_of(name) in (CROSS_KEY, CROSS_VALUE):
            sizes[-2] = lengths  # a sliding layer stops growing, but the graph keeps its whole history
        group = groups.get(state_key(layer, name), 1)
        if group > 1 and sizes[1] == tuple(groups_in(length, group) for length in lengths):
            sizes[1] = lengths
        if sizes[0] != (2, 3) or any(a != b and (a, b) != lengths for a, b in sizes[1:]):
            raise ExportError(
                f"The cache's {name} in layer {layer} has shape {list(tensor.shape)} for 2 rows of {lengths[0]} "
                f"tokens and {list(others[path].shape)} for 3 rows of {lengths[1]}. A graph's state must have an "
                "axis for the batch, and either a fixed size or one entry per token."
            )
        shape = tuple(a if a == b else None for a, b in sizes[1:])
        slots[path] = Slot(layer, name, shape, str(tensor.dtype).removeprefix("torch."), group=group, order=order)
    if not slots:
        raise ExportError("The model returns no cache, so there is no state that a graph could take and return.")
    return dict(sorted(slots.items(), key=lambda item: _graph_order(item[1])))


def _size(config: transformers.PretrainedConfig, name: str) -> int | None:
    size = getattr(config, name, None)
    return size if isinstance(size, int) and size > 0 else None


def _position_table(model: torch.nn.Module, config: transformers.PretrainedConfig) -> int | None:
    """The config's maximum is a hard limit only if the model fails there."""
    size = _size(config, "max_position_embeddings")
    if size is None or _rope_switch(config):
        return None
    try:
        _prefill(model, 1, 1, start=size, use_cache=False)
    except (IndexError, RuntimeError) as error:
        if not is_models_own(error):
            raise
        return size
    return None


def _rope_switch(config: transformers.PretrainedConfig) -> int | None:
    for settings in rope_settings(config):
        if settings["rope_type"] in ("longrope", "su") or "long_mscale" in settings:
            return longrope_switch(config, settings)
        if "dynamic" in settings["rope_type"]:
            return int(config.max_position_embeddings)
    return None


def _thresholds(config: transformers.PretrainedConfig, slots: list[Slot]) -> dict[str, int]:
    lengths, settings = {ROPE_SWITCH: _rope_switch(config)}, dict(vars(config))
    if isinstance(getattr(type(config), "sliding_window", None), property):
        settings["sliding_window"] = config.sliding_window
    for name, fields in _THRESHOLDS.items():
        sizes = (settings.get(field) for field in fields)
        lengths[name] = next((size for size in sizes if type(size) is int and size > 0), None)
    recurrent = any(slot.role is RECURRENT for slot in slots)
    lengths[SCAN_CHUNK] = (lengths[SCAN_CHUNK] or _DEFAULT_SCAN_CHUNK) if recurrent else None
    lengths |= sparse_thresholds(config, slots)
    return {name: size for name, size in lengths.items() if size}


def _refill_at(model: transformers.PreTrainedModel, config: transformers.PretrainedConfig) -> int | None:
    """Phi-3 and its kin drop the cache when generation passes the original context length."""
    name = "original_max_position_embeddings"
    prepare = inspect.unwrap(getattr(type(model), "prepare_inputs_for_generation", call))
    return getattr(config, name, None) if name in prepare.__code__.co_names and _rope_switch(config) else None


def _run(model: transformers.PreTrainedModel, libraries: Libraries) -> Probe:
    lengths = (3, 7)
    with libraries(), without_growing_tables(model, lambda length: _prefill(model, 1, length)) as growing:
        short, long = _prefill(model, 2, lengths[0]), _prefill(model, 3, lengths[1])
    with libraries(), forgetting(own_modules(model)):
        config = model.config.get_text_config()
        max_positions = None if growing else _position_table(model, config)  # a table grows by the length
        groups = group_sizes(returned_cache(short), config, lambda cache: _prefill(model, 1, 2, cache=cache))
    cache = returned_cache(short)
    slots = _slots(cache, returned_cache(long), lengths, groups)
    token_count, embedding_size = model.get_input_embeddings().weight.shape
    spec = DecoderSpec(
        slots=tuple(slots.values()),
        vocab_size=short["logits"].shape[-1],
        token_count=token_count,
        embedding_size=embedding_size,
        max_positions=max_positions,
        thresholds=_thresholds(config, list(slots.values())),
        refill_at=_refill_at(model, config),
        context_length=_size(config, "max_position_embeddings"),
        attention_heads=_size(config, "num_attention_heads") or 1,
    )
    return Probe(spec, CacheTemplate(cache, slots), libraries, bool(growing))


def stateless_spec(model: transformers.PreTrainedModel) -> DecoderSpec:
    """The sizes and limits of a model that runs without a cache. Its vocabulary is that of its inputs."""
    config = model.config.get_text_config()
    token_count, embedding_size = model.get_input_embeddings().weight.shape
    return DecoderSpec(
        slots=(),
        vocab_size=token_count,
        token_count=token_count,
        embedding_size=embedding_size,
        max_positions=_position_table(model, config),
        thresholds=_thresholds(config, []),
        context_length=_size(config, "max_position_embeddings"),
        attention_heads=_size(config, "num_attention_heads") or 1,
    )


@contextmanager
def _trying(model: transformers.PreTrainedModel, probed: Probe) -> Iterator[None]:
    with probed.libraries(), forgetting(own_modules(model)), torch.no_grad(), StandInWeights():
        yield


def _answer(model: transformers.PreTrainedModel, probed: Probe, left_out: Collection[str]) -> torch.Tensor:
    """The logits for a few tokens, with padding's id among them, which some models look for."""
    ids = torch.arange(3, 9)[None] % probed.spec.token_count
    padding = getattr(model.config.get_text_config(), "pad_token_id", None)
    if isinstance(padding, int) and 0 <= padding < probed.spec.token_count:
        ids[0, 2] = padding
    inputs = {"position_ids": torch.arange(6)[None], "attention_mask": torch.ones_like(ids), "use_cache": True}
    inputs = {name: value for name, value in inputs.items() if name not in left_out} | {"input_ids": ids}
    if (cache := starting_cache(model)) is not None:
        inputs[cache_argument(model)] = cache
    with _trying(model, probed):
        logits = _enter(model, inputs | {"return_dict": True})["logits"]
    return logits.nan_to_num(0, 0, 0).masked_fill(logits < -1e30, 0)  # a token that is ruled out has no scale


def _require_same_answer(model: transformers.PreTrainedModel, probed: Probe) -> None:
    """The check gives the graph and the model the same inputs, so it can't see that one of those changes the answer."""
    supplied = _answer(model, probed, ())

    def changes(left_out: Collection[str]) -> bool | None:
        """None if the model needs these, so that its callers supply them too."""
        try:
            own = _answer(model, probed, left_out)
        except Exception as error:
            if not is_models_own(error):
                raise
            return None
        return bool((own - supplied).abs().max() > SAME_ANSWER * supplied.abs().max())

    together = changes(_SUPPLIED)
    if together is False:
        return
    causes = [name for name in _SUPPLIED if changes([name])] or (list(_SUPPLIED) if together else [])
    if causes:
        given = " and ".join(_SUPPLIED[name] for name in causes)
        raise ExportError(
            f"{type(model).__name__} answers differently when it is given {given} than when it is not. An export "
            "always supplies that, so it would not answer as the model does. Make the model's forward treat both "
            "alike, or trace exportkit.FlatDecoder and feed it your own inputs."
        )


@contextmanager
def probing(model: transformers.PreTrainedModel) -> Iterator[None]:
    """Meanwhile an error says whose it is."""
    try:
        yield
    except ExportkitError:
        raise
    except Exception as error:
        if not is_models_own(error):
            raise ExportError(f"The model can't be probed: {brief(error)}.") from error
        problem = f"{brief(error)}.{_MIXED_TYPES if 'dtype' in str(error) else ''}"
        if is_custom(type(model)) and "dtype" not in str(error):
            problem = why_it_fails(error, getattr(model.config, "transformers_version", None))
        raise ExportError(f"The model fails in plain PyTorch, before any export: {problem}") from error


@contextmanager
def trying(model: transformers.PreTrainedModel, probed: Probe) -> Iterator[None]:
    """For passes of a probed model that answer by their inputs, even on a skeleton, and leave nothing behind."""
    with probing(model), _trying(model, probed):
        yield


def describe(model: torch.nn.Module) -> Probe:
    """Run the unpatched model. Code of its own gets back what transformers has removed."""
    with probing(model):
        try:
            return _run(model, restored if own_modules(model) else unpatched)
        except AttributeError as error:  # such code may also be a hook, or a replaced method
            if own_modules(model) or not is_models_own(error):
                raise
            return _run(model, restored)


def probe(model: torch.nn.Module) -> Probe:
    """Describe an fp32 model in eval mode, and refuse it if its export would answer `model(ids)` differently."""
    probed = describe(model)
    with probing(model):
        _require_same_answer(model, probed)
    return probed
