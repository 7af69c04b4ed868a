"""Other tools' exports of a checkpoint, made on demand and kept in .cache/peers. `make peers` installs the tools."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
CACHE = ROOT / ".cache"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

_OPTIMUM = """
import sys
from optimum.exporters.onnx import main_export
main_export(sys.argv[1], sys.argv[2], task="text-generation-with-past")
"""
_OPTIMUM_WHOLE = """
import sys
from optimum.exporters.onnx import main_export
main_export(sys.argv[1], sys.argv[2], task=f"{sys.argv[3]}-with-past", do_validation=False)
"""
# The builder reads Gemma 3's rotation from the fields that transformers 4 had for it.
_BUILDER_GEMMA3 = """
import runpy, transformers
read = transformers.AutoConfig.from_pretrained
def with_old_fields(*arguments, **options):
    config = read(*arguments, **options)
    if isinstance(config, transformers.Gemma3TextConfig):
        config.rope_theta = config.rope_parameters["full_attention"]["rope_theta"]
        config.rope_local_base_freq = config.rope_parameters["sliding_attention"]["rope_theta"]
        config.rope_parameters["rope_type"] = "default"
    return config
transformers.AutoConfig.from_pretrained = with_old_fields
runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")
"""
_EXPORTERS = """
import sys, torch, transformers
from transformers.exporters import OnnxConfig, OnnxExporter
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
ids = torch.arange(10, 20).view(2, 5)
mask = torch.tensor([[1, 1, 1, 1, 1], [0, 1, 1, 1, 1]])
config = OnnxConfig(dynamic=True, ort_fusions="cpu")
exported = OnnxExporter().export_for_generation(model, {"input_ids": ids, "attention_mask": mask}, config)
exported.save_pretrained(sys.argv[2])
"""


def checkpoint(hub_id=SMOLLM2):
    """A local folder, so that no tool's time includes the network."""
    from exportkit.loading.checkpoint import find

    found = find(hub_id)
    found.weight_files()
    return found.folder


def optimum_environment():
    """optimum needs transformers 4, so it lives with it in folders of its own, ahead of the installed one."""
    folders = [CACHE / "optimum", CACHE / "transformers-4.57.6"]
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}


def builder_command(source, out, precision="fp32", *options):
    arguments = ["-i", source, "-o", out, "-p", precision, "-e", "cpu", "-c", CACHE / "builder"]
    return [
        sys.executable,
        "-m",
        "onnxruntime_genai.models.builder",
        *arguments,
        "--extra_options",
        "hf_token=false",
        *options,
    ]


def command(tool, source, out):
    """How `tool` exports `source` to `out`."""
    mobius = [Path(sys.executable).with_name("mobius"), "build", "--config", source, "--dtype", "f32", "--ep", "cpu"]
    return {
        "builder": builder_command(source, out),
        "builder-last": builder_command(source, out, "fp32", "prune_lm_head=true"),
        "builder-int8": builder_command(source, out, "int8"),
        "builder-int4": builder_command(source, out, "int4"),
        "builder-int4-mixed": builder_command(source, out, "int4", "algo_config=k_quant_mixed"),
        "builder-gemma3": [sys.executable, "-c", _BUILDER_GEMMA3, *builder_command(source, out)[3:]],
        "mobius": [*mobius, out],
        "optimum": [sys.executable, "-c", _OPTIMUM, source, out],
        "optimum-speech": [sys.executable, "-c", _OPTIMUM_WHOLE, source, out, "automatic-speech-recognition"],
        "optimum-seq2seq": [sys.executable, "-c", _OPTIMUM_WHOLE, source, out, "text2text-generation"],
        "exporters": [sys.executable, "-c", _EXPORTERS, source, out],
    }[tool]


def exported(tool, source=None, folder=CACHE / "peers"):
    """The folder of `tool`'s export, by default of SmolLM2."""
    out, partial = folder / tool, folder / f"{tool}.partial"
    if not out.exists():
        shutil.rmtree(partial, ignore_errors=True)
        environment = optimum_environment() if tool.startswith("optimum") else None
        arguments = command(tool, source or checkpoint(), partial)
        done = subprocess.run(arguments, env=environment, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{tool} failed:\n{done.stderr[-3000:]}")
        partial.rename(out)
    return out
