"""A loaded export in transformers.pipeline."""

import logging
import warnings

import pytest
import torch
import transformers
from helpers import tiny_tokenizer

import exportkit

CHAT = [{"role": "user", "content": "Hello"}]
CALLS = [
    ("The capital", {}),
    (["One", "A longer one", "Three"], {"batch_size": 2}),
    (CHAT, {}),
    ([CHAT, [{"role": "user", "content": "A longer question"}]], {"batch_size": 2}),
    ("Beams", {"num_beams": 2, "num_return_sequences": 2, "return_full_text": False}),
    ("Samples", {"do_sample": True, "num_return_sequences": 2}),
    ("", {}),
]


@pytest.fixture
def logged():
    """What transformers logs as a warning or an error."""
    records, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: records.append(record.getMessage())
    transformers.logging.add_handler(handler)
    yield records
    logging.getLogger("transformers").removeHandler(handler)


def answers(model):
    pipeline = transformers.pipeline("text-generation", model=model, tokenizer=tiny_tokenizer(), device="cpu")
    assert type(model).__name__ in repr(pipeline) or "object at" in repr(pipeline)
    torch.manual_seed(0)
    return [pipeline(prompt, max_new_tokens=6, **{"do_sample": False} | options) for prompt, options in CALLS]


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {}),
        pytest.param("llama", {"logits": "last"}, marks=pytest.mark.slow),
        pytest.param("mistral", {"format": "pt2"}, marks=pytest.mark.slow),
        pytest.param("qwen3_next", {}, marks=pytest.mark.slow),
    ],
)
def test_a_pipeline_answers_as_with_eager_and_has_no_complaint(model_type, options, exported, logged):
    model, folder = exported(model_type, **options)
    logged.clear()
    with warnings.catch_warnings(action="error", category=UserWarning):
        ours = answers(exportkit.load(folder))
    assert logged == []
    assert ours == answers(model)
