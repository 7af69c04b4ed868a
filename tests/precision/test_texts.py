"""What an export is calibrated on and measured on: our texts, the model's own, and the user's."""

import json
import random

import pytest
import torch
from helpers import cli, contents, save_checkpoint, tiny_tokenizer

import exportkit
from exportkit.contract.spec import DecoderSpec
from exportkit.loading.own_text import PIECE, own_text
from exportkit.loading.source import open_source
from exportkit.pipeline.continuing import continued
from exportkit.system import resources
from exportkit.tasks import texts
from models.tiny import tiny_model

SPEC = DecoderSpec((), 128, 128, 64)
QUICK = {"scenarios": "empty-past"}


def numbers(count=400):
    generator = random.Random(0)
    return [f"order {generator.randrange(10**9)} paid" for _ in range(count)]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_checkpoint(tiny_model("llama", num_hidden_layers=1), tmp_path_factory.mktemp("texts") / "source")


@pytest.mark.parametrize("kind", texts.KINDS)
def test_calibration_never_sees_the_held_out_text(kind):
    words, seen = texts.read(f"held_out/{kind}").split(), " ".join(texts.read("calibration").split())
    assert not any(" ".join(words[start : start + 6]) in seen for start in range(len(words) - 6))


@pytest.mark.parametrize(("most", "length"), [(None, 1536), (60, 60)])
def test_each_kind_has_an_equal_part_of_the_held_out_row(most, length):
    tokenizer = tiny_tokenizer()
    text = texts.held_out(tokenizer, SPEC, stepwise=False, most=most)
    assert text.ids.shape == (1, length)
    for kind, part in zip(text.kinds, text.ids[0].tensor_split(6), strict=True):
        assert texts.read(f"held_out/{kind}").startswith(tokenizer.decode(part[:8]))


def test_the_users_text_is_parted_with_no_piece_in_both():
    own = own_text(numbers(), tiny_tokenizer())
    seen, held = ({tuple(piece) for piece in ids.view(-1, PIECE).tolist()} for ids in (own.calibration, own.held_out))
    assert (len(seen), len(held), seen & held) == (53, 12, set())


def test_a_budget_is_met_on_the_users_text_which_the_folder_never_holds(source, out):
    result = exportkit.export(source, out, quantize="int4", max_kl=1, calibration=numbers(60), check=False)
    assert not any(b"order " + numbers()[0].split()[1].encode() in data for data in contents(result.path).values())
    report = exportkit.check(out, **QUICK)
    assert (report.passed, report.max_kl, tuple(report.quality.kinds)) == (True, None, texts.KINDS)
    assert any("its budget of 1 is not checked" in note for note in report.notes)


@pytest.mark.slow
def test_the_users_text_lowers_the_kl_on_such_text(source, tmp_path):
    (file := tmp_path / "orders.jsonl").write_text("\n".join(json.dumps({"text": each}) for each in numbers()))
    done = cli("export", source, "-o", tmp_path / "own", "--quantize", "int4", "--calibration", file)
    assert "tokens of your own held-out text: KL" in done.stdout, done.stderr
    exportkit.export(source, tmp_path / "ours", quantize="int4", check=False)
    unseen = ["\n".join(numbers(420)[400:])]
    own, ours = (exportkit.check(tmp_path / name, prompts=unseen).prompts[0].kl for name in ("own", "ours"))
    assert own < 0.8 * ours


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": numbers()}, "Add --quantize"),
        ({"calibration": ["too short"], "quantize": "int8"}, "has 9 tokens, and needs at least 640"),
        ({"calibration": [], "quantize": "int8"}, "has 0 tokens"),
        ({"calibration": [3], "quantize": "int8"}, "`calibration` takes strings"),
        ({"calibration": "missing.txt", "quantize": "int8"}, "Can't read"),
        ({"calibration": "The text itself. " * 400, "quantize": "int8"}, "texts themselves go in a list"),
        ({"calibration": [*numbers(), "cut \ud83d"], "quantize": "int8"}, "is no character"),
        ({"calibration": ["a" * 4_000_001], "quantize": "int8"}, "over the limit"),
    ],
)
def test_calibration_that_cannot_serve_is_refused(options, message, source, out):
    with pytest.raises(exportkit.InputError, match=message):
        exportkit.export(source, out, **options)
    assert not out.exists()


def test_text_that_the_models_table_lacks_is_refused():
    own = own_text(numbers(), tiny_tokenizer())
    with pytest.raises(exportkit.InputError, match="beyond the model's embedding table"):
        texts.calibration(tiny_tokenizer(), DecoderSpec((), 8, 8, 64), own, 2560)


@pytest.mark.parametrize("is_large", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_model_writes_rows_by_its_own_probabilities(is_large, tmp_path, monkeypatch):
    if is_large:
        monkeypatch.setattr(resources, "_LARGE_MODEL", 0)
    model, tokenizer = tiny_model("llama", num_hidden_layers=1), tiny_tokenizer()
    model.lm_head.weight.data *= 4 / model(torch.arange(64)[None]).logits.std().item()
    model.generation_config.eos_token_id = model.config.eos_token_id = None
    given = texts.calibration(tokenizer, SPEC, None, 0)[:4]
    rows = continued(open_source(save_checkpoint(model, tmp_path / "source")), tokenizer, SPEC, given, 16 * 128)
    assert rows.shape == (16, 128) and torch.equal(rows[:4], given)
    assert tokenizer.decode(rows[4, :1]) == "["  # as a chat starts
    predicted = model(rows[4:]).logits.detach()[:, 31:-1].log_softmax(-1)
    surprise, entropy = -predicted.gather(2, rows[4:, 32:, None]).mean(), -(predicted.exp() * predicted).sum(-1).mean()
    assert float(surprise) == pytest.approx(float(entropy), rel=0.1)


def test_an_opening_follows_each_stop_token_that_the_model_writes():
    model, tokenizer = tiny_model("llama", num_hidden_layers=1), tiny_tokenizer()
    given = texts.calibration(tokenizer, SPEC, None, 0)[:4]
    stops = model.generation_config.eos_token_id = sorted(set(range(128)) - set(given.flatten().tolist()))[-20:]
    row = continued(open_source(model), tokenizer, SPEC, given, 8 * 128)[5].tolist()
    ends = [end for end, token in enumerate(row[:-16], 1) if token in stops]
    assert len(ends) > 2
    assert all(bytes(row[end + 1 : end + 16]) in bytes(given[:, 1:].flatten().tolist()) for end in ends)
