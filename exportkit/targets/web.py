"""The kernels of the onnxruntime that transformers.js ships, on WASM and on WebGPU."""

from exportkit.targets.target import Kernel, Target

WEB = Target(
    "web",
    frozenset({Kernel.RMS_NORM, Kernel.ROTARY, Kernel.ATTENTION, Kernel.BLOCK_PRODUCT}),
    oldest_onnxruntime="1.23",
    for_browsers=True,
)
