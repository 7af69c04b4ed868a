"""On onnxruntime's WebGPU provider, an encoder-decoder is right or refuses to load."""

import onnxruntime
import pytest

import exportkit
from models.seq2seq import tiny_speech_model

pytestmark = pytest.mark.interop
WEBGPU = "WebGpuExecutionProvider"


def test_the_web_target_passes(out):
    model, processor = tiny_speech_model("whisper")
    exportkit.export(model, out, processor=processor, target="web", check=False)
    report = exportkit.check(out, model, provider="webgpu", scenarios=["decode", "long-prompt", "sounds-padded"])
    assert [each.status for each in report.scenarios] == ["passed"] * 3
    assert report.providers == [WEBGPU]


def test_a_fused_encoder_does_not_load(out):
    model, processor = tiny_speech_model("whisper")
    exportkit.export(model, out, processor=processor, check=False)
    with pytest.raises(exportkit.InputError, match="Export with --target web"):
        exportkit.load(out, providers="webgpu", verify=False)
    with pytest.raises(Exception, match="causal=0"):
        onnxruntime.InferenceSession(out / "onnx" / "encoder_model.onnx", providers=[WEBGPU], enable_fallback=False)
