"""Standard ONNX only, for any runtime."""

from exportkit.targets.target import Target

PORTABLE = Target("portable", frozenset(), oldest_onnxruntime="1.18")
