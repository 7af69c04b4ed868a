"""What a loaded export does with unusual caches, arguments and settings: eager's result, or a refusal by name."""

import copy
import io
import json
import pickle
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from helpers import assert_close, copy_of, edit_json, needs_v5, rope_model, run_python, tokens

import exportkit
from exportkit import InputError
from exportkit.compat.transformers import CACHE_NAME, IS_V5, new_cache, returned_cache
from exportkit.runtime.cache import ExportedCache
from models.tiny import tiny_model

GREEDY = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
WITH_LOGITS = GREEDY | {"return_dict_in_generate": True, "output_logits": True}
RUNTIME = str(Path(exportkit.__file__).parent / "runtime")


@pytest.fixture
def loaded(exported):
    def load(model_type="llama", **options):
        model, folder = exported(model_type, **options)
        return exportkit.load(folder), model

    with torch.no_grad():
        yield load


def filled(model, ids):
    return returned_cache(model(ids, **{CACHE_NAME: new_cache(model.config)}))


def with_spec(lm, **changes):
    lm._manifest = replace(lm._manifest, spec=replace(lm._manifest.spec, **changes))
    return lm


def steps_of(monkeypatch):
    """Fills with the (rows, new tokens) of each step of a graph."""
    steps, advance = [], ExportedCache.advance

    def noting(self, runner, feed, *rest):
        steps.append(tuple(feed.positions.shape))
        return advance(self, runner, feed, *rest)

    monkeypatch.setattr(ExportedCache, "advance", noting)
    return steps


@needs_v5
@pytest.mark.parametrize("held", [0, 5, 9])
@pytest.mark.parametrize("model_type", ["llama", "mistral", "lfm2"])
def test_a_static_cache_is_read_up_to_its_length_and_grows(model_type, held, loaded):
    (lm, model), ids = loaded(model_type), tokens(2, 14)
    cache, expected = transformers.StaticCache(config=model.config, max_cache_len=16), model(ids).logits
    if held:
        model(ids[:, :held], cache=cache)
    assert_close(lm(ids[:, held:11], cache=cache).logits, expected[:, held:11])
    assert_close(lm(ids[:, 11:13], cache=cache).logits, expected[:, 11:13])
    assert_close(model(ids[:, 13:], cache=cache).logits, expected[:, 13:])


@needs_v5
def test_a_static_cache_that_is_outgrown_says_so(loaded):
    (lm, model), ids = loaded(), tokens(1, 9)
    cache = transformers.StaticCache(config=model.config, max_cache_len=8)
    with pytest.warns(UserWarning, match="StaticCache was not extended"):
        assert_close(lm(ids, cache=cache).logits, model(ids).logits)


@pytest.mark.skipif(IS_V5, reason="needs transformers 4")
def test_a_static_cache_that_does_not_count_is_refused(loaded):
    (lm, model), ids = loaded(), tokens(1, 9)
    cache = transformers.StaticCache(config=model.config, max_cache_len=16, max_batch_size=1)
    model(ids[:, :5], past_key_values=cache, cache_position=torch.arange(5))
    with pytest.raises(InputError, match="does not record how many tokens"):
        lm(ids[:, 5:], past_key_values=cache)


def test_an_eager_cache_with_uneven_layers_is_refused(loaded):
    (lm, model), ids = loaded("mistral"), tokens(1, 9)
    cache = filled(model, ids)
    cache.update(*torch.zeros(2, 1, 2, 1, 16), 0)
    with pytest.raises(InputError, match=r"from 9 to 10 tokens|layer 1 has shape"):
        lm(ids, past_key_values=cache)


@needs_v5
@pytest.mark.parametrize("model_type", ["mistral", "lfm2"])
def test_a_cache_of_the_whole_prompt_that_cannot_step_back_is_computed_again(model_type, loaded):
    (lm, model), ids = loaded(model_type), tokens(1, 9)
    ours, eager = lm.generate(ids, cache=filled(model, ids), **WITH_LOGITS), model.generate(ids, **WITH_LOGITS)
    assert_close(torch.stack(ours.logits), torch.stack(eager.logits))


@needs_v5
def test_a_crop_into_a_forgotten_window_is_refused(loaded):
    (lm, model), ids = loaded("mistral"), tokens(1, 12)
    cache = lm(ids[:, 9:], cache=filled(model, ids[:, :9])).cache
    cache.crop(9)
    assert_close(lm(ids[:, 9:], cache=cache).logits, model(ids).logits[:, 9:])
    with pytest.raises(InputError, match="only a window"):
        cache.crop(8)


def interrupted(function, line):
    """Press Ctrl-C at the given one of the lines that `function` runs in the runtime. False if it ran fewer."""
    left = line

    def trace(frame, event, _):
        nonlocal left
        if not frame.f_code.co_filename.startswith(RUNTIME) or frame.f_code.co_filename.endswith("threads.py"):
            return None
        left -= event == "line"
        if left < 0:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


@needs_v5
@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.slow)])
def test_ctrl_c_at_any_line_of_generate_leaves_the_cache_right(stride, loaded):
    (lm, model), settings = loaded("lfm2"), {"max_new_tokens": 2, "do_sample": False}
    ids = model.generate(tokens(1, 6), **settings)
    expected, line = model(ids).logits, 0
    while True:
        cache = lm(ids[:, :4]).cache
        if not interrupted(lambda cache=cache: lm.generate(ids[:, :6], cache=cache, **settings), line):
            break
        held = cache.get_seq_length()
        assert held in (4, 7)  # as before the call, or as after it
        assert_close(lm(ids[:, held:], cache=cache).logits, expected[:, held:])
        line += stride
    assert line > 100


def test_an_interrupted_reorder_is_right_or_refuses_reuse(loaded):
    (lm, model), ids, outcomes = loaded(), tokens(2, 5), set()
    expected = model(ids).logits[:, 4:]
    for line in range(1000):
        cache = lm(ids[:, :4]).cache
        first = cache.state["0.key"].clone()
        if not interrupted(lambda cache=cache: cache.reorder_cache(torch.tensor([1, 0])), line):
            break
        try:
            assert cache.state["0.key"].equal(first)
            assert_close(lm(ids[:, 4:], cache=cache).logits, expected)
            outcomes.add("right")
        except InputError as error:
            assert "interrupted" in str(error)
            outcomes.add("refused")
    assert outcomes == {"right", "refused"}


@pytest.mark.parametrize(("rows", "held"), [(1, 5), (3, 5), (3, 9)])
def test_a_failed_beam_search_leaves_the_cache_as_it_was(rows, held, loaded):
    def fail(ids, scores, **_):
        if ids.shape[1] > 12:
            raise KeyboardInterrupt
        return torch.zeros(len(ids), dtype=torch.bool)

    lm, prefix = loaded()[0], tokens(rows, held)
    cache = lm(prefix).cache
    before, stop = cache.to_legacy_cache(), transformers.StoppingCriteriaList([fail])
    with pytest.raises(KeyboardInterrupt):
        lm.generate(tokens(1, 9, seed=1), past_key_values=cache, num_beams=3, stopping_criteria=stop, **GREEDY)
    torch.testing.assert_close(cache.to_legacy_cache(), before, rtol=0, atol=0)


@needs_v5
@pytest.mark.parametrize("padding", [0, 2])
@pytest.mark.parametrize("way", [{"prompt_lookup_num_tokens": 3}, {"prefill_chunk_size": 4}, "assistant"], ids=str)
def test_a_cached_prefix_is_fed_once_in_each_way_of_decoding(way, padding, loaded):
    (lm, model), ids, mask = loaded(), tokens(1, 4).repeat(1, 4), (torch.arange(16) >= padding).long()[None]
    way = {"assistant_model": tiny_model("llama", seed=1)} if way == "assistant" else way
    expected = model.generate(ids, attention_mask=mask, **WITH_LOGITS)
    for start in (0, 5):
        cache = lm(ids[:, :5], mask[:, :5]).cache
        if start and padding and "prefill_chunk_size" not in way:
            with pytest.raises(InputError, match="Pass the whole prompt"):
                lm.generate(ids[:, start:], attention_mask=mask, cache=cache, **WITH_LOGITS | way)
            continue
        answer = lm.generate(ids[:, start:], attention_mask=mask, cache=cache, **WITH_LOGITS | way)
        assert_close(torch.stack(answer.logits), torch.stack(expected.logits))
        assert cache.get_seq_length() == 21


@pytest.fixture(scope="module")
def longrope(tmp_path_factory):
    """It switches after 8 tokens, and its graph has every limit that makes `load` split a call."""
    model, options = rope_model("longrope"), {"target": "web", "logits": "last", "inputs_embeds": True}
    folder = exportkit.export(model, tmp_path_factory.mktemp("longrope") / "out", check=False, **options).path
    return exportkit.load(folder), model


@needs_v5
@pytest.mark.parametrize("length", [6, 10])
def test_crossing_longropes_switch_needs_the_whole_prompt(length, longrope):
    (lm, model), ids, mask = longrope, tokens(1, length), torch.ones(1, length)
    expected, cache = torch.stack(model.generate(ids, **WITH_LOGITS).logits), lm(ids[:, :4]).cache
    with pytest.raises(InputError, match=r"Past 8 tokens .* Pass the whole prompt"):
        lm.generate(ids[:, 4:], attention_mask=mask, cache=cache, **GREEDY)
    for prompt in ({"input_ids": ids}, {"inputs_embeds": lm.get_input_embeddings()(ids)}):
        answer = lm.generate(**prompt, cache=copy.deepcopy(cache), **WITH_LOGITS)
        assert_close(torch.stack(answer.logits), expected)


@needs_v5
def test_a_call_is_split_only_where_its_pieces_keep_its_frequencies(longrope):
    (lm, model), ids = longrope, tokens(2, 11)
    assert_close(lm(ids, logits_to_keep=3).logits, model(ids).logits[:, -3:])
    with pytest.raises(InputError, match="RoPE frequencies follow the last position"):
        lm(ids, logits_to_keep=4)
    mask = (torch.arange(11) >= torch.tensor([[3], [0]])).long()
    with pytest.raises(InputError, match="one row at a time"):
        lm(ids[:, 9:], mask, cache=lm(ids[:, :9], mask[:, :9]).cache)


def test_only_the_new_embeddings_follow_a_cache(loaded):
    (lm, model), ids = loaded("gemma", inputs_embeds=True, hidden_states=True), tokens(1, 9)
    prompt = {"inputs_embeds": lm.get_input_embeddings()(ids[:, 3:]), "attention_mask": torch.ones(1, 9)}
    answer = lm.generate(**prompt, past_key_values=lm(ids[:, :3]).cache, **WITH_LOGITS)
    assert_close(torch.stack(answer.logits), torch.stack(model.generate(ids, **WITH_LOGITS).logits))


def through_a_file(cache):
    torch.save(cache, file := io.BytesIO())
    assert file.tell() < 40_000  # not the spare part of its buffers
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [through_a_file, copy.copy, copy.deepcopy])
def test_a_saved_or_copied_cache_is_one_of_its_own(duplicate, loaded):
    (lm, model), ids = loaded(), tokens(1, 9)
    cache = lm(ids[:, :5]).cache
    twin = lm(ids[:, 5:7], cache=duplicate(cache)).cache
    lm(tokens(1, 2, seed=1), cache=cache)
    assert_close(lm(ids[:, 7:], cache=twin).logits, model(ids).logits[:, 7:])


@pytest.mark.parametrize("rows", [1, 3])
def test_beams_on_a_cache_made_in_inference_mode(rows, loaded):
    (lm, model), ids = loaded(), tokens(1, 9)
    with torch.inference_mode():
        cache = lm(ids[:, :5].expand(rows, -1)).cache
    cache.reorder_cache(torch.arange(rows))
    answer = lm.generate(ids, past_key_values=cache, num_beams=3, **GREEDY)
    assert answer.tolist() == model.generate(ids, num_beams=3, **GREEDY).tolist()


@pytest.mark.parametrize("options", [{}, {"logits": "last"}], ids=str)
def test_logits_to_keep_counts_or_indexes_as_in_eager(options, loaded):
    (lm, model), ids = loaded(**options), tokens(2, 7)
    every = model(ids).logits
    for keep in (1, 3, 9, -2, torch.tensor([3]), torch.tensor([5, 0, -1, 5]), torch.tensor(2), ids[0] > 50, [1, 2]):
        index = slice(-keep, None) if isinstance(keep, int) else keep
        output = lm(ids, logits_to_keep=keep)
        assert_close(output.logits, every[:, index])
        assert output.cache.get_seq_length() == 7
    for keep in (torch.tensor([7]), 1.5, "all"):
        with pytest.raises(InputError, match="logits_to_keep must be"):
            lm(ids, logits_to_keep=keep)


def test_return_dict_use_cache_and_cache_position(loaded):
    (lm, model), ids = loaded(), tokens(1, 7)
    output = lm(ids[:, :4], return_dict=False)
    assert type(output) is tuple
    logits, cache = output
    assert_close(logits, model(ids[:, :4]).logits)
    assert len(lm(ids, return_dict=False, use_cache=False)) == len(model(ids, return_dict=False, use_cache=False)) == 1
    with pytest.raises(InputError, match="cache_position must run from 4 to 6"):
        lm(ids[:, 4:], cache=cache, cache_position=torch.arange(3))
    assert_close(lm(ids[:, 4:], cache=cache, cache_position=torch.arange(4, 7)).logits, model(ids).logits[:, 4:])


def test_narrow_ids_are_read_and_what_no_graph_has_is_refused(loaded):
    (lm, model), ids = loaded(), tokens(1, 5)
    assert_close(lm(ids.numpy().astype("uint16"), position_ids=torch.arange(5.0)[None]).logits, model(ids).logits)
    with pytest.raises(InputError, match="position_ids holds fractions"):
        lm(ids, position_ids=torch.arange(5)[None] / 4)
    with pytest.raises(InputError, match="takes no `is_causal`"):
        lm(ids, is_causal=False)


def test_a_wide_vocabulary_makes_generate_take_shorter_steps(out, monkeypatch):
    model, ids = tiny_model("llama", vocab_size=50_000, hidden_size=16, num_hidden_layers=1), tokens(4, 70)
    lm, steps = exportkit.load(exportkit.export(model, out, check=False).path), steps_of(monkeypatch)
    ours, eager = (torch.stack(each.generate(ids, **WITH_LOGITS).logits) for each in (lm, model))
    assert_close(ours, eager)
    assert 8 * 2**20 < max(rows * new for rows, new in steps) * 50_000 * 4 <= 16 * 2**20


PEAK = """
import re, sys, torch, exportkit
def peak():
    return int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) // 1024
lm, ids = exportkit.load(sys.argv[1]), torch.randint(3, 100, (8, 512))
lm.generate(ids[:, :2], max_new_tokens=2)
before = peak()
lm.generate(ids, max_new_tokens=2)
print(peak() - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_generate_needs_far_less_memory_than_a_prompts_logits(out):
    exportkit.export(tiny_model("llama", vocab_size=50_000, num_hidden_layers=1), out, check=False)
    done = run_python("-c", PEAK, out)
    assert int(done.stdout) < 80, done.stderr  # MB; the logits are 780


def test_a_call_that_the_graph_would_refuse_is_refused_whole(loaded, monkeypatch):
    lm = with_spec(loaded()[0], max_length=600)
    cache, steps = lm(tokens(1, 4)).cache, steps_of(monkeypatch)
    with pytest.raises(InputError, match="can represent 600 tokens, and the sequence has reached 604"):
        lm(tokens(1, 600), cache=cache)
    assert (steps, cache.get_seq_length()) == ([], 4)


def test_a_model_that_depends_on_a_calls_size_gets_each_call_whole(loaded, monkeypatch):
    kinds = ({}, {"logits": "last"}, {"target": "web"})
    plain, last, web = (with_spec(loaded(**options)[0], splits_calls=False) for options in kinds)
    cache, steps = web(tokens(2, 4)).cache, steps_of(monkeypatch)
    plain(tokens(1, 600), logits_to_keep=1)
    with pytest.raises(InputError, match=r"one step at a time, and .* size of a call"):
        last(tokens(1, 4), logits_to_keep=2)
    with pytest.raises(InputError, match=r"one row at a time, and .* size of a call"):
        web(tokens(2, 3), cache=cache)
    assert steps == [(1, 600)]


def test_a_byte_order_mark_changes_nothing(exported, tmp_path):
    original = exported("mistral")[1]
    folder = copy_of(original, tmp_path)
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(encoding="utf-8"), encoding="utf-8-sig")
    config = exportkit.load(folder).config
    assert (type(config), config.to_dict()) == (transformers.MistralConfig, exportkit.load(original).config.to_dict())


@needs_v5
def test_an_infinity_in_the_config_is_read_as_one(exported):
    model, folder = exported("mamba2")
    assert "__float__" in json.dumps(json.loads((folder / "config.json").read_text())["time_step_limit"])
    assert list(exportkit.load(folder).config.time_step_limit) == list(model.config.time_step_limit)


@needs_v5
def test_a_config_that_transformers_rejects_is_named(exported, tmp_path):
    model, original = exported("llama")
    edit_json((folder := copy_of(original, tmp_path)) / "config.json", rms_norm_eps="small")
    with pytest.warns(UserWarning, match="can't read .* as a llama config .*rms_norm_eps"):
        lm = exportkit.load(folder)
    assert lm.generate(tokens(1, 4), **GREEDY).tolist() == model.generate(tokens(1, 4), **GREEDY).tolist()


@pytest.mark.parametrize(
    "setting",
    [
        {"max_new_tokens": "many"},
        {"do_sample": "false"},
        {"eos_token_id": "</s>"},
        {"num_beams": 0},
        {"temperature": "0.7"},
        {"early_stopping": "often"},
        {"temperature": -1.0, "do_sample": True},
    ],
    ids=str,
)
def test_a_bad_generation_setting_is_named(setting, exported, tmp_path):
    edit_json((folder := copy_of(exported("llama")[1], tmp_path)) / "generation_config.json", **setting)
    with pytest.raises(InputError, match=r"generation_config\.json") as caught:
        exportkit.load(folder).generate(tokens(1, 4), max_new_tokens=2)
    assert next(iter(setting)) in str(caught.value).replace(str(folder), "")


@pytest.mark.parametrize("model_type", ["llama", "lfm2"])
def test_a_pickled_cache_still_converts_to_an_eager_one(model_type, exported):
    model, folder = exported(model_type)
    ids = tokens(1, 6)
    cache = exportkit.load(folder)(ids[:, :5]).cache
    cache.to_eager()
    restored = pickle.loads(pickle.dumps(cache)).to_eager()
    assert_close(model(ids[:, 5:], cache=restored).logits.detach(), model(ids).logits[:, 5:])
