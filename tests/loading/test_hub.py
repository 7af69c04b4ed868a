"""Hub ids, against a small stand-in for the Hub on this machine, and against a cache with no Hub at all."""

import http.server
import shutil
import threading

import huggingface_hub
import pytest
import transformers
from helpers import (
    assert_close,
    cli,
    contents,
    edit_json,
    needs_v5,
    run_python,
    save_checkpoint,
    tiny_tokenizer,
)
from served_hub import serving
from tuned import IDS, TEMPLATES, assert_loads_as, lora, save_own_tokenizer, shipped, small

import exportkit
from exportkit import InputError
from exportkit.compat.hub import loaded_commit
from exportkit.contract.manifest import Manifest, Origin
from exportkit.loading.source import open_source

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


@pytest.fixture
def served(tmp_path, monkeypatch):
    with serving(tmp_path / "cache", monkeypatch) as hub:
        yield hub


@pytest.fixture
def go_offline(monkeypatch):
    return lambda: monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def cached(tmp_path):
    return {path.name for path in tmp_path.glob("cache/*/snapshots/**/*") if path.is_file()}


@pytest.mark.filterwarnings("ignore")
def test_an_adapter_on_the_hub_is_checked_at_its_commit(served, tmp_path, out):
    base = served.push("me/base", save_checkpoint(small(), tmp_path / "base"))
    adapted = lora(transformers.AutoModelForCausalLM.from_pretrained("me/base"))
    adapted.save_pretrained(tmp_path / "first", safe_serialization=False)
    first = served.push("me/tuned", tmp_path / "first")
    assert not any("its base" in note for note in exportkit.export("me/tuned", out, check=False).notes)
    assert Manifest.read(out).origin == Origin("me/base", base, "me/tuned", first)
    assert_close(exportkit.load(out)(IDS).logits, adapted(IDS).logits)

    lora(small(), r=4).save_pretrained(tmp_path / "second")
    second = served.push("me/tuned", tmp_path / "second")
    assert exportkit.check(out, scenarios="empty-past").passed
    failure = exportkit.check(out, adapter="me/tuned", scenarios="empty-past").failures[0]
    assert f"--revision {base} --adapter me/tuned@{second}" in failure.replay


def test_an_adapter_names_its_bases_revision(served, tmp_path):
    served.push("me/base", save_checkpoint(small(), tmp_path / "old"), "v1")
    served.push("me/base", save_checkpoint(small(seed=1), tmp_path / "new"))
    (adapted := lora(small())).save_pretrained(adapter := tmp_path / "adapter")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="me/base", revision="v1")
    assert_loads_as(open_source(adapter), adapted)
    assert open_source("me/base", revision="v1", adapter=adapter).notes == []
    assert "names me/base@v1 as its base" in open_source("me/base", adapter=adapter).notes[0]


@needs_v5
@pytest.mark.parametrize("layout", ["sharded", "named", "subfolder"])
def test_what_transformers_has_cached_serves_offline(layout, served, go_offline, tmp_path):
    model, subfolder = small(), "runs/last" if layout == "subfolder" else ""
    folder = save_checkpoint(model, tmp_path / "repository" / subfolder, max_shard_size="100kB")
    (folder / "LICENSE.txt").write_text("never read")
    if layout == "named":
        (folder / "model.safetensors.index.json").rename(folder / "tuned.safetensors.index.json")
        edit_json(folder / "config.json", transformers_weights="tuned.safetensors.index.json")
    commit = served.push("me/model", tmp_path / "repository")
    transformers.AutoModelForCausalLM.from_pretrained("me/model", subfolder=subfolder)
    transformers.AutoTokenizer.from_pretrained("me/model", subfolder=subfolder)
    assert "LICENSE.txt" not in cached(tmp_path)
    go_offline()
    for revision in (None, commit):
        source = open_source(f"me/model/{subfolder}".rstrip("/"), revision=revision)
        assert_loads_as(source, model)
        assert (source.notes, source.origin.revision, len(source.tokenizer.loaded)) == ([], commit, 103)


@needs_v5  # older Hub clients keep no list of a repository's files
def test_offline_a_file_that_would_change_the_export_is_missed_aloud(served, go_offline, checkpoint):
    served.push("me/model", checkpoint)
    huggingface_hub.snapshot_download("me/model", ignore_patterns=["*.jinja", "generation_config.json"])
    served.push("me/bare", checkpoint)
    huggingface_hub.snapshot_download("me/bare", allow_patterns=["*.json"])
    go_offline()
    assert "lacks generation_config.json and chat_template.jinja" in open_source("me/model").notes[0]
    with pytest.raises(InputError, match="is not whole in the Hub cache"):
        open_source("me/bare")


def test_a_subfolder_is_fetched_alone_and_takes_the_repositorys_tokenizer(served, tmp_path):
    root = save_checkpoint(small(seed=1), tmp_path / "repository")
    (model := small()).save_pretrained(root / "step-5")
    (root / "data").mkdir()
    (root / "data" / "train.json").write_text("{}")
    commit = served.push("me/model", root)
    source = open_source("me/model/step-5")
    assert_loads_as(source, model)
    assert source.origin == Origin("me/model/step-5", commit)
    assert source.tokenizer.notes == ["me/model/step-5 has no tokenizer, so this is the one of me/model."]
    assert "train.json" not in cached(tmp_path)
    assert len(list(tmp_path.glob("cache/**/model.safetensors"))) == 1
    with pytest.raises(InputError, match="has no model in a folder step-6"):
        open_source("me/model/step-6")
    with pytest.raises(InputError, match="names a revision, and --revision another"):
        open_source(f"me/model@{commit}", revision="main")


def test_named_chat_templates_come_from_the_hub(served, tmp_path, out):
    small().save_pretrained(tmp_path / "model")
    (tokenizer := tiny_tokenizer()).chat_template = TEMPLATES
    tokenizer.save_pretrained(tmp_path / "model")
    served.push("me/model", tmp_path / "model")
    assert shipped("me/model", out).chat_template == TEMPLATES


def test_a_tokenizers_own_files_and_code_from_another_repository_are_shipped(served, go_offline, tmp_path, out):
    served.push("me/code", save_own_tokenizer(tmp_path / "code", "letters.ranks"))
    small().save_pretrained(folder := tmp_path / "model")
    shutil.copytree(tmp_path / "code", folder, ignore=shutil.ignore_patterns("*.py"), dirs_exist_ok=True)
    classes = {"AutoTokenizer": ["me/code--tokenization_rank.RankTokenizer", None]}
    edit_json(folder / "tokenizer_config.json", auto_map=classes)
    served.push("me/model", folder)
    assert shipped("me/model", out, trust_remote_code=True).encode("Cab") == [2, 0, 1]
    assert {"letters.ranks", "ranks.py", "tokenization_rank.py"} <= set(contents(out))
    assert "me/code" not in (out / "tokenizer_config.json").read_text()


def test_a_live_model_never_gets_another_revisions_tokenizer(served, tmp_path):
    for branch in ("v1", "main"):
        folder = save_checkpoint(small(), tmp_path / branch)
        (folder / "chat_template.jinja").write_text(branch)
        served.push("me/model", folder, branch)
        transformers.AutoTokenizer.from_pretrained("me/model", revision=branch)
    model = transformers.AutoModelForCausalLM.from_pretrained("me/model", revision="v1")
    assert open_source(model).tokenizer.loaded.chat_template == "v1"
    transformers.AutoModelForCausalLM.from_pretrained("me/model")
    chosen = open_source(model).tokenizer
    if loaded_commit(model.config):
        assert chosen.loaded.chat_template == "v1"
    else:
        assert chosen.loaded is None
        assert "the cached revisions of me/model have different ones" in chosen.notes[0]
