"""A loaded whole model, used as its original is."""

import copy
import json

import numpy as np
import onnx
import pytest
import soundfile
import torch
import transformers
from helpers import assert_all_passed, assert_close, cli

import exportkit
from exportkit.tasks import pictures
from exportkit.tasks.samples import Row, sample
from models.tasks import SEQ2SEQ, SPEECH, VISION, export_tiny
from models.vision import tiny_vision_model

slow = pytest.mark.slow
SCORED = {"max_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}


def assert_generates_alike(exported, model, inputs, **settings):
    ours, theirs = (each.generate(**inputs, **SCORED | settings) for each in (exported, model))
    assert ours.sequences.equal(theirs.sequences)
    assert_close(torch.stack(ours.logits), torch.stack(theirs.logits))


def sound(seconds, seed=0):
    return np.random.default_rng(seed).standard_normal(int(16000 * seconds)).astype(np.float32) / 10


@pytest.fixture
def t5(whole):
    model, tokenizer, folder = whole(SEQ2SEQ, "t5")
    inputs = dict(tokenizer(["a short one", "and a rather longer one beside it"], padding=True, return_tensors="pt"))
    return model, exportkit.load(folder), inputs


@pytest.mark.parametrize("settings", [{}, {"num_beams": 3, "num_return_sequences": 2}, {"use_cache": False}], ids=str)
def test_a_padded_batch_gets_eagers_tokens(settings, t5):
    model, exported, inputs = t5
    assert_generates_alike(exported, model, inputs, **settings)


def test_a_call_with_labels_gives_eagers_loss(t5):
    model, exported, inputs = t5
    labels = torch.tensor([[5, 6, 7, -100], [9, 8, 7, 6]])
    ours, theirs = exported(**inputs, labels=labels), model(**inputs, labels=labels)
    assert_close(ours.logits, theirs.logits)
    assert_close(ours.loss, theirs.loss)


def test_a_cache_goes_to_eager_and_back_with_its_rows_swapped(t5):
    model, exported, inputs = t5
    ids, rows = torch.tensor([[0, 5, 6], [0, 7, 8]]), torch.tensor([1, 0])
    swapped = {name: each[rows] for name, each in inputs.items()}
    expected = model(**swapped, decoder_input_ids=ids[rows]).logits[:, 2:]
    ours, theirs = (each(**inputs, decoder_input_ids=ids[:, :2]).cache for each in (exported, model))
    for cache in (ours, theirs):
        cache.reorder_cache(rows)
    for each, cache in ((model, ours.to_eager()), (exported, copy.deepcopy(ours)), (exported, theirs)):
        assert_close(each(**swapped, decoder_input_ids=ids[rows, 2:], cache=cache).logits, expected)
        assert cache.get_seq_length() == 3


def test_generate_goes_on_from_a_cache_that_holds_all_its_ids(t5):
    model, exported, inputs = t5
    ids = torch.tensor([[0, 5, 6], [0, 7, 8]])
    inputs |= {"decoder_input_ids": ids, "decoder_attention_mask": torch.ones_like(ids)}
    ours = exported.generate(**inputs, cache=exported(**inputs).cache, **SCORED)
    assert_close(torch.stack(ours.logits), torch.stack(model.generate(**inputs, **SCORED).logits))


def test_the_cross_state_is_computed_in_the_first_step_only(t5):
    _, exported, inputs = t5
    encoded, ids = exported.get_encoder()(**inputs), torch.tensor([[0, 5], [0, 7]])
    given = {"attention_mask": inputs["attention_mask"], "encoder_outputs": encoded}
    expected = exported(**given, decoder_input_ids=ids).logits[:, 1:]
    cache = exported(**given, decoder_input_ids=ids[:, :1]).cache
    encoded.last_hidden_state.fill_(torch.nan)
    assert_close(exported(**given, decoder_input_ids=ids[:, 1:], cache=cache).logits, expected)


def test_files_and_states_have_transformers_js_names_and_the_shared_table_is_stored_once(whole):
    model, _, folder = whole(SEQ2SEQ, "t5")
    graphs = {path.stem: onnx.load(path, load_external_data=False).graph for path in folder.glob("onnx/*.onnx")}
    assert set(graphs) == {"encoder_model", "decoder_model_merged"}
    names = {each.name for each in graphs["decoder_model_merged"].input}
    assert {f"past_key_values.2.{side}.{name}" for side in ("encoder", "decoder") for name in ("key", "value")} < names
    places = [
        each.external_data for graph in graphs.values() for each in graph.initializer if each.name == "shared.weight"
    ]
    assert len(places) == 2 and places[0] == places[1]
    (data,) = folder.glob("onnx/*_data")
    assert data.stat().st_size < 4.2 * sum(each.numel() for each in model.parameters())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, inputs: model(**inputs), "Pass decoder_input_ids or labels"),
        (lambda model, inputs: model(**inputs, decoder_input_ids=[[0]]), "as many rows"),
        (lambda model, inputs: model.generate(inputs["input_ids"] + 10**6), "outside the vocabulary"),
        (lambda model, inputs: model.generate(**inputs, output_attentions=True), "takes no `output_attentions`"),
        (lambda model, inputs: model.save_pretrained("nowhere"), "Copy the folder"),
        (lambda model, inputs: model.half(), "can't be moved or cast"),
    ],
)
def test_a_bad_call_names_its_cause(call, message, t5):
    with pytest.raises(exportkit.InputError, match=message):
        call(*t5[1:])


@slow
@pytest.mark.parametrize(
    ("seconds", "settings"),
    [
        ((1.5, 0.7), {}),
        ((1.5, 0.7), {"return_timestamps": True, "num_beams": 2, "language": "en"}),
        ((7.0, 4.5), {"return_timestamps": True, "condition_on_prev_tokens": True}),
    ],
    ids=["language detection", "timestamps with beams", "long audio"],
)
def test_whisper_transcribes_as_eager(seconds, settings, whole):
    model, _, folder = whole(SPEECH, "whisper")
    processor, sounds = transformers.AutoProcessor.from_pretrained(folder), [sound(each) for each in seconds]
    whole_sound = {"truncation": False, "padding": "longest"} if max(seconds) > 2 else {}
    inputs = processor(sounds, sampling_rate=16000, return_tensors="pt", return_attention_mask=True, **whole_sound)
    ours, theirs = (each.generate(**inputs, **settings, max_new_tokens=6) for each in (exportkit.load(folder), model))
    assert ours.equal(theirs) and ours.numel()


@slow
def test_whisper_returns_its_cache_and_refuses_what_needs_attention_weights(whole):
    model, processor, folder = whole(SPEECH, "whisper")
    inputs, exported = processor(sound(1), sampling_rate=16000, return_tensors="pt"), exportkit.load(folder)
    assert_generates_alike(exported, model, inputs)
    assert exported.detect_language(**inputs).equal(model.detect_language(**inputs))
    with pytest.raises(exportkit.InputError, match="output_attentions"):
        exported.generate(**inputs, return_token_timestamps=True, max_new_tokens=2)
    with pytest.raises(exportkit.InputError, match=r"input_features has shape .* own processor"):
        exported.generate(inputs.input_features[:, 1:], max_new_tokens=2)


@pytest.mark.parametrize("model_type", ["llava", *(pytest.param(each, marks=slow) for each in ("smolvlm", "qwen3_vl"))])
def test_rows_with_different_pictures_get_eagers_tokens(model_type, whole):
    model, _, folder = whole(VISION, model_type)
    rows = [Row(4, ((90, 200), (300, 120))), Row(9, ((64, 64),))]
    inputs = sample(transformers.AutoProcessor.from_pretrained(folder), "image", rows, True)
    assert_generates_alike(exportkit.load(folder), model, inputs, num_beams=2)


def test_a_count_of_pictures_that_the_prompt_does_not_have_is_refused(whole):
    _, processor, folder = whole(VISION, "llava")
    inputs, exported = sample(processor, "image", [Row(4, ((90, 200), (300, 120)))], True), exportkit.load(folder)
    pixels = inputs.pop("pixel_values")
    for given in ({"pixel_values": pixels[:1]}, {"pixel_values": pixels.repeat(2, 1, 1, 1)}, {}):
        with pytest.raises(exportkit.InputError, match=r"has \d+ placeholder tokens, and its pictures fill"):
            exported.generate(**inputs, **given, max_new_tokens=1)


@slow
def test_the_command_answers_about_a_picture(whole, tmp_path):
    model, processor, folder = whole(VISION, "llava")
    (picture := pictures.picture(80, 120, np.random.default_rng(0))).save(path := tmp_path / "a picture.png")
    prompt = f"{processor.image_token} what is this"
    inputs = processor(text=[prompt], images=[picture], return_tensors="pt")
    expected = model.generate(**inputs, max_new_tokens=6)[0, inputs.input_ids.shape[1] :]
    done = cli("generate", folder, prompt, "--image", path, "--max-new-tokens", 6)
    assert done.stdout.strip() == processor.decode(expected, skip_special_tokens=True).strip()
    (broken := tmp_path / "broken.png").write_bytes(path.read_bytes()[:200])
    for flags, message in (
        (["--image", path, "--image", path], "The prompt has 1 of <image>, and 2 files"),
        (["--image", broken], "broken.png"),
        (["--audio", path], "takes no --audio"),
    ):
        done = cli("generate", folder, prompt, *flags)
        assert done.returncode == 2 and message in " ".join(done.stderr.split())


@slow
def test_the_command_transcribes_all_of_a_long_sound(whole, tmp_path):
    model, processor, folder = whole(SPEECH, "whisper")
    soundfile.write(path := tmp_path / "long.wav", sound(5), 16000, "FLOAT")
    inputs = processor(sound(5), sampling_rate=16000, return_tensors="pt", truncation=False, padding="longest")
    expected = model.generate(**inputs, return_timestamps=True, max_new_tokens=8)[0]
    done = cli("generate", folder, "--audio", path, "--max-new-tokens", 8)
    assert done.stdout.strip() == processor.decode(expected, skip_special_tokens=True).strip()
    done = cli("generate", folder, "--audio", path, "--max-new-tokens", model.config.max_target_positions)
    assert done.returncode == 2 and "max_target_positions" in done.stderr
    soundfile.write(path, sound(1), 44100)
    done = cli("generate", folder, "--audio", path)
    assert done.returncode == 2 and "44100" in done.stderr.replace(",", "")


@slow
def test_a_multimodal_checkpoint_gives_its_decoder_unless_asked_for_the_whole(tmp_path):
    for each in tiny_vision_model("llava"):
        each.save_pretrained(tmp_path / "llava")
    decoder = exportkit.export(tmp_path / "llava", tmp_path / "decoder", check=False)
    assert "onnx/model.onnx" in decoder.files and f"--task {VISION}" in " ".join(decoder.notes)
    whole = exportkit.export(tmp_path / "llava", tmp_path / "whole", task=VISION, check=False)
    graphs = {f"onnx/{stem}.onnx" for stem in ("embed_tokens", "vision_encoder", "decoder_model_merged")}
    assert graphs < set(whole.files) and "vision_config" in json.loads((whole.path / "config.json").read_text())
    assert_all_passed(exportkit.check(whole.path))


@slow
@pytest.mark.parametrize(
    ("task", "model_type"),
    [(SEQ2SEQ, each) for each in ("bart", "t5gemma", "switch_transformers", "longt5")] + [(SPEECH, "moonshine")],
)
def test_an_encoder_decoder_passes_every_scenario(task, model_type, out):
    assert_all_passed(export_tiny(task, model_type, out)[2].report)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "translation"}, "--task can't be"),
        ({"task": SEQ2SEQ, "format": "pt2"}, "--format pt2 does not apply"),
        ({"task": VISION}, "has no image-text-to-text model .* Drop --task"),
        ({"processor": "anything"}, "--processor does not apply"),
    ],
)
def test_an_option_that_does_not_fit_is_refused(options, message, checkpoint, out):
    with pytest.raises(exportkit.InputError, match=message):
        exportkit.export(checkpoint, out, **options)


@slow
@pytest.mark.parametrize("settings", [{}, {"num_beams": 2}], ids=str)
def test_conversations_take_turns_on_a_model_with_several_position_axes(settings, whole):
    model, processor, folder = whole(VISION, "qwen3_vl")
    exported = exportkit.load(folder)
    rows = ([Row(4, ((300, 400),)), Row(9, ((90, 200),))], [Row(5, ((64, 64),))])
    first, other = (sample(processor, "image", each, True) for each in rows)
    cache = exported(**first).cache
    exported.generate(**other, max_new_tokens=1)
    fills = {"input_ids": 7, "attention_mask": 1, "mm_token_type_ids": 0}
    later = {name: torch.nn.functional.pad(first[name], (0, 3), value=fill) for name, fill in fills.items()}
    ours = exported.generate(**later, cache=copy.deepcopy(cache), **SCORED | settings)
    assert_close(torch.stack(ours.logits), torch.stack(model.generate(**first | later, **SCORED | settings).logits))
    with pytest.raises(exportkit.InputError, match="earlier pictures"):
        exported.generate(**later, cache=cache.to_eager(), max_new_tokens=1)


@pytest.mark.parametrize("model_type", ["llava", *(pytest.param(each, marks=slow) for each in ("gemma3", "qwen3_vl"))])
def test_generate_feeds_no_cached_token_again(model_type, whole):
    model, processor, folder = whole(VISION, model_type)
    exported, inputs = exportkit.load(folder), sample(processor, "image", [Row(5, ((90, 150),))], True)
    ids = inputs["input_ids"]
    picture_end = int((ids[0] == model.config.image_token_id).nonzero()[-1]) + 1
    for length, settings in ((ids.shape[1], {}), (ids.shape[1], {"use_cache": False}), (picture_end, {})):
        prompt = {name: each[:, :length] if each.shape == ids.shape else each for name, each in inputs.items()}
        ours = exported.generate(**prompt, cache=exported(**prompt).cache, **SCORED | settings)
        assert_close(torch.stack(ours.logits), torch.stack(model.generate(**prompt, **SCORED).logits))
    with pytest.raises(exportkit.InputError, match="can't go on from a cache"):
        exported.generate(**inputs, cache=exported(**inputs).cache, prompt_lookup_num_tokens=2, max_new_tokens=3)


@slow
def test_features_that_lack_what_the_layers_add_are_refused(whole):
    model, processor, folder = whole(VISION, "qwen3_vl")
    inputs = sample(processor, "image", [Row(5, ((90, 150),))], True)
    features = model.get_image_features(inputs.pop("pixel_values"), inputs["image_grid_thw"], return_dict=True)
    with pytest.raises(exportkit.InputError, match=r"its own get_image_features\(\)"):
        exportkit.load(folder).generate(**inputs, mm_encoder_outputs={"image": features}, max_new_tokens=1)


def test_a_submodule_has_no_weights_to_answer_with(t5):
    _, exported, inputs = t5
    with pytest.raises(exportkit.InputError, match=r"can't be called alone.* get_encoder\(\)"):
        exported.encoder(**inputs)


@slow
def test_prompt_lookup_runs_on_a_graph_of_last_logits(whole):
    model, tokenizer, folder = whole(SEQ2SEQ, "t5", logits="last")
    inputs = dict(tokenizer("one two one two", return_tensors="pt"), decoder_input_ids=torch.tensor([[0, 5, 6, 5]]))
    settings = {"prompt_lookup_num_tokens": 3, "max_new_tokens": 6}
    assert exportkit.load(folder).generate(**inputs, **settings).equal(model.generate(**inputs, **settings))


@slow
def test_prompt_lookup_runs_on_a_model_with_several_position_axes(whole):
    model, processor, folder = whole(VISION, "qwen2_5_vl")
    prompt = f"{processor.image_token} one two three one two"
    inputs = processor(text=[prompt], images=[pictures.picture(90, 150, np.random.default_rng(0))], return_tensors="pt")
    assert_generates_alike(exportkit.load(folder), model, inputs, prompt_lookup_num_tokens=3)


@slow
@pytest.mark.parametrize(
    ("task", "model_type", "modality"), [(VISION, "pix2struct", "image"), (SPEECH, "moonshine_streaming", "audio")]
)
def test_a_model_that_would_make_a_mask_of_its_own_needs_one(task, model_type, modality, whole):
    model, processor, folder = whole(task, model_type)
    exported, inputs = exportkit.load(folder), sample(processor, modality, [Row(5, ((90, 200),), 1.0)], False)
    assert_generates_alike(exported, model, inputs)
    del inputs["attention_mask"]
    with pytest.raises(exportkit.InputError, match="needs attention_mask"):
        exported.generate(**inputs, max_new_tokens=1)


@slow
def test_an_encoders_result_goes_with_the_mask_that_it_was_made_with(whole):
    model, processor, folder = whole(SPEECH, "speech_to_text")
    exported = exportkit.load(folder)
    inputs = sample(processor, "audio", [Row(5, seconds=1.0), Row(5, seconds=0.4)], False)
    masked, encode = {"attention_mask": inputs["attention_mask"]}, exported.get_encoder()
    ours = exported.generate(encoder_outputs=encode(**inputs), **masked, **SCORED, num_beams=2)
    assert_close(torch.stack(ours.logits), torch.stack(model.generate(**inputs, **SCORED, num_beams=2).logits))
    for first, second in ((masked, {}), ({}, masked)):
        with pytest.raises(exportkit.InputError, match="made with another attention_mask"):
            exported.generate(encoder_outputs=encode(inputs["input_features"], **first), **second, max_new_tokens=1)


def test_a_loss_that_may_not_be_eagers_comes_with_a_warning(t5, whole):
    _, exported, inputs = t5
    exported.config.output_router_logits = True
    with pytest.warns(UserWarning, match="without the term for output_router_logits"):
        exported(**inputs, labels=torch.tensor([[5, 6], [7, 8]]))
    ids = torch.tensor([[5, 6, 7, 0]])
    with pytest.warns(UserWarning, match="those of the padding"):
        exportkit.load(whole(VISION, "llava")[2])(input_ids=ids, attention_mask=ids.sign(), labels=ids)
