"""The form that onnxruntime's fast CUDA kernels take, and that its graph capture admits."""

from exportkit.targets.target import Kernel, Target

CUDA = Target(
    "cuda",
    frozenset({Kernel.RMS_NORM, Kernel.ROTARY, Kernel.ATTENTION, Kernel.LINEAR_ATTENTION, Kernel.BLOCK_PRODUCT}),
    oldest_onnxruntime="1.32",
    default_dtype="fp16",
    captures_graphs=True,
)
