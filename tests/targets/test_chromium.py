"""The example page in Chromium, on WASM and on WebGPU with its software driver, SwiftShader."""

import dataclasses
import json
import os
import shutil
import subprocess

import pytest
import torch
import transformers
from faults import FAULTS, rewrite
from helpers import ROOT, copy_of, save_checkpoint

import exportkit
from benchmarks import peers
from exportkit.lowering.passes import order
from exportkit.targets import TARGETS
from models.tiny import tiny_model

pytestmark = pytest.mark.interop
PROMPT, TOKENS = "The capital of France is", 8


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The folders that the page expects to be served."""
    site = tmp_path_factory.mktemp("site")
    (site / "examples").symlink_to(ROOT / "examples")
    (site / "node_modules").symlink_to(peers.CACHE / "node" / "node_modules")
    return site


def visit(site, **settings):
    """The page's verdict, and the pieces in which its answer came."""
    chromium = shutil.which("chromium")
    assert chromium, "Install Debian's chromium."
    query = "&".join(f"{name}={value}" for name, value in (settings | {"tokens": TOKENS}).items())
    command = ["node", ROOT / "tests" / "targets" / "chromium.mjs", site, query, PROMPT]
    done = subprocess.run(command, env=os.environ | {"CHROMIUM": chromium}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout).values()


def eagers_answer(checkpoint):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        checkpoint, dtype=torch.float32, attn_implementation="eager"
    )
    ids = tokenizer(PROMPT, return_tensors="pt").input_ids
    return tokenizer.decode(model.generate(ids, max_new_tokens=TOKENS)[0, ids.shape[1] :], skip_special_tokens=True)


@pytest.fixture(scope="module")
def smollm2(site):
    exportkit.export(peers.SMOLLM2, site / "out" / "smollm2-web", target="web")
    return eagers_answer(peers.checkpoint())


@pytest.mark.parametrize("device", ["wasm", "webgpu"])
def test_smollm2_streams_eagers_text(device, site, smollm2):
    verdict, pieces = visit(site, device=device)
    assert verdict.startswith(f"PASSED on {device}")
    assert "".join(pieces) == smollm2
    assert len(pieces) > 1


@pytest.fixture(scope="module")
def tiny(site, checkpoint):
    variants = ["fp32", "fp16", "q8", "q4", "q4f16"]
    return exportkit.export(checkpoint, site / "out" / "tiny", target="web", variant=variants).path


@pytest.mark.parametrize(
    ("device", "dtype"),
    [*(("wasm", dtype) for dtype in ("fp16", "q8", "q4", "q4f16")), ("webgpu", "q8"), ("webgpu", "q4")],
)
def test_a_variant_is_found_by_its_name_and_is_right(device, dtype, site, tiny):
    verdict, pieces = visit(site, folder=tiny.name, device=device, dtype=dtype)
    assert verdict.startswith(f"PASSED on {device}")
    assert pieces


@pytest.mark.parametrize("model_type", ["gemma2", "lfm2"])
def test_windows_softcap_and_recurrent_state_are_right_on_webgpu(model_type, site, tmp_path):
    source = save_checkpoint(tiny_model(model_type), tmp_path)
    exportkit.export(source, site / "out" / model_type, target="web", variant="fp32")
    verdict, _ = visit(site, folder=model_type)
    assert verdict.startswith("PASSED on webgpu")


def test_the_page_falls_back_to_wasm_where_webgpu_is_wrong(site, tiny, tmp_path, monkeypatch):
    """The softcap is left in the fused attention, which ignores it on WebGPU."""
    monkeypatch.setitem(TARGETS, "web", dataclasses.replace(TARGETS["web"], for_browsers=False))
    monkeypatch.setattr(order, "bar_webgpu", lambda graph: False)
    checkpoint = save_checkpoint(tiny_model("gemma2", attn_logit_softcapping=1.0), tmp_path)
    shutil.copy(tiny / "verify.mjs", exportkit.export(checkpoint, site / "out" / "softcap", target="web").path)
    verdict, pieces = visit(site, folder="softcap")
    first, second = verdict.splitlines()
    assert first.startswith("FAILED on webgpu") and "is off by" in first
    assert second.startswith("PASSED on wasm")
    assert "".join(pieces) == eagers_answer(checkpoint)


def test_the_page_falls_back_to_wasm_where_webgpu_has_no_fp16(site, tiny):
    verdict, _ = visit(site, folder=tiny.name, dtype="fp16")
    assert verdict.splitlines()[-1].startswith("PASSED on wasm")


def test_the_page_generates_nothing_from_a_wrong_graph(site, tiny):
    rewrite(copy_of(tiny, site / "out", "wrong"), FAULTS["the mask ignored"][0])
    verdict, pieces = visit(site, folder="wrong")
    assert "FAILED on wasm: left-pad-row0" in verdict
    assert pieces == []
