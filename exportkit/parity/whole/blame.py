"""Find the component and the layer at which a whole model's scenario goes wrong."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import torch

from exportkit.contract.report import Divergence
from exportkit.parity.compare import difference
from exportkit.runtime.encoder import EncoderRunner
from exportkit.runtime.runner import Tensor
from exportkit.system.items import split_items
from exportkit.tasks.part import Encoder


@dataclass(frozen=True)
class Encoded:
    """What eager's encoder makes of one input."""

    inputs: Mapping[str, Tensor]
    outputs: dict[str, Tensor]
    layers: list[Tensor]  # the output of each


def _keep(kept: list[Tensor], _: object, args: object, output: Tensor | tuple[Tensor, ...]) -> None:
    kept.append(output[0] if isinstance(output, tuple) else output)


def _spoil(_: object, args: object, output: Tensor | tuple[Tensor, ...]) -> None:
    (output[0] if isinstance(output, tuple) else output).fill_(torch.nan)


def _count_read(encoder: Encoder, item: Mapping[str, Tensor], layers: Sequence[torch.nn.Module]) -> int:
    """A graph lacks the last layers if nothing reads them, as LLaVA reads the one before the last."""
    for count in range(len(layers), 0, -1):
        with layers[count - 1].register_forward_hook(_spoil), torch.no_grad():
            if any(each.isnan().any() for each in encoder.module.encode(item).values()):
                return count
    return 0


def encoded_by_eager(encoder: Encoder, inputs: Mapping[str, Tensor]) -> list[Encoded]:
    """The encoder's layers are the members of the longest module list that runs."""
    given = {port.name: inputs[port.name] for port in encoder.spec.inputs if port.name in inputs}
    lists = [each for each in encoder.module.modules() if isinstance(each, torch.nn.ModuleList)]
    results = []
    for item in split_items(given) if encoder.spec.feeds == "prompt" else [given]:
        if encoder.spec.skips_blanks and not next(iter(item.values())).any():
            continue
        seen: list[list[Tensor]] = [[] for _ in lists]
        with ExitStack() as hooks, torch.no_grad():
            for layers, kept in zip(lists, seen, strict=True):
                for layer in layers:
                    hooks.enter_context(layer.register_forward_hook(partial(_keep, kept)))
            outputs = encoder.module.encode(item)
        outermost = ((list(layers), kept) for layers, kept in zip(lists, seen, strict=True) if len(kept) == len(layers))
        stack, kept = max(outermost, key=lambda each: len(each[1]), default=([], []))
        results.append(Encoded(item, outputs, kept[: _count_read(encoder, item, stack)]))
    return results


def first_wrong_layer(layers: list[Tensor], sums: list[Tensor], alike: float) -> int | None:
    """None where the graph's sums do not show the layers, or all of those are right."""
    for number, expected in enumerate(layers):
        errors = [
            difference(each.view(expected.shape), expected).error for each in sums if each.numel() == expected.numel()
        ]
        if not errors:
            return None
        if min(errors) > alike:
            return number
    return None


def in_encoder(divergence: Divergence, eager: list[Encoded], inside: EncoderRunner, quiet: float) -> Divergence | None:
    """`inside` also returns its sums. None if the encoder is right."""
    for each in eager:
        results = inside.run(
            {port.name: each.inputs[port.name] for port in inside.spec.inputs if port.name in each.inputs}
        )
        for name, expected in each.outputs.items():
            if (off := difference(results[name], expected)).error > quiet:
                sums = [value for value in results.values() if value.is_floating_point()]
                layer = first_wrong_layer(each.layers, sums, max(quiet, min(off.error, 1) / 10))
                return replace(divergence, tensor=name, layer=layer, **off._asdict())
    return None
