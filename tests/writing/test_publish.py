"""Nothing is lost, and a damaged folder is never used."""

import errno
import json
import os
import shutil
import sys

import pytest
from helpers import contents, copy_of, edit_json, run_python

import exportkit
from exportkit import InputError
from exportkit.contract.manifest import Manifest
from exportkit.writing import publish
from exportkit.writing.publish import publishing

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="the test itself needs fork or rlimit")

# Imports once, then forks an export that is killed at its Nth file operation, for each N in turn.
KILLER = """if True:
    import itertools, json, os, shutil, signal, sys
    from pathlib import Path
    import exportkit, exportkit.pipeline.build, torch
    from exportkit.contract.manifest import Manifest
    from exportkit.writing import publish
    torch.set_num_threads(1)
    source, old, root = map(Path, sys.argv[1:])
    out, new = root / "out", root.with_name("new")
    exportkit.export(source, new, logits="last", check=False)

    def killed_at(count):
        if pid := os.fork():
            return os.waitpid(pid, 0)[1] != 0
        seen = itertools.count(1)
        def watch(event, arguments):
            inside = str(root) in str(arguments) or event in ("os.remove", "os.rmdir")
            if event.startswith(("open", "os.", "shutil.")) and inside and next(seen) == count:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(watch)
        exportkit.export(source, out, logits="last", check=False, force=True)
        os._exit(0)

    def whole():
        if not out.exists():
            return "absent"
        manifest = Manifest.read(out)
        manifest.verify(out)
        assert all((out / name).exists() for name in manifest.other_files)
        return {"all": "old", "last": "new"}[manifest.options.logits]

    for count in range(1, 1000, 4):
        shutil.rmtree(root, ignore_errors=True)
        shutil.copytree(old, out)
        if not killed_at(count):
            break
        left = whole()
        try:
            with publish.publishing(out, force=True):
                raise KeyboardInterrupt
        except KeyboardInterrupt:
            print(json.dumps([left, whole(), os.listdir(root)]), flush=True)
"""


@posix_only
@pytest.mark.slow
def test_killed_at_any_point_the_destination_is_whole(checkpoint, folder, tmp_path):
    done = run_python("-c", KILLER, checkpoint, folder, tmp_path / "root")
    assert done.returncode == 0, done.stderr
    found = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(found) >= 20
    assert {left for left, _, _ in found} == {"old", "new"}
    assert all(after == left and names == ["out"] for left, after, names in found)


def test_without_an_atomic_exchange_the_next_run_puts_the_old_export_back(folder, tmp_path, monkeypatch):
    out = copy_of(folder, tmp_path, "out")
    monkeypatch.setattr(publish, "_exchange", lambda *_: False)
    with publishing(out, force=True) as staging:
        shutil.copytree(folder, staging, dirs_exist_ok=True)
    (tmp_path / ".out.exportkit").mkdir()
    out.rename(tmp_path / ".out.exportkit" / "old")  # as a kill between the two renames leaves it
    with pytest.raises(InputError, match="already holds an export"), publishing(out, force=False):
        pass
    assert contents(out) == contents(folder)
    assert list(tmp_path.iterdir()) == [out]


@posix_only
def test_a_disk_that_fills_up_keeps_the_old_export(checkpoint, folder, tmp_path):
    import resource

    out, limits = copy_of(folder, tmp_path, "out"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))  # writes fail partway through the weights
    try:
        with pytest.raises(InputError, match="Nothing was changed"):
            exportkit.export(checkpoint, out, force=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(out) == contents(folder)
    assert list(tmp_path.iterdir()) == [out]


def test_disk_space_is_checked_first(checkpoint, out, monkeypatch):
    usage = shutil.disk_usage(out.parent)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(InputError, match=r"needs about 1\.\d MB on disk, and 1.0 kB is free"):
        exportkit.export(checkpoint, out)


def test_two_exports_to_one_destination_cannot_mix(checkpoint, out):
    with publishing(out, force=False) as first:
        (first / "file").write_text("first")
        with pytest.raises(InputError, match="Another export"):
            exportkit.export(checkpoint, out)
    assert contents(out) == {"file": b"first"}


def test_force_replaces_only_what_exportkit_wrote(checkpoint, folder, tmp_path, monkeypatch):
    ours, with_notes, source = (
        copy_of(each, tmp_path, name) for each, name in ((folder, "a"), (folder, "b"), (checkpoint, "c"))
    )
    (with_notes / "onnx" / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    refusals = [
        (checkpoint, ours, False, "--force"),
        (checkpoint, with_notes, True, "holds onnx/notes.txt"),
        (checkpoint, source, True, "did not write it"),
        (source, source, True, "holds the source model"),
        (source, tmp_path, True, "holds the source model"),
        (checkpoint, source / "config.json", True, "is a file"),
    ]
    for model, destination, force, message in refusals:
        with pytest.raises(InputError, match=message):
            exportkit.export(model, destination, force=force)
    with monkeypatch.context() as patch, pytest.raises(InputError, match="working directory"):
        patch.chdir(ours / "onnx")
        exportkit.export(checkpoint, ours, force=True)
    assert contents(tmp_path) == before
    exportkit.export(checkpoint, ours, logits="last", check=False, force=True)
    assert Manifest.read(ours).options.logits == "last"
    assert not (ours / "parity.json").exists()


def test_what_a_file_manager_leaves_is_no_reason_to_refuse(folder, tmp_path):
    exported, empty = copy_of(folder, tmp_path), tmp_path / "empty"
    empty.mkdir()
    for name in (".DS_Store", "._config.json", "Thumbs.db", "desktop.ini"):
        for place in (exported, exported / "onnx", empty):
            (place / name).write_bytes(b"\0")
    (exported / "._mine").mkdir()
    with pytest.raises(InputError, match=r"holds \._mine"), publishing(exported, force=True):
        pass
    (exported / "._mine").rmdir()
    for destination, force in ((exported, True), (empty, False)):
        with publishing(destination, force) as staging:
            (staging / "file").write_text("new")
        assert contents(destination) == {"file": b"new"}


def test_only_errors_about_the_destination_are_blamed_on_it(tmp_path, out):
    with pytest.raises(FileNotFoundError, match="elsewhere"), publishing(out, force=False):
        (tmp_path / "elsewhere").read_bytes()
    with pytest.raises(FileExistsError), publishing(out, force=False) as staging:
        staging.mkdir()
    for error in (OSError("a library's own"), BrokenPipeError(), OSError(errno.ENOSPC, "full", str(tmp_path / "a"))):
        with pytest.raises(OSError) as caught, publishing(out, force=False):
            raise error
        assert caught.value is error
    with pytest.raises(InputError, match=r"Can't write .*Read-only"), publishing(out, force=False) as staging:
        raise OSError(errno.EROFS, "Read-only file system", str(staging / "file"))
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="Can't write"), publishing(tmp_path / "file" / "out", force=False):
        pass


def alter(folder):
    with (folder / "onnx" / "model.onnx_data").open("r+b") as file:
        file.write(b"else")


def manifest(**changes):
    return lambda folder: edit_json(folder / "exportkit.json", **changes)


DAMAGE = {
    "bytes, not": lambda folder: os.truncate(folder / "onnx" / "model.onnx_data", 1000),
    "was altered": alter,
    "is missing": lambda folder: (folder / "onnx" / "model.onnx").unlink(),
    "config.json can't be read": lambda folder: (folder / "config.json").unlink(),
    "tokenizer.json can't be read": lambda folder: os.truncate(folder / "tokenizer.json", 100),
    "format_version 99": manifest(format_version=99),
    "is damaged": manifest(spec=None),
    "lists no graph": manifest(graph_files={}),
    "points outside": manifest(other_files=["../../secret"]),
    "needs onnxruntime 9.0": manifest(graph={"min_onnxruntime": "9.0"}),
}


@pytest.mark.parametrize("message", DAMAGE)
@pytest.mark.parametrize("function", [exportkit.load, exportkit.check])
def test_a_damaged_export_is_refused(function, message, folder, tmp_path):
    DAMAGE[message](damaged := copy_of(folder, tmp_path))
    with pytest.raises(InputError, match=message):
        function(damaged)


def test_a_missing_provider_never_falls_back(folder):
    with pytest.raises(InputError, match="has no ImaginaryExecutionProvider"):
        exportkit.load(folder, providers=["ImaginaryExecutionProvider", "CPUExecutionProvider"])
