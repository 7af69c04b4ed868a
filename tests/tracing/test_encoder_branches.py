"""An encoder whose samples take both sides of a branch is refused."""

import pytest

import exportkit
from models.seq2seq import tiny_seq2seq_model


def test_the_trace_ends_at_the_branch(tmp_path):
    """BigBird pads its input to whole blocks. Traced to its end, it fails in torch's solver, which names no line."""
    model, tokenizer = tiny_seq2seq_model("bigbird_pegasus")
    with pytest.raises(exportkit.ExportError, match=r"branches on a size \(.*Mod.*\) at modeling_bigbird_pegasus.py"):
        exportkit.export(model, tmp_path / "out", tokenizer=tokenizer)
