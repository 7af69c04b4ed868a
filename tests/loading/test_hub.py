"""Hub ids, against a small stand-in for the Hub on this machine, and against a cache with no Hub at all."""

import http.server
import shutil
import threading

import pytest
from helpers import cli, run_python

COMMIT = "a" * 40
FIND = """if True:
    import sys
    from exportkit import InputError
    from exportkit.loading.checkpoint import find
    for name in sys.argv[1:]:
        try:
            found = find(name)
            print(found.revision, [file.name for file in found.weight_files()])
        except InputError as error:
            print(error)"""


class Refusing(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        gated = "gated" in self.path
        self.send_response(403 if gated else 404)
        self.send_header("X-Error-Code", "GatedRepo" if gated else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server, {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_CACHE": str(tmp_path / "cache")}
        server.shutdown()


def test_an_unknown_id_is_exit_2_with_one_message(hub, out):
    done = cli("export", "nobody/nothing", "-o", out, env=hub[1] | {"HF_TOKEN": "hf_secret"})
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.splitlines()[-1].startswith("Error: nobody/nothing is neither a folder here nor a model")
    assert not any(text in done.stderr for text in ("Traceback", "hf_secret"))
    assert not out.exists()


def test_a_gated_id(hub):
    assert "is gated" in run_python("-c", FIND, "someone/gated", env=hub[1]).stdout


@pytest.mark.parametrize("offline", ["0", "1"])
def test_without_a_network_a_warm_cache_serves_and_a_cold_one_says_so(offline, hub, checkpoint, tmp_path):
    server, environment = hub
    server.shutdown()
    server.server_close()
    repository = tmp_path / "cache" / "models--someone--warm"
    shutil.copytree(checkpoint, repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    warm, cold = run_python(
        "-c", FIND, "someone/warm", "someone/cold", env=environment | {"HF_HUB_OFFLINE": offline}
    ).stdout.splitlines()
    assert warm == f"{COMMIT} ['model.safetensors']"
    assert "can't be reached" in cold
