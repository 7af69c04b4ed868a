"""compressed-tensors' config groups: how each stores its weights, and which one a module is in."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from exportkit.loading.schemes.settings import Settings

_FORMATS = (
    *("dense", "mixed-precision", "naive-quantized", "int-quantized", "float-quantized", "mxfp8-quantized"),
    *("pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized"),
)
_ACTIVATIONS = ("input_activations", "output_activations")
_READ = ("type", "num_bits", "symmetric", "strategy", "group_size", "block_structure", "actorder")
_HARMLESS = ("observer", "observer_kwargs", "scale_dtype", "zp_dtype")  # the tensors say their own types


@dataclass(frozen=True)
class Weights:
    is_float: bool
    bits: int
    is_symmetric: bool
    height: int | None  # of what shares a scale; None is the whole matrix's
    width: int | None
    has_global_scale: bool
    has_order: bool


def _weights(settings: Settings) -> Weights:
    settings.refuse_any(*settings.unknown((*_READ, *_HARMLESS)))
    is_float = settings.choice("type", ("int", "float"), "int") == "float"
    bits = settings.choice("num_bits", (4, 8) if is_float else range(1, 9), 8)
    is_symmetric = settings.choice("symmetric", [True] if is_float else [True, False], True)
    size = settings.values.get("group_size")
    strategies = ("tensor", "channel", "group", "block", *(["tensor_group"] if is_float else []))
    strategy = settings.choice("strategy", strategies, "tensor" if not size else "channel" if size == -1 else "group")
    height, width = settings.block("block_structure") if strategy == "block" else (1, None)
    if strategy in ("group", "tensor_group"):
        width = settings.size("group_size")
    order = settings.choice("actorder", (False, True, "weight", "static", "group", "dynamic"), False)
    has_order = order in (True, "group", "dynamic")
    if has_order and (is_float or strategy != "group"):
        raise settings.refuse("actorder")
    is_whole = strategy == "tensor"
    return Weights(
        is_float, bits, is_symmetric, None if is_whole else height, width, strategy == "tensor_group", has_order
    )


class Groups:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._ignored = settings, settings.names("ignore")
        self._by_target: dict[str, Weights | None] = {}
        self.rounds_activations = False
        settings.choice("format", _FORMATS, "dense")
        for name, values in settings.within(settings.values.get("config_groups") or {}, "config_groups").values.items():
            group = settings.within(values, name)
            group.refuse_any(*group.unknown(("targets", "weights", "format", *_ACTIVATIONS)))
            group.choice("format", _FORMATS, "dense")
            weights = _weights(group.within(values["weights"], "weights")) if values.get("weights") else None
            self._by_target |= dict.fromkeys(group.names("targets"), weights)
            self.rounds_activations |= any(map(values.get, _ACTIVATIONS))
        self.kinds = {weights for weights in self._by_target.values() if weights}

    def _names(self, target: str, path: str) -> bool:
        return self._settings.matches(target.removeprefix("re:"), path) if target.startswith("re:") else target == path

    def weights_of(self, path: str, module: torch.nn.Module | None) -> Weights | None:
        """A name counts before a pattern, and that before a class. A stored expert is a Linear, with no module."""
        if any(self._names(target, path) for target in self._ignored):
            return None
        classes = [each.__name__ for each in type(module).__mro__] if module is not None else ["Linear"]
        targets = sorted(self._by_target, key=lambda target: (target.startswith("re:"), target))
        matching = [each for each in targets if self._names(each, path)] + [each for each in targets if each in classes]
        if matching:
            return self._by_target[matching[0]]
        # the targets may name modules as the loaded model did, and not as the file does
        return next(iter(self.kinds)) if len(self.kinds) == 1 else None
