"""Real checkpoints, and exportkit as users install it."""

import shutil
import subprocess
import sys

import pytest
from helpers import ROOT, assert_all_passed, run_python

import exportkit

pytestmark = pytest.mark.real


@pytest.mark.parametrize("target", ["ort", "portable"])
@pytest.mark.parametrize("name", (ROOT / "models" / "checkpoints.txt").read_text().split())
def test_a_real_checkpoint_passes_every_scenario(name, target, out):
    assert_all_passed(exportkit.export(name, out, target=target).report)
    shutil.rmtree(out)


@pytest.mark.parametrize("form", ["wheel", "git"])
def test_installed_outside_the_checkout(form, checkpoint, tmp_path, out):
    pip, source = [sys.executable, "-m", "pip", "--quiet"], f"git+{ROOT.as_uri()}"
    if form == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source], check=True)
        (source,) = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--target", site := tmp_path / "site", source], check=True)
    assert {path.name for path in site.iterdir() if "dist-info" not in path.name} == {"bin", "exportkit"}
    assert (site / "exportkit" / "py.typed").exists()
    there = {"cwd": tmp_path, "env": {"PYTHONPATH": str(site)}}
    assert run_python("-c", "import exportkit; print(exportkit.__file__)", **there).stdout.startswith(str(site))
    for command in (["export", checkpoint, "-o", out, "--quantize", "int4"], ["check", out, "--html", "report.html"]):
        done = run_python(site / "bin" / "exportkit", *command, **there)
        assert done.returncode == 0, done.stderr
