import functools
import gc
import itertools
import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

import pytest
import torch

import exportkit
from exportkit.lowering import verifier
from models.tiny import tiny_model

verifier.between_passes = True
torch.set_num_threads(1)
gc.set_threshold(100_000, 50)  # as the CLI does; tracing is a fifth faster


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """`exported(type, **options)` is (tiny model, folder), exported once and unchecked. Neither may be changed."""
    root, numbers = tmp_path_factory.mktemp("exports"), itertools.count()

    @functools.cache
    def make(model_type="llama", **options):
        model = tiny_model(model_type)
        return model, exportkit.export(model, root / str(next(numbers)), check=False, **options).path

    return make


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A tiny Llama with a tokenizer, saved as a user would. It may not be changed."""
    from helpers import save_checkpoint

    return save_checkpoint(tiny_model("llama"), tmp_path_factory.mktemp("checkpoint") / "llama")


@pytest.fixture(scope="session")
def folder(checkpoint, tmp_path_factory):
    """The checked export of `checkpoint`. It may not be changed."""
    return exportkit.export(checkpoint, tmp_path_factory.mktemp("folder") / "llama").path


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(scope="session")
def whole(tmp_path_factory):
    """`whole(task, type, **options)` is (tiny model, processor, folder), exported once and unchecked."""
    root, numbers = tmp_path_factory.mktemp("wholes"), itertools.count()

    @functools.cache
    def make(task, model_type, **options):
        from models.tasks import export_tiny

        model, processor, exported = export_tiny(task, model_type, root / str(next(numbers)), check=False, **options)
        return model, processor, exported.path

    return make
