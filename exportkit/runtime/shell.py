"""A whole model's own transformers class, around its graphs.

How such a model generates is Python code of its class: Whisper's passes over long audio, the positions of a picture's
tokens, which inputs each step gets. So `load` builds that class without its weights, and replaces its forward. Each
weight is one NaN, seen at the weight's shape, and a module that holds one raises if it is called.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import transformers

from exportkit.compat.generating import GeneratingShell
from exportkit.compat.torch import Function, own_buffers, own_tensors
from exportkit.compat.transformers import CACHE_NAME, SPLITS_WHOLE_MODELS
from exportkit.contract.manifest import Manifest
from exportkit.contract.signature import INPUT_IDS
from exportkit.errors import InputError, brief
from exportkit.runtime.cache import ExportedCache, given_cache, holding
from exportkit.runtime.chunks import run_in_chunks
from exportkit.runtime.configs import read_config, read_generation_config
from exportkit.runtime.encoder import EncoderRunner
from exportkit.runtime.folder import open_folder
from exportkit.runtime.graph_file import GraphEdit
from exportkit.runtime.inputs import kept_tokens
from exportkit.runtime.runner import Feed, Tensor
from exportkit.runtime.session import SessionSettings
from exportkit.runtime.suppression import banning_by_index
from exportkit.system.threads import torch_threads

_may_use_blanks: ContextVar[bool] = ContextVar("may_use_blanks", default=False)
_is_generating: ContextVar[bool] = ContextVar("is_generating", default=False)


@contextmanager
def _setting(flag: ContextVar[bool]) -> Iterator[None]:
    token = flag.set(True)
    try:
        yield
    finally:
        flag.reset(token)


def using_blank_weights() -> AbstractContextManager[None]:
    """For a run of the model's own code of which nothing is kept that a weight went into."""
    return _setting(_may_use_blanks)


def _refusing_calls(name: str, forward: Function) -> Function:
    def guarded(*args: object, **kwargs: object) -> object:
        if not _may_use_blanks.get():
            raise InputError(
                f"{name} can't be called alone, as an export holds its weights in its graphs. Call the model itself, "
                "or its generate(), get_encoder() or get_image_features()."
            )
        return forward(*args, **kwargs)

    return guarded


def _without_weights(kind: type, config: transformers.PretrainedConfig) -> transformers.PreTrainedModel:
    with torch.device("meta"):
        model = kind(config)
    for path, module in model.named_modules():
        if path and next(module.parameters(recurse=False), None) is not None:
            module.forward = functools.wraps(module.forward)(_refusing_calls(path, module.forward))
        for name, tensor in own_tensors(module).items():
            if tensor is not None and tensor.is_floating_point():
                blank = torch.tensor(torch.nan).expand(tensor.shape)
                setattr(module, name, blank if name in own_buffers(module) else torch.nn.Parameter(blank, False))
    return model.eval()


def with_signature_of(original: Any, replacement: Any) -> Any:
    """generate() reads from the signature of `forward` what to pass it, so that stays the model's own."""
    order = list(inspect.signature(original).parameters)[1:]

    @functools.wraps(original)
    def method(self: object, *args: object, **kwargs: object) -> object:
        return replacement(self, dict(zip(order, args, strict=False)) | kwargs)

    return method


class Shell(GeneratingShell):
    """Stands before the model's class among the bases. A subclass has the `answer` to a call."""

    manifest: Manifest
    runner: Any  # of the decoder
    encoder_runner: EncoderRunner

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """All else is the model's."""

    @classmethod
    def open(cls, folder: Path, manifest: Manifest, settings: SessionSettings, *edits: GraphEdit) -> Any:
        config = read_config(folder)
        name = (getattr(config, "architectures", None) or ["model"])[0]
        original: Any = getattr(transformers, name, None) if SPLITS_WHOLE_MODELS else None
        if transformers.PreTrainedModel not in getattr(original, "__mro__", ()):
            raise InputError(
                f"{folder} generates as {name} does in transformers {manifest.versions.get('transformers')}, and "
                f"{transformers.__version__} is installed. Upgrade it, or restore the folder's config.json."
            )
        try:
            model = _without_weights(original, config)
        except Exception as error:
            raise InputError(f"{folder / 'config.json'} describes no {name} ({brief(error)}). Restore it.") from error
        members = {"forward": with_signature_of(original.forward, cls._called), "original": original}
        model.__class__ = type(name, (cls, original), members)
        model.generation_config, model.name_or_path = read_generation_config(folder), str(folder)
        model.manifest, model.runner = manifest, open_folder(folder, manifest, settings, *edits)
        model.encoder_runner = EncoderRunner(folder, manifest, settings, *edits)
        model.connect()
        return model

    def connect(self) -> None:
        """Put the encoder's graph where generate() looks for the encoder."""

    def answer(self, arguments: dict[str, Any], cache: ExportedCache) -> transformers.utils.ModelOutput:
        raise NotImplementedError

    def resume(self, cache: ExportedCache, arguments: dict[str, Any]) -> None:
        """Make ready a cache that generate() was given, with these arguments."""

    def new_cache(self) -> ExportedCache:
        return ExportedCache(self.manifest.spec, self.config)

    def adapt_processors(self, processors: transformers.LogitsProcessorList) -> transformers.LogitsProcessorList:
        return banning_by_index(processors)

    def _called(self, arguments: dict[str, Any]) -> object:
        given, use_cache = given_cache(arguments), arguments.pop("use_cache", None)
        arguments.pop("tokenizer", None)  # generate() takes it for stop strings, and hands it on
        as_tuple = arguments.pop("return_dict", None) is False
        with holding(given, self.manifest.spec, self.config) as cache, torch_threads(1):
            ids = arguments.get("decoder_input_ids", arguments.get(INPUT_IDS))
            if _is_generating.get() and ids is not None and cache.rows and len(ids) > cache.rows:
                cache.batch_repeat_interleave(len(ids) // cache.rows)  # for beams, or several answers
            output = self.answer(arguments, cache)
        if given is not None or use_cache is not False:
            output[CACHE_NAME] = cache  # making the output anew would take ten times as long
            for name in [field.name for field in dataclasses.fields(output) if field.name in output]:
                output.move_to_end(name)
        return output.to_tuple() if as_tuple else output

    def logits(self, feed: Feed, cache: ExportedCache, logits_to_keep: object, has_labels: bool) -> Tensor:
        if cache.rows not in (None, len(feed.tokens)):
            raise InputError(
                f"The cache has {cache.rows} rows and the input has {len(feed.tokens)}. Use batch_repeat_interleave."
            )
        length = feed.tokens.shape[1]
        keep, picked = kept_tokens(logits_to_keep, length)
        if has_labels or _is_generating.get():  # those need every token's, also from a graph with --logits last
            keep = keep or length
        logits, _ = run_in_chunks(self.runner, self.manifest, feed, cache, self.manifest.graph.shares_buffer, keep)
        return logits if picked is None else logits[:, picked]

    @torch.no_grad()
    def generate(self, *args: object, **kwargs: Any) -> Any:
        """The model's own. A cache may be ours or an eager one, under either name."""
        with ExitStack() as stack, torch_threads(1), _setting(_is_generating):
            if (given := given_cache(kwargs)) is not None:
                kwargs[CACHE_NAME] = stack.enter_context(holding(given, self.manifest.spec, self.config))
                kwargs["use_cache"] = True  # or each step would append the whole sequence
                self.resume(kwargs[CACHE_NAME], dict(zip(["inputs"], args, strict=False)) | kwargs)
            return super().generate(*args, **kwargs)  # type: ignore[misc]

    def save_pretrained(self, *args: object, **kwargs: object) -> NoReturn:
        raise InputError(f"An export holds its weights in its graphs. Copy the folder {self.name_or_path} instead.")
