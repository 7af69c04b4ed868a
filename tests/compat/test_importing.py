"""The shorter imports of the command line give the libraries the same results."""

from pathlib import Path

import pytest
import torch
import transformers
from helpers import run_python
from transformers.utils import import_utils

from exportkit.compat import importing

BOTH = """
import sys
from exportkit.compat.importing import shorten_imports
if sys.argv[1] == "short":
    shorten_imports()
import torch, transformers.models
from transformers.utils import import_utils
print(torch._library.utils.get_source.__module__, type(import_utils.fetch__all__).__name__)
print(sorted(transformers.__all__), sorted(dir(transformers.models)), sorted(dir(transformers.models.llama)))
"""


def test_each_files_names_are_found_as_before():
    paths = sorted((Path(transformers.__file__).parent / "models").glob("[a-g]*/*.py"))
    sources = [path.read_text(encoding="utf-8") for path in paths]
    found = [importing._from_first_mention(import_utils.fetch__all__, source) for source in sources]
    assert any(found)
    assert found == [*map(import_utils.fetch__all__, sources)]


def test_an_operators_place_is_told_as_before():
    for level in (1, 2):
        assert importing._caller(level) == torch._library.utils.get_source(level)


@pytest.mark.slow
def test_the_changes_take_effect_and_leave_transformers_names():
    short, usual = (run_python("-c", BOTH, way).stdout.splitlines() for way in ("short", "usual"))
    assert (short[0], usual[0]) == ("exportkit.compat.importing partial", "torch._library.utils function")
    assert short[1] == usual[1]
