"""`exportkit.load` gives eager's tokens."""

import copy
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from helpers import (
    assert_all_passed,
    assert_close,
    needs_v5,
    rope_model,
    save_checkpoint,
    slow_if,
    tiny_tokenizer,
    tokens,
)

import exportkit
from exportkit import InputError
from exportkit.compat.transformers import CACHE_NAME, returned_cache
from models.tiny import tiny_model

GREEDY = {"max_new_tokens": 10, "min_new_tokens": 10, "do_sample": False}
PADDED = {"input_ids": tokens(2, 6), "attention_mask": torch.tensor([[0, 0, 0, 1, 1, 1], [1] * 6])}
REPEATING = {"input_ids": tokens(1, 4).repeat(1, 4)}
WAYS = {
    "greedy": {"input_ids": tokens(1, 5)},
    "padded": PADDED,
    "sampling": {**PADDED, "do_sample": True, "top_k": 20, "temperature": 2.0, "num_return_sequences": 2},
    "beams": {**PADDED, "num_beams": 3},
    "lookup": {**REPEATING, "prompt_lookup_num_tokens": 3},
}
KINDS = {"ort": {}, "last": {"logits": "last"}, "portable": {"target": "portable"}, "pt2": {"format": "pt2"}}


def assert_same_tokens(lm, model, **arguments):
    answers = []
    for each in (lm, model):
        torch.manual_seed(0)
        answers.append(each.generate(**GREEDY | arguments).tolist())
    assert answers[0] == answers[1]


@pytest.fixture(scope="module")
def pair(exported):
    model, folder = exported("llama")
    return exportkit.load(folder), model


@pytest.mark.parametrize("kind", slow_if(KINDS, lambda kind: kind in ("pt2", "portable")))
def test_each_way_of_decoding(kind, exported):
    model, folder = exported("llama", **KINDS[kind])
    lm = exportkit.load(folder, threads=1, providers=["CPUExecutionProvider"])
    for arguments in WAYS.values():
        assert_same_tokens(lm, model, **arguments)


@needs_v5
@pytest.mark.parametrize("model_type", ["qwen3_next", "mamba2", "lfm2"])
def test_recurrent_models(model_type, exported):
    model, folder = exported(model_type)
    lm, ids = exportkit.load(folder), tokens(1, 9)
    for way in ("greedy", "padded", "beams"):
        assert_same_tokens(lm, model, **WAYS[way])
    expected = model(ids).logits[:, 5:]
    assert_close(model(ids[:, 5:], cache=lm(ids[:, :5]).cache.to_eager()).logits.detach(), expected)
    assert_close(lm(ids[:, 5:], cache=model(ids[:, :5]).cache).logits, expected)
    with pytest.raises(InputError, match="can't be rewound"):
        lm(ids).cache.crop(-1)


@pytest.mark.parametrize("name", ["past_key_values", "cache"])
def test_one_prefix_serves_many_questions(name, pair):
    lm, model = pair
    prefix = tokens(1, 7)
    cache = getattr(lm(input_ids=prefix), name)
    before = cache.to_legacy_cache()
    for seed in (1, 2, 3):
        whole = torch.cat([prefix, tokens(1, seed, seed)], dim=1)
        assert (
            lm.generate(whole, **GREEDY, **{name: copy.deepcopy(cache)}).tolist()
            == model.generate(whole, **GREEDY).tolist()
        )
    assert (
        lm.generate(prefix, **GREEDY, **{name: copy.deepcopy(cache)}).tolist()
        == model.generate(prefix, **GREEDY).tolist()
    )
    torch.testing.assert_close(cache.to_legacy_cache(), before, rtol=0, atol=0)


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_caches_convert_both_ways(model_type, exported):
    model, folder = exported(model_type)
    lm, ids = exportkit.load(folder), tokens(2, 12)
    expected, ours = model(ids).logits[:, 9:], lm(ids[:, :9]).cache
    assert_close(model(ids[:, 9:], **{CACHE_NAME: ours.to_eager()}).logits.detach(), expected)
    assert_close(lm(ids[:, 9:], past_key_values=ours.to_legacy_cache()).logits, expected)
    assert_close(lm(ids[:, 9:], past_key_values=returned_cache(model(ids[:, :9]))).logits, expected)


@pytest.mark.parametrize("more", [{"num_beams": 3}, {"do_sample": True, "num_return_sequences": 3}])
def test_a_one_row_cache_is_repeated(more, pair):
    lm, model = pair
    ids = tokens(1, 9)
    torch.manual_seed(0)
    answer = lm.generate(ids, past_key_values=lm(ids[:, :5]).cache.to_legacy_cache(), **GREEDY | more)
    torch.manual_seed(0)
    assert answer.tolist() == model.generate(ids, **GREEDY | more).tolist()


def test_only_the_new_tokens_with_a_mask_of_all(pair):
    lm, model = pair
    ids = tokens(1, 9)
    answer = lm.generate(ids[:, 5:], attention_mask=torch.ones(1, 9), cache=lm(ids[:, :5]).cache, **GREEDY)
    assert answer.tolist() == model.generate(ids, **GREEDY)[:, 5:].tolist()


def test_a_mask_that_does_not_fit_is_told_both_lengths(pair):
    lm, ids = pair[0], tokens(1, 9)
    with pytest.raises(InputError, match=r"length 4, and needs 1 of length 9"):
        lm(ids[:, 5:], torch.ones(1, 4), cache=lm(ids[:, :5]).cache)
    with pytest.raises(InputError, match=r"length 7, and the prompt has 9"):
        lm.generate(ids, attention_mask=torch.ones(1, 7), cache=lm(ids[:, :5]).cache)


@pytest.mark.parametrize("options", [{}, {"logits": "last"}, {"target": "web"}], ids=str)
def test_a_long_batch_goes_in_chunks_and_outgrows_its_buffers(options, exported):
    model, folder = exported("llama", **options)
    ids, mask = tokens(2, 1100), torch.ones(2, 1100, dtype=torch.long)
    mask[0, :600] = 0
    assert_same_tokens(exportkit.load(folder), model, input_ids=ids, attention_mask=mask)


def test_decoding_writes_into_the_same_buffers(pair):
    cache = pair[0](tokens(1, 4)).cache
    address = cache.state["0.key"].data_ptr()
    pair[0](tokens(1, 1), cache=cache)
    assert (cache.state["0.key"].data_ptr(), cache.get_seq_length()) == (address, 5)


@pytest.mark.parametrize("options", slow_if([{}, {"format": "pt2"}], bool), ids=str)
def test_embeddings_in_and_hidden_states_out(options, exported, caplog, monkeypatch):
    model, folder = exported("gemma", inputs_embeds=True, hidden_states=True, **options)
    assert_all_passed(report := exportkit.check(folder, model, scenarios=["decode", "left-pad-row0"]))
    assert "last_hidden_state" in report.scenarios[0].steps[0].errors
    lm, ids = exportkit.load(folder), PADDED["input_ids"]
    embeddings = model.get_input_embeddings()(ids).detach()
    assert_close(lm.get_input_embeddings()(ids), embeddings)
    assert_close(lm(inputs_embeds=embeddings.double()).last_hidden_state, model.model(ids).last_hidden_state)
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    assert_same_tokens(lm, model, **PADDED)
    assert_same_tokens(lm, model, inputs_embeds=embeddings[1:])
    assert_same_tokens(lm, model, inputs_embeds=embeddings, attention_mask=PADDED["attention_mask"])
    assert "padding" not in caplog.text


def test_streaming_from_another_thread(pair):
    (lm, model), tokenizer, ids = pair, tiny_tokenizer(), tokens(1, 5)
    streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=60)
    settings = GREEDY | {"suppress_tokens": list(range(100, 128))}
    thread = threading.Thread(target=lm.generate, args=(ids,), kwargs=settings | {"streamer": streamer})
    thread.start()
    assert "".join(streamer) == tokenizer.decode(model.generate(ids, **settings)[0, 5:])
    thread.join()


def test_several_threads_on_one_model(pair):
    lm, model = pair
    prompts = [tokens(1, 3 + seed, seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda ids: lm.generate(ids, **GREEDY).tolist(), prompts))
    assert answers == [model.generate(ids, **GREEDY).tolist() for ids in prompts]


def test_constrained_decoding_on_a_bf16_checkpoint_with_spare_embeddings(tmp_path, out):
    model = tiny_model("qwen2")
    source = save_checkpoint(copy.deepcopy(model).to(torch.bfloat16), tmp_path / "qwen")
    model.load_state_dict({name: each.bfloat16().float() for name, each in model.state_dict().items()})
    lm = exportkit.load(exportkit.export(source, out, check=False).path)

    def odd_only(ids, scores):
        return scores.masked_fill(torch.arange(128) % 2 == 0, -torch.inf)

    def stop(ids, scores, **_):
        return torch.full((len(ids),), ids.shape[1] >= 11)

    constraints = {
        "logits_processor": transformers.LogitsProcessorList([odd_only]),
        "prefix_allowed_tokens_fn": lambda row, ids: list(range(10 + row, 40)),
        "stopping_criteria": transformers.StoppingCriteriaList([stop]),
    }
    expected = model.generate(**PADDED, **GREEDY, **constraints)
    assert expected.shape == (2, 11)
    for dtype in (torch.float64, torch.float32, torch.bool):
        answer = lm.generate(
            PADDED["input_ids"], attention_mask=PADDED["attention_mask"].to(dtype), **GREEDY, **constraints
        )
        assert answer.tolist() == expected.tolist()


@needs_v5
def test_longrope_switches_in_mid_generation(out):
    model = rope_model("longrope")
    lm = exportkit.load(exportkit.export(model, out, check=False).path)
    settings = GREEDY | {"return_dict_in_generate": True, "output_logits": True}
    for length in (6, 10):
        ours, eager = (each.generate(tokens(1, length), **settings) for each in (lm, model))
        assert_close(torch.stack(ours.logits), torch.stack(eager.logits))


def test_the_end_of_a_position_table_is_an_error(exported):
    lm = exportkit.load(exported("gpt2")[1])
    assert lm.generate(tokens(1, 510), max_new_tokens=3, min_new_tokens=3).shape == (1, 513)
    with pytest.raises(InputError, match="can represent 512 tokens, and the sequence has reached 513"):
        lm.generate(tokens(1, 510), **GREEDY)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_ids": torch.tensor([[5, 128]])}, "128 is outside the vocabulary"),
        ({"input_ids": torch.tensor([[-1]])}, "-1 is outside the vocabulary"),
        ({"input_ids": torch.zeros(1, 0, dtype=torch.long)}, "at least one token"),
        ({"input_ids": torch.tensor([5, 6])}, "must have shape"),
        ({"input_ids": tokens(1, 2), "attention_mask": torch.tensor([[-1e9, 0]])}, "other values than 0 and 1"),
        ({"input_ids": tokens(1, 2), "token_type_ids": tokens(1, 2)}, "token_type_ids"),
        ({"input_ids": tokens(1, 2), "output_hidden_states": True}, "last_hidden_state"),
        ({"input_ids": "text"}, "must be a tensor"),
        ({"inputs_embeds": torch.zeros(1, 2, 64)}, "--inputs-embeds"),
        ({"input_ids": tokens(1, 9), "cache": [torch.zeros(2, 1, 2, 4, 16).unbind()] * 2}, "layer 2 is missing"),
        ({"input_ids": tokens(1, 9), "cache": [torch.zeros(2, 1, 2, 4, 8).unbind()] * 3}, r"needs \[1, 2, 4, 16\]"),
        ({"input_ids": tokens(1, 9), "cache": [torch.zeros(2, 4).unbind()] * 3}, "cache"),
        ({"input_ids": tokens(3, 9), "cache": [torch.zeros(2, 2, 2, 4, 16).unbind()] * 3}, "has 2 rows"),
        ({"input_ids": tokens(1, 9), "cache": "text"}, "must be a transformers Cache"),
    ],
)
def test_bad_arguments_raise_our_own_errors(arguments, message, pair):
    for function in (pair[0], pair[0].generate):
        with pytest.raises(InputError, match=message):
            function(**arguments)


@pytest.mark.parametrize("kind", [transformers.DynamicCache, exportkit.TraceableCache])
def test_the_callers_own_cache_grows_as_with_eager(kind, exported):
    model, folder = exported("mistral")
    lm, ids, cache = exportkit.load(folder), tokens(1, 12), kind()
    logits = [lm(part, past_key_values=cache).logits for part in ids[:, :10].split(2, dim=1)]
    assert_close(torch.cat(logits, dim=1), model(ids[:, :10]).logits)
    assert lm.generate(ids, past_key_values=cache, **GREEDY).tolist() == model.generate(ids, **GREEDY).tolist()
    assert cache.get_seq_length() == 21


def test_what_an_export_cannot_do_is_refused_not_ignored(exported):
    lm = exportkit.load(exported("llama")[1])
    with pytest.raises(InputError, match="pack several sequences"):
        lm(tokens(1, 4), position_ids=torch.tensor([[0, 1, 0, 1]]), use_cache=False)
    with pytest.raises(InputError, match="pack several sequences"):
        lm.generate(tokens(1, 4), position_ids=torch.tensor([[0, 1, 5, 6]]), use_cache=False, **GREEDY)
    with pytest.raises(InputError, match="can't be moved or cast"):
        lm.half()
    assert lm.to("cpu").float().generate(tokens(1, 2), cache_implementation="static", **GREEDY).shape == (1, 12)
