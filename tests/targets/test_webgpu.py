"""On onnxruntime's WebGPU provider, with Mesa's software driver, each target is right or refuses to load."""

import onnxruntime
import pytest
import torch
from faults import rewrite, use_the_flash_kernel
from helpers import assert_all_passed, cli, copy_of, tokens

import exportkit
from exportkit.runtime.held import DeviceState
from models.tiny import tiny_model

pytestmark = pytest.mark.interop
WEBGPU = "WebGpuExecutionProvider"
FAMILIES = ("llama", "gpt2", "gemma2", "gemma3_text", "gpt_oss", "bloom", "qwen3_next", "glm")


@pytest.mark.parametrize("model_type", FAMILIES)
@pytest.mark.parametrize("target", ["web", "portable"])
def test_the_whole_check_passes(target, model_type, exported):
    model, folder = exported(model_type, target=target)
    report = exportkit.check(folder, model, provider="webgpu")
    assert_all_passed(report)
    assert report.providers == [WEBGPU]
    assert "GroupQueryAttention" not in report.fallbacks


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_every_variant_is_right(model_type, out):
    model = tiny_model(model_type)
    for variant in exportkit.export(model, out, target="web", variant=["fp16", "q8", "q4", "q4f16"]).reports:
        report = exportkit.verify(out, provider="webgpu", variant=variant)
        assert_all_passed(report)
        assert "MatMulNBits" not in report.fallbacks
        too_long_for_fp16_sums = "*far" if "16" in variant else ()
        assert (
            exportkit.check(out, model, provider="webgpu", variant=variant, skip=too_long_for_fp16_sums).failures == []
        )


@pytest.mark.parametrize(("model_type", "options"), [("llama", {}), ("gpt2", {}), ("gemma2", {"dtype": "fp16"})])
def test_the_default_target_does_not_load(model_type, options, exported):
    _, folder = exported(model_type, **options)
    with pytest.raises(exportkit.InputError, match="Export with --target web"):
        exportkit.load(folder, providers="webgpu", verify=False)
    with pytest.raises(Exception, match="causal=0"):
        onnxruntime.InferenceSession(folder / "onnx" / "model.onnx", providers=[WEBGPU], enable_fallback=False)


@pytest.fixture(scope="module")
def web(checkpoint, tmp_path_factory):
    return exportkit.export(checkpoint, tmp_path_factory.mktemp("webgpu") / "web", target="web").path


def test_the_drivers_fault_is_caught_and_blamed(web, tmp_path):
    folder = rewrite(copy_of(web, tmp_path), use_the_flash_kernel)
    assert_all_passed(exportkit.verify(folder))
    done = cli("verify", folder, "--provider", "webgpu")
    assert (done.returncode, "long-prompt" in done.stdout) == (1, True)
    with pytest.raises(exportkit.ParityError, match=WEBGPU):
        exportkit.load(folder, providers="webgpu")
    report = exportkit.check(folder, provider="webgpu", scenarios=["decode", "long-prompt"])
    assert [(each.name, each.stage) for each in report.failures] == [("long-prompt", WEBGPU)]


@pytest.mark.parametrize(
    "options", [{"dtype": "fp16"}, {"quantize": "int4"}, {"quantize": "int4", "dtype": "fp16"}], ids=str
)
def test_the_drivers_fault_shows_through_rounding(options, checkpoint, out):
    exportkit.export(checkpoint, out, target="web", **options)
    failures = exportkit.verify(rewrite(out, use_the_flash_kernel), provider="webgpu").failures
    assert any(each.name.startswith("long-prompt") for each in failures)
    with pytest.raises(exportkit.ParityError):
        exportkit.load(out, providers="webgpu")


def test_the_report_names_the_nodes_that_fell_back(out):
    exportkit.export(tiny_model("mixtral"), out, target="web")
    done = cli("verify", out, "--provider", "webgpu")
    assert done.returncode == 0, done.stdout
    assert "Loop" in done.stdout.partition("fell back to the CPU:")[2]


@pytest.mark.parametrize("beams", [1, 3])
def test_generate_gives_the_cpus_tokens(beams, web):
    ids, mask = tokens(2, 40), torch.tensor([[0] * 5 + [1] * 35, [1] * 40])
    on_gpu, on_cpu = (
        exportkit.load(web, providers=provider).generate(ids, attention_mask=mask, num_beams=beams, max_new_tokens=6)
        for provider in ("webgpu", "cpu")
    )
    assert on_gpu.tolist() == on_cpu.tolist()


def test_the_cache_stays_on_the_device(web, monkeypatch):
    lm = exportkit.load(web, providers="webgpu")
    monkeypatch.setattr(DeviceState, "read", lambda _: pytest.fail("the cache was copied to the host"))
    assert lm.generate(tokens(1, 5), max_new_tokens=4, min_new_tokens=4).shape == (1, 9)
    with pytest.raises(pytest.fail.Exception, match="copied"):
        lm(tokens(1, 5)).cache.to_eager()
