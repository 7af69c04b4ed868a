"""Run a session so that its states stay on the provider's device from one step to the next."""

from __future__ import annotations

import threading
from collections.abc import Collection, Mapping
from typing import TypeAlias

import numpy as np
from onnxruntime import InferenceSession, OrtValue

from exportkit.contract.report import CPU

Held: TypeAlias = np.ndarray | OrtValue  # a tensor on the host, or on a device

_DEVICE_TYPES = {"WebGPU_Buf": "webgpu", "Cuda": "cuda", "DML": "dml", "Cann": "cann"}  # by the name of their memory


class DeviceSession:
    """Every step makes new states, so those of an earlier step stay as they are."""

    def __init__(self, session: InferenceSession, states: Collection[str]) -> None:
        """`states` names the outputs that are fed back. Each stays where its node runs."""
        self._session, self._names = session, [output.name for output in session.get_outputs()]
        memories = () if session.get_providers() == [CPU] else session.get_output_memory_infos()
        self._devices = {
            name: (_DEVICE_TYPES[memory.name], memory.device_id)
            for name, memory in zip(self._names, memories, strict=False)
            if name in states and memory.name in _DEVICE_TYPES
        }
        self._lock = threading.Lock()  # WebGPU and DirectML take one caller at a time

    @property
    def holds_states(self) -> bool:
        return bool(self._devices)

    def run(self, inputs: Mapping[str, Held]) -> dict[str, Held]:
        if not self.holds_states:
            return dict(zip(self._names, self._session.run(None, dict(inputs)), strict=True))
        with self._lock:
            binding = self._session.io_binding()
            for name, value in inputs.items():
                (binding.bind_ortvalue_input if isinstance(value, OrtValue) else binding.bind_cpu_input)(name, value)
            for name in self._names:
                binding.bind_output(name, *self._devices.get(name, ("cpu", 0)))
            self._session.run_with_iobinding(binding)
            binding.synchronize_outputs()
            values = zip(self._names, binding.get_outputs(), strict=True)
            return {name: value if name in self._devices else value.numpy() for name, value in values}

    def on_host(self, value: Held) -> np.ndarray:
        if isinstance(value, np.ndarray):
            return value
        with self._lock:
            return np.asarray(value.numpy())
