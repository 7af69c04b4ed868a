"""The lean loop of `generate` gives what transformers' own loop gives, for the same seed."""

import copy
import math

import numpy as np
import pytest
import torch
import transformers
from helpers import needs_v5, rope_model, slow_if, tiny_tokenizer, tokens
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import exportkit
from exportkit.runtime.choosing import Chooser
from exportkit.runtime.lean import LeanLoop
from exportkit.runtime.sampling import Filters

pytestmark = needs_v5

FILTERS = {
    "none": [],
    "top-k": [TopKLogitsWarper(50)],
    "top-1": [TopKLogitsWarper(1)],
    "wide-top-k": [TopKLogitsWarper(2000)],
    "top-p": [TemperatureLogitsWarper(0.7), TopPLogitsWarper(0.9)],
    "top-p-0": [TopPLogitsWarper(0.0)],
    "top-p-near-1": [TopPLogitsWarper(0.999999)],
    "min-p": [MinPLogitsWarper(0.05)],
    "min-p-1": [MinPLogitsWarper(1.0)],
    "all": [TemperatureLogitsWarper(1.3), TopKLogitsWarper(20), TopPLogitsWarper(0.6), MinPLogitsWarper(0.2)],
}
SCORES = {
    "flat": lambda noise: noise * 0.3,
    "peaked": lambda noise: noise * 4 + 20,
    "tied": lambda noise: (noise * 2).round(),
    "banned": lambda noise: noise.masked_fill(noise < 2.8, -math.inf).index_fill(1, torch.tensor(7), 3),
}


@pytest.mark.parametrize("kind", SCORES)
@pytest.mark.parametrize("filters", FILTERS)
@pytest.mark.parametrize(("size", "seeds"), [(3001, 12), pytest.param(49152, 60, marks=pytest.mark.slow)])
def test_a_draw_is_torchs_own(filters, kind, size, seeds):
    processors, ids = transformers.LogitsProcessorList(FILTERS[filters]), tokens(2, 3)
    choose = Chooser.of(processors, samples=True)
    for seed in range(seeds):
        scores = SCORES[kind](torch.randn(2, size, generator=torch.Generator().manual_seed(~seed)))
        torch.manual_seed(seed)
        expected, state = torch.multinomial(processors(ids, scores).softmax(-1), 1)[:, 0], torch.get_rng_state()
        torch.manual_seed(seed)
        assert choose(ids.numpy(), scores.numpy()) == expected.tolist()
        assert torch.get_rng_state().equal(state)


def test_only_a_close_draw_is_left_to_torch():
    random, filters = np.random.default_rng(0), Filters(top_p=0.9)
    rows = random.normal(0, 3, (200, 3001)).astype(np.float32)
    drawn = [filters.draw(row, lambda tokens: random.random(len(tokens)), as_torch=True) for row in rows]
    assert drawn.count(None) <= 2
    scores = np.log(np.array([0.5, 0.4, 0.1], np.float32))
    for uniform, expected in (([0.9, 0.01, 0.9], 1), ([0.9, 0.9, 0.001], None), (-np.expm1([-0.5, -0.4, -9]), None)):
        assert filters.draw(scores, np.array(uniform).take, as_torch=True) == expected


def test_the_edits_give_the_same_bits():
    ids, scores = tokens(2, 9), torch.randn(2, 90, generator=torch.Generator().manual_seed(0))
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(1.3, prompt_ignore_length=torch.tensor([0, 4])),
            transformers.MinLengthLogitsProcessor(10, [5, 500]),
            transformers.MinLengthLogitsProcessor(9, 6),
            transformers.SuppressTokensLogitsProcessor([8, -1]),
            TemperatureLogitsWarper(0.7),
        ]
    )
    expected = processors(ids, scores.clone())
    assert Chooser.of(processors, samples=False)(ids.numpy(), scores.numpy()) == expected.argmax(1).tolist()
    assert scores.equal(expected)


def test_scores_without_a_distribution_raise_as_in_torch():
    with pytest.raises(RuntimeError, match="probability tensor"):
        Chooser.of([], samples=True)(np.zeros((1, 1), np.int64), np.array([[0, math.nan]], np.float32))


class Heard(list):
    def put(self, value):
        self.append((value.dtype, value.tolist()))

    def end(self):
        self.append("end")


class AfterAnOddToken(transformers.StoppingCriteria):
    def __call__(self, ids, scores, **_):
        return (ids[:, -1] % 2 == 1) & (ids.shape[1] > 9)


def outcome(lm, **arguments):
    """All that a caller can see of a call."""
    torch.manual_seed(1)
    heard, arguments = Heard(), copy.deepcopy({"max_new_tokens": 12, "return_dict_in_generate": True} | arguments)
    try:
        result = lm.generate(**arguments, streamer=heard)
    except exportkit.InputError as error:
        return heard, str(error)
    state = {key: each.tolist() for key, each in result.cache.state.items()}
    return heard, type(result), list(result), result.sequences.tolist(), state, torch.get_rng_state().tolist()


@pytest.fixture
def compare(monkeypatch):
    """Asserts that both loops agree, and gives the number of lean steps. A hook on the model keeps to transformers'."""
    steps, step = [], LeanLoop._step
    monkeypatch.setattr(LeanLoop, "_step", lambda *given: steps.append(1) or step(*given))

    def run(lm, **arguments):
        steps.clear()
        with lm.register_forward_hook(lambda *_: None):
            general = outcome(lm, **arguments)
        assert not steps
        assert outcome(lm, **arguments) == general
        return len(steps)

    return run


@pytest.fixture(scope="module")
def lm(exported):
    return exportkit.load(exported()[1])


PADDED = {"input_ids": tokens(3, 6), "attention_mask": torch.tensor([[1] * 6, [0, 0, 1, 1, 1, 1], [1] * 5 + [0]])}
SAMPLED = {"do_sample": True, "temperature": 0.8, "top_p": 0.9}
COMMON = [
    {},
    SAMPLED,
    SAMPLED | {"top_k": 0, "min_p": 0.1, "repetition_penalty": 1.2},
    SAMPLED | {"num_return_sequences": 2},
    SAMPLED | {"eos_token_id": list(range(0, 128, 5)), "pad_token_id": 1, "min_new_tokens": 3},
    SAMPLED | {"eos_token_id": list(range(0, 128, 5)), "pad_token_id": 999, "min_new_tokens": 2},
    {"repetition_penalty": 5.0, "eos_token_id": None, "suppress_tokens": [4, 9], "begin_suppress_tokens": [7]},
    {"stopping_criteria": [AfterAnOddToken()]},
    {"position_ids": torch.arange(3, 9)[None]},
]


@pytest.mark.parametrize("settings", COMMON)
@pytest.mark.parametrize("inputs", [{"input_ids": tokens(1, 6)}, PADDED], ids=["one", "padded"])
def test_the_common_settings_are_lean_and_equal(lm, compare, inputs, settings):
    assert compare(lm, **inputs, **settings)


def test_stop_strings_are_lean_and_equal(lm, compare):
    ids, tokenizer = tokens(1, 6), tiny_tokenizer()
    arguments = {"input_ids": ids, "suppress_tokens": [0, 1, 2, *range(103, 128)]}
    stop = tokenizer.decode(lm.generate(**arguments, max_new_tokens=3)[0, -2:])
    assert 0 < compare(lm, **arguments, stop_strings=[stop], tokenizer=tokenizer) <= 2


def test_a_later_turn_is_lean_and_equal(lm, compare):
    ids = tokens(1, 9)
    cache = lm(ids[:, :5]).cache
    assert compare(lm, input_ids=ids, cache=cache, **SAMPLED)
    assert compare(lm, input_ids=ids[:, 5:], attention_mask=torch.ones(1, 9), cache=cache, **SAMPLED)


@pytest.mark.parametrize(
    "settings",
    [
        {"no_repeat_ngram_size": 2},
        {"output_scores": True},
        {"do_sample": True, "typical_p": 0.5},
        {"do_sample": True, "logits_processor": [TopPLogitsWarper(0.5)]},  # before top-k
        {"do_sample": True, "top_k": 0, "logits_processor": [TopPLogitsWarper(0.1, min_tokens_to_keep=9)]},
        {"logits_processor": [type("Own", (TemperatureLogitsWarper,), {})(2.0)]},
        {"generation_config": transformers.GenerationConfig(of_a_later_version=3)},
    ],
)
def test_anything_else_is_left_to_transformers(lm, compare, settings):
    assert not compare(lm, input_ids=tokens(1, 6), **settings)


GRAPHS = {
    "static": ("llama", {"cache": "static", "max_length": 12}),
    "positions": ("gpt2", {}),
    "window": ("mistral", {"cache": "window"}),
    "hybrid": ("lfm2", {}),
    "cuda": ("llama", {"target": "cuda", "dtype": "fp32"}),
    "portable": ("llama", {"target": "portable"}),
    "pt2": ("llama", {"format": "pt2"}),
    "embeddings": ("llama", {"inputs_embeds": True, "logits": "last"}),
}


@pytest.mark.parametrize("graph", slow_if(GRAPHS, lambda name: name != "positions"))
def test_other_graphs_and_their_limits(exported, compare, graph):
    model_type, options = GRAPHS[graph]
    loaded = exportkit.load(exported(model_type, **options)[1])
    assert compare(loaded, **PADDED, **SAMPLED, eos_token_id=None, max_new_tokens=20)
    if graph == "positions":
        near_the_end = {"input_ids": tokens(1, loaded.config.n_positions - 3), "eos_token_id": None}
        assert compare(loaded, **near_the_end) == 4
        assert "can represent" in outcome(loaded, **near_the_end)[1]


@pytest.mark.slow
def test_a_cache_that_is_computed_again_is_left_to_transformers(compare, out):
    loaded = exportkit.load(exportkit.export(rope_model("longrope"), out, check=False).path)
    assert not compare(loaded, input_ids=tokens(1, 4), eos_token_id=None)
    assert compare(loaded, input_ids=tokens(1, 4), eos_token_id=None, max_new_tokens=4)
