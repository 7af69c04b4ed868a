"""What exportkit needs of the machine that it runs on."""

import os
import subprocess
import sys

import onnxruntime
import pytest
from helpers import run_python

from exportkit import InputError, export
from exportkit.contract.manifest import Manifest
from exportkit.contract.options import GraphOptions
from exportkit.runtime.session import require_onnxruntime_for


def test_an_old_onnxruntime_is_refused_before_the_model_is_looked_for(out, monkeypatch):
    monkeypatch.setattr(onnxruntime, "__version__", "1.31.2")
    with pytest.raises(InputError, match=r"needs onnxruntime 1\.32"):
        export(out.parent / "no such model", out)


def test_an_old_onnxruntime_is_refused_only_for_a_graph_that_it_would_have_to_run(exported, monkeypatch):
    monkeypatch.setattr(onnxruntime, "__version__", Manifest.read(exported("llama")[1]).graph.min_onnxruntime)
    require_onnxruntime_for(GraphOptions(), check=True)
    monkeypatch.setattr(onnxruntime, "__version__", "1.31.2")
    for options, check in ((GraphOptions(), True), (GraphOptions(quantize="int8", max_kl=0.1), False)):
        with pytest.raises(InputError, match=r"needs onnxruntime 1\.32 .* 1\.31\.2 is installed.* --target web"):
            require_onnxruntime_for(options, check)
    require_onnxruntime_for(GraphOptions(), check=False)
    for options in (GraphOptions(target="web"), GraphOptions(target="portable"), GraphOptions(format="pt2")):
        require_onnxruntime_for(options, check=True)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="asks GNU's OpenMP")
@pytest.mark.parametrize(("own", "spins"), [({}, "1000"), ({"GOMP_SPINCOUNT": "77"}, "77")])
def test_a_busy_machine_shortens_torchs_spinning_unless_the_user_chose(own, spins, monkeypatch):
    for name in {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME"} & os.environ.keys():
        monkeypatch.delenv(name)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            done = run_python("-m", "exportkit", "patches", env=own | {"OMP_DISPLAY_ENV": "VERBOSE"})
        finally:
            busy.kill()
    assert f"GOMP_SPINCOUNT = '{spins}'" in done.stderr
