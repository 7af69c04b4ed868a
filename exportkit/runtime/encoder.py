"""Runs a graph without a state on a processor's tensors, or says what is wrong with them."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import torch

from exportkit.contract.guards import ASSERTION
from exportkit.contract.manifest import Manifest
from exportkit.contract.port import Port
from exportkit.contract.signature import ATTENTION_MASK, INPUT_IDS, encoder_component
from exportkit.errors import InputError, brief
from exportkit.runtime.graph_file import GraphEdit
from exportkit.runtime.inputs import as_mask, checked_tokens
from exportkit.runtime.runner import Tensor
from exportkit.runtime.session import SessionSettings, open_session, require_onnxruntime
from exportkit.system.items import split_items

_WAY_OUT = "Make the inputs with the folder's own processor or tokenizer, and its own settings."


class EncoderRunner:
    def __init__(self, folder: Path, manifest: Manifest, settings: SessionSettings, *edits: GraphEdit) -> None:
        assert manifest.spec.encoder is not None
        require_onnxruntime(manifest.graph.min_onnxruntime)
        self._manifest, self.spec = manifest, manifest.spec.encoder
        self.session = open_session(folder / manifest.file(encoder_component(self.spec)), settings, *edits)
        self._outputs = [output.name for output in self.session.get_outputs()]

    def take(self, arguments: dict[str, object]) -> dict[str, object]:
        """Remove from a call's arguments those that are the encoder's, and return those that it reads."""
        for name in self.spec.ignored:
            arguments.pop(name, None)
        given = {port.name: arguments.pop(port.name, None) for port in self.spec.inputs}
        return {name: value for name, value in given.items() if value is not None}

    def _tensor(self, port: Port, given: object) -> Tensor:
        if port.name == INPUT_IDS:
            return checked_tokens(self._manifest, given, None)
        if port.name == ATTENTION_MASK and len(port.axes) == 2:
            return as_mask(given).to(getattr(torch, port.dtype))
        try:
            tensor = torch.as_tensor(given).detach().cpu()
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{port.name} must be a tensor, not {type(given).__name__}. {_WAY_OUT}") from error
        if not tensor.ndim or not tensor.numel():
            raise InputError(f"{port.name} is empty, with shape {list(tensor.shape)}. {_WAY_OUT}")
        return tensor.to(getattr(torch, port.dtype))

    def _tensors(self, given: Mapping[str, object]) -> dict[str, Tensor]:
        if missing := [port.name for port in self.spec.inputs if port.name not in given and port.fill is None]:
            raise InputError(f"This model needs {' and '.join(missing)}. {_WAY_OUT}")
        return {port.name: self._tensor(port, given[port.name]) for port in self.spec.inputs if port.name in given}

    def _completed(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        sizes: dict[str, int] = {}
        for port in (port for port in self.spec.inputs if port.name in tensors):
            shape = tuple(tensors[port.name].shape)
            named = {axis: size for axis, size in zip(port.axes, shape, strict=False) if isinstance(axis, str)}
            sizes = named | sizes
            if shape != (
                needed := tuple(sizes.get(axis, axis) if isinstance(axis, str) else axis for axis in port.axes)
            ):
                raise InputError(f"{port.name} has shape {list(shape)}, and the graph needs {list(needed)}. {_WAY_OUT}")
        if self.spec.padding is not None and ATTENTION_MASK not in tensors:
            return {**tensors, ATTENTION_MASK: tensors[INPUT_IDS].ne(self.spec.padding).long()}
        absent = (port for port in self.spec.inputs if port.name not in tensors)
        filled = {
            port.name: torch.full(port.shape(sizes), port.fill or 0).to(getattr(torch, port.dtype)) for port in absent
        }
        return {**tensors, **filled}

    def run_completed(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """On inputs as `completed` gives them."""
        arrays = {name: tensor.contiguous().numpy() for name, tensor in tensors.items()}
        try:
            results = self.session.run(None, arrays)
        except Exception as error:
            shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in arrays.items())
            cause = "The graph asserts against" if ASSERTION in str(error) else "The graph can't take"
            raise InputError(
                f"{cause} these inputs: {shapes} ({brief(error)}). If they are the processor's own, the text or sound "
                "is too long or too short, or the picture too small or too narrow. Cut or pad it."
            ) from error
        return {name: torch.from_numpy(array) for name, array in zip(self._outputs, results, strict=True)}

    def completed(self, given: Mapping[str, object]) -> dict[str, Tensor]:
        """All of the graph's inputs, also those that a caller may leave out."""
        return self._completed(self._tensors(given))

    def run(self, given: Mapping[str, object]) -> dict[str, Tensor]:
        """The outputs by name, for a whole batch."""
        return self.run_completed(self.completed(given))

    def run_items(self, given: Mapping[str, object]) -> list[dict[str, Tensor]]:
        """The outputs for each picture or sound."""
        first, ports = self.spec.inputs[0].name, self.spec.outputs
        return [
            {port.name: torch.zeros(port.shape(dict.fromkeys(map(str, port.axes), 0))) for port in ports}
            if self.spec.skips_blanks and not item[first].any()
            else self.run_completed(self._completed(item))
            for item in split_items(self._tensors(given))
        ]
