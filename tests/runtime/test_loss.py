"""`labels=` on a loaded export, against eager's loss."""

import pytest
import torch
from helpers import assert_close, copy_of, edit_json, tokens

import exportkit
from exportkit import InputError
from models.tiny import tiny_model

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def padded(side):
    ids, mask = tokens(3, 9), torch.ones(3, 9, dtype=torch.long)
    mask[0, slice(3) if side == "left" else slice(-3, None)] = 0
    labels = ids.masked_fill(mask == 0, -100)
    labels[:, :4] = -100  # a prompt
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


IDS = tokens(3, 9)
CALLS = {
    "plain": {"input_ids": IDS, "labels": IDS},
    "left": padded("left"),
    "right": padded("right"),
    "items": padded("right") | {"num_items_in_batch": torch.tensor(40)},
    "ignore": {"input_ids": IDS, "labels": IDS, "ignore_index": int(IDS[1, 4]), "num_items_in_batch": 7},
    "shifted": {"input_ids": IDS, "labels": IDS, "shift_labels": tokens(3, 9, seed=1)},
    "kept": {"input_ids": IDS, "labels": IDS[:, -4:], "logits_to_keep": 4},
    "picked": {"input_ids": IDS, "labels": IDS[:, :3], "logits_to_keep": torch.tensor([1, 5, 2])},
}


@pytest.mark.parametrize("options", [{}, {"logits": "last"}], ids=["all", "last"])
def test_the_loss_is_eagers(options, exported):
    model, folder = exported("llama", **options)
    lm = exportkit.load(folder)
    for call in CALLS.values():
        ours, theirs = lm(**call), model(**call)
        assert_close(ours.loss, theirs.loss)
        assert ours.logits.shape == theirs.logits.shape
    assert lm(IDS, labels=torch.full_like(IDS, -100)).loss.isnan()  # as in eager


def test_the_loss_of_a_later_call_and_of_a_long_one(exported):
    model, folder = exported("llama")
    lm, ids = exportkit.load(folder), tokens(1, 600)
    assert_close(lm(ids, labels=ids).loss, model(ids, labels=ids).loss)
    losses = [each(ids[:, 5:9], labels=ids[:, 5:9], cache=each(ids[:, :5]).cache).loss for each in (lm, model)]
    assert_close(*losses)


def test_the_loss_comes_first_and_only_with_labels(exported):
    lm = exportkit.load(exported("llama")[1])
    plain, scored = lm(IDS), lm(IDS, labels=IDS)
    assert (plain.loss, list(plain)) == (None, ["logits", "cache", "past_key_values"])
    assert plain[0] is plain.logits and plain[1] is plain.cache
    assert scored[0] is scored.loss and scored[1] is scored.logits
    loss, logits, cache = lm(IDS, labels=IDS, return_dict=False)
    assert (loss, logits.tolist(), cache.get_seq_length()) == (scored.loss, plain.logits.tolist(), 9)
    assert lm(IDS, labels=None, return_dict=False)[0].equal(logits)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"labels": IDS[:, 1:]}, r"labels must be integers of shape \[3, 9\]"),
        ({"labels": IDS.float()}, "must be integers"),
        ({"labels": "text"}, "must be a tensor"),
        ({"labels": IDS + 100}, "outside the vocabulary, 0 to 127"),
        ({"labels": IDS, "shift_labels": -IDS}, "shift_labels holds -"),
        ({"labels": IDS, "num_items_in_batch": IDS}, "must be one number"),
        ({"labels": IDS, "ignore_index": "none"}, "must be a whole number"),
        ({"shift_labels": IDS}, "needs `labels`"),
    ],
)
def test_bad_labels_are_refused_and_leave_the_cache(arguments, message, exported):
    lm = exportkit.load(exported("llama")[1])
    cache = lm(IDS).cache
    with pytest.raises(InputError, match=message):
        lm(IDS, cache=cache, **arguments)
    assert cache.get_seq_length() == 9


def test_a_loss_that_is_not_eagers_says_so(exported, tmp_path):
    folder = copy_of(exported("llama")[1], tmp_path)
    with pytest.warns(UserWarning, match="predicted from padding") as caught:
        exportkit.load(folder)(**padded("left") | {"labels": IDS})
    assert caught[0].filename == __file__
    edit_json(folder / "config.json", output_router_logits=True)
    with pytest.warns(UserWarning, match="without the term for output_router_logits"):
        exportkit.load(folder)(IDS, labels=IDS)


def test_a_model_with_another_loss_brings_a_warning(out):
    model = tiny_model("llama", num_hidden_layers=1)
    model.loss_function = lambda logits, labels, **_: torch.nn.functional.cross_entropy(logits.mT, labels)
    lm = exportkit.load(exportkit.export(model, out, check=False).path)
    with pytest.warns(UserWarning, match="computes another"):
        assert_close(lm(IDS, labels=IDS, shift_labels=IDS).loss, model(IDS, labels=IDS).loss)


def test_packed_sequences_are_refused_if_the_config_turns_the_cache_off(exported, tmp_path):
    folder = copy_of(exported("llama")[1], tmp_path)
    edit_json(folder / "config.json", use_cache=False)
    with pytest.raises(InputError, match="pack several sequences"):
        exportkit.load(folder)(IDS[:1, :4], position_ids=torch.tensor([[0, 1, 0, 1]]))
