"""Which stages an export has."""

import pytest

from exportkit.contract.options import GraphOptions
from exportkit.pipeline.stages import stages_for

IN_TORCH = ["patched eager", "traced program"]


@pytest.mark.parametrize(
    ("options", "later"),
    [
        ({"format": "pt2"}, []),
        ({"target": "portable"}, ["standard ONNX"]),
        ({"target": "portable", "dtype": "fp16"}, ["standard ONNX", "fp16"]),
        ({"target": "web"}, ["standard ONNX", "fused ONNX"]),
        ({"quantize": "int4", "max_kl": 0.1}, ["standard ONNX", "fused ONNX", "quantized"]),
    ],
    ids=str,
)
def test_a_stage_that_is_tried_alone_ends_its_export(options, later):
    options = GraphOptions(logits="last", **options)
    stages = stages_for(options)
    assert [stage.name for stage in stages] == IN_TORCH + later
    for stage in stages[1:]:
        assert stages_for(stage.alone(options))[-1] is stage
        assert stage.alone(options).logits == "last"
