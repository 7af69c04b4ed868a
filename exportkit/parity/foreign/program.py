"""Runs a .pt2 file that a user traced from FlatDecoder. It has no manifest, so its tensors give its options."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import torch
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from exportkit.contract.options import GraphOptions
from exportkit.contract.port import Port
from exportkit.contract.signature import decoder_signature
from exportkit.contract.spec import DecoderSpec
from exportkit.errors import InputError, brief
from exportkit.runtime.flat import FlatRunner
from exportkit.runtime.runner import Tensor
from exportkit.runtime.session import SessionSettings

_TOKEN_INPUTS = 3  # the ids or embeddings, the mask and the positions


def _load(path: Path) -> torch.export.ExportedProgram:
    try:
        with path.open("rb") as file:
            return torch.export.load(file)
    except Exception as error:
        raise InputError(
            f"torch {torch.__version__} can't load {path} ({brief(error)}). Pass a program that was traced from "
            "exportkit.FlatDecoder, and saved by torch.export.save of this torch."
        ) from error


def _tensors(program: torch.export.ExportedProgram, path: Path) -> tuple[list[Tensor], list[Tensor]]:
    """Stand-ins for what the program takes and returns. A size that varies is a SymInt."""
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    signature, calls = program.graph_signature, program.call_spec
    inputs, outputs = (
        [values.get(name) for name in names] for names in (signature.user_inputs, signature.user_outputs)
    )
    places = [tuple(range(len(each))) for each in (inputs, outputs)]
    is_flat = calls.in_spec.unflatten(places[0]) == (places[0], {}) and calls.out_spec.unflatten(places[1]) == places[1]
    tensors = [[each for each in side if isinstance(each, Tensor) and each.ndim >= 2] for side in (inputs, outputs)]
    if not is_flat or len(inputs) <= _TOKEN_INPUTS or list(map(len, tensors)) != [len(inputs), len(outputs)]:
        raise InputError(
            f"{path} does not take (input_ids, attention_mask, position_ids, *states) by position and return "
            "(logits, *states). Trace exportkit.FlatDecoder(model) on its example_inputs()."
        )
    return tensors[0], tensors[1]


def _sizes(tensor: Tensor) -> list[int | None]:
    """None for one that varies."""
    return [None if has_free_symbols(size) else int(size) for size in tensor.shape]


def _misfit(port: Port, tensor: Tensor) -> str | None:
    sizes = _sizes(tensor)
    if len(sizes) == len(port.axes) and all(
        size in (axis, None) or isinstance(axis, str) for size, axis in zip(sizes, port.axes, strict=True)
    ):
        return None
    wanted = [None if isinstance(axis, str) else axis for axis in port.axes]
    return f"{port.name} has shape {sizes}, not {wanted}".replace("None", "any")


class BareProgram:
    """Refuses a program that can't be stepped as the model called `name`."""

    def __init__(self, path: Path, spec: DecoderSpec, name: str, settings: SessionSettings) -> None:
        if not settings.is_cpu:
            raise InputError(f"Providers are onnxruntime's, and {path} is a torch program. Drop --provider.")
        self._path, self._spec = path, spec
        inputs, outputs = _tensors(_load(path), path)
        states = len(inputs) - _TOKEN_INPUTS
        self.options = GraphOptions(
            "pt2",
            logits="last" if _sizes(outputs[0])[1] == 1 else "all",
            inputs_embeds=inputs[0].ndim == 3,
            hidden_states=len(outputs) == states + 2,
        )
        signature = decoder_signature(spec, self.options)
        ports = list(zip((*signature.inputs, *signature.outputs), (*inputs, *outputs), strict=False))
        if states != len(spec.slots) or len(outputs) != len(signature.outputs):
            problem = f"it takes {states} states and returns {len(outputs) - 1 - self.options.hidden_states}"
            problem += f", and the model has {len(spec.slots)}"
        else:
            problem = next(filter(None, (_misfit(*pair) for pair in ports)), "")
        if problem:
            raise InputError(f"{path} does not fit {name}: {problem}. Pass the model that was exported.")
        for port, tensor in ports:
            self._require_plain(port, tensor)
        for port, tensor in ports[: len(inputs)]:
            self._require_dynamic(port, tensor)

    def _require_plain(self, port: Port, tensor: Tensor) -> None:
        if (tensor.dtype, tensor.device.type) != (getattr(torch, port.dtype), "cpu"):
            raise InputError(
                f"{self._path} has {port.name} as {tensor.dtype} on {tensor.device}, and the check needs {port.dtype} "
                "on the CPU. Trace model.float().cpu() on its example_inputs()."
            )

    def _require_dynamic(self, port: Port, tensor: Tensor) -> None:
        for axis, size in zip(port.axes, _sizes(tensor), strict=True):
            if isinstance(axis, str) and size is not None:
                raise InputError(
                    f"{self._path} was traced at fixed sizes: the {axis} of {port.name} is always {size}. Trace it "
                    "with dynamic_shapes=flat.dynamic_shapes(), on flat.example_inputs()."
                )

    def open(self, lookup: Callable[[Tensor], Tensor] | None) -> FlatRunner:
        return FlatRunner(_load(self._path).module(), self._spec, self.options, lookup)
