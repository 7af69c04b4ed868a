"""The default: the kernels of a recent onnxruntime."""

from exportkit.targets.target import Kernel, Target

ORT = Target(
    "ort",
    frozenset(
        {
            Kernel.RMS_NORM,
            Kernel.ROTARY,
            Kernel.ATTENTION,
            Kernel.QUERY_SEQLENS,
            Kernel.FULL_ATTENTION,
            Kernel.LINEAR_ATTENTION,
            Kernel.CAUSAL_CONVOLUTION,
            Kernel.BLOCK_PRODUCT,
            Kernel.LEVELS_PRODUCT,
        }
    ),
    oldest_onnxruntime="1.23",
    needs_newer=dict.fromkeys(
        ("GroupQueryAttention", "LinearAttention", "CausalConvWithState", "MultiHeadAttention"), "1.32"
    ),
    has_two_bits=True,
    branches_cheaply=True,
)
