"""Without torch, one prompt is continued as the loaded model continues it."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from helpers import slow_if, tokens

import exportkit
from exportkit.contract.guards import Guard
from exportkit.contract.manifest import Manifest
from exportkit.runtime import single
from exportkit.runtime.session import SessionSettings, open_sessions
from exportkit.runtime.single import Row, Search, is_clear, is_ordinary

GRAPHS = {
    "plain": ("llama", {}),
    "hybrid": ("lfm2", {}),
    "recurrent": ("mamba", {}),
    "cuda": ("llama", {"target": "cuda", "dtype": "fp32"}),
    "fp16": ("llama", {"dtype": "fp16"}),
    "portable": ("llama", {"target": "portable"}),
    "embeddings": ("llama", {"inputs_embeds": True, "logits": "last"}),
}


@pytest.mark.parametrize("graph", slow_if(GRAPHS, lambda name: name != "plain"))
@pytest.mark.parametrize(("length", "count"), [(1, 270), (515, 5)], ids=["outgrows-its-buffers", "in-chunks"])
def test_each_step_has_the_loaded_models_scores(exported, monkeypatch, graph, length, count):
    model_type, options = GRAPHS[graph]
    folder, ids, settings = exported(model_type, **options)[1], tokens(1, length), {"repetition_penalty": 1.5}
    expected = exportkit.load(folder, threads=1).generate(
        ids, max_new_tokens=count, eos_token_id=None, output_scores=True, return_dict_in_generate=True, **settings
    )
    manifest, seen, penalize = Manifest.read(folder), [], single.penalize
    monkeypatch.setattr(single, "penalize", lambda scores, *others: penalize(scores, *others) or seen.append(scores))
    assert is_ordinary(manifest)
    row = Row(manifest, *open_sessions(folder, manifest, SessionSettings(threads=1)))
    assert [*row.continuing(ids[0].tolist(), count, Search.of(settings))] == expected.sequences[0, length:].tolist()
    assert np.array_equal(seen, torch.cat(expected.scores))


def test_it_samples_from_transformers_distribution():
    scores = torch.randn(1, 60, generator=torch.Generator().manual_seed(0))
    warpers = [
        transformers.TemperatureLogitsWarper(0.7),
        transformers.TopKLogitsWarper(50),
        transformers.TopPLogitsWarper(0.6),
    ]
    expected = transformers.LogitsProcessorList(warpers)(None, scores).softmax(-1)[0]
    search, random = Search.of({"do_sample": True, "temperature": 0.7, "top_p": 0.6}), np.random.default_rng(0)
    counts = Counter(search.choose(scores[0].numpy().copy(), [], random) for _ in range(4000))
    assert sorted(counts) == expected.nonzero()[:, 0].tolist()
    assert max(abs(count / 4000 - expected[token]) for token, count in counts.items()) < 0.025


@pytest.mark.parametrize(
    "stated",
    [{"num_beams": 2}, {"min_length": 5}, {"unheard_of": 1}, {"do_sample": "no"}, {"temperature": 2}, {"top_k": None}],
)
def test_other_settings_are_left_to_transformers(stated):
    assert Search.of(stated) is None


@pytest.mark.parametrize(
    "facts",
    [
        {"max_positions": 9},
        {"max_length": 9},
        {"refill_at": 9},
        {"thresholds": {"rope-switch": 9}},
        {"guards": (Guard(["!=", "total_sequence_length", 9], "", ""),)},
    ],
)
def test_limits_are_left_to_the_loaded_model(exported, facts):
    manifest = Manifest.read(exported()[1])
    manifest = replace(manifest, spec=replace(manifest.spec, **facts))
    assert [is_clear(manifest, [5] * 4, count) for count in (5, 6)] == [True, False]
    assert not is_clear(manifest, [], 1)
    assert not is_clear(manifest, [manifest.spec.token_count], 1)
